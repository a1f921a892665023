"""Writes a store's arrays, once every node has its partition.

A partition keeps its nodes in input order, so each of its files is written by appending alone.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from raygnn.graph import manifest
from raygnn.graph.adjacency import Adjacency
from raygnn.graph.chunks import Labels, NodeSet
from raygnn.graph.compiled import group_by, id_dtype, kernel, offsets
from raygnn.graph.features import encode
from raygnn.graph.lookahead import look_up
from raygnn.storage.npy import NpyAppender


def number_nodes(part: np.ndarray, partitions: int) -> tuple[np.ndarray, list[int]]:
    """Return each node's global id; and the first one of each partition, with the node count after them."""
    global_id, first = np.empty(len(part), id_dtype(len(part))), np.zeros(partitions + 2, np.int64)
    _number(part, first, global_id)
    return global_id, first[:-1].tolist()


class EdgeFiles:
    """One partition's edges of one type, which are appended target after target."""

    def __init__(
        self, store: Path, partition: int, edge_type: int, ids: np.dtype, source_offsets: list[int], same_type: bool
    ) -> None:
        self._indptr, self._degree, self._source, self._edge_id = (
            NpyAppender(store / manifest.edge_file(partition, edge_type, array), ids if array == "source" else np.int64)
            for array in ("indptr", "degree", "source", "edge_id")
        )
        self._indptr.append(np.zeros(1))
        (self._first, self._last), self._same_type = source_offsets[partition : partition + 2], same_type
        self.cut = 0

    @property
    def count(self) -> int:
        return self._source.rows

    def append(self, degree: np.ndarray, source: np.ndarray, edge_id: np.ndarray) -> None:
        """`source` holds global ids."""
        indptr, loops = offsets(degree), np.zeros(len(degree), np.int64)
        if self._same_type:
            _count_loops(self._first + self._degree.rows, indptr, source, loops)
        self.cut += int(np.count_nonzero((source < self._first) | (source >= self._last)))
        self._indptr.append(indptr[1:] + self.count)
        self._degree.append(degree - loops)
        self._source.append(source)
        self._edge_id.append(edge_id)


class StoreWriter:
    def __init__(self, folder: Path, parts: list[np.ndarray], partitions: int) -> None:
        self._folder, self._parts, self._partitions = folder, parts, partitions
        self._global_ids, self._offsets = zip(*(number_nodes(part, partitions) for part in parts), strict=True)

    def write_nodes(self, node_type: int, nodes: NodeSet, features: manifest.Features) -> manifest.NodeType:
        self._save(manifest.global_id_file(node_type), self._global_ids[node_type])
        if nodes.ids is not None:
            table = pa.table({"id": nodes.ids})
            path = self._folder / manifest.user_id_file(node_type)
            with pa.ipc.new_file(str(path), table.schema) as file:
                file.write_table(table)
        members = group_by(self._parts[node_type], self._partitions)
        for partition, input_id in enumerate(members):
            self._save(manifest.node_file(partition, node_type, "input_id"), input_id)
        if features.layout == "dense":
            self._write_dense(node_type, nodes, features)
        else:
            self._write_sparse(node_type, nodes)
        return manifest.NodeType(nodes.name, self._offsets[node_type], features, nodes.ids is not None)

    def write_edges(
        self, edge_type: int, adjacency: Adjacency, source_type: int, target_type: int
    ) -> tuple[list[int], int]:
        """Return the number of edges in each partition, and the number that come from another."""
        global_id, first = self._global_ids[source_type], self._offsets[source_type]
        files = [
            EdgeFiles(self._folder, partition, edge_type, global_id.dtype, first, source_type == target_type)
            for partition in range(self._partitions)
        ]
        for block in adjacency.blocks(values=True):
            degree, renamed = block.degree, look_up(global_id, block.source)
            for partition, rows in self._rows_by_partition(target_type, block.start, block.stop):
                source, edge_id = (np.empty(degree[rows].sum(), dtype) for dtype in (global_id.dtype, np.int64))
                _pick_rows(rows, block.indptr, renamed, block.value, source, edge_id)
                files[partition].append(degree[rows], source, edge_id)
        return [each.count for each in files], sum(each.cut for each in files)

    def write_targets(self, node_type: int, labels: Labels, splits: np.ndarray) -> manifest.Targets:
        sizes = {}
        for split, rows in zip(manifest.SPLITS, group_by(splits, len(manifest.SPLITS)), strict=True):
            self._save(manifest.target_file(split, "node"), self._global_ids[node_type][rows])
            self._save(manifest.target_file(split, "y"), labels.y[rows].astype(np.int32))
            sizes[split] = np.bincount(self._parts[node_type][rows], minlength=self._partitions).tolist()
        return manifest.Targets(node_type, labels.classes, sizes)

    def _write_dense(self, node_type: int, nodes: NodeSet, features: manifest.Features) -> None:
        files = self._node_appenders(node_type, "x", np.dtype(features.array_dtype), (nodes.width,))
        done = 0
        for chunk in nodes.features():
            dense = encode(chunk, features.dtype)
            for partition, rows in self._rows_by_partition(node_type, done, done + len(dense)):
                files[partition].append(dense[rows])
            done += len(dense)

    def _write_sparse(self, node_type: int, nodes: NodeSet) -> None:
        indptr = self._node_appenders(node_type, "x_indptr", np.dtype(np.int64))
        columns = self._node_appenders(node_type, "x_column", np.dtype(np.int32))
        values = self._node_appenders(node_type, "x_value", np.dtype(np.float32))
        for appender in indptr:
            appender.append(np.zeros(1))
        done = 0
        for chunk in nodes.features():
            sparse = csr_array(chunk)
            sparse.sum_duplicates()
            for partition, rows in self._rows_by_partition(node_type, done, done + sparse.shape[0]):
                picked = sparse[rows]
                indptr[partition].append(picked.indptr[1:].astype(np.int64) + values[partition].rows)
                columns[partition].append(picked.indices)
                values[partition].append(picked.data)
            done += sparse.shape[0]

    def _rows_by_partition(self, node_type: int, start: int, stop: int) -> list[tuple[int, np.ndarray]]:
        groups = group_by(self._parts[node_type][start:stop], self._partitions)
        return [(partition, rows) for partition, rows in enumerate(groups) if len(rows)]

    def _node_appenders(
        self, node_type: int, array: str, dtype: np.dtype, row_shape: tuple[int, ...] = ()
    ) -> list[NpyAppender]:
        names = [manifest.node_file(partition, node_type, array) for partition in range(self._partitions)]
        return [NpyAppender(self._folder / name, dtype, row_shape) for name in names]

    def _save(self, name: str, array: np.ndarray) -> None:
        NpyAppender(self._folder / name, array.dtype).append(array)


@kernel
def _number(part: np.ndarray, first: np.ndarray, global_id: np.ndarray) -> None:
    for node in range(len(part)):
        first[part[node] + 2] += 1
    for partition in range(2, len(first)):
        first[partition] += first[partition - 1]
    for node in range(len(part)):
        global_id[node] = first[part[node] + 1]
        first[part[node] + 1] += 1


@kernel
def _count_loops(first: int, indptr: np.ndarray, source: np.ndarray, loops: np.ndarray) -> None:
    for row in range(len(loops)):
        count = 0
        for edge in range(indptr[row], indptr[row + 1]):
            count += source[edge] == first + row
        loops[row] = count


@kernel
def _pick_rows(
    rows: np.ndarray,
    indptr: np.ndarray,
    source: np.ndarray,
    edge_id: np.ndarray,
    source_out: np.ndarray,
    edge_id_out: np.ndarray,
) -> None:
    filled = 0
    for row in rows:
        for edge in range(indptr[row], indptr[row + 1]):
            source_out[filled], edge_id_out[filled] = source[edge], edge_id[edge]
            filled += 1
