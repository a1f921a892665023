"""One partition's arrays, and the questions that can be asked of them. Nodes are named by global id."""

from dataclasses import dataclass

import numpy as np

from raygnn.graph.compiled import ranges
from raygnn.graph.manifest import Manifest, edge_file, node_file
from raygnn.sampling import kernels
from raygnn.sampling.rows import copy_rows, stored
from raygnn.storage.local_copy import LocalArrays
from raygnn.storage.npy import in_windows, take_in_windows


@dataclass(frozen=True)
class Drawn:
    """Sampled in-neighbours of some nodes, node after node."""

    degree: np.ndarray
    input_id: np.ndarray
    source: np.ndarray


@dataclass(frozen=True)
class SparseRows:
    lengths: np.ndarray
    column: np.ndarray
    value: np.ndarray


class Partition:
    def __init__(self, manifest: Manifest, index: int, arrays: LocalArrays, features_on_disk: bool = False) -> None:
        """`arrays` may leave out the features."""
        self._features_on_disk = features_on_disk
        self._manifest, self._index = manifest, index
        self._arrays = {name: arrays.map(name) for name in manifest.partition_files(index) if name in arrays.places}

    def draw(self, nodes: np.ndarray, edge_type: int, fan_out: int, key: int) -> Drawn:
        node_type = self._manifest.edge_types[edge_type].target_type
        indptr, input_ids = self._edge_array(edge_type, "indptr"), self._node_array(node_type, "input_id")
        first = self._manifest.node_types[node_type].offsets[self._index]
        starts, degree, input_id = kernels.look_up(indptr, input_ids, nodes, first)
        source = kernels.draw(self._edge_array(edge_type, "source"), starts, degree, input_id, fan_out, key)
        return Drawn(degree, input_id, source)

    def degrees(self, nodes: np.ndarray, edge_type: int) -> np.ndarray:
        """In-degrees in the whole graph, without self loops."""
        rows = self._rows(nodes, self._manifest.edge_types[edge_type].target_type)
        return self._edge_array(edge_type, "degree")[rows].astype(np.float32)

    def sparse_rows(self, nodes: np.ndarray, node_type: int) -> SparseRows:
        rows, indptr = self._rows(nodes, node_type), self._node_array(node_type, "x_indptr")
        lengths = indptr[rows + 1] - indptr[rows]
        positions = ranges(indptr[rows], lengths)
        take = take_in_windows if self._features_on_disk else np.take
        column, value = (take(self._node_array(node_type, name), positions) for name in ("x_column", "x_value"))
        return SparseRows(lengths.astype(np.int32), column, value)

    def dense_rows(self, nodes: np.ndarray, node_type: int) -> np.ndarray:
        """As they are stored."""
        x = stored(self._node_array(node_type, "x"))
        out = np.empty((len(nodes), x.shape[1]), x.dtype)
        self.copy_dense_rows(nodes, node_type, out, np.arange(len(nodes)))
        return out

    def copy_dense_rows(self, nodes: np.ndarray, node_type: int, out: np.ndarray, out_rows: np.ndarray) -> None:
        x, rows = stored(self._node_array(node_type, "x")), self._rows(nodes, node_type)
        for group in in_windows(x, rows) if self._features_on_disk else [slice(None)]:
            copy_rows(x, rows[group], out, out_rows[group], self._manifest.node_types[node_type].features.dtype)

    def _rows(self, nodes: np.ndarray, node_type: int) -> np.ndarray:
        return nodes.astype(np.int64) - self._manifest.node_types[node_type].offsets[self._index]

    def _node_array(self, node_type: int, array: str) -> np.ndarray:
        return self._arrays[node_file(self._index, node_type, array)]

    def _edge_array(self, edge_type: int, array: str) -> np.ndarray:
        return self._arrays[edge_file(self._index, edge_type, array)]
