"""What `task.pair_history` adds to the scores of a ranking. Most pairs have no history, and so no term."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from raygnn.models.decoders import LinkDecoder
from raygnn.sampling.schedule.link_filter import Filtered
from raygnn.training.loop.steps import Outputs


class PairTerms(NamedTuple):
    """Pairs of a query's index and a node, in ascending order, and what is added to the score of each."""

    query: np.ndarray
    node: np.ndarray
    value: np.ndarray

    @classmethod
    def of(cls, decoder: LinkDecoder, outputs: Outputs) -> "PairTerms":
        """Compute a shard's terms. They are rounded from float64, so that equal histories tie in any shard."""
        history, relation, x = outputs.seeds.history, outputs.seeds.relation, outputs.batch.history
        assert history is not None and relation is not None and x is not None
        weights = {name: each.double() for name, each in decoder.history.named_parameters()}
        values = torch.func.functional_call(decoder.history, weights, x.double()).float().cpu().numpy()
        return cls(history.link, history.node, values[np.arange(len(values)), relation[history.link]])

    @classmethod
    def joined(cls, parts: Sequence["PairTerms"], sizes: Sequence[int]) -> "PairTerms":
        """Join the terms of several lists of queries, whose lengths are `sizes`."""
        moved = [each._replace(query=each.query + sum(sizes[:at])) for at, each in enumerate(parts)]
        return cls(*map(np.concatenate, zip(NO_TERMS, *moved, strict=True)))

    def values_of(self, query: np.ndarray, node: np.ndarray) -> np.ndarray:
        """Return the terms of some pairs, with 0 where there is none."""
        return np.append(self.value, np.float32(0))[self._find(query, node)]

    def beside(self, filtered: Filtered) -> Filtered:
        """Return the pairs that have a term and are not `filtered`."""
        is_left = np.ones(len(self.node) + 1, bool)
        is_left[self._find(filtered.query, filtered.node)] = False
        query, node = self.query[is_left[:-1]], self.node[is_left[:-1]]
        return Filtered(query, node, np.zeros(len(query), bool))

    def _find(self, query: np.ndarray, node: np.ndarray) -> np.ndarray:
        """Return the index of each pair, or -1."""
        span = 1 + max(int(self.node.max(initial=0)), int(node.max(initial=0)))
        own, keys = self.query * span + self.node, query.astype(np.int64) * span + node
        places = np.searchsorted(own, keys)
        return np.where(np.append(own, -1)[places] == keys, places, -1)


NO_TERMS = PairTerms(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float32))
