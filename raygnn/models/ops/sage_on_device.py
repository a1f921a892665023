"""A fused GraphSAGE for dense features on a GPU: all layers, forward and backward, as one autograd function.

A step on a GPU is bound by how many kernels the host launches. Here a layer is one kernel that gathers and aggregates,
one product, `[mean of neighbours, own row] @ [W_l, W_r]ᵀ + b`, and one kernel for the ReLU and the dropout.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from raygnn.device_ops.selection import ops_for
from raygnn.device_ops.with_torch import TorchOps
from raygnn.models.batch import Batch
from raygnn.models.ops.block import Block


def sage_on_device(convs: Sequence[Any], batch: Batch, dropout: float, keys: Sequence[int]) -> Tensor:
    """Run the `SAGEConv` layers `convs` on a batch, and return the seeds' outputs. `keys` seed each layer's dropout."""
    blocks = [Block.within(hops, batch) for hops in reversed(range(len(convs)))]
    parameters = [each for conv in convs for each in (conv.lin_l.weight, conv.lin_r.weight, conv.lin_l.bias)]
    nodes, kind = batch.nodes[0], parameters[0].device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
    with torch.autocast(kind, enabled=False):
        return Stack.apply(nodes.x, nodes.x_index, blocks, dropout, keys, dtype, *parameters)


class Stack(torch.autograd.Function):
    """The layers, from the features to the outputs. `parameters` has three tensors for each layer."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        index: Tensor | None,
        blocks: list[Block],
        dropout: float,
        keys: Sequence[int],
        dtype: torch.dtype,
        *parameters: Tensor,
    ) -> Tensor:
        ops, ctx.scale, ctx.layers = ops_for(x.device), 1 / (1 - dropout), []
        for depth, (block, key) in enumerate(zip(blocks, keys, strict=True)):
            of_mean, of_own, bias = parameters[3 * depth : 3 * depth + 3]
            weight = torch.cat([of_mean, of_own], dim=1).to(dtype)
            joined = ops.call(TorchOps.mean_and_own, x.contiguous(), index, block.indptr, block.source, dtype)
            if any(ctx.needs_input_grad):
                ctx.layers.append((block, x if depth else None, joined, weight))
            x, index = torch.addmm(bias.to(dtype), joined, weight.t()), None
            if depth < len(blocks) - 1:
                x = ops.call(TorchOps.relu_dropout_, x, block.input_id, dropout, key)
        return x

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (gradient,), found = grads, list[Tensor]()
        while ctx.layers:
            block, activation, joined, weight = ctx.layers.pop()
            found[:0] = *(gradient.t() @ joined).float().chunk(2, dim=1), gradient.sum(dim=0, dtype=torch.float32)
            if activation is not None:
                arguments = gradient @ weight, block.indptr, block.source, activation, ctx.scale
                gradient = ops_for(gradient.device).call(TorchOps.mean_and_own_gradient, *arguments)
        return *[None] * 6, *found
