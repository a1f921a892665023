"""`Block`: the part of a sampled subgraph that one layer needs, and the aggregations over it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from raygnn.models.batch import Batch, EdgeBatch, Features
from raygnn.models.ops.products import project, projects_first, weighted_sum

SLOT_BITS = 28
"""For dropout, an edge's id is its target's input id followed by this many bits for its place among the in-edges."""


@dataclass(frozen=True)
class Block:
    """The edges into the first `targets` nodes of a batch. A layer computes those rows and no others."""

    all_edges: EdgeBatch
    targets: int
    edges: int
    input_id: Tensor
    """Each target's row in the user's input, which does not depend on the partitioning."""

    @classmethod
    def within(cls, hops: int, batch: Batch, edge_type: int = 0) -> "Block":
        """Return the block whose targets are the nodes within `hops` of the seeds."""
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
        """The edge weights that turn a sum into a mean."""
        return (1 / self.sample_size).index_select(0, self.target)

    @property
    def sample_size(self) -> Tensor:
        """Each target's number of sampled edges, but at least 1, so that it can be a divisor."""
        return self.indptr.diff().clamp_(min=1)

    @property
    def sampling_ratio(self) -> Tensor:
        """For each target, the factor that turns a sum over its sample into an estimate of the sum over all edges."""
        return self.all_edges.degree[: self.targets] / self.sample_size

    def sum(self, x: Tensor, edge_weight: Tensor) -> Tensor:
        """Return each target's weighted sum of its sources' rows."""
        return weighted_sum(x, self.indptr, self.source, edge_weight)

    def convolve(self, x: Features, weight: Tensor, edge_weight: Tensor, own_weight: Tensor | None = None) -> Tensor:
        """Return `A x Wᵀ`, multiplied in the cheaper order. `A` has `edge_weight`, and `own_weight` on its diagonal."""

        def propagate(h: Tensor) -> Tensor:
            total = self.sum(h, edge_weight)
            if own_weight is None:
                return total
            return total.addcmul(h[: self.targets], own_weight.to(h.dtype).view(-1, 1))

        outputs, inputs = weight.shape
        if isinstance(x, Tensor) and not projects_first(len(x), self.targets, self.edges, inputs, outputs):
            return F.linear(propagate(x), weight)
        return propagate(project(x, weight))

    def sum_by_head(self, h: Tensor, edge_weight: Tensor) -> Tensor:
        """As `sum`, for `h` of shape `[nodes, heads, width]` and `edge_weight` of shape `[edges, heads]`."""
        heads, rows = h.shape[1], h.flatten(0, 1)
        sums = [
            weighted_sum(rows, self.indptr, self.source * heads + head, edge_weight[:, head].contiguous())
            for head in range(heads)
        ]
        return torch.stack(sums, dim=1)

    def softmax(self, score: Tensor) -> Tensor:
        """Normalise scores of shape `[edges, heads]` over each target's edges."""
        target, zeros = self.target, score.new_zeros(self.targets, score.shape[1])
        spread = target.long()[:, None].expand_as(score)
        top = zeros.scatter_reduce(0, spread, score.detach(), "amax", include_self=False)
        share = (score - top.index_select(0, target)).exp()
        return share / zeros.index_add(0, target, share).index_select(0, target)

    def attend(
        self,
        h: Tensor,
        own: Tensor,
        score: Tensor,
        own_score: Tensor,
        dropout: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Return the attention-weighted mean of `h` over each target's edges and, as in PyG, exactly one self loop.

        `h` is `[nodes, heads, width]` and `score` is `[edges, heads]`. `own` and `own_score` are the same for the
        targets' self loops, which replace any that were sampled. `dropout` is applied to the attention weights.
        """
        target = self.target
        score = score.masked_fill((self.source == target)[:, None], -torch.inf)
        top = own_score.detach().scatter_reduce(0, target.long()[:, None].expand_as(score), score.detach(), "amax")
        own_share, share = (own_score - top).exp(), (score - top.index_select(0, target)).exp()
        total = own_share.index_add(0, target, share)
        if dropout is not None:
            own_id = self.input_id << SLOT_BITS  # Place 0 is the self loop.
            place = torch.arange(1, self.edges + 1, device=h.device) - self.indptr.index_select(0, target)
            own_share, share = dropout(own_share, own_id), dropout(share, own_id.index_select(0, target) + place)
        return (self.sum_by_head(h, share) + own_share[..., None] * own) / total[..., None]
