"""Lookup tables for one partition's edges of one type, with which sampling need not read all of a hub's edges.

Each is built in the process that first needs it, so the store holds none of them, and other jobs pay nothing.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from raygnn.graph.compiled import kernel, offsets, read_only
from raygnn.sampling import weight_trees
from raygnn.sampling.constrained import RELATION_BITS, Rows, is_hidden
from raygnn.sampling.hubs import LEAST_HUB_DEGREE, SORTED_DEGREE, rows_longer_than


class EdgeIndex:
    """The tables for the rows of `indptr`. `source_ids` returns `SourceIds.table` of the source type."""

    def __init__(
        self, indptr: np.ndarray, source: np.ndarray, weight: np.ndarray, source_ids: Callable[[], np.ndarray]
    ) -> None:
        self._indptr, self._source, self._weight, self.source_ids = indptr, source, weight, source_ids
        self._trees: dict[int, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}

    def weight_trees(self, starts: np.ndarray, hub_degree: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the sum trees of all rows longer than `hub_degree`, and where those of the rows at `starts` begin."""
        if hub_degree not in self._trees:
            hubs, sizes = self._longer_than(max(hub_degree, LEAST_HUB_DEGREE))
            self._trees[hub_degree] = hubs, *weight_trees.build(self._weight, hubs, sizes)
        hubs, trees, firsts = self._trees[hub_degree]
        return trees, firsts[np.searchsorted(hubs, starts)]

    def hidden_places(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Return the places of the hidden edges within their rows, unsorted, as a CSR matrix's `indptr` and values."""
        counts, places = np.zeros(len(rows.starts), np.int64), np.empty(0, np.int64)
        if rows.hidden_spans[1].any():
            order, sorted_at = np.empty(0, np.uint32), np.zeros((2, len(counts)), np.int64)
            is_long = (rows.sizes > SORTED_DEGREE) & (rows.hidden_spans[1] > 0)
            if is_long.any():
                hubs, bounds, order = self._by_source
                which = np.searchsorted(hubs, rows.starts[is_long])
                sorted_at[:, is_long] = bounds[which], bounds[which + 1]
            _find_hidden(*rows.arrays, order, sorted_at, counts, places)
            _find_hidden(*rows.arrays, order, sorted_at, counts, places := np.empty(counts.sum(), np.int64))
        return offsets(counts), places

    @cached_property
    def _by_source(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Where the longest rows start, and a CSR matrix of their edges' places in the order of the sources."""
        hubs, sizes = self._longer_than(SORTED_DEGREE)
        bounds = offsets(sizes)
        order = np.empty(bounds[-1], np.uint32 if sizes.max() < 2**32 else np.int64)
        for start, size, first in zip(hubs, sizes, bounds, strict=False):
            order[first : first + size] = np.argsort(self._source[start : start + size])
        return hubs, bounds, order

    def _longer_than(self, degree: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the starts and sizes of the rows with more than `degree` edges."""
        starts, sizes = rows_longer_than(self._indptr, degree)
        return read_only(starts), read_only(sizes)


def example_rows(count: int) -> Rows:
    """Return `count` hubs, each with a hidden edge, on which to compile kernels."""
    sizes, starts = np.full(count, SORTED_DEGREE + 1), np.zeros(count, np.int64)
    ids = read_only(np.arange(SORTED_DEGREE + 1, dtype=np.uint32))
    source = ids.astype(np.int32)
    index = EdgeIndex(np.array([0, len(ids)]), source, ids.astype(np.float32), lambda: ids)
    return Rows(source, starts, sizes, np.zeros(1, np.int64), np.stack([starts, starts + 1]), index)


@kernel
def _find_hidden(
    source: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
    hidden: np.ndarray,
    spans: np.ndarray,
    relation: np.ndarray,
    order: np.ndarray,
    sorted_at: np.ndarray,
    counts: np.ndarray,
    places: np.ndarray,
) -> None:
    """Fill `counts`, and `places` unless it is empty. A row with a part of `order` is searched, and others scanned."""
    filled = 0
    for row in range(len(starts)):
        start, first, end = starts[row], filled, sorted_at[1, row]
        if end:
            for key in hidden[spans[0, row] : spans[0, row] + spans[1, row]]:
                node = key >> RELATION_BITS if len(relation) else key
                low, high = sorted_at[0, row], end
                while low < high:
                    middle = (low + high) // 2
                    low, high = (middle + 1, high) if source[start + order[middle]] < node else (low, middle)
                while low < end and source[start + order[low]] == node:
                    is_own = not len(relation) or node << RELATION_BITS | relation[start + order[low]] == key
                    if is_own and order[low] < sizes[row]:  # Later edges are too late for the seed.
                        if len(places):
                            places[filled] = order[low]
                        filled += 1
                    low += 1
        elif spans[1, row]:
            for place in range(sizes[row]):
                if is_hidden(start + place, source, relation, hidden, spans, row):
                    if len(places):
                        places[filled] = place
                    filled += 1
        counts[row] = filled - first
