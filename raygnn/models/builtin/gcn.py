"""`model.name: gcn`: the graph convolutional network (Kipf and Welling, 2017).

As in PyG, every node has exactly one self loop, whatever the graph says.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from raygnn.models.builtin.base import BuiltInModel
from raygnn.models.linear_layer import LinearLayer, Neighbors
from raygnn.models.ops.convolution import Convolution, Rows, Summing, inverse_root, sums

if TYPE_CHECKING:
    from torch import Tensor

    from raygnn.models.batch import Features
    from raygnn.models.ops.block import Block


class LayerwiseGcn(Summing):
    loops = True

    def message(self, x: Features, rows: Rows) -> Tensor:
        return super().message(x, rows) * inverse_root(rows.degree_with_loop)[:, None]

    def update(self, total: Tensor, own: Tensor, rows: Rows) -> Tensor:
        return self.finish(total * inverse_root(rows.degree_with_loop)[:, None], self.layer.bias)


class Gcn(BuiltInModel):
    pyg_class = "GCN"
    uses_edge_weights = True
    needs_degrees = True
    first_sum = "normalized"
    keeps_own_row = False

    def linear_layers(self, conv: Any, block: Block) -> list[LinearLayer]:
        """Normalise by the degrees in the whole graph, and scale the sample's sum up to estimate the whole one."""

        if block.neighbor_sum is not None:
            return [LinearLayer(block.targets, Neighbors(block, conv.lin.weight), bias=conv.bias)]
        degree, stored = block.all_edges.plain_degree, block.all_edges.weight
        assert degree is not None
        is_weighted = degree.dim() == 2
        norm = inverse_root(degree.sum(dim=1) if is_weighted else degree + 1)
        own = norm[: block.targets]
        weight, own_weight = norm.index_select(0, block.source).mul_(block.source != block.target), own.square()
        if is_weighted:
            assert stored is not None
            weight, own_weight = weight * stored[: block.edges], own * degree[: block.targets, 1] * own
        total = Neighbors(block, conv.lin.weight, weight, own * block.sampling_ratio, own_weight)
        return [LinearLayer(block.targets, total, bias=conv.bias)]

    def layerwise(self, conv: Any) -> Convolution | None:
        from torch_geometric.nn import GCNConv

        is_plain = type(conv) is GCNConv and conv.normalize and conv.add_self_loops and not conv.improved
        return LayerwiseGcn(conv, conv.lin) if is_plain and sums(conv) else None


GCN = Gcn()
