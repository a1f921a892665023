"""The edges of one layer on one trainer, with rows of its tables in place of node ids."""

from bisect import bisect_right
from dataclasses import dataclass, field

import numpy as np

from raygnn.graph.compiled import kernel, read_only, reverse_edges
from raygnn.sampling.neighbourhoods import Neighbourhoods
from raygnn.storage.space import Space


@dataclass(frozen=True)
class Edges:
    """Edges in compressed sparse row (CSR) form, with a row for each target."""

    indptr: np.ndarray
    source: np.ndarray
    place: np.ndarray
    """Each edge's position among its target's in-edges in the store, from 1, or 0 for an added self loop.

    Attention dropout is keyed by it. It is empty where there is no such dropout.
    """
    weight: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    """Each edge's weight. It is empty for an unweighted graph."""

    @classmethod
    def read(
        cls,
        graph: Neighbourhoods,
        targets: np.ndarray,
        count: int,
        row_of: np.ndarray,
        space: Space,
        *,
        loops: bool,
        skips_loops: bool,
        places: bool,
    ) -> "Edges":
        """Read the `count` edges into `targets`. `row_of` maps a node id to its row in the table of messages.

        With `loops`, each target gets exactly one self loop, in place of any that it has. With `skips_loops`, it gets
        none. `places` fills `place`.
        """
        size = count + loops * len(targets)
        indptr, source = space.zeros(len(targets) + 1, np.int64), space.zeros(size, np.int32)
        place, weight = space.zeros(size * places, np.int32), space.zeros(size * graph.weighted, np.float32)
        for first, bounds, drawn in graph.drawn_batches(targets):
            stored = read_only(weight[:0] if drawn.weight is None else drawn.weight)
            nodes = read_only(drawn.source)
            _append(first, bounds, nodes, stored, row_of, loops, skips_loops, indptr, source, place, weight)
        return cls(indptr, *(each[: indptr[-1]] for each in (source, place, weight)))

    def between(self, low: int, high: int, space: Space) -> "Edges":
        """Return the edges whose source is from `low` up to `high`."""
        indptr = space.zeros(len(self.indptr), np.int64)
        _count_between(self.indptr, self.source, low, high, indptr)

        def kept(values: np.ndarray) -> np.ndarray:
            out = space.zeros(indptr[-1] * bool(len(values)), values.dtype)
            _copy_between(self.source, values.view(np.int32), low, high, out.view(np.int32))
            return out

        return Edges(indptr, kept(self.source), kept(self.place), kept(self.weight))

    def reversed(self, low: int, high: int, space: Space) -> "Edges":
        """Return the edges grouped by source. Every source must be from `low` up to `high`."""
        bounds, target = space.zeros(high - low + 2, np.int64), space.zeros(len(self.source), np.int32)
        weight = space.zeros(len(self.weight), np.float32)
        reverse_edges(self.indptr, self.source, self.weight, low, bounds, target, weight)
        return Edges(bounds[:-1], target, self.place[:0], weight)

    def reach(self, row: int, size: int, row_bytes: int, edge_bytes: int) -> int:
        """Return the end of the longest run of rows from `row` that, with its edges, fits in `size` bytes."""
        rows = range(row + 1, len(self.indptr))
        return row + bisect_right(rows, size, key=lambda end: self.size(row, end, row_bytes, edge_bytes))

    def size(self, start: int, stop: int, row_bytes: int, edge_bytes: int) -> int:
        return (stop - start) * row_bytes + int(self.indptr[stop] - self.indptr[start]) * edge_bytes

    def targets_of(self, span: slice) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows that some edges lead to, and each edge's index among those."""
        rows, index = np.empty((2, span.stop - span.start), np.int64)
        return rows[: _targets_of(self.indptr, span.start, rows, index)], index


@kernel
def _append(
    first: int,
    bounds: np.ndarray,
    nodes: np.ndarray,
    stored: np.ndarray,
    row_of: np.ndarray,
    loops: bool,
    skips_loops: bool,
    indptr: np.ndarray,
    source: np.ndarray,
    place: np.ndarray,
    weight: np.ndarray,
) -> None:
    filled = indptr[first]
    for index in range(len(bounds) - 1):
        if loops:
            source[filled] = first + index
            if len(weight):
                weight[filled] = 1
            filled += 1
        for edge in range(bounds[index], bounds[index + 1]):
            row = row_of[nodes[edge]]
            if not (loops or skips_loops) or row != first + index:
                source[filled] = row
                if len(place):
                    place[filled] = edge - bounds[index] + 1
                if len(weight):
                    weight[filled] = stored[edge]
                filled += 1
            elif loops and len(weight):
                weight[indptr[first + index]] = stored[edge]
        indptr[first + index + 1] = filled


@kernel
def _count_between(indptr: np.ndarray, source: np.ndarray, low: int, high: int, out: np.ndarray) -> None:
    count = 0
    for row in range(len(indptr) - 1):
        for edge in range(indptr[row], indptr[row + 1]):
            count += (low <= source[edge]) & (source[edge] < high)
        out[row + 1] = count


@kernel
def _copy_between(source: np.ndarray, values: np.ndarray, low: int, high: int, out: np.ndarray) -> None:
    filled = 0
    for edge in range(len(values)):
        if low <= source[edge] < high:
            out[filled] = values[edge]
            filled += 1


@kernel
def _targets_of(indptr: np.ndarray, start: int, rows: np.ndarray, index: np.ndarray) -> int:
    row, count = np.searchsorted(indptr, start, "right") - 1, 0
    for edge in range(len(index)):
        while indptr[row + 1] <= start + edge:
            row += 1
        if count == 0 or rows[count - 1] != row:
            rows[count] = row
            count += 1
        index[edge] = count - 1
    return count
