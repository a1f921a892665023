"""Rank all nodes that could be at one end of some links, for the ranking metrics and `top_k`."""

from collections.abc import Callable, Iterator
from functools import cached_property
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from raygnn.device_ops import ranking as on_device
from raygnn.device_ops.ranking import Tile
from raygnn.fullgraph.exchange import Ring, all_to_all
from raygnn.graph.compiled import compile_once, offsets
from raygnn.models.cpu import ranking as on_cpu
from raygnn.sampling.schedule.link_filter import Filtered, Queries
from raygnn.spec.errors import RunError
from raygnn.storage.npy import in_blocks
from raygnn.tasks.ranks import count_ahead, differs
from raygnn.training.loop.pair_terms import NO_TERMS, PairTerms
from raygnn.training.loop.steps import Candidates
from raygnn.training.precision import full_float32

_SCORES_AT_ONCE, _LEAST_KEYS = 2**20, 2048
_FLOAT32 = torch.finfo(torch.float32)
Filter = Callable[[Queries], Filtered]


def kernels_for(device: torch.device) -> ModuleType:
    if device.type != "cpu":
        return on_device
    compile_once(on_cpu.compile_kernels)
    return on_cpu


class Ranking:
    """Scores queries against all candidate nodes, which are sharded over the trainers.

    `ahead` and `top` are collective calls: the trainers all-gather their queries, each scores them against its own
    candidates, and they combine the results. Dot products are computed in float32, whose rounding depends on the shape
    of the matrices. So the few that are close enough for that to matter are computed again in float64, and rounded to
    float32. Equal embeddings then tie, and the results are the same however the candidates are sharded.

    Pairs that have `terms` are left out of the matrices, and scored one by one.
    """

    def __init__(
        self,
        candidates: Candidates,
        key: Callable[[Tensor], Tensor],
        global_id: np.ndarray,
        ring: Ring,
        device: torch.device,
        check: Callable[[], None],
    ) -> None:
        """`key` is the decoder's, and `global_id` is that of each input id. `check` is called between tiles."""
        self._rows, self._key, self._global_id = candidates.rows, key, global_id
        self._ring, self._device, self._check, self._kernels = ring, device, check, kernels_for(device)
        self._order = np.argsort(candidates.nodes)
        self._ordered = np.append(candidates.nodes[self._order], np.iinfo(np.int64).max)

    def ahead(
        self, query: Tensor, queries: Queries, end: np.ndarray, left_out: Filter, terms: PairTerms | None = None
    ) -> np.ndarray:
        """Count the nodes that score higher than each link's `end`, and as high, in the form of `tasks.ranks`.

        `query` has the decoder's vector for each of `queries`. Links that have both in common share one product.
        """
        vectors, queries, sizes = self._shared(query, queries)
        end, terms = np.concatenate(self._all_gather(end.astype(np.int64))), self._shared_terms(terms, sizes)
        order, first = (np.arange(len(end)),) * 2 if len(terms.node) else _grouped(vectors, queries)
        query, filtered = self._send(vectors[order[first]]), left_out(queries.take(order[first]))
        indptr = np.append(first, len(order))
        asker = np.repeat(np.arange(len(first)), np.diff(indptr))
        here, scores = self._exact_scores(query, asker, end[order], terms)
        level = np.zeros(len(order), np.float32)
        level[here] = scores
        level = np.sum(self._all_gather(level), axis=0)
        counts = torch.zeros(len(order), 2, dtype=torch.int64, device=self._device)
        bounds, levels = self._send(indptr), self._send(level)
        apart, masked = _set_apart(terms, filtered)
        for rows, _, tile in self._tiles(query, masked):
            self._kernels.count(tile, bounds[rows.start : rows.stop + 1], levels, counts)
        if len(apart.node):
            here, scores = self._exact_scores(query, apart.query, apart.node, terms)
            counts += self._send(count_ahead(apart.query[here], scores, asker, level))
        later = filtered.query[filtered.is_later]
        here, scores = self._exact_scores(query, later, filtered.node[filtered.is_later], terms)
        ahead, unknown = np.empty((len(order), 2, 2), np.int64), counts.cpu().numpy()
        ahead[order] = np.stack([unknown, unknown + count_ahead(later[here], scores, asker, level)], axis=1)
        return np.asarray(np.sum(self._to_owners(ahead, sizes), axis=0))

    def top(
        self, query: Tensor, queries: Queries, k: int, left_out: Filter, terms: PairTerms | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each query's `k` best nodes and their products, which are minus infinity where there are too few.

        Of nodes with equal scores, the earlier in the input comes first.
        """
        vectors, queries, sizes = self._shared(query, queries)
        best = torch.full((len(vectors), k), -torch.inf, device=self._device)
        best_ids, input_id = torch.zeros_like(best, dtype=torch.int64), self._input_id
        query, terms = self._send(vectors), self._shared_terms(terms, sizes)
        apart, masked = _set_apart(terms, left_out(queries))
        for rows, keys, tile in self._tiles(query, masked):
            if not tile.error.max() < torch.inf:
                raise RunError("The model's outputs are not numbers for some nodes. Scale the features down")
            self._kernels.keep_best(tile, self._send(input_id[keys]), best[rows], best_ids[rows])
        found = [each.cpu().numpy() for each in (best, best_ids)]
        if len(terms.node):
            found = list(map(np.hstack, zip(found, self._best_of(query, apart, terms, k), strict=True)))
        scores, ids = (np.hstack(self._to_owners(each, sizes)) for each in found)
        order = np.lexsort((ids, -scores))[:, :k]
        return self._global_id[np.take_along_axis(ids, order, axis=1)], np.take_along_axis(scores, order, axis=1)

    def _best_of(self, query: Tensor, pairs: Filtered, terms: PairTerms, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores and input ids of each query's `k` best among those `pairs` that this trainer has."""
        here, scores = self._exact_scores(query, pairs.query, pairs.node, terms)
        asker, ids = pairs.query[here], self._input_id[self._places(pairs.node[here])]
        place = np.arange(len(asker)) - np.searchsorted(asker, asker)
        order, at = np.lexsort((ids, -scores, asker))[place < k], (asker[place < k], place[place < k])
        best, best_ids = np.full((len(query), k), -np.inf, np.float32), np.zeros((len(query), k), np.int64)
        best[at], best_ids[at] = scores[order], ids[order]
        return best, best_ids

    def _shared_terms(self, terms: PairTerms | None, sizes: list[int]) -> PairTerms:
        if terms is None:
            return NO_TERMS
        return PairTerms.joined([PairTerms(*each) for each in zip(*map(self._all_gather, terms), strict=True)], sizes)

    @cached_property
    def _input_id(self) -> np.ndarray:
        """The input ids of this trainer's candidates, in the order of their global ids."""
        input_id, done = np.empty(len(self._order), np.int64), 0
        for block in in_blocks(self._global_id):
            here = np.flatnonzero((places := self._places(block)) >= 0)
            input_id[places[here]], done = done + here, done + len(block)
            self._check()
        return input_id

    def _shared(self, query: Tensor, queries: Queries) -> tuple[np.ndarray, Queries, list[int]]:
        """All-gather the queries and their vectors. Return them, and how many came from each trainer."""
        nodes, relations = (self._all_gather(each.astype(np.int64)) for each in (queries.node, queries.relation))
        time = None if queries.time is None else np.concatenate(self._all_gather(queries.time.astype(np.float64)))
        vectors = np.concatenate(self._all_gather(query.float().cpu().numpy())).reshape(-1, query.shape[1])
        shared = Queries(np.concatenate(nodes), np.concatenate(relations), time, queries.heads)
        return vectors, shared, list(map(len, nodes))

    def _to_owners(self, rows: np.ndarray, sizes: list[int]) -> list[np.ndarray]:
        """Send each trainer the rows of its own queries, and return those that all have sent here."""
        received = all_to_all(self._ring, [each.ravel() for each in np.split(rows, np.cumsum(sizes[:-1], dtype=int))])
        return [each.reshape(-1, *rows.shape[1:]) for each in received]

    def _all_gather(self, values: np.ndarray) -> list[np.ndarray]:
        return all_to_all(self._ring, [values.ravel()] * self._ring.size)

    def _send(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._device)

    def _places(self, nodes: np.ndarray) -> np.ndarray:
        """Return each node's index among this trainer's candidates, sorted by id, or -1 if it is not one of them."""
        first, count = self._ordered[0], len(self._order)
        if count and self._ordered[count - 1] - first == count - 1:
            return np.where((nodes >= first) & (nodes < first + count), nodes - first, -1)
        at = np.searchsorted(self._ordered, nodes)
        return np.where(self._ordered[at] == nodes, at, -1)

    def _keys(self, places: np.ndarray | slice) -> Tensor:
        rows = self._rows.index_select(0, torch.from_numpy(self._order[places]).to(self._rows.device))
        with torch.autocast(self._device.type, enabled=False):
            return self._key(rows.to(self._device, torch.float32)).contiguous()

    def _exact_scores(
        self, query: Tensor, asker: np.ndarray, nodes: np.ndarray, terms: PairTerms
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return which of some pairs of a query and a node have a candidate of this trainer, and their scores."""
        here = np.flatnonzero((places := self._places(nodes)) >= 0)
        scores, step = np.empty(len(here), np.float32), max(1, _SCORES_AT_ONCE // 4 // query.shape[1])
        for start in range(0, len(here), step):
            pairs = here[start : start + step]
            left, right = query.index_select(0, self._send(asker[pairs])), self._keys(places[pairs])
            scores[start : start + step] = self._kernels.exact_dots(left, right).cpu().numpy()
        return here, scores + terms.values_of(asker[here], nodes[here]) if len(terms.node) else scores

    def _tiles(self, query: Tensor, filtered: Filtered) -> Iterator[tuple[slice, slice, Tile]]:
        """Yield the scores of all queries for this trainer's candidates, in tiles, each after its rows and columns."""
        count, width = query.shape
        columns = max(1, min(max(_LEAST_KEYS, _SCORES_AT_ONCE // max(1, count)), _SCORES_AT_ONCE // width))
        rows = _SCORES_AT_ONCE // columns
        down, across = -(-count // rows), -(-len(self._order) // columns)
        here = (places := self._places(filtered.node)) >= 0
        (row_tile, row), (column_tile, column) = np.divmod(filtered.query[here], rows), np.divmod(places[here], columns)
        of_tile = (column_tile * down + row_tile).astype(np.min_scalar_type(down * across))
        order, bounds = np.argsort(of_tile, kind="stable"), offsets(np.bincount(of_tile, minlength=down * across))
        masked_rows, masked_columns = self._send(row[order]), self._send(column[order])
        # In any order of summation, float32 is off by less than a rounding for each term, times the two norms.
        of_query = (width + 2) * _FLOAT32.eps * torch.linalg.vector_norm(query, dim=1, dtype=torch.float64)
        buffer = torch.empty(min(rows, count) * min(columns, len(self._order)), device=self._device)
        with full_float32(), torch.autocast(self._device.type, enabled=False):
            for block in range(across if count else 0):
                keys = self._keys(span := slice(block * columns, (block + 1) * columns))
                largest = torch.linalg.vector_norm(keys, dim=1, dtype=torch.float64).max()
                error = (of_query * largest).float() + (width + 2) * _FLOAT32.tiny
                for number, start in enumerate(range(0, count, rows), block * down):
                    self._check()
                    part = query[some := slice(start, min(start + rows, count))]
                    scores = torch.mm(part, keys.t(), out=buffer[: len(part) * len(keys)].view(len(part), len(keys)))
                    inside = slice(bounds[number], bounds[number + 1])
                    scores[masked_rows[inside], masked_columns[inside]] = -torch.inf
                    yield some, span, Tile(scores, error[some], part, keys)


def _set_apart(terms: PairTerms, filtered: Filtered) -> tuple[Filtered, Filtered]:
    """Return the pairs to score one by one since they have terms, and all that are masked in the tiles."""
    if not len(terms.node):
        return Filtered(terms.query, terms.node, np.empty(0, bool)), filtered
    apart = terms.beside(filtered)
    return apart, Filtered(*map(np.append, filtered, apart))


def _grouped(vectors: np.ndarray, queries: Queries) -> tuple[np.ndarray, np.ndarray]:
    """Return an order of the links in which equal queries are together, and where each query's links begin in it."""
    bits = vectors.view(np.int32)
    order = np.lexsort((bits.sum(axis=1), *queries.columns[::-1]))
    is_first = differs(*queries.take(order).columns)
    bits = bits[order]
    is_first[1:] |= (bits[1:] != bits[:-1]).any(axis=1)
    return order, np.flatnonzero(is_first)
