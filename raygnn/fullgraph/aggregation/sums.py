"""Sum aggregation, which serves GCN, GraphSAGE and GIN."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raygnn.fullgraph.aggregation.base import Aggregation, Gradients
from raygnn.fullgraph.edges import Edges
from raygnn.graph.compiled import kernel
from raygnn.models.cpu.threads import in_parallel
from raygnn.sampling.rows import fetch_row

_EDGES_AHEAD = 12
_EDGES_PER_CALL = 2**20  # for each thread, between two checks for cancellation


@dataclass
class SumAggregation(Aggregation):
    """Sums each target's messages where the tables are: with `embedding_bag` on the device, or Numba on the host.

    No message is copied for each edge, so a node of very high degree takes no extra memory. The backward pass is the
    same sum over the reversed edges.
    """

    def __post_init__(self) -> None:
        keep, space = partial(self.workspace.keep, resident=self.tables.resident), self.workspace.space
        forward = [wave.edges for wave in self.waves]
        backward = [wave.edges.reversed(wave.low, wave.high, space) for wave in self.waves if self.returns]
        self._forward_edges, self._backward_edges = (
            [(edges, keep(edges.indptr), keep(edges.source), keep(edges.weight)) for edges in way]
            for way in (forward, backward)
        )

    def forward(self, wave: int, key: int) -> None:
        self._sum(self.tables.messages, *self._forward_edges[wave], self.tables.total, add=wave > 0)

    def backward(self, wave: int, key: int, gradients: Gradients) -> None:
        rows = self.tables.message_gradient[self.waves[wave].low : self.waves[wave].high]
        self._sum(self.tables.total, *self._backward_edges[wave], rows, add=False)

    def _sum(
        self, table: Tensor, edges: Edges, indptr: Tensor, source: Tensor, weight: Tensor, out: Tensor, *, add: bool
    ) -> None:
        def on_device(span: slice) -> Tensor:
            first, last = edges.indptr[[span.start, span.stop]].tolist()
            starts = (indptr[span.start : span.stop + 1] - first).int()
            weights = weight[first:last] if len(weight) else None
            return F.embedding_bag(
                source[first:last], table, starts, mode="sum", per_sample_weights=weights, include_last_offset=True
            )

        if self.tables.resident:
            reach = partial(edges.reach, row_bytes=8 * table.shape[1] + 32, edge_bytes=8)
            for span, sums in self.workspace.in_chunks(0, len(out), reach, on_device):
                (out[span].add_ if add else out[span].copy_)(sums)
            return
        threads = torch.get_num_threads()
        shares = threads * (1 + len(source) // (threads * _EDGES_PER_CALL))
        bounds = np.searchsorted(edges.indptr, np.arange(1, shares) * len(source) // shares).tolist()
        spans = list(pairwise([0, *bounds, len(out)]))
        arrays = table.numpy(), edges.indptr, edges.source, edges.weight, out.numpy()
        for first in range(0, shares, threads):
            self.workspace.check()
            in_parallel(_sum_rows, (*arrays, add), spans[first : first + threads])


@kernel
def _sum_rows(
    table: np.ndarray,
    indptr: np.ndarray,
    source: np.ndarray,
    weight: np.ndarray,
    out: np.ndarray,
    add: bool,
    low: int,
    high: int,
) -> None:
    for row in range(low, high):
        total = out[row]
        if not add:
            total[:] = 0
        for edge in range(indptr[row], indptr[row + 1]):
            fetch_row(table, source[min(edge + _EDGES_AHEAD, len(source) - 1)])
            neighbour = np.uint64(source[edge])
            factor = weight[edge] if len(weight) else np.float32(1)
            for column in range(table.shape[1]):
                total[column] += factor * table[neighbour, column]
