"""Edges that are given as arrays, read in slices and checked."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from raygnn.graph.dataflow.tasks import Block, Needs, spans
from raygnn.graph.format import chunks, times
from raygnn.graph.format.chunks import EdgeChunk, EdgeSet, NodeSet
from raygnn.graph.format.schema import EdgeColumns, EdgeName, FeatureGroup, TimeKind
from raygnn.sources.arrays.labels import Arrays, Opener
from raygnn.spec.errors import InputError


class ArrayEdges:
    """The arrays of one `edge_index`, which are validated chunk by chunk as they are read."""

    def __init__(self, name: EdgeName, arrays: Arrays, nodes: Mapping[str, NodeSet], where: str) -> None:
        self._edge_index, self._where = checked_edge_index(arrays["edge_index"], where), where
        self._count = edge_count(self._edge_index())
        self._limits = np.array([[nodes[name.source].count], [nodes[name.target].count]])
        self._time, self._weight, self._x = time, weight, x = [
            checked_column(arrays[array], self._count, array, where) if array in arrays else None
            for array in ("edge_time", "edge_weight", "edge_attr")
        ]
        groups = [] if x is None else [FeatureGroup("edge_attr", x().shape[1])]
        self._columns = EdgeColumns(time and time_kind(time()), weight is not None, groups)

    def edge_set(self, name: EdgeName, rows: np.ndarray | None, needs: Needs) -> EdgeSet:
        """Return the edges of some `rows`, or of all, as the type `name`."""
        every = range(self._count) if rows is None else rows
        blocks = [
            Block(partial(self._chunks, every[start:stop]), stop - start, needs)
            for start, stop in spans(len(every), chunks.edges_per_chunk(self._columns.width))
        ]
        return EdgeSet(name, blocks, columns=self._columns)

    def with_column(self, name: EdgeName, rows: Mapping[str, np.ndarray], needs: Needs) -> EdgeSet:
        """Return the edges of the `rows` of each relation as the one type `name`, with a relation column."""
        every = np.concatenate(list(rows.values()))
        relation = np.repeat(np.arange(len(rows), dtype=np.int16), list(map(len, rows.values())))
        blocks = [
            Block(partial(self._with_relations, every[start:stop], relation[start:stop]), stop - start, needs)
            for start, stop in spans(len(every), chunks.edges_per_chunk(self._columns.width))
        ]
        return EdgeSet(name, blocks, columns=replace(self._columns, relations=list(rows)))

    def _with_relations(self, rows: np.ndarray, relation: np.ndarray) -> Iterator[EdgeChunk]:
        return (replace(chunk, relation=relation) for chunk in self._chunks(rows))

    def _chunks(self, rows: range | np.ndarray) -> Iterator[EdgeChunk]:
        where, time, weight, x = self._where, self._time, self._weight, self._x
        if len(rows):
            at = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
            pairs = self._edge_index()[:, at]
            if pairs.min() < 0 or (pairs.max(axis=1, keepdims=True) >= self._limits).any():
                bad, end = (int(each) for each in np.argwhere(((pairs < 0) | (pairs >= self._limits)).T)[0])
                raise InputError(
                    f"{where}: edge {rows[bad]} of edge_index is {pairs[0, bad]} -> {pairs[1, bad]}, but x "
                    f"has nodes 0 to {self._limits[end, 0] - 1}. Remove the edge, or give its node a row in x"
                )
            with np.errstate(over="ignore"):
                yield EdgeChunk(
                    pairs[0],
                    pairs[1],
                    time and checked_finite(as_stored(time()[at], self._columns.time), "edge_time", rows, where),
                    weight and checked_finite(weight()[at].astype(np.float32), "edge_weight", rows, where, least=0),
                    x and checked_finite(x()[at].astype(np.float32), "edge_attr", rows, where),
                    row=None if isinstance(rows, range) else rows,
                )


def edge_count(edge_index: np.ndarray) -> int:
    return edge_index.size // 2


def checked_edge_index(edge_index: Opener, where: str) -> Opener:
    """Validate an `edge_index`, and return it with the shape [2, edges], transposed if need be."""
    shape, dtype = edge_index().shape, edge_index().dtype
    if 0 not in shape and (len(shape) != 2 or 2 not in shape or dtype.kind not in "iu"):
        raise InputError(f"{where}: edge_index is {dtype} of shape {shape}. It must be integers of shape [2, edges]")
    return edge_index if shape[0] == 2 else lambda: edge_index().T


def checked_column(array: Opener, rows: int, name: str, where: str) -> Opener:
    """Validate an array with a row for each edge or node. Return `edge_attr` as a matrix, and others as vectors."""
    shape, dtype, is_wide = array().shape, array().dtype, name == "edge_attr"
    fits = shape in ((rows,), (rows, 1)) or (is_wide and len(shape) == 2 and shape[0] == rows and shape[1] > 0)
    if not fits or dtype.kind not in "biuf" + "M" * name.endswith("time"):
        raise InputError(
            f"{where}: {name} is {dtype} of shape {shape}. It must have numbers for each of {rows:,} rows. "
            f"Mend it, or set graph.ignore: [{name}]"
        )
    return lambda: array().reshape((rows, shape[1] if len(shape) == 2 else 1) if is_wide else rows)


def time_kind(values: np.ndarray) -> TimeKind:
    """Return the `TimeKind` that stores these times without losing digits."""
    if values.dtype.kind == "f":
        return "number"
    parts = (values[start : start + chunks.CHUNK_EDGES] for start in range(0, len(values), chunks.CHUNK_EDGES))
    if values.dtype.kind == "M":
        return "date_ns" if any((part > part.astype("datetime64[us]")).any() for part in parts) else "date"
    with np.errstate(invalid="ignore"):
        is_exact = all((part.astype(np.float64).astype(part.dtype) == part).all() for part in parts)
    return "integer" if is_exact else "int64"


def as_stored(values: np.ndarray, kind: TimeKind | None) -> np.ndarray:
    """Convert times to the store's float64 encoding."""
    if kind == "date_ns":
        return np.where(np.isnat(values), np.nan, times.encode(values.astype("datetime64[ns]").astype(np.int64)))
    if kind == "date":
        return np.asarray((values - np.datetime64(0, "s")) / np.timedelta64(1, "s"))
    return times.encode(values) if kind == "int64" else values.astype(np.float64)


def checked_finite(
    values: np.ndarray, name: str, rows: range | np.ndarray, where: str, least: float = -np.inf
) -> np.ndarray:
    if (bad := np.argwhere(~(np.isfinite(values) & (values >= least)))).size:
        raise InputError(
            f"{where}: {name} is {values[tuple(bad[0])]} in row {rows[bad[0][0]]}. It must be a finite number"
            + " from 0 up" * (least == 0)
            + f". Mend it, or set graph.ignore: [{name}]"
        )
    return values
