"""A chain of `LinearLayer`s on a GPU: all layers, forward and backward, as one autograd function.

A step on a GPU is bound by how many kernels the host launches. Here a layer is one kernel that gathers and
aggregates, one product, `[sum of neighbours, own row] @ [W, R]ᵀ + b`, and one kernel for the ReLU and the dropout.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from raygnn.device_ops.selection import DTYPES, ops_for, uses_numba
from raygnn.device_ops.with_torch import TorchOps
from raygnn.models.batch import IndexedRows
from raygnn.models.linear_layer import LinearLayer


def is_for_device(x: object) -> bool:
    """Tell whether the device's kernels can read `x`."""
    if isinstance(x, Tensor):
        return x.dim() == 2 and x.dtype in DTYPES and x.layout == torch.strided and not uses_numba(x.device)
    return isinstance(x, IndexedRows)


def run_on_device(x: Tensor | IndexedRows, layers: Sequence[LinearLayer]) -> Tensor:
    """Apply `layers`, which all sum over edges whose weights are not learned. The last has no ReLU."""
    (table, index), parameters = table_and_index(x), list[Tensor | None]()
    kind = table.device.type
    for layer in layers:
        parameters += layer.weights[0], layer.root, layer.bias
    if not torch.is_autocast_enabled(kind):
        return Chain.apply(table, index, layers, torch.float32, *parameters)
    with torch.autocast(kind, enabled=False):
        return Chain.apply(table, index, layers, torch.bfloat16, *parameters)


def table_and_index(x: Tensor | IndexedRows) -> tuple[Tensor, Tensor | None]:
    return (x.contiguous(), None) if isinstance(x, Tensor) else (x.table, x.index)


def _matrix(layer: LinearLayer) -> tuple[Tensor | None, ...]:
    """Return a layer's sparse matrix, as the arguments from `indptr` to `own_weight` of `TorchOps.layer_inputs`."""
    term = layer.neighbors
    assert term is not None
    own = None if term.own_weight is None else term.own_weight.reshape(-1).expand(layer.rows)
    factors = (each if each is None else each.float().contiguous() for each in (term.edge_weight, term.scale, own))
    return term.block.indptr, term.block.source, *factors


class Chain(torch.autograd.Function):
    """`parameters` has three for each layer: the weight of the neighbours, that of the root, and the bias."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, index: Tensor | None, layers: Sequence[LinearLayer], dtype: torch.dtype, *parameters: Any
    ) -> Tensor:
        ops, saved = ops_for(x.device), list[Tensor | None]()
        ctx.layers, ctx.matrices, ctx.x_shape, ctx.x_dtype = layers, list(map(_matrix, layers)), x.shape, x.dtype
        for depth, layer in enumerate(layers):
            weight, root, bias = parameters[3 * depth : 3 * depth + 3]
            weight = weight if root is None else torch.cat([weight, root], dim=1)
            if dtype != weight.dtype:
                weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
            inputs = ops.call(TorchOps.layer_inputs, x, index, *ctx.matrices[depth], root is not None, dtype)
            if any(ctx.needs_input_grad):
                saved += weight, inputs, x if depth and layers[depth - 1].relu else None
            x, index = torch.nn.functional.linear(inputs, weight, bias), None
            if layer.dropout is not None:
                layer.dropout.after_relu_(x)
            elif layer.relu:
                x.relu_()
        ctx.save_for_backward(*saved)
        return x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (gradient,), saved, found = grads, ctx.saved_tensors, list[Tensor | None]()
        ops = ops_for(gradient.device)
        for depth, layer in reversed(list(enumerate(ctx.layers))):
            weight, inputs, activation = saved[3 * depth : 3 * depth + 3]
            of_weights = (gradient.t() @ inputs).chunk(len(layer.weights), dim=1)
            of_bias = None if layer.bias is None else gradient.sum(dim=0, dtype=torch.float32)
            found[:0] = of_weights[0], None if layer.root is None else of_weights[1], of_bias
            if depth:
                before = ctx.layers[depth - 1]
                out = gradient.new_empty(before.rows, of_weights[0].shape[1])
                factor = before.dropout.scale if before.dropout else 1.0
            elif ctx.needs_input_grad[0]:
                out, factor = gradient.new_empty(ctx.x_shape, dtype=ctx.x_dtype), 1.0
            else:
                return None, None, None, None, *found
            arguments = gradient @ weight, *ctx.matrices[depth], activation, factor
            gradient = ops.call(TorchOps.layer_inputs_gradient_, out, *arguments)
        return gradient, None, None, None, *found
