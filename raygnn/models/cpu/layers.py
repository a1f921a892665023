"""A chain of `LinearLayer`s on a CPU: all layers, forward and backward, as one autograd function.

Run layer by layer, autograd reads or writes the largest activation a dozen times, which takes longer than the matrix
products do. Here a layer is one product, `[sum of neighbours, own row] @ [W, R]ᵀ + b`, computed in chunks of rows that
stay in the CPU's cache. The chunks are never joined, since the next layer reads their rows by address. A hidden layer's
gradient is gathered chunk by chunk, and never exists as a whole.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from raygnn.models.cpu import onednn
from raygnn.models.cpu.pointers import RowPointers, RowSums, Total, by_source
from raygnn.models.cpu.threads import chunks
from raygnn.models.linear_layer import LinearLayer


def run_fused(x: Tensor | RowPointers, layers: Sequence[LinearLayer]) -> Tensor:
    """Apply `layers`, of which the last has no ReLU."""
    dtype, parameters = product_dtype(), list[Tensor | None]()
    with torch.autocast("cpu", enabled=False):
        for layer in layers:
            parameters += torch.cat(layer.weights, dim=1) if len(layer.weights) > 1 else layer.weights[0], layer.bias
        return _Chain.apply(x, layers, dtype, torch.is_grad_enabled(), *parameters)


def product_dtype() -> torch.dtype:
    return torch.bfloat16 if torch.is_autocast_enabled("cpu") else torch.float32


def as_floats(values: Tensor) -> np.ndarray:
    return values.detach().float().contiguous().numpy()


def pointers_to(x: Tensor | RowPointers) -> RowPointers:
    return RowPointers.to(x) if isinstance(x, Tensor) else x


class _Inputs:
    """Gathers the left side of a layer's product, a chunk at a time."""

    def __init__(self, layer: LinearLayer, x: RowPointers, dtype: torch.dtype) -> None:
        self._width, self._dtype, own = x.width, dtype, x[: layer.rows]
        self._parts: list[Total] = []
        assert len(own) == layer.rows or (layer.root is None and layer.neighbors and layer.neighbors.own_weight is None)
        if (term := layer.neighbors) is not None:
            if (stored := term.block.neighbor_sum) is not None:
                sums = RowSums.each(pointers_to(stored))
            else:
                indptr, source = term.block.csr
                weight, scale = (each if each is None else as_floats(each) for each in (term.edge_weight, term.scale))
                sums = RowSums(indptr, x.select(source), weight, scale)
            diagonal = [] if term.own_weight is None else [RowSums.each(own, _diagonal(layer))]
            self._parts.append(Total([sums, *diagonal]))
        if layer.root is not None:
            self._parts.append(Total([RowSums.each(own)]))

    def __getitem__(self, rows: slice) -> Tensor:
        out = torch.empty(rows.stop - rows.start, len(self._parts), self._width, dtype=self._dtype)
        for at, part in enumerate(self._parts):
            part.write(out[:, at], rows.start)
        return out.flatten(1)


class _Chain(torch.autograd.Function):
    """`parameters` has each layer's joined weight and its bias."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor | RowPointers,
        layers: Sequence[LinearLayer],
        dtype: torch.dtype,
        learns: bool,
        *parameters: Any,
    ) -> Tensor:
        learns, saved = learns and any(ctx.needs_input_grad), list[Tensor | None]()
        # A plain product of rows that are read in place reads them again in the backward pass, and keeps no copy.
        is_plain = layers[0].neighbors is None
        ctx.reread = _Inputs(layers[0], x, dtype) if isinstance(x, RowPointers) and is_plain else None
        ctx.layers, ctx.chunks, ctx.sources = layers, [chunks(each.rows) for each in layers], len(x)
        parts = [x[rows] for rows in chunks(len(x))] if isinstance(x, Tensor) and is_plain else []
        for depth, layer in enumerate(layers):
            weight, bias = parameters[2 * depth].to(dtype), parameters[2 * depth + 1]
            bias = None if bias is None else bias.to(dtype)
            is_last, is_reread = depth == len(layers) - 1, depth == 0 and ctx.reread is not None
            gather = ctx.reread if is_reread else None
            if layer.neighbors is not None:
                gather = _Inputs(layer, RowPointers.to(*parts) if depth else pointers_to(x), dtype)
            out, results = torch.empty(layer.rows * is_last, len(weight), dtype=dtype), []
            saved.append(weight)
            for at, rows in enumerate(ctx.chunks[depth]):
                inputs = parts[at][: rows.stop - rows.start].to(dtype) if gather is None else gather[rows]
                result = onednn.linear(inputs, weight, bias, relu=layer.relu)
                if layer.dropout is not None:
                    result.mul_(layer.dropout.mask(rows, len(weight)))
                if is_last:
                    out[rows] = result
                else:
                    results.append(result)
                if learns:
                    saved += None if is_reread else inputs, result if layer.relu else None
            parts = results
        ctx.save_for_backward(*saved)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        saved, found = list(ctx.saved_tensors), list[Tensor | None]()
        above: Total | None = None
        for depth, layer in reversed(list(enumerate(ctx.layers))):
            count = 1 + 2 * len(ctx.chunks[depth])
            (weight, *kept), saved = saved[-count:], saved[:-count]
            of_weight, of_bias = (
                torch.zeros(shape, dtype=torch.float32) for shape in (weight.shape[::-1], len(weight))
            )
            wants_weight, wants_bias = ctx.needs_input_grad[4 + 2 * depth : 6 + 2 * depth]
            goes_on, below, transposed = depth > 0 or ctx.needs_input_grad[0], [], weight.t()
            for rows, inputs, result in zip(ctx.chunks[depth], kept[::2], kept[1::2], strict=True):
                # A result is positive exactly where it passed both the ReLU and the dropout.
                gradient = above.of(rows, weight.dtype, gate=result) if above else grads[0][rows].to(weight.dtype)
                if wants_weight:
                    inputs = ctx.reread[rows] if inputs is None else inputs
                    onednn.add_weight_gradient(of_weight, inputs, gradient.contiguous())
                if wants_bias:
                    of_bias += gradient.sum(dim=0)
                if goes_on:
                    below.append(onednn.linear(gradient, transposed))
            found[:0] = of_weight.t() if wants_weight else None, of_bias if wants_bias else None
            if goes_on:
                before = ctx.layers[depth - 1] if depth else None
                scale = before.dropout.scale if before and before.dropout else 1.0
                above = _input_gradient(layer, RowPointers.to(*below), before.rows if before else ctx.sources, scale)
        of_x = above.of(slice(0, ctx.sources), torch.float32) if above and ctx.needs_input_grad[0] else None
        return of_x, None, None, None, *found


def _input_gradient(layer: LinearLayer, of_inputs: RowPointers, sources: int, factor: float) -> Total:
    """Return `factor` times the gradient of a layer's `x`, as sums over the gradient of its gathered inputs."""
    width, found = of_inputs.width // len(layer.weights), []
    factors = None if factor == 1 else np.full(sources, factor, np.float32)
    if (term := layer.neighbors) is not None:
        assert term.block.neighbor_sum is None, "A stored sum is of features that are not learned"
        of_sums = of_inputs.columns(0, width)
        indptr, target, position = by_source(*term.block.csr, sources)
        weight = np.ones(len(target), np.float32)
        for values, index in ((term.scale, target), (term.edge_weight, position)):
            if values is not None:
                weight *= as_floats(values).take(index)
        found.append(RowSums(indptr, of_sums.select(target), weight, factors))
        if term.own_weight is not None:
            found.append(RowSums.each(of_sums, _diagonal(layer) * np.float32(factor)))
    if layer.root is not None:
        found.append(RowSums.each(of_inputs.columns(of_inputs.width - width, width), factors))
    return Total(found)


def _diagonal(layer: LinearLayer) -> np.ndarray:
    assert layer.neighbors is not None and layer.neighbors.own_weight is not None
    return as_floats(layer.neighbors.own_weight.reshape(-1).expand(layer.rows))
