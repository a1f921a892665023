"""CompGCN's layer as plain PyG, and its aggregation on a sampled block without a copy of a row for each edge."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch_geometric.nn import MessagePassing

from raygnn.device_ops.selection import uses_numba
from raygnn.graph.compiled import kernel
from raygnn.models.cpu.layers import as_floats
from raygnn.models.cpu.pointers import check_index
from raygnn.models.cpu.threads import in_parallel
from raygnn.models.ops.block import Block

_COLUMNS_FOR_A_THREAD = 64  # Threads share out the columns, so that each sum keeps its order.


class CompGCNConv(MessagePassing):
    """The mean of `x_j * relations[edge_type]` over a node's edges of one direction, through that direction's weight.

    `directions` has `original`, `inverse` or both. `root` is the term of the self loop.
    """

    def __init__(self, channels: int, directions: Collection[str]) -> None:
        super().__init__(aggr="mean")
        self.lins = nn.ModuleDict({each: nn.Linear(channels, channels, bias=False) for each in sorted(directions)})
        self.lin_loop, self.loop = nn.Linear(channels, channels), nn.Parameter(torch.ones(channels))

    def root(self, x: Tensor) -> Tensor:
        return self.lin_loop(x * self.loop)

    def forward(
        self, x: tuple[Tensor, Tensor], edge_index: Tensor, edge_type: Tensor, relations: Tensor, direction: str
    ) -> Tensor:
        return self.lins[direction](self.propagate(edge_index, x=x, relation=relations.index_select(0, edge_type)))

    def message(self, x_j: Tensor, relation: Tensor) -> Tensor:
        return x_j * relation


class RelationEmbeddings(nn.Module):
    """One layer's embedding of each relation: learned in the first layer, and then a linear map of the layer before."""

    def __init__(self, relations: int, channels: int, earlier: "RelationEmbeddings | None") -> None:
        super().__init__()
        self._earlier = (earlier,)  # In a tuple it is no submodule, so its weights are saved once.
        initial = (
            torch.randn(relations, channels) if earlier is None else torch.randn(channels, channels) / channels**0.5
        )
        self.weight = nn.Parameter(initial)

    def forward(self) -> Tensor:
        (earlier,) = self._earlier
        return self.weight if earlier is None else earlier() @ self.weight


def composed_mean(x: Tensor, relations: Tensor, block: Block) -> Tensor:
    """Return for each target the mean, over its edges, of the source's row times the row of the edge's relation."""
    x, relations = x.float(), relations.float()
    if uses_numba(x.device):
        total = _ComposedSum.apply(x, relations, block)
    else:
        messages = x.index_select(0, block.source) * relations.index_select(0, block.relation)
        total = x.new_zeros(block.targets, x.shape[1]).index_add_(0, block.target, messages)
    return total / block.sample_size[:, None]


def compile_kernels() -> None:
    one, index = torch.ones(1, 1), np.zeros(1, np.int32)
    _sum_of_products(1, index, one, index, one, index)


class _ComposedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, relations: Tensor, block: Block) -> Tensor:
        ctx.edges = [each.int().contiguous().numpy() for each in (block.source, block.relation, block.target)]
        source, relation, target = ctx.edges
        check_index(source, len(x))
        check_index(relation, len(relations))
        ctx.save_for_backward(x, relations)
        return _sum_of_products(block.targets, target, x, source, relations, relation)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (x, relations), (source, relation, target) = ctx.saved_tensors, ctx.edges
        of_x = _sum_of_products(len(x), source, grads[0], target, relations, relation)
        return of_x, _sum_of_products(len(relations), relation, grads[0], target, x, source), None


def _sum_of_products(
    rows: int, into: np.ndarray, left: Tensor, of_left: np.ndarray, right: Tensor, of_right: np.ndarray
) -> Tensor:
    """Return a matrix of `rows`, in which edge `e` adds `left[of_left[e]] * right[of_right[e]]` to row `into[e]`."""
    width = left.shape[1]
    out = torch.zeros(rows, width, dtype=torch.float32)
    size = _COLUMNS_FOR_A_THREAD * -(-width // (_COLUMNS_FOR_A_THREAD * torch.get_num_threads()))
    args = out.numpy(), into, as_floats(left), of_left, as_floats(right), of_right
    in_parallel(_add_products, args, [(low, min(low + size, width)) for low in range(0, width, size)])
    return out


@kernel
def _add_products(
    out: np.ndarray,
    into: np.ndarray,
    left: np.ndarray,
    of_left: np.ndarray,
    right: np.ndarray,
    of_right: np.ndarray,
    low: int,
    high: int,
) -> None:
    for edge in range(len(into)):
        total, one, other = out[into[edge], low:high], left[of_left[edge], low:high], right[of_right[edge], low:high]
        for column in range(len(total)):
            total[column] += one[column] * other[column]
