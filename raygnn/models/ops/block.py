"""`Block`: the part of a sampled subgraph that one layer needs, and the aggregations over it."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from raygnn.models.batch import Batch, EdgeBatch, Features
from raygnn.models.cpu.pointers import RowPointers, check_index
from raygnn.models.linear_layer import LinearLayer, Neighbors
from raygnn.models.ops.layers import run_layers


@dataclass(frozen=True)
class Block:
    """The edges into the first `targets` nodes of a batch. A layer computes those rows and no others."""

    all_edges: EdgeBatch
    targets: int
    edges: int
    input_id: Tensor
    """Each target's row in the user's input, which does not depend on the partitioning."""
    neighbor_sum: Tensor | RowPointers | None = None
    """The batch's `NodeBatch.neighbor_sum`, in the first layer's block."""

    @classmethod
    def within(cls, hops: int, batch: Batch, edge_type: int = 0) -> "Block":
        """Return the block whose targets are the nodes within `hops` of the seeds."""
        edges = batch.edges[edge_type]
        nodes = batch.nodes[edges.target_type]
        targets, stored = nodes.hop_ends[hops], nodes.neighbor_sum if hops == len(edges.hop_ends) - 1 else None
        return cls(edges, targets, edges.hop_ends[hops], nodes.input_id[:targets], stored)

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
    def relation(self) -> Tensor:
        """Each edge's value in its type's relation column, which it must have."""
        assert self.all_edges.relation is not None
        return self.all_edges.relation[: self.edges]

    @property
    def csr(self) -> tuple[np.ndarray, np.ndarray]:
        """`indptr` and `source` as the CPU's kernels take them."""
        return self.indptr.int().contiguous().numpy(), self.source.int().contiguous().numpy()

    def csr_within(self, sources: int, targets: int) -> tuple[np.ndarray, np.ndarray]:
        """Return `csr` for a kernel that indexes this many rows of sources and targets, since it checks no bounds."""
        indptr, source = self.csr
        check_index(source, sources)
        if targets < self.targets:
            raise IndexError(f"A layer has {self.targets} targets, and was given {targets} rows")
        return indptr, source

    @property
    def mean_weight(self) -> Tensor:
        """The edge weights that turn a sum into a mean."""
        return self.inverse_size.index_select(0, self.target)

    @property
    def sample_size(self) -> Tensor:
        """Each target's number of sampled edges, but at least 1, so that it can be a divisor."""
        return self.all_edges.sample_size[: self.targets]

    @property
    def inverse_size(self) -> Tensor:
        """For each target, the factor that turns a sum into a mean."""
        return self.all_edges.inverse_size[: self.targets]

    @property
    def sampling_ratio(self) -> Tensor:
        """For each target, the factor that turns a sum over its sample into an estimate of the sum over all edges."""
        return self.all_edges.degree[: self.targets] / self.sample_size

    def convolve(self, x: Features, weight: Tensor, edge_weight: Tensor, own_weight: Tensor | None = None) -> Tensor:
        """Return `A x Wᵀ`. `A` has `edge_weight`, and `own_weight` on its diagonal."""
        return run_layers(x, [LinearLayer(self.targets, Neighbors(self, weight, edge_weight, None, own_weight))])
