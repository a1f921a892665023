"""A fused GraphSAGE for dense features on a CPU: all layers, forward and backward, as one autograd function.

Run layer by layer, autograd reads or writes the largest activation a dozen times, which takes as long as the matrix
products do. Here a layer is one product, `[mean of neighbours, own row, 1] @ [W_l, W_r, b]ᵀ`, computed in chunks of
rows that stay in the CPU's cache. A hidden layer's gradient is gathered chunk by chunk, and never exists as a whole.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raygnn.graph.compiled import kernel, reverse_edges
from raygnn.models.batch import Batch
from raygnn.models.ops.block import Block
from raygnn.models.ops.dropout import compile_kernel, dropout_mask
from raygnn.models.ops.threads import in_parallel
from raygnn.sampling.rows import fetch_row

_CHUNK_ROWS = 1024  # for each thread
_EDGES_AHEAD = 12


@dataclass(frozen=True)
class _Layer:
    block: Block
    dropout: float
    key: int
    is_hidden: bool


def sage_stack(convs: Sequence[Any], batch: Batch, dropout: float, keys: Sequence[int]) -> Tensor:
    """Run the `SAGEConv` layers `convs` on a batch, and return the seeds' outputs. `keys` seed each layer's dropout."""
    last = len(convs) - 1
    layers = [_Layer(Block.within(last - depth, batch), dropout, key, depth < last) for depth, key in enumerate(keys)]
    weights = [torch.cat([conv.lin_l.weight, conv.lin_r.weight, conv.lin_l.bias[:, None]], dim=1) for conv in convs]
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32
    return _Stack.apply(batch.nodes[0].features, layers, dtype, *weights)


def compile_kernels() -> None:
    rows, index = np.zeros((1, 3), np.float32), np.zeros(2, np.int32)
    _gather(rows[:, :1].copy(), index, index, 0, rows, 0, 0)
    _gather_gradient(rows, rows, *_transposed(index, index[:0], 1), 1.0, 0, rows, 0, 0)
    compile_kernel()


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layers: list[_Layer], dtype: torch.dtype, *weights: Tensor) -> Tensor:
        learns, ctx.layers, ctx.saved = any(ctx.needs_input_grad), layers, []
        for layer, weight in zip(layers, weights, strict=True):
            block, weight = layer.block, weight.to(dtype)
            edges = x.numpy(), block.indptr.numpy(), block.source.numpy()
            out = x.new_empty(block.targets, len(weight))
            joined = x.new_empty(block.targets if learns else 0, weight.shape[1], dtype=dtype)
            scratch = x.new_empty(min(block.targets, _chunk_rows()), weight.shape[1])
            for rows, size in _chunks(block.targets):
                inputs = joined[rows] if learns and dtype == x.dtype else scratch[:size]
                _on_all_threads(_gather, *edges, rows.start, inputs.numpy())
                if dtype == x.dtype:
                    torch.mm(inputs, weight.t(), out=out[rows])
                else:
                    out[rows] = (joined[rows].copy_(inputs) if learns else inputs.to(dtype)) @ weight.t()
                if layer.is_hidden:
                    out[rows].relu_()
                if layer.is_hidden and layer.dropout:
                    out[rows].mul_(dropout_mask(block.input_id[rows], len(weight), layer.dropout, layer.key))
            ctx.saved.append((joined, weight, out if layer.is_hidden and learns else None))
            x = out
        return x

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (last_gradient,), gradients = grads, []
        above: tuple[np.ndarray, ...] = ()  # the next layer's gradient of its joined inputs, and its edges by source
        for depth, layer in reversed(list(enumerate(ctx.layers))):
            (joined, weight, out), block = ctx.saved.pop(), layer.block
            total = torch.zeros(weight.shape[::-1])
            scratch = torch.empty(min(block.targets, _chunk_rows()), len(weight))
            below = torch.empty(block.targets if depth else 0, weight.shape[1] - 1)
            for rows, size in _chunks(block.targets):
                gradient = last_gradient[rows] if out is None else scratch[:size]
                if out is not None:
                    kept = 1 / (1 - layer.dropout)
                    _on_all_threads(_gather_gradient, out.numpy(), *above, kept, rows.start, gradient.numpy())
                _multiply(joined[rows].t(), gradient := gradient.to(weight.dtype), total, add=True)
                if depth:
                    _multiply(gradient, weight[:, :-1], below[rows], add=False)
            gradients.append(total.t())
            if depth:
                below[:, : below.shape[1] // 2] /= block.sample_size[:, None]
                sources = ctx.layers[depth - 1].block.targets
                above = below.numpy(), *_transposed(block.indptr.numpy(), block.source.numpy(), sources)
        return None, None, None, *reversed(gradients)


def _multiply(left: Tensor, right: Tensor, out: Tensor, *, add: bool) -> None:
    if left.dtype == out.dtype:
        out.addmm_(left, right, beta=int(add))
    else:
        (out.add_ if add else out.copy_)(left @ right)


def _chunk_rows() -> int:
    return _CHUNK_ROWS * torch.get_num_threads()


def _chunks(rows: int) -> Iterator[tuple[slice, int]]:
    step = _chunk_rows()
    return ((slice(start, start + step), min(step, rows - start)) for start in range(0, rows, step))


def _on_all_threads(function: Callable[..., None], *args: Any) -> None:
    """Run a kernel in parallel over the rows of its last argument. Each call also gets its range of rows."""
    rows = len(args[-1])
    in_parallel(function, args, [(low, min(low + _CHUNK_ROWS, rows)) for low in range(0, rows, _CHUNK_ROWS)])


@kernel
def _gather(
    x: np.ndarray, indptr: np.ndarray, source: np.ndarray, first: int, out: np.ndarray, low: int, high: int
) -> None:
    """Fill rows `low` to `high` of `out` with `[mean of neighbours, own row, 1]`. Row 0 is for node `first`."""
    width = x.shape[1]
    for row in range(low, high):
        start, stop = indptr[first + row], indptr[first + row + 1]
        mean, own, mine = out[row, :width], out[row, width:], x[first + row]
        for column in range(width):
            mean[column], own[column] = 0, mine[column]
        own[width] = 1
        share = np.float32(1 / max(1, stop - start))
        for edge in range(start, stop):
            fetch_row(x, source[min(edge + _EDGES_AHEAD, len(source) - 1)])
            neighbour = np.uint64(source[edge])
            for column in range(width):
                mean[column] += share * x[neighbour, column]


@kernel
def _gather_gradient(
    activation: np.ndarray,
    above: np.ndarray,
    indptr: np.ndarray,
    target: np.ndarray,
    kept: float,
    first: int,
    out: np.ndarray,
    low: int,
    high: int,
) -> None:
    """Fill rows `low` to `high` of `out` with a hidden layer's gradient, gathered from the next layer's in `above`.

    An activation is positive exactly where it passed both the ReLU and the dropout, so no mask needs to be saved.
    """
    width, scale = activation.shape[1], np.float32(kept)
    for row in range(low, high):
        node, total = first + row, out[row]
        if node < len(above):
            own = above[node, width:]
            for column in range(width):
                total[column] = own[column]
        else:
            total[:] = 0
        for edge in range(indptr[node], indptr[node + 1]):
            fetch_row(above, target[min(edge + _EDGES_AHEAD, len(target) - 1)])
            user = np.uint64(target[edge])
            for column in range(width):
                total[column] += above[user, column]
        passed = activation[node]
        for column in range(width):
            total[column] = scale * total[column] if passed[column] > 0 else 0


def _transposed(indptr: np.ndarray, source: np.ndarray, sources: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the same edges in CSR form by source: the `indptr`, and each edge's target."""
    bounds, target = np.zeros(sources + 2, np.int64), np.empty(len(source), np.int32)
    reverse_edges(indptr, source, 0, bounds, target)
    return bounds[:-1], target
