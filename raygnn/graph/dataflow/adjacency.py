"""A distributed, stable sort of edges by target. The result is a graph in CSR form, cut into ranges of targets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from raygnn.graph.compiled import GOLDEN, id_dtype, kernel, offsets, read_only
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Piece
from raygnn.graph.dataflow.shuffle import MOST_BUCKETS, Columns, Runs, Selection, run_of, sort_by
from raygnn.graph.dataflow.steps import Pieces, Steps
from raygnn.graph.dataflow.tasks import task


@dataclass(frozen=True)
class EdgeRange:
    """The in-edges of the nodes from `start` up to `stop`."""

    start: int
    stop: int
    degree: StoredArray
    columns: Mapping[str, StoredArray]
    """`source`, and whatever else the edges carry."""

    @property
    def edges(self) -> int:
        return len(self.columns["source"])

    @property
    def nbytes(self) -> int:
        return self.degree.nbytes + sum(each.nbytes for each in self.columns.values())


@dataclass(frozen=True)
class Adjacency:
    """Edges sorted by target. The ranges cover all targets, in order."""

    ranges: list[EdgeRange]

    @property
    def nodes(self) -> int:
        return self.ranges[-1].stop

    @property
    def edges(self) -> int:
        return sum(each.edges for each in self.ranges)

    @property
    def degree(self) -> StoredArray:
        return StoredArray.joined([each.degree for each in self.ranges])


@dataclass(frozen=True)
class EdgeRuns:
    """The outputs of `edge_run` for one set of edges, and how they are to be sorted.

    A target's edges keep the order of the runs. If they have a column `time`, they are sorted by that.
    """

    pieces: Sequence[Piece]
    targets: int
    range_edges: int
    """How many edges and nodes a range should have."""
    merges: bool = False
    """Whether parallel edges become one, which has the first one's columns. Those of two `relation`s do not."""
    summed: Sequence[str] = ()
    """The columns in which a merged edge has the sum instead."""
    first_ids: np.ndarray | None = None
    """For each run, what to add to its column `edge_id`."""


def edge_run(columns: Columns, targets: int) -> Columns:
    """Return a task's outputs for `sort_edges`. `columns` has `source`, `target` and any others, and is emptied."""
    shift = _shift(targets)
    return run_of(columns["target"] >> shift, _buckets(targets), columns)


def sort_edges(steps: Steps, name: str, edge_sets: Sequence[EdgeRuns]) -> tuple[list[Adjacency], Pieces]:
    """Sort several sets of edges in one step. Return their adjacencies, and the pieces to drop once those are used."""
    tasks, node_spans = [], list[list[tuple[int, int]]]()
    for each in edge_sets:
        runs, shift = Runs(each.pieces), _shift(each.targets)
        node_spans.append([])
        for first, last in runs.ranges(each.range_edges, 1 << shift):
            start, stop, edges = first << shift, min(last << shift, each.targets), runs.select(first, last)
            node_spans[-1].append((start, stop))
            memory = 2 * edges.nbytes + 16 * len(edges) + 24 * (stop - start)
            tasks.append(task(memory, _sorted, edges, start, stop, each.merges, each.summed, each.first_ids))
    pieces = steps.run(name, tasks)
    left = iter(pieces)
    return [
        Adjacency([_as_range(*span, piece) for span, piece in zip(each, islice(left, len(each)), strict=True)])
        for each in node_spans
    ], pieces


def both_ways(columns: Columns) -> Columns:
    """Return the edges with each one followed by its reverse."""
    other, result = {"source": "target", "target": "source"}, {}
    for name, values in columns.items():
        result[name] = np.empty((2 * len(values), *values.shape[1:]), values.dtype)
        result[name][::2], result[name][1::2] = values, columns[other.get(name, name)]
    return result


def _shift(targets: int) -> int:
    return ((max(targets, 1) - 1) // MOST_BUCKETS).bit_length()


def _buckets(targets: int) -> int:
    return ((max(targets, 1) - 1) >> _shift(targets)) + 1


def _as_range(start: int, stop: int, piece: Piece) -> EdgeRange:
    return EdgeRange(start, stop, piece["degree"], {name: each for name, each in piece.items() if name != "degree"})


def _sorted(
    edges: Selection, start: int, stop: int, merges: bool, summed: Sequence[str], first_ids: np.ndarray | None
) -> Columns:
    columns = edges.read()
    if first_ids is not None:
        dtype = id_dtype(int(first_ids[-1]))
        columns["edge_id"] = np.repeat(first_ids[:-1].astype(dtype), edges.counts) + columns["edge_id"]
    indptr = sort_by(columns.pop("target") - start, stop - start, columns)
    if merges:
        indptr = merge_parallel(indptr, columns, summed)
    degree = np.diff(indptr)
    if "time" in columns:
        order = np.lexsort((columns["time"], np.repeat(np.arange(len(degree)), degree)))
        columns = {name: columns.pop(name)[order] for name in list(columns)}
    return columns | {"degree": degree}


def merge_parallel(indptr: np.ndarray, columns: Columns, summed: Sequence[str]) -> np.ndarray:
    """Merge parallel edges in `columns`, and return the new `indptr`."""
    source = columns["source"]
    source = read_only(source.astype(np.int64) << 16 | columns["relation"] if "relation" in columns else source)
    first, degree = np.empty(len(source), np.int64), np.zeros(len(indptr) - 1, np.int64)
    table = np.full(4 * int(np.diff(indptr).max(initial=0)), -1, np.int64)
    _find_repeats(indptr, source, table, first, degree)
    if degree.sum() < len(source):
        stays = first < 0
        repeats = np.flatnonzero(~stays)
        for name, values in columns.items():
            if name in summed:
                np.add.at(values, first[repeats], values[repeats])
            columns[name] = values[stays]
    return offsets(degree)


@kernel
def _find_repeats(
    indptr: np.ndarray, source: np.ndarray, table: np.ndarray, first: np.ndarray, degree: np.ndarray
) -> None:
    """Set `first` to the earlier edge that each edge repeats, or to -1, and count the latter in `degree`.

    `table` is a hash table of edges by source. Entries of earlier rows count as empty, so it is never cleared.
    """
    for row in range(len(degree)):
        begin, end, bits = indptr[row], indptr[row + 1], 1
        while (1 << bits) < 2 * (end - begin):
            bits += 1
        for edge in range(begin, end):
            slot = np.int64((np.uint64(source[edge]) * np.uint64(GOLDEN)) >> np.uint64(64 - bits))
            while table[slot] >= begin and source[table[slot]] != source[edge]:
                slot = (slot + 1) & ((1 << bits) - 1)
            if table[slot] >= begin:
                first[edge] = table[slot]
            else:
                first[edge], table[slot] = -1, edge
                degree[row] += 1
