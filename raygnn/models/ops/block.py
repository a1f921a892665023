"""The part of a subgraph that one layer needs, and the two products that layers are made of."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from raygnn.models.batch import Batch, EdgeBatch, SparseFeatures
from raygnn.planning.memory.model import GATHER_COST

Features = Tensor | SparseFeatures


@dataclass(frozen=True)
class Block:
    """The edges into the first `targets` nodes. A layer computes those rows and no others."""

    all_edges: EdgeBatch
    targets: int
    edges: int
    input_id: Tensor

    @classmethod
    def within(cls, hops: int, batch: Batch, edge_type: int = 0) -> "Block":
        edges = batch.edges[edge_type]
        nodes = batch.nodes[edges.target_type]
        return cls(edges, nodes.hop_ends[hops], edges.hop_ends[hops], nodes.input_id[: nodes.hop_ends[hops]])

    @property
    def indptr(self) -> Tensor:
        return self.all_edges.indptr[: self.targets + 1]

    @property
    def source(self) -> Tensor:
        return self.all_edges.source[: self.edges]

    @property
    def target(self) -> Tensor:
        return self.all_edges.target[: self.edges]

    @property
    def mean_weight(self) -> Tensor:
        return (1 / self.sample_size).index_select(0, self.target)

    @property
    def sample_size(self) -> Tensor:
        """For each target, and at least 1, so that it can divide."""
        return self.indptr.diff().clamp_(min=1)

    @property
    def sampling_ratio(self) -> Tensor:
        """For each target, what turns a sum over its sample into an estimate of the sum over all its edges."""
        return self.all_edges.degree[: self.targets] / self.sample_size

    def sum(self, x: Tensor, edge_weight: Tensor) -> Tensor:
        return weighted_sum(x, self.indptr, self.source, edge_weight)

    def convolve(self, x: Features, weight: Tensor, edge_weight: Tensor, own_weight: Tensor | None = None) -> Tensor:
        """Return `A x Wᵀ`, multiplied in the cheaper order. `A` has `own_weight` on its diagonal."""

        def propagate(h: Tensor) -> Tensor:
            total = self.sum(h, edge_weight)
            if own_weight is None:
                return total
            return total.addcmul(h[: self.targets], own_weight.to(h.dtype).view(-1, 1))

        if isinstance(x, Tensor):
            narrowing = weight.shape[1] - weight.shape[0]
            if (len(x) - self.targets) * weight.numel() >= GATHER_COST * self.edges * narrowing:
                return F.linear(propagate(x), weight)
        return propagate(project(x, weight))


def project(x: Features, weight: Tensor, bias: Tensor | None = None, rows: int | None = None) -> Tensor:
    """A linear layer on the first `rows` of `x`, or on all."""
    if isinstance(x, Tensor):
        return F.linear(x if rows is None else x[:rows], weight, bias)
    if rows == 0 or len(x.indptr) == 1:
        return weight.new_empty(0, len(weight))
    entries = len(x.column) if rows is None else x.entries_in_first[rows]
    indptr = x.indptr if rows is None else x.indptr[: rows + 1]
    out = weighted_sum(weight.t().contiguous(), indptr, x.column[:entries], x.value[:entries])
    return out if bias is None else out + bias


def weighted_sum(table: Tensor, indptr: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    """A sparse matrix times `table`, fused: no row is copied per edge, on the CPU or on CUDA."""
    return F.embedding_bag(
        index, table, indptr, mode="sum", per_sample_weights=weight.to(table.dtype), include_last_offset=True
    )
