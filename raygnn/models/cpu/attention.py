"""The steps of `ops.attention` as autograd functions over Numba kernels. None makes a row of values for each edge."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from raygnn.models.cpu import attention_kernels as kernels
from raygnn.models.cpu import onednn
from raygnn.models.cpu.layers import as_floats, pointers_to, product_dtype
from raygnn.models.cpu.pointers import RowPointers, RowSums, by_source
from raygnn.models.cpu.threads import chunks, in_parallel, over_rows

if TYPE_CHECKING:
    from raygnn.models.ops.block import Block


class AdditiveScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, as_source: Tensor, as_target: Tensor, block: Block) -> Tensor:
        ctx.edges, ctx.shapes = block.csr_within(len(as_source), len(as_target)), (as_source.shape, as_target.shape)
        score = torch.empty(block.edges, as_source.shape[1], dtype=torch.float32)
        arguments = *ctx.edges, as_floats(as_source), as_floats(as_target), score.numpy()
        over_rows(kernels.add_ends, arguments, block.targets)
        return score

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        of_source, of_target = (torch.zeros(shape, dtype=torch.float32) for shape in ctx.shapes)
        indptr, source = ctx.edges
        kernels.add_to_ends(indptr, source, as_floats(grads[0]), of_source.numpy(), of_target.numpy())
        return of_source, of_target, None


class PairScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor, as_target: Tensor, att: Tensor, block: Block, slope: float) -> Tensor:
        ctx.edges, ctx.slope = block.csr_within(len(h), len(as_target)), np.float32(slope)
        ctx.save_for_backward(h, as_target, att)
        score = torch.empty(block.edges, h.shape[1], dtype=torch.float32)
        arguments = *ctx.edges, *map(as_floats, (h, as_target, att)), ctx.slope, score.numpy()
        over_rows(kernels.score_pairs, arguments, block.targets)
        return score

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        """Any edge may add to any source, so threads divide the heads and not the targets."""
        given = ctx.saved_tensors
        found, heads = [torch.zeros(each.shape, dtype=torch.float32) for each in given], given[0].shape[1]
        arguments = *ctx.edges, *map(as_floats, given), ctx.slope, as_floats(grads[0]), *(f.numpy() for f in found)
        size = -(-heads // torch.get_num_threads())
        shares = [(low, min(low + size, heads)) for low in range(0, heads, size)]
        in_parallel(kernels.score_pairs_gradient, arguments, shares)
        return *found, None, None


class DotScores(torch.autograd.Function):
    """The adjoint of `HeadSums` without a weight, so that its gradients are such sums."""

    @staticmethod
    def forward(ctx: Any, key: Tensor, query: Tensor, block: Block) -> Tensor:
        (indptr, source), (heads, width) = block.csr_within(len(key), len(query)), key.shape[1:]
        ctx.block, keys = block, RowPointers.to(key.flatten(1).float()).select(source)
        ctx.save_for_backward(key, query)
        score = torch.empty(block.edges, heads, dtype=torch.float32)
        arguments = indptr, keys.address, False, 4 * width, as_floats(query), score.numpy(), 0
        over_rows(kernels.dot_terms, arguments, block.targets)
        return score

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (key, query), gradient = (each.flatten(1) for each in ctx.saved_tensors), grads[0]
        of_key = _source_gradient(RowPointers.to(query), gradient, ctx.block, key.shape)
        return of_key.unflatten(1, (gradient.shape[1], -1)), HeadSums.apply(key, gradient, None, ctx.block), None


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, score: Tensor, block: Block) -> Tensor:
        ctx.indptr, share = block.csr[0], torch.empty(score.shape, dtype=torch.float32)
        over_rows(kernels.subtract_largest, (ctx.indptr, as_floats(score), share.numpy()), block.targets)
        over_rows(kernels.normalise, (ctx.indptr, share.exp_().numpy()), block.targets)
        ctx.save_for_backward(share)
        return share

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (share,) = ctx.saved_tensors
        found = torch.empty_like(share)
        arguments = ctx.indptr, as_floats(share), as_floats(grads[0]), found.numpy()
        over_rows(kernels.softmax_gradient, arguments, len(ctx.indptr) - 1)
        return found, None


class HeadSums(torch.autograd.Function):
    """Each head's weighted sum of the sources' rows, as `[targets, heads, width]`.

    Without `weight`, each head sums its own columns of `x`. With a `weight` of `[heads, width, inputs]`, each sums all
    of `x`, a chunk of targets at a time, and projects that. The backward pass sums again, so that no sums are kept.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor | RowPointers, share: Tensor, weight: Tensor | None, block: Block) -> Tensor:
        ctx.block, ctx.in_place, ctx.dtype = block, x if isinstance(x, RowPointers) else None, product_dtype()
        ctx.save_for_backward(x if isinstance(x, Tensor) else None, share, weight)
        sums, heads = _sums(x, share, block, by_columns=weight is None), share.shape[1]
        width = sums.head_stride if weight is None else weight.shape[1]
        out = torch.empty(block.targets, heads, width, dtype=torch.float32)
        for rows in chunks(block.targets):
            if weight is None:
                sums.add_to(out[rows].zero_(), rows.start)
                continue
            for head, (summed, matrix) in enumerate(zip(_by_head(sums, rows, heads), weight, strict=True)):
                out[rows, head] = onednn.linear(summed.to(ctx.dtype), matrix.to(ctx.dtype))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (x, share, weight), block, gradient = ctx.saved_tensors, ctx.block, grads[0].contiguous()
        x, heads, wants_x = ctx.in_place if x is None else x, share.shape[1], ctx.needs_input_grad[0]
        sums, of_share = _sums(x, share, block, by_columns=weight is None), torch.empty_like(share)
        of_weight = None if weight is None else torch.zeros(weight.mT.shape, dtype=torch.float32)
        of_sums = []
        for rows in chunks(block.targets):
            part = gradient[rows]
            if of_weight is not None:
                inputs, outputs = _by_head(sums, rows, heads), part.transpose(0, 1).to(ctx.dtype).contiguous()
                part = torch.empty(inputs.shape[1], heads, inputs.shape[2], dtype=torch.float32)
                for head in range(heads):
                    onednn.add_weight_gradient(of_weight[head], inputs[head].to(ctx.dtype), outputs[head])
                    part[:, head] = onednn.linear(outputs[head], weight[head].to(ctx.dtype).t())
            terms = sums.terms.address, sums.terms.dtype == torch.bfloat16, sums.head_stride * sums.terms.dtype.itemsize
            over_rows(kernels.dot_terms, (sums.indptr, *terms, part.numpy(), of_share.numpy(), rows.start), len(part))
            of_sums += [part.flatten(1)] * wants_x
        of_x = _source_gradient(RowPointers.to(*of_sums), share, block, x.shape) if wants_x else None
        return of_x, of_share, None if of_weight is None else of_weight.mT, None


def _sums(x: Tensor | RowPointers, share: Tensor, block: Block, *, by_columns: bool) -> RowSums:
    (indptr, source), rows = block.csr, pointers_to(x)
    return RowSums(indptr, rows.select(source), as_floats(share), None, by_columns * rows.width // share.shape[1])


def _by_head(sums: RowSums, rows: slice, heads: int) -> Tensor:
    """Return a chunk's sums as `[heads, targets, inputs]`."""
    out = torch.zeros(heads, rows.stop - rows.start, sums.terms.width, dtype=torch.float32)
    sums.add_to(out.transpose(0, 1), rows.start)
    return out


def _source_gradient(of_sums: RowPointers, share: Tensor, block: Block, shape: torch.Size) -> Tensor:
    """Return the gradient of `x`. Where all heads read the same columns, their gradients add up there."""
    (indptr, target, position), heads = by_source(*block.csr, shape[0]), share.shape[1]
    width, out = of_sums.width // heads, torch.empty(shape, dtype=torch.float32)
    sums = RowSums(indptr, of_sums.select(target), as_floats(share).take(position, axis=0), None, width)
    for rows in chunks(len(out)):
        sums.add_to(out[rows].zero_().unflatten(1, (-1, width)).expand(-1, heads, -1), rows.start)
    return out
