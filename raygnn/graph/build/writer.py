"""Write a store's arrays, once every node is assigned to a partition.

A partition keeps its nodes in input order, so each of its files can be written by appending.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from raygnn.graph.build.edges import COLUMN_FILES, EdgeForm, RecordSpool
from raygnn.graph.build.features import encode
from raygnn.graph.build.targets.rows import TargetRows
from raygnn.graph.build.targets.splits import TEST, VAL
from raygnn.graph.compiled import group_by, id_dtype, kernel, offsets
from raygnn.graph.format import manifest
from raygnn.graph.format.chunks import NodeSet
from raygnn.graph.format.pairs import PairCoding
from raygnn.graph.format.schema import Features
from raygnn.graph.partition.adjacency import Adjacency
from raygnn.graph.prefetch import look_up
from raygnn.storage.npy import NpyAppender


def number_nodes(part: np.ndarray, partitions: int) -> tuple[np.ndarray, list[int]]:
    """Return the nodes' global ids and their `NodeType.offsets`, given each node's partition."""
    global_id, first = np.empty(len(part), id_dtype(len(part))), np.zeros(partitions + 2, np.int64)
    _number(part, first, global_id)
    return global_id, first[:-1].tolist()


class EdgeFiles:
    """Writes one partition's edges of one type in CSR form, in the order of their targets."""

    def __init__(
        self, store: Path, partition: int, edge_type: int, form: EdgeForm, source_offsets: list[int], spool: RecordSpool
    ) -> None:
        def appender(array: str, dtype: np.dtype | type, row_shape: tuple[int, ...] = ()) -> NpyAppender:
            return NpyAppender(store / manifest.edge_file(partition, edge_type, array), dtype, row_shape)

        self._indptr, self._degree, self._edge_id = (
            appender(name, np.int64) for name in ("indptr", "degree", "edge_id")
        )
        self._source, self._spool, record = appender("source", id_dtype(source_offsets[-1])), spool, form.record
        self._columns = {
            name: appender(file, record[name].base, record[name].shape)
            for name, file in COLUMN_FILES.items()
            if record is not None and name in (record.names or ())
        }
        self._indptr.append(np.zeros(1))
        self._first, self._last = source_offsets[partition : partition + 2]
        self._same_type = form.source_type == form.target_type
        self.cut = 0

    @property
    def count(self) -> int:
        return self._source.rows

    def append(self, degree: np.ndarray, source: np.ndarray, values: np.ndarray) -> None:
        """Append the in-edges of the next `len(degree)` targets. Edges with times are sorted by time within a target.

        `source` holds global ids, and `values` are what `RecordSpool.put` returned.
        """
        edge_id = records = self._spool.take(values)
        if "time" in self._columns:
            order = np.lexsort((records["time"], np.repeat(np.arange(len(degree)), degree)))
            source, records = source[order], records[order]
        for name, file in self._columns.items():
            file.append(records[name])
            edge_id = records["edge_id"]
        indptr, loops = offsets(degree), np.zeros(len(degree), np.int64)
        if self._same_type:
            _count_loops(self._first + self._degree.rows, indptr, source, loops)
        self.cut += int(np.count_nonzero((source < self._first) | (source >= self._last)))
        self._indptr.append(indptr[1:] + self.count)
        self._degree.append(degree - loops)
        self._source.append(source)
        self._edge_id.append(edge_id)


class StoreWriter:
    """Writes the node, edge and seed arrays of a store. `parts` has each node's partition, by node type."""

    def __init__(self, folder: Path, parts: list[np.ndarray], partitions: int) -> None:
        self._folder, self._parts, self._partitions = folder, parts, partitions
        self._global_ids, self._offsets = zip(*(number_nodes(part, partitions) for part in parts), strict=True)

    def write_nodes(self, node_type: int, nodes: NodeSet, features: Features) -> manifest.NodeType:
        self._save(manifest.global_id_file(node_type), self._global_ids[node_type])
        if nodes.ids is not None:
            table = pa.table({"id": nodes.ids})
            path = self._folder / manifest.user_id_file(node_type)
            with pa.ipc.new_file(str(path), table.schema) as file:
                file.write_table(table)
        members = group_by(self._parts[node_type], self._partitions)
        for partition, input_id in enumerate(members):
            self._save(manifest.node_file(partition, node_type, "input_id"), input_id)
        if features.layout == "sparse":
            self._write_sparse(node_type, nodes)
        elif features.width:
            self._write_dense(node_type, nodes, features)
        return manifest.NodeType(nodes.name, self._offsets[node_type], features, nodes.ids is not None)

    def write_edges(
        self, edge_type: int, form: EdgeForm, adjacency: Adjacency, spool: RecordSpool
    ) -> manifest.EdgeType:
        global_id, first = self._global_ids[form.source_type], self._offsets[form.source_type]
        files = [EdgeFiles(self._folder, part, edge_type, form, first, spool) for part in range(self._partitions)]
        for block in adjacency.blocks(values=True):
            degree, renamed = block.degree, look_up(global_id, block.source)
            for partition, rows in self._rows_by_partition(form.target_type, block.start, block.stop):
                source, edge_id = (np.empty(degree[rows].sum(), dtype) for dtype in (global_id.dtype, np.int64))
                _pick_rows(rows, block.indptr, renamed, block.value, source, edge_id)
                files[partition].append(degree[rows], source, edge_id)
        return form.counted([each.count for each in files], sum(each.cut for each in files))

    def write_targets(self, rows: TargetRows) -> manifest.Targets:
        """Write each split's seeds and labels, with nodes as global ids."""
        targets, arrays, counts = rows.targets, dict(rows.arrays), {}
        part = self._parts[targets.node_type][arrays["node"]]
        arrays["node"] = self._global_ids[targets.node_type][arrays["node"]]
        if targets.edges is not None:
            arrays["target"] = self._global_ids[targets.edges.target_type][arrays["target"]]
        row = np.argsort(np.argsort(arrays.pop("row"))) if "row" in arrays else np.arange(len(part))
        for split, members in zip(manifest.SPLITS, group_by(rows.split, len(manifest.SPLITS)), strict=True):
            self._save(manifest.target_file(split, "row"), row[members].astype(id_dtype(len(part))))
            for name, values in arrays.items():
                self._save(manifest.target_file(split, name), values[members])
            counts[split] = np.bincount(part[members], minlength=self._partitions).tolist()
        if targets.holds_out_edges:
            self._write_links(rows, arrays["node"], arrays["target"])
        return replace(targets, counts=counts)

    def _write_links(self, rows: TargetRows, source: np.ndarray, target: np.ndarray) -> None:
        """Write the known links and the hard negatives as sorted keys. A known link's lowest bit marks it held out."""
        edges, relation = rows.targets.edges, rows.arrays["relation"]
        assert edges is not None
        coding = PairCoding(len(edges.types), len(self._global_ids[edges.target_type]))
        held_out, back = np.isin(rows.split, (VAL, TEST)), np.array(edges.symmetric)[relation]
        keys = [2 * coding.key(source, target, relation) + held_out]
        keys += [(2 * coding.key(target, source, relation) + held_out)[back]]
        self._save(manifest.KNOWN_LINKS, np.unique(np.concatenate(keys)))
        if (hard := rows.hard_negatives) is not None:
            sources = self._global_ids[rows.targets.node_type][hard.source]
            self._save(manifest.HARD_NEGATIVES, np.unique(coding.key(sources, hard.target, 0)))

    def _write_dense(self, node_type: int, nodes: NodeSet, features: Features) -> None:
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
        NpyAppender(self._folder / name, array.dtype, array.shape[1:]).append(array)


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
