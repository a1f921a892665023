"""`Overlay`: a stored graph with some more nodes and edges, which samples as a store of them all would.

The new nodes follow the stored ones, as rows at the end of their tables would, in one more partition. A patch in memory
has all the in-edges of each node that gains any.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from scipy.sparse import csr_array

from raygnn.graph.build.features import encode
from raygnn.graph.compiled import offsets, read_only
from raygnn.graph.dataflow.adjacency import merge_parallel
from raygnn.graph.dataflow.shuffle import Columns
from raygnn.graph.format.chunks import FeatureChunk
from raygnn.graph.format.manifest import Manifest, edge_file, node_file
from raygnn.graph.format.schema import Features
from raygnn.sampling.partition import Partition
from raygnn.sampling.source_ids import SourceIds
from raygnn.sampling.view import GraphView
from raygnn.storage.local_copy import LocalArrays

_Answer = TypeVar("_Answer")
_OF_EDGES = Partition.draw, Partition.choose, Partition.degrees, Partition.weighted_degrees


@dataclass(frozen=True)
class AddedEdges:
    """Edges to add to one stored type."""

    columns: Columns
    """`source` and `target` as global ids, and the other arrays that the type has in the store."""
    merges: bool
    summed: Sequence[str]
    """As in `EdgeRuns`."""


class Overlay(GraphView):
    def __init__(
        self, base: GraphView, source_ids: SourceIds, x: Mapping[int, FeatureChunk], edges: Mapping[int, AddedEdges]
    ) -> None:
        """`base` has all partitions. `x` has the features of each type's new nodes, and `edges` is by edge type."""
        vars(self).update(vars(base))
        stored, last = base.manifest, base.manifest.partitions
        added = [x[at].shape[0] if at in x else 0 for at in range(len(stored.node_types))]
        new = [np.arange(kind.count, kind.count + more) for kind, more in zip(stored.node_types, added, strict=True)]
        self._patched, nodes, patch = [], dict[str, np.ndarray](), dict[str, np.ndarray]()
        for at, kind in enumerate(stored.node_types):
            targets = (
                each.columns["target"] for index, each in edges.items() if stored.edge_types[index].target_type == at
            )
            self._patched.append(own := np.unique(np.concatenate([new[at], *targets])))
            known = base.start_values(own[own < kind.count], at, np.int64, Partition.input_ids, at)()
            dtype = base.local[0].input_ids(own[:0], at).dtype
            patch[node_file(last, at, "input_id")] = np.concatenate([known, new[at]]).astype(dtype)
            arrays = {"input_id": new[at].astype(dtype)} | (_feature_arrays(x[at], kind.features) if at in x else {})
            nodes |= {node_file(last, at, name): values for name, values in arrays.items()}
        counts = []
        for index, edge_type in enumerate(stored.edge_types):
            arrays, gained = _in_edges(base, index, self._patched[edge_type.target_type], edges.get(index))
            patch |= {edge_file(last, index, name): values for name, values in arrays.items()}
            counts.append(gained)
        times = [
            *stored.time_range,
            *(x for each in edges.values() for x in each.columns.get("time", ()) if np.isfinite(x)),
        ]
        self.manifest = replace(
            stored,
            node_types=[
                replace(x, offsets=[*x.offsets, x.count + more])
                for x, more in zip(stored.node_types, added, strict=True)
            ],
            edge_types=[
                replace(x, counts=[*x.counts, more]) for x, more in zip(stored.edge_types, counts, strict=True)
            ],
            files=dict.fromkeys([*nodes, *patch], 0),
            time_range=[min(times), max(times)] if times else [],
        )
        ids = _WithNewIds(source_ids, new)
        self.row_types = self.manifest.node_types
        self.local = self._with_edges = {**base.local, last: Partition(self.manifest, last, _in_memory(nodes), ids)}
        self._patch = _Patch(self.manifest, _in_memory(patch), ids, self._patched)

    def ask(
        self,
        nodes: np.ndarray,
        node_type: int,
        method: Callable[..., _Answer],
        *args: Any,
        each: np.ndarray | None = None,
    ) -> Iterator[tuple[np.ndarray, _Answer]]:
        is_patched = np.isin(nodes, self._patched[node_type]) & (method in _OF_EDGES)
        own, rest = np.flatnonzero(is_patched), np.flatnonzero(~is_patched)
        for places, answer in super().ask(
            nodes[rest], node_type, method, *args, each=None if each is None else each[rest]
        ):
            yield rest[places], answer
        if len(own):
            yield own, method(self._patch, nodes[own], *args, *(() if each is None else (each[own],)))


class _Patch(Partition):
    """A partition whose nodes are not a range of global ids."""

    def __init__(self, manifest: Manifest, arrays: LocalArrays, ids: SourceIds, nodes: Sequence[np.ndarray]) -> None:
        super().__init__(manifest, manifest.partitions - 1, arrays, ids)
        self._nodes = nodes

    def _rows(self, nodes: np.ndarray, node_type: int) -> np.ndarray:
        return np.searchsorted(self._nodes[node_type], nodes)

    def _look_up(self, nodes: np.ndarray, edge_type: int) -> np.ndarray:
        node_type = self._manifest.edge_types[edge_type].target_type
        first = self._manifest.node_types[node_type].offsets[self._index]
        return super()._look_up((first + self._rows(nodes, node_type)).astype(nodes.dtype), edge_type)


@dataclass(frozen=True)
class _InMemory(LocalArrays):
    arrays: Mapping[str, np.ndarray]

    def map(self, name: str) -> np.ndarray:
        return read_only(self.arrays[name])


def _in_memory(arrays: Mapping[str, np.ndarray]) -> LocalArrays:
    return _InMemory(dict.fromkeys(arrays), arrays)  # type: ignore[arg-type]


class _WithNewIds(SourceIds):
    def __init__(self, stored: SourceIds, new: Sequence[np.ndarray]) -> None:
        self._stored, self._new = stored, new

    def table(self, node_type: int) -> np.ndarray:
        return read_only(np.concatenate([self._stored.table(node_type), self._new[node_type].astype(np.uint32)]))


def _feature_arrays(x: FeatureChunk, features: Features) -> dict[str, np.ndarray]:
    if features.layout == "dense":
        return {"x": np.ascontiguousarray(encode(x, features.dtype))}
    (sparse := csr_array(x)).sum_duplicates()
    indptr, column = sparse.indptr.astype(np.int64), sparse.indices.astype(np.int32)
    return {"x_indptr": indptr, "x_column": column, "x_value": sparse.data.astype(np.float32)}


def _in_edges(base: GraphView, edge_type: int, targets: np.ndarray, new: AddedEdges | None) -> tuple[Columns, int]:
    """Return the arrays of one type's edges into `targets`, in a store's order, and how many edges it has gained."""
    kind = base.manifest.edge_types[edge_type]
    known = targets[targets < base.manifest.node_types[kind.target_type].count]
    parts, rows = [], []
    for owner, places in (base.by_owner(known, kind.target_type) or {0: np.empty(0, np.int64)}).items():
        degree, columns = base.local[owner].in_edges(known[places], edge_type)
        parts.append(columns)
        rows.append(np.repeat(places, degree))
    stored = sum(map(len, rows))
    if new is not None:
        parts.append({name: new.columns[name].astype(values.dtype) for name, values in parts[0].items()})
        rows.append(np.searchsorted(targets, new.columns["target"]))
    order = np.argsort(row := np.concatenate(rows), kind="stable")
    columns = {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}
    indptr = offsets(np.bincount(row, minlength=len(targets)))
    if new is not None and new.merges:
        indptr = merge_parallel(indptr, columns, new.summed)
    row = np.repeat(np.arange(len(targets)), np.diff(indptr))
    if "time" in columns:
        order = np.lexsort((columns["time"], row))
        columns = {name: values[order] for name, values in columns.items()}
    is_plain = (columns["source"] != targets[row]) | (kind.source_type != kind.target_type)
    degree = np.bincount(row[is_plain], minlength=len(targets))
    return columns | {"indptr": indptr, "degree": degree}, len(row) - stored
