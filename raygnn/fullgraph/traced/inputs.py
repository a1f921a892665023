"""The inputs of a pass on one trainer."""

import numpy as np
import torch
from torch import Tensor

from raygnn.fullgraph.workspace import Workspace
from raygnn.graph.compiled import offsets
from raygnn.models.batch import Features, SparseFeatures
from raygnn.models.ops.convolution import Rows
from raygnn.sampling.neighbourhoods import Neighbourhoods
from raygnn.sampling.partition import SparseRows


class Inputs:
    """The input ids, degrees and features of the nodes that a trainer computes, read a chunk at a time."""

    def __init__(self, graph: Neighbourhoods, nodes: np.ndarray, workspace: Workspace) -> None:
        self._graph, self._nodes, self._workspace = graph, nodes, workspace
        input_id = workspace.space.zeros(len(nodes), np.int64)
        degrees = workspace.space.zeros((2, len(nodes)), np.float32)
        for span in graph.spans(len(nodes)):
            drawn = graph.draw(nodes[span], 0)
            input_id[span], degrees[:, span] = drawn.input_id, (drawn.degree, graph.degrees_with_loop(nodes[span]))
        self.input_id = torch.from_numpy(input_id)
        self._ids_and_degrees = workspace.placed(
            16 * len(nodes), lambda resident: [workspace.keep(each, resident) for each in (input_id, *degrees)]
        )
        features = graph.features
        self.row_bytes = (
            12 * features.width if features.layout == "dense" else 64 * (1 + features.entries // graph.nodes)
        )
        """The memory that reading one node's features takes."""
        self._dense: Tensor | None = None
        self._sparse: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    def rows(self, span: slice) -> Rows:
        return Rows(*(each[span].to(self._workspace.device) for each in self._ids_and_degrees))

    def features(self, span: slice) -> Features:
        device = self._workspace.device
        if self._dense is not None:
            return self._dense[span].data.to(device)
        if self._sparse is not None:
            indptr = self._sparse[0][span.start : span.stop + 1]
            arrays = [indptr - indptr[0], *(each[indptr[0] : indptr[-1]] for each in self._sparse[1:])]
        elif isinstance(rows := self._graph.rows(self._nodes[span]), SparseRows):
            arrays = [offsets(rows.lengths), rows.column, rows.value]
        else:
            return torch.from_numpy(rows).to(device)
        starts, column, value = (torch.from_numpy(each).to(device) for each in arrays)
        return SparseFeatures(starts.int(), column, value, self._graph.features.width, {})

    def copy_features(self) -> None:
        """Copy all the features from the partitions, so that later passes need not fetch them."""
        graph, nodes, workspace = self._graph, self._nodes, self._workspace
        if graph.features.layout == "dense":
            shape = len(nodes), graph.features.width
            self._dense = workspace.placed(4 * shape[0] * shape[1], lambda resident: workspace.table(*shape, resident))
            for span in graph.spans(len(nodes), self.row_bytes):
                self._dense[span] = torch.from_numpy(graph.rows(nodes[span]))
            return
        indptr, batches = workspace.space.zeros(len(nodes) + 1, np.int64), list(graph.spans(len(nodes), self.row_bytes))
        for span in batches:
            indptr[span.start : span.stop + 1] = indptr[span.start] + offsets(self._sparse_rows(span).lengths)
        column, value = workspace.space.zeros(indptr[-1], np.int32), workspace.space.zeros(indptr[-1], np.float32)
        for span in batches:
            rows, entries = self._sparse_rows(span), slice(indptr[span.start], indptr[span.stop])
            column[entries], value[entries] = rows.column, rows.value
        self._sparse = indptr, column, value

    def renew_learned(self) -> None:
        """Replace the learned embeddings among the copied features with their present values."""
        if width := self._graph.learned_width:
            assert self._dense is not None
            for span in self._graph.spans(len(self._nodes), 4 * width):
                self._dense[span, -width:] = torch.from_numpy(self._graph.learned_rows(self._nodes[span]))

    def _sparse_rows(self, span: slice) -> SparseRows:
        self._workspace.check()
        rows = self._graph.rows(self._nodes[span])
        assert isinstance(rows, SparseRows)
        return rows
