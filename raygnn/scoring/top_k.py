"""`TopK`: rank all stored targets for some sources."""

from functools import cached_property

import numpy as np
import torch

from raygnn.fullgraph.exchange import SingleRankRing
from raygnn.graph.dataflow.tasks import spans
from raygnn.sampling.schedule.link_filter import Filtered, LinkFilter, Queries
from raygnn.sampling.schedule.seeds import SeedRows
from raygnn.sampling.schedule.steps import node_split
from raygnn.scoring.additions import Additions
from raygnn.scoring.graph import ScoredGraph
from raygnn.scoring.model import ScoringModel
from raygnn.training.loop.pair_terms import PairTerms
from raygnn.training.loop.ranking import Ranking
from raygnn.training.loop.steps import Candidates

_NODES_AT_ONCE, _EXACT_NODES_AT_ONCE = 2**11, 2**17  # With all neighbours, batches would each cover much of the graph.


class TopK:
    """The targets' outputs are computed once, on the stored graph."""

    def __init__(self, graph: ScoredGraph, model: ScoringModel) -> None:
        self._graph, self._model, self._target_type = graph, model, graph.manifest.targets.node_types[-1]
        self._count = graph.manifest.node_types[self._target_type].count

    @cached_property
    def ranking(self) -> Ranking:
        graph, model, split = self._graph, self._model, node_split(self._target_type)
        nodes, rows = np.arange(self._count), torch.empty(self._count, model.head.width)
        for start, stop in spans(self._count, _EXACT_NODES_AT_ONCE if model.is_exact else _NODES_AT_ONCE):
            out = model.outputs(graph.view, SeedRows(nodes[start:stop], nodes[start:stop]), split)
            rows[start:stop] = out.encoded[self._target_type][out.batch.node]
        global_id, key = graph.ids(self._target_type).known.global_id, model.head.link_decoder.key
        return Ranking(Candidates(nodes, rows), key, global_id, SingleRankRing(), torch.device("cpu"), lambda: None)

    @torch.no_grad()
    def best(self, sources: SeedRows, k: int, additions: Additions, *, repeats: bool) -> np.ndarray:
        """Return in each row a source's best targets, and then their logits, as `PredictionColumns` takes them."""
        assert sources.relation is not None
        graph, decoder = self._graph, self._model.head.link_decoder
        out = self._model.outputs(additions.view(), sources)
        terms = None if out.seeds.history is None else PairTerms.of(decoder, out)
        terms = terms and PairTerms(*(each[terms.node < self._count] for each in terms))
        stored = LinkFilter(graph.manifest, graph.files, graph.view.known_links, ("train",) * repeats)

        def left_out(queries: Queries) -> Filtered:
            known = np.flatnonzero(queries.node < graph.manifest.node_types[graph.manifest.targets.node_type].count)
            found = stored.of_top_k(queries.take(known))
            pairs = [
                np.stack([known[found.query], found.node]),
                *(() if repeats else self._new_links(queries, additions)),
            ]
            query, node = np.unique(np.hstack(pairs), axis=1)
            return Filtered(query, node, np.zeros(len(query), bool))

        query, queries = self._model.head.query(out.encoded, out.batch), Queries(sources.node, sources.relation)
        nodes, products = self.ranking.top(query, queries, min(k, self._count), left_out, terms)
        logits = decoder.logit(torch.from_numpy(products)).numpy()
        return np.hstack([nodes, np.where(products > -np.inf, logits, -np.inf)])

    def _new_links(self, queries: Queries, additions: Additions) -> list[np.ndarray]:
        """Return the pairs of a query's index and a stored target that the call's own edges join."""
        edges, found = self._graph.manifest.targets.edges, []
        assert edges is not None
        for at, (source, relation) in enumerate(zip(queries.node, queries.relation.tolist(), strict=True)):
            edge_type, value = edges.place(relation)
            if edge_type in additions.edges:
                part = additions.edges[edge_type].columns
                is_own = (
                    (part["source"] == source) & (part.get("relation", 0) == value) & (part["target"] < self._count)
                )
                found.append(np.stack([np.full(is_own.sum(), at), part["target"][is_own]]))
        return found
