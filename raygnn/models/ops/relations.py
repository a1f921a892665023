"""R-GCN's term on an edge type with a relation column: for each relation, a linear map of the neighbours' mean.

The edges are grouped by relation and target. Each group is one mean and one row of a product, so the cost follows the
edges, and not relations times nodes.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from raygnn.models.batch import Features, SparseFeatures, row_of_each_entry
from raygnn.models.cpu.layers import pointers_to
from raygnn.models.cpu.pointers import RowPointers, RowSums, Total, by_source, is_for_numba
from raygnn.models.ops.block import Block
from raygnn.models.ops.products import weighted_sum


def relational_convolve(x: Features, weight: Tensor, block: Block) -> Tensor:
    """Return what `RGCNConv` does without its root. `weight` has the shape `[relations, inputs, outputs]`.

    The products are in float32 even under autocast, since a CPU generates bfloat16 code for each new shape.
    """
    relation, order = block.relation.sort(stable=True)  # The edges were sorted by target.
    source, target = block.source.int().index_select(0, order), block.target.index_select(0, order)
    groups, sizes = torch.unique_consecutive(relation.long() * block.targets + target, return_counts=True)
    indptr, share = _offsets(sizes), 1 / sizes
    with torch.autocast(weight.device.type, enabled=False):
        if isinstance(x, SparseFeatures):
            messages = _of_sparse_features(x, weight, indptr, source, relation) * share[:, None]
        else:
            if is_for_numba(x):
                means = _ScaledSums.apply(x, indptr, source, share)
            else:
                dense = x if isinstance(x, Tensor) else x.to_dense()
                means = weighted_sum(dense.float(), indptr, source, None) * share[:, None]
            present, counts = torch.unique_consecutive(groups // block.targets, return_counts=True)
            messages = _SegmentProduct.apply(means, weight, present.tolist(), counts.tolist())
    return messages.new_zeros(block.targets, weight.shape[2]).index_add_(0, groups % block.targets, messages)


def _offsets(sizes: Tensor) -> Tensor:
    return torch.cat([sizes.new_zeros(1), sizes.cumsum(0)]).int()


def _of_sparse_features(x: SparseFeatures, weight: Tensor, indptr: Tensor, source: Tensor, relation: Tensor) -> Tensor:
    """Return each group's sum of messages, by looking up a row of `weight` for each stored value of each source."""
    first = x.indptr.long().index_select(0, source)
    sizes = x.indptr.long().index_select(0, source + 1) - first
    bounds = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
    edge = row_of_each_entry(bounds, int(bounds[-1]))
    entry = torch.arange(len(edge), device=edge.device) + (first - bounds[:-1])[edge]
    rows = relation.long()[edge] * x.width + x.column[entry]
    return weighted_sum(weight.flatten(0, 1), bounds.index_select(0, indptr), rows, x.value[entry])


class _ScaledSums(torch.autograd.Function):
    """`scale` times the sum of each group's rows of `x`, with the CPU's kernels."""

    @staticmethod
    def forward(ctx: Any, x: Tensor | RowPointers, indptr: Tensor, source: Tensor, scale: Tensor) -> Tensor:
        ctx.sources = len(x)
        ctx.save_for_backward(indptr, source, scale)
        sums = RowSums(indptr.numpy(), pointers_to(x).select(source.numpy()), scale=scale.numpy())
        return Total([sums]).of(slice(0, len(scale)), torch.float32)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        indptr, source, scale = (each.numpy() for each in ctx.saved_tensors)
        bounds, group, _ = by_source(indptr, source, ctx.sources)
        sums = RowSums(bounds, RowPointers.to(grads[0]).select(group), scale.take(group))
        return Total([sums]).of(slice(0, ctx.sources), torch.float32), None, None, None


class _SegmentProduct(torch.autograd.Function):
    """Multiplies the first `counts[0]` rows of `x` by `weight[relations[0]]`, and so on.

    Autograd alone would make a gradient of the whole of `weight` for each relation.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, relations: list[int], counts: list[int]) -> Tensor:
        ctx.relations, ctx.counts = relations, counts
        ctx.save_for_backward(x, weight)
        return _products(x, weight, relations, counts)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (x, weight), gradient, of_x, of_weight = ctx.saved_tensors, grads[0].contiguous(), None, None
        if ctx.needs_input_grad[0]:
            of_x = _products(gradient, weight.transpose(1, 2), ctx.relations, ctx.counts)
        if ctx.needs_input_grad[1]:
            of_weight = weight.new_zeros(weight.shape)
            parts = zip(ctx.relations, x.split(ctx.counts), gradient.split(ctx.counts), strict=True)
            for relation, rows, of_rows in parts:
                torch.mm(rows.t(), of_rows, out=of_weight[relation])
        return of_x, of_weight, None, None


def _products(x: Tensor, weight: Tensor, relations: list[int], counts: list[int]) -> Tensor:
    out = x.new_empty(len(x), weight.shape[2])
    for relation, rows, into in zip(relations, x.split(counts), out.split(counts), strict=True):
        torch.mm(rows, weight[relation], out=into)
    return out
