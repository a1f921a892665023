"""One partition's arrays, and the questions that can be asked of them. Nodes are named by global id."""

from dataclasses import dataclass

import numpy as np

from raygnn.graph.compiled import mixed, ranges
from raygnn.graph.format.manifest import Manifest, edge_file, node_file
from raygnn.graph.format.pairs import PairCoding
from raygnn.sampling import constrained, kernels
from raygnn.sampling.rows import copy_rows, stored
from raygnn.sampling.samplers.base import EdgeQuery
from raygnn.storage.local_copy import LocalArrays
from raygnn.storage.npy import in_windows, take_in_windows


@dataclass(frozen=True)
class SampledNeighbors:
    """Sampled in-neighbours of some nodes, node after node."""

    degree: np.ndarray
    input_id: np.ndarray
    source: np.ndarray
    taken: np.ndarray | None = None
    """For each node, where its degree and the fan-out do not tell."""
    attr: np.ndarray | None = None
    weight: np.ndarray | None = None
    time: np.ndarray | None = None

    def sizes(self, fan_out: int) -> np.ndarray:
        return kernels.sample_sizes(self.degree, fan_out) if self.taken is None else self.taken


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

    def draw(self, nodes: np.ndarray, edge_type: int, fan_out: int, key: int) -> SampledNeighbors:
        starts, degree, input_id = self._look_up(nodes, edge_type)
        source = kernels.draw(self._edge_array(edge_type, "source"), starts, degree, input_id, fan_out, key)
        return SampledNeighbors(degree, input_id, source)

    def choose(
        self,
        nodes: np.ndarray,
        edge_type: int,
        fan_out: int,
        key: int,
        query: EdgeQuery,
        before: np.ndarray | None = None,
    ) -> SampledNeighbors:
        """As `draw`, among edges that are not hidden and are earlier than each node's `before`, with their columns."""
        columns = self._manifest.edge_types[edge_type].columns
        starts, degree, input_id = self._look_up(nodes, edge_type)
        rows, streams = self._visible(nodes, edge_type, starts, degree, query, before), input_id
        if before is not None:  # Later edges may change ids, and must not change this sample.
            streams = mixed(before.view(np.int64), rows.sizes)
            if columns.time and degree.any():
                latest = self._edge_array(edge_type, "time")[np.maximum(starts + rows.sizes - 1, 0)]
                streams = mixed(streams, latest.view(np.int64))
        weight = self._edge_array(edge_type, "weight") if columns.weight else np.empty(0, np.float32)
        degree, taken, picks, weight = query.sampler.choose(rows, weight, streams, fan_out, key)
        attr = self._edge_array(edge_type, "edge_attr")[picks] if columns.width else None
        time = self._edge_array(edge_type, "time")[picks] if columns.time and query.returns_times else None
        return SampledNeighbors(
            degree, input_id, rows.source[picks], taken, attr, weight if columns.weight else None, time
        )

    def degrees(
        self, nodes: np.ndarray, edge_type: int, query: EdgeQuery | None = None, before: np.ndarray | None = None
    ) -> np.ndarray:
        """In-degrees without self loops: in the whole graph, or among the edges that `choose` could take."""
        node_type = self._manifest.edge_types[edge_type].target_type
        plain = self._edge_array(edge_type, "degree")[self._rows(nodes, node_type)]
        if query is None:
            return plain.astype(np.float32)
        starts, degree, _ = self._look_up(nodes, edge_type)
        return constrained.count_plain(
            self._visible(nodes, edge_type, starts, degree, query, before), nodes, plain < degree
        )

    def weighted_degrees(
        self, nodes: np.ndarray, edge_type: int, query: EdgeQuery, before: np.ndarray | None = None
    ) -> np.ndarray:
        """As `degrees`, with each edge counted by its weight. A second column has the weight of the self loop."""
        starts, degree, _ = self._look_up(nodes, edge_type)
        rows = self._visible(nodes, edge_type, starts, degree, query, before)
        return constrained.sum_weights(rows, nodes, self._edge_array(edge_type, "weight"))

    def input_ids(self, nodes: np.ndarray, node_type: int) -> np.ndarray:
        return self._node_array(node_type, "input_id")[self._rows(nodes, node_type)]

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

    def _look_up(self, nodes: np.ndarray, edge_type: int) -> np.ndarray:
        node_type = self._manifest.edge_types[edge_type].target_type
        indptr, input_ids = self._edge_array(edge_type, "indptr"), self._node_array(node_type, "input_id")
        return kernels.look_up(indptr, input_ids, nodes, self._manifest.node_types[node_type].offsets[self._index])

    def _visible(
        self,
        nodes: np.ndarray,
        edge_type: int,
        starts: np.ndarray,
        degree: np.ndarray,
        query: EdgeQuery,
        before: np.ndarray | None,
    ) -> constrained.Rows:
        if before is not None and self._manifest.edge_types[edge_type].columns.time:
            degree = constrained.count_earlier(self._edge_array(edge_type, "time"), starts, degree, before)
        sources = self._manifest.node_types[self._manifest.edge_types[edge_type].source_type].count
        spans = PairCoding(1, sources).spans(query.hidden, nodes, 0)
        return constrained.Rows(self._edge_array(edge_type, "source"), starts, degree, query.hidden % sources, spans)

    def _rows(self, nodes: np.ndarray, node_type: int) -> np.ndarray:
        return nodes.astype(np.int64) - self._manifest.node_types[node_type].offsets[self._index]

    def _node_array(self, node_type: int, array: str) -> np.ndarray:
        return self._arrays[node_file(self._index, node_type, array)]

    def _edge_array(self, edge_type: int, array: str) -> np.ndarray:
        return self._arrays[edge_file(self._index, edge_type, array)]
