"""Writes a store's arrays, once every node has its partition.

A partition keeps its nodes in input order, so each of its files is written by appending alone.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from raygnn.graph import manifest
from raygnn.graph.adjacency import Adjacency
from raygnn.graph.chunks import NodeSet
from raygnn.graph.compiled import group_by, id_dtype, offsets, ranges
from raygnn.graph.features import encode
from raygnn.storage.npy import NpyAppender


class StoreWriter:
    def __init__(self, folder: Path, parts: list[np.ndarray], partitions: int) -> None:
        self._folder, self._parts, self._partitions = folder, parts, partitions
        self.names: list[str] = []
        self._global_ids = []
        for part in parts:
            global_id = np.empty(len(part), id_dtype(len(part)))
            global_id[np.argsort(part, kind="stable")] = np.arange(len(part), dtype=global_id.dtype)
            self._global_ids.append(global_id)

    def write_nodes(self, node_type: int, nodes: NodeSet, features: manifest.Features) -> list[int]:
        """Return the first global id of each partition, and the node count after them."""
        self._save(manifest.global_id_file(node_type), self._global_ids[node_type])
        if nodes.ids is not None:
            table = pa.table({"id": nodes.ids})
            path = self._new_file(manifest.user_id_file(node_type))
            with pa.ipc.new_file(str(path), table.schema) as file:
                file.write_table(table)
        members = group_by(self._parts[node_type], self._partitions)
        for partition, input_id in enumerate(members):
            self._save(manifest.node_file(partition, node_type, "input_id"), input_id)
        if features.layout == "dense":
            self._write_dense(node_type, nodes, features)
        else:
            self._write_sparse(node_type, nodes)
        return offsets(np.array([len(rows) for rows in members])).tolist()

    def write_edges(
        self, edge_type: int, adjacency: Adjacency, source_type: int, target_type: int
    ) -> tuple[list[int], int]:
        """Return the number of edges in each partition, and the number that come from another."""
        global_id, source_part = self._global_ids[source_type], self._parts[source_type]
        sources = self._edge_appenders(edge_type, "source", global_id.dtype)
        edge_ids = self._edge_appenders(edge_type, "edge_id", np.dtype(np.int64))
        degree = np.diff(adjacency.indptr)
        without_loops, cut = degree.copy(), 0
        for block in adjacency.blocks(values=True):
            if source_type == target_type:
                np.subtract.at(without_loops, block.source[block.source == block.target], 1)
            for partition, rows in self._rows_by_partition(target_type, block.start, block.stop):
                positions = ranges(block.indptr[rows], degree[block.start + rows])
                source = block.source[positions]
                cut += int(np.count_nonzero(source_part[source] != partition))
                sources[partition].append(global_id[source])
                edge_ids[partition].append(block.value[positions])
        for partition, rows in enumerate(group_by(self._parts[target_type], self._partitions)):
            self._save(manifest.edge_file(partition, edge_type, "indptr"), offsets(degree[rows]))
            self._save(manifest.edge_file(partition, edge_type, "degree"), without_loops[rows])
        return [appender.rows for appender in sources], cut

    def write_targets(self, node_type: int, y: np.ndarray, splits: np.ndarray) -> dict[str, list[int]]:
        """Return the number of seeds in each split and partition."""
        sizes = {}
        for split, rows in zip(manifest.SPLITS, group_by(splits, len(manifest.SPLITS)), strict=True):
            self._save(manifest.target_file(split, "node"), self._global_ids[node_type][rows])
            self._save(manifest.target_file(split, "y"), y[rows].astype(np.int32))
            sizes[split] = np.bincount(self._parts[node_type][rows], minlength=self._partitions).tolist()
        return sizes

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
        return [NpyAppender(self._new_file(name), dtype, row_shape) for name in names]

    def _edge_appenders(self, edge_type: int, array: str, dtype: np.dtype) -> list[NpyAppender]:
        names = [manifest.edge_file(partition, edge_type, array) for partition in range(self._partitions)]
        return [NpyAppender(self._new_file(name), dtype) for name in names]

    def _save(self, name: str, array: np.ndarray) -> None:
        NpyAppender(self._new_file(name), array.dtype).append(array)

    def _new_file(self, name: str) -> Path:
        self.names.append(name)
        return self._folder / name
