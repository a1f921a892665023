"""The steps of attention on a GPU. None uses atomic adds, so each gives the same bits every time."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from raygnn.device_ops.selection import ops_for
from raygnn.device_ops.with_torch import TorchOps, transposed
from raygnn.models.batch import IndexedRows
from raygnn.models.ops.block import Block
from raygnn.models.ops.device_layers import table_and_index


def head_sums(x: Tensor | IndexedRows, share: Tensor, block: Block, x_heads: int) -> Tensor:
    """Return each target's sum of its sources' rows for each head of `share`, as `[targets, heads, width]`.

    A row of `x` has `x_heads` parts: one for each head, or one that all heads read.
    """
    table, index = table_and_index(x)
    return HeadSums.apply(table.unflatten(1, (x_heads, -1)), index, share.float().contiguous(), block)


class HeadSums(torch.autograd.Function):
    """`TorchOps.head_sums` on a block. Neither pass makes a row for each edge."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor | None, share: Tensor, block: Block) -> Tensor:
        ctx.block = block
        ctx.save_for_backward(x, index, share)
        return ops_for(x.device).call(TorchOps.head_sums, x, index, block.indptr, block.source, share)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (x, index, share), block, gradient = ctx.saved_tensors, ctx.block, grads[0].contiguous()
        ops, of_x, of_share = ops_for(x.device), None, None
        if ctx.needs_input_grad[0]:
            arguments = gradient, block.indptr, block.source, share
            of_x = ops.call(TorchOps.head_sums_gradient_, torch.empty_like(x), *arguments)
        if ctx.needs_input_grad[2]:
            of_share = ops.call(TorchOps.edge_dots, x, index, block.source, gradient, block.target)
        return of_x, None, of_share, None


class AdditiveScores(torch.autograd.Function):
    """The sum of the scores of each edge's two ends."""

    @staticmethod
    def forward(ctx: Any, as_source: Tensor, as_target: Tensor, block: Block) -> Tensor:
        ctx.block, ctx.sources, ctx.targets = block, len(as_source), len(as_target)
        return _rows(as_source, block.source) + _rows(as_target, block.target)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (gradient,), block = grads, ctx.block
        bounds, _, order = transposed(block.indptr, block.source, ctx.sources)
        of_targets = torch.nn.functional.pad(_by_row(gradient, block.indptr), (0, 0, 0, ctx.targets - block.targets))
        return _by_row(_rows(gradient, order), bounds), of_targets, None


class Softmax(torch.autograd.Function):
    """The softmax of scores over each target's edges."""

    @staticmethod
    def forward(ctx: Any, score: Tensor, block: Block) -> Tensor:
        indptr, target = block.indptr, block.target
        share = (score - _rows(_by_row(score, indptr, "max"), target)).exp_()
        share /= _rows(_by_row(share, indptr), target)
        ctx.save_for_backward(share, indptr, target)
        return share

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        share, indptr, target = ctx.saved_tensors
        weighted = grads[0] * share
        return weighted.addcmul_(share, _rows(_by_row(weighted, indptr), target), value=-1), None


def _rows(x: Tensor, index: Tensor) -> Tensor:
    """Return `x[index]`. Along the first axis, torch would start a thread block for each row of a few values."""
    return x.t().index_select(1, index).t()


def _by_row(values: Tensor, indptr: Tensor, how: str = "sum") -> Tensor:
    """Reduce the values of each row of a CSR matrix."""
    if not values.shape[0]:
        return values.new_zeros(len(indptr) - 1, values.shape[1])
    return torch.segment_reduce(values, how, offsets=indptr, unsafe=True)
