"""Rank all possible targets of some links, for `mrr`, `recall@K` and `top_k`."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from raygnn.fullgraph.exchange import Ring, all_to_all
from raygnn.sampling.schedule.seeds import Seeds
from raygnn.training.loop.steps import Candidates
from raygnn.training.precision import full_float32

_SCORES_AT_ONCE = 2**20
_FLOAT32 = torch.finfo(torch.float32)
_Margin = Callable[[Tensor], Tensor]
"""Returns, for a block of scores, how far each could be off without changing the result."""


class Ranking:
    """Scores queries against all candidate nodes, which are sharded over the trainers.

    `ranks` and `top` are collective calls: the trainers all-gather their queries, each scores them against its own
    candidates, and they combine the results. Dot products are computed in float32, whose rounding depends on the shape
    of the matrices. So the few that are close enough for that to matter are computed again in float64, and rounded to
    float32. Equal embeddings then tie, and the results are the same however the candidates are sharded.
    """

    def __init__(
        self, candidates: Candidates, seeds: Seeds, ring: Ring, is_loop: bool, check: Callable[[], None]
    ) -> None:
        """`is_loop` says that sources and targets have one node type. `check` is called between blocks of work."""
        self.candidates, self._seeds, self._ring, self._is_loop, self._check = candidates, seeds, ring, is_loop, check
        self._order = np.argsort(candidates.nodes)
        self._ordered = np.append(candidates.nodes[self._order], np.iinfo(np.int64).max)

    def ranks(self, query: Tensor, source: np.ndarray, relation: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Return each target's filtered rank, from 1, among the nodes that its source has no link to.

        A tie counts half.
        """
        query, (source, relation, target), own = self._shared(query, source, relation, target)
        true, places = np.zeros(len(query), np.float32), self._places(target)
        here = np.flatnonzero(places >= 0)
        true[here] = _exact_dots(query[here], self.candidates.rows[self._order[places[here]]].to(query)).cpu()
        level = torch.from_numpy(np.sum(self._all_gather(true), axis=0)).to(query.device)[:, None]
        ahead = torch.zeros(len(query), dtype=torch.int64, device=query.device)
        for _, scores in self._scores(query, source, relation, lambda scores: (scores - level).abs_(), held_out=True):
            ahead += (scores > level).sum(dim=1) + (scores >= level).sum(dim=1)
        return np.asarray(1 + np.sum(self._all_gather(ahead.cpu().numpy()), axis=0)[own] / 2)

    def top(self, query: Tensor, source: np.ndarray, relation: np.ndarray, k: int) -> np.ndarray:
        """Return in each row the `k` best nodes that the source has no known link to, and then their scores."""
        query, (source, relation), own = self._shared(query, source, relation)
        best = np.full((len(query), 2, k), -np.inf)

        def below_the_best(scores: Tensor) -> Tensor:
            return torch.from_numpy(best[:, 1, -1:]).to(scores) - scores

        for span, scores in self._scores(query, source, relation, below_the_best, held_out=False):
            places = _without_ties(scores).topk(min(k, scores.shape[1])).indices
            found = [self._ordered[span][places.cpu().numpy()], scores.gather(1, places).cpu().numpy()]
            best = _best([best, np.stack(found, axis=1)], k)
        return _best([each.reshape(best.shape)[own] for each in self._all_gather(best)], k).reshape(-1, 2 * k)

    def _shared(self, query: Tensor, *arrays: np.ndarray) -> tuple[Tensor, list[np.ndarray], slice]:
        """All-gather the queries and the arrays. Return them, and the slice of them that is this trainer's."""
        parts = [self._all_gather(array.astype(np.int64)) for array in arrays]
        first = sum(map(len, parts[0][: self._ring.rank]))
        queries = torch.from_numpy(np.concatenate(self._all_gather(query.cpu().numpy()))).view(-1, query.shape[1])
        return (
            queries.to(query.device, torch.float32),
            list(map(np.concatenate, parts)),
            slice(first, first + len(query)),
        )

    def _all_gather(self, values: np.ndarray) -> list[np.ndarray]:
        return all_to_all(self._ring, [values.ravel()] * self._ring.size)

    def _places(self, nodes: np.ndarray) -> np.ndarray:
        """Return each node's index among this trainer's candidates, sorted by id, or -1 if it is not one of them."""
        at = np.searchsorted(self._ordered, nodes)
        return np.where(self._ordered[at] == nodes, at, -1)

    def _scores(
        self, query: Tensor, source: np.ndarray, relation: np.ndarray, margin: _Margin, *, held_out: bool
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yield blocks of this trainer's candidates, with every query's scores for them.

        A source's known targets get minus infinity, and so does the source itself.
        """
        asker, known = self._seeds.known_targets(source, relation, held_out=held_out)
        if self._is_loop:
            asker, known = np.concatenate([asker, np.arange(len(source))]), np.concatenate([known, source])
        order = np.argsort(places := self._places(known))
        asker, places, step = asker[order], places[order], max(1, _SCORES_AT_ONCE // max(query.shape))
        for start in range(0, len(self.candidates.nodes), step):
            self._check()
            scores = _dots(query, self.candidates.rows[self._order[start : start + step]].to(query), margin)
            inside = slice(*np.searchsorted(places, [start, start + step]))
            scores[asker[inside], places[inside] - start] = -torch.inf
            yield slice(start, start + step), scores


def _dots(query: Tensor, rows: Tensor, margin: _Margin) -> Tensor:
    """Return every query's dot product with every row. Each is exact, or else within its `margin` of that."""
    with full_float32(), torch.autocast(query.device.type, enabled=False):
        scores = query @ rows.t()
    # In any order of summation, float32 is off by less than a rounding for each term, times the two norms.
    of_query, of_rows = (torch.linalg.vector_norm(each, dim=1, dtype=torch.float64) for each in (query, rows))
    error = (query.shape[1] + 2) * (_FLOAT32.eps * (of_query * of_rows.max()).float() + _FLOAT32.tiny)
    # Most queries have no close score in a block. The tests are negated so that a NaN counts as close.
    room = margin(scores)
    (unsure,) = torch.where(~(room.amin(dim=1) > error))
    among_unsure, row = torch.where(~(room[unsure] > error[unsure, None]))
    if len(row) * query.shape[1] > scores.numel():
        return (query.double() @ rows.double().t()).float()
    asker = unsure[among_unsure]
    scores[asker, row] = _exact_dots(query[asker], rows[row])
    return scores


def _exact_dots(left: Tensor, right: Tensor) -> Tensor:
    """Return the dot product of each pair of rows, rounded to float32 only at the end."""
    return (left.double() * right.double()).sum(dim=1).float()


def _best(parts: list[np.ndarray], k: int) -> np.ndarray:
    """Merge lists of candidates, and keep the `k` best for each query. Of equal scores, the lower node id wins.

    Each part has, for each query, a row of nodes and a row of their scores.
    """
    joined = np.concatenate(parts, axis=2)
    return np.take_along_axis(joined, np.lexsort((joined[:, 0], -joined[:, 1]))[:, None, :k], axis=2)


def _without_ties(scores: Tensor) -> Tensor:
    """Return integers in the order of the scores. Of equal ones, the first is the largest."""
    bits = (scores + 0.0).view(torch.int32).long()
    return (torch.where(bits < 0, bits ^ (2**31 - 1), bits) << 32) - torch.arange(scores.shape[1], device=scores.device)
