"""`model.name: sage`: GraphSAGE with mean aggregation (Hamilton et al., 2017)."""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING, Any

from raygnn.models.builtin.base import BuiltInModel, EdgeDropout
from raygnn.models.builtin.heterogeneous import HeteroConvolution, HeteroShape, SampledTerm
from raygnn.models.ops.convolution import Convolution, Rows, Summing, sums
from raygnn.models.ops.products import project

if TYPE_CHECKING:
    from torch import Tensor, nn

    from raygnn.models.batch import Batch, Features
    from raygnn.models.ops.block import Block


class HeteroSage(HeteroConvolution):
    def build_convs(self, shape: HeteroShape) -> list[nn.Module]:
        from torch_geometric.nn import SAGEConv

        sources = [shape.widths[source] for source, _, _ in shape.edge_widths]
        return [SAGEConv(width, shape.hidden, root_weight=False, bias=False) for width in sources]

    def sampled_terms(self, layer: Any) -> SampledTerm:
        return lambda index, x, _, block: block.convolve(x, layer.convs[index].lin_l.weight, block.mean_weight)


class LayerwiseSage(Summing):
    def own(self, x: Features, message: Tensor) -> Tensor:
        return project(x, self.layer.lin_r.weight) if self.projects_first else message

    def update(self, total: Tensor, own: Tensor, rows: Rows) -> Tensor:
        total = total / rows.degree.clamp(min=1)[:, None] if self.layer.aggr == "mean" else total
        return self.finish(total, self.linear.bias) + (own if self.projects_first else self.layer.lin_r(own))


class Sage(BuiltInModel):
    pyg_class = "GraphSAGE"
    heterogeneous = HeteroSage()

    def fused_memory(self, widths: list[int], nodes: list[int], *, learning: bool) -> int:
        """Each layer keeps its concatenated inputs and its outputs. The backward pass adds one layer's gradients."""
        layers = list(zip(reversed(nodes[:-1]), pairwise(widths), strict=True))
        joined, results = zip(*((rows * 2 * inputs, rows * outputs) for rows, (inputs, outputs) in layers), strict=True)
        return sum(results) + (sum(joined) + max(joined[1:], default=0) if learning else 0)

    def compile_kernels(self) -> None:
        from raygnn.models.ops import sage_stack

        sage_stack.compile_kernels()

    def sampled_layer(self, conv: Any, x: Features, block: Block, dropout: EdgeDropout) -> Tensor:
        neighbours = block.convolve(x, conv.lin_l.weight, block.mean_weight)
        return neighbours + project(x, conv.lin_r.weight, conv.lin_l.bias, block.targets)

    def fused_forward(self, module: Any, batch: Batch, dropout: float) -> Tensor:
        from raygnn.device_ops.selection import uses_numba
        from raygnn.models.ops.sage_on_device import sage_on_device
        from raygnn.models.ops.sage_stack import sage_stack
        from raygnn.sampling.kernels import derive_key

        keys = [derive_key(batch.key, "nodes", depth) for depth in range(len(module.convs))]
        stack = sage_stack if uses_numba(batch.edges[0].source.device) else sage_on_device
        return stack(module.convs, batch, dropout, keys)

    def layerwise(self, conv: Any) -> Convolution | None:
        from torch_geometric.nn import SAGEConv

        is_plain = type(conv) is SAGEConv and conv.root_weight and not (conv.normalize or conv.project)
        return LayerwiseSage(conv, conv.lin_l) if is_plain and (sums(conv) or conv.aggr == "mean") else None


SAGE = Sage()
