"""Edges grouped by target, on disk. Only arrays with one entry per node are held in memory."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from raygnn.graph.compiled import id_dtype, kernel, offsets, read_only
from raygnn.graph.format import chunks
from raygnn.graph.prefetch import AHEAD, prefetch

_BUCKET_BITS = 12


@dataclass(frozen=True)
class Block:
    """The in-edges of the nodes from `start` up to `stop`."""

    start: int
    stop: int
    indptr: np.ndarray
    source: np.ndarray
    value: np.ndarray
    """An edge id or a weight for each edge. Empty where it was not asked for."""

    @property
    def degree(self) -> np.ndarray:
        return np.diff(self.indptr)

    @property
    def target(self) -> np.ndarray:
        return np.repeat(np.arange(self.start, self.stop, dtype=self.source.dtype), self.degree)


class _Column:
    """A flat file of numbers or records."""

    def __init__(self, path: Path, dtype: np.dtype) -> None:
        self.path, self.dtype = path, dtype
        path.touch()

    def append(self, values: np.ndarray) -> None:
        with self.path.open("ab") as file:
            file.write(values.data)

    def read(self, *spans: tuple[int, int]) -> np.ndarray:
        """Return the values from each start up to its stop, joined."""
        out, filled = np.empty(sum(stop - start for start, stop in spans), self.dtype), 0
        with self.path.open("rb") as file:
            for start, stop in spans:
                file.seek(start * self.dtype.itemsize)
                filled += file.readinto(out[filled : filled + stop - start].data) // self.dtype.itemsize
        assert filled == len(out)
        return out


@dataclass(frozen=True)
class Adjacency:
    """A graph in CSR form by target. `indptr` is in memory, and the edges are read from disk in blocks."""

    indptr: np.ndarray
    _source: _Column
    _value: _Column

    @property
    def nodes(self) -> int:
        return len(self.indptr) - 1

    @property
    def edges(self) -> int:
        return int(self.indptr[-1])

    def blocks(self, *, values: bool) -> Iterator[Block]:
        for start, stop in _spans(self.indptr):
            yield self.block(start, stop, values=values)

    def block(self, start: int, stop: int, *, values: bool) -> Block:
        first, last = int(self.indptr[start]), int(self.indptr[stop])
        value = self._value.read((first, last if values else first))
        return Block(start, stop, self.indptr[start : stop + 1] - first, self._source.read((first, last)), value)


class EdgeSorter:
    """An external, stable sort by target: a node's in-edges keep the order in which they were added.

    Each chunk is written as a run, grouped into ranges of targets. `finish` then takes a few ranges at a time
    from every run.
    """

    def __init__(self, scratch: Path, sources: int, targets: int) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        self._sources, self._targets = sources, targets
        self._shift = max(0, targets.bit_length() - _BUCKET_BITS)
        self._buckets = (targets >> self._shift) + 1
        self._record = edge_record(max(sources, targets))
        self._file = _Column(self._folder / "runs", self._record)
        self._runs: list[np.ndarray] = []

    def add(self, source: np.ndarray, target: np.ndarray, value: np.ndarray) -> None:
        bounds, run = grouped(source, target, value, target >> self._shift, self._buckets, self._record)
        self._file.append(run)
        self._runs.append(bounds + (self._runs[-1][-1] if self._runs else 0))

    def finish(
        self, repeats: Literal["keep", "first", "sum"], on_merge: Callable[[np.ndarray, np.ndarray], None] | None = None
    ) -> Adjacency:
        """Merge the runs into an `Adjacency`.

        `repeats` says whether parallel edges are all kept, or merged into one with the first value or the sum.
        `on_merge` is called with the values of the edges that stay, and those of the repeats that merged with them.
        """
        sources = _Column(self._folder / "source", self._record["source"])
        values = _Column(self._folder / "value", self._record["value"])
        indptr = np.zeros(self._targets + 1, np.int64)
        last_seen = np.full(0 if repeats == "keep" else self._sources, -1, np.int64)
        sizes = sum((np.diff(run) for run in self._runs), np.zeros(self._buckets, np.int64))
        for first, last in _spans(offsets(sizes)) if self._runs else ():
            start, stop = (min(bucket << self._shift, self._targets) for bucket in (first, last))
            edges = self._file.read(*((int(run[first]), int(run[last])) for run in self._runs))
            bounds = np.zeros(stop - start + 2, np.int64)
            source, value = np.empty(len(edges), sources.dtype), np.empty(len(edges), values.dtype)
            _sort_by_target(edges, start, bounds, source, value)
            bounds = bounds[:-1]
            if repeats != "keep":
                merged = np.empty((2, len(edges) if on_merge else 0), np.int64)
                _merge_repeats(bounds, source, value, last_seen, indptr[start], repeats == "sum", merged)
                if on_merge and (count := len(edges) - bounds[-1]):
                    on_merge(merged[0, :count], merged[1, :count])
            sources.append(source[: bounds[-1]])
            values.append(value[: bounds[-1]])
            indptr[start : stop + 1] = indptr[start] + bounds
        self._file.path.unlink()
        return Adjacency(indptr, sources, values)


def edge_record(nodes: int) -> np.dtype:
    return np.dtype([("source", id_dtype(nodes)), ("target", id_dtype(nodes)), ("value", np.int64)])


def grouped(
    source: np.ndarray, target: np.ndarray, value: np.ndarray, group: np.ndarray, groups: int, record: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    """Return where each group starts, and the edges as records in the stable order of their groups."""
    arrays = zip((source, target, value, group), (record[0], record[1], record[2], np.dtype(np.uint16)), strict=True)
    source, target, value, group = (read_only(np.asarray(array, dtype)) for array, dtype in arrays)
    bounds, edges = np.zeros(groups + 2, np.int64), np.empty(len(source), record)
    _sort_by_group(source, target, value, group, bounds, edges)
    return bounds[:-1], edges


def both_ways(source: np.ndarray, target: np.ndarray, value: np.ndarray) -> list[np.ndarray]:
    """Return the edges with each one followed by its reverse."""
    return [np.stack(pair, axis=1).ravel() for pair in ((source, target), (target, source), (value, value))]


def _spans(indptr: np.ndarray) -> Iterator[tuple[int, int]]:
    """Cut rows into spans of about one chunk of edges. A longer row is a span of its own."""
    start, rows = 0, len(indptr) - 1
    while start < rows:
        fitting = int(np.searchsorted(indptr, indptr[start] + chunks.CHUNK_EDGES, side="right")) - 1
        stop = min(max(fitting, start + 1), rows)
        yield start, stop
        start = stop


@kernel
def _sort_by_group(
    source: np.ndarray, target: np.ndarray, value: np.ndarray, group: np.ndarray, bounds: np.ndarray, out: np.ndarray
) -> None:
    for edge in range(len(group)):
        bounds[group[edge] + 2] += 1
    for index in range(2, len(bounds)):
        bounds[index] += bounds[index - 1]
    for edge in range(len(group)):
        record = out[bounds[group[edge] + 1]]
        bounds[group[edge] + 1] += 1
        record["source"], record["target"], record["value"] = source[edge], target[edge], value[edge]


@kernel
def _sort_by_target(edges: np.ndarray, low: int, bounds: np.ndarray, source: np.ndarray, value: np.ndarray) -> None:
    for edge in edges:
        bounds[edge["target"] - low + 2] += 1
    for index in range(2, len(bounds)):
        bounds[index] += bounds[index - 1]
    for edge in edges:
        cursor = edge["target"] - low + 1
        source[bounds[cursor]], value[bounds[cursor]] = edge["source"], edge["value"]
        bounds[cursor] += 1


@kernel
def _merge_repeats(
    indptr: np.ndarray,
    source: np.ndarray,
    value: np.ndarray,
    last_seen: np.ndarray,
    base: int,
    add: bool,
    merged: np.ndarray,
) -> None:
    """Merge parallel edges in place. `last_seen` has where, in the whole file, each source was last written.

    Unless `merged` is empty, it gets a column for each repeat: the value of the edge that stays, and the repeat's.
    """
    kept, begin = 0, 0
    for row in range(len(indptr) - 1):
        row_start, end = base + kept, indptr[row + 1]
        for edge in range(begin, end):
            prefetch(last_seen, source[min(edge + AHEAD, len(source) - 1)])
            seen = last_seen[source[edge]]
            if seen < row_start:
                last_seen[source[edge]] = base + kept
                source[kept], value[kept] = source[edge], value[edge]
                kept += 1
            elif add:
                value[seen - base] += value[edge]
            elif merged.shape[1]:
                merged[0, edge - kept], merged[1, edge - kept] = value[seen - base], value[edge]
        indptr[row + 1], begin = kept, end
