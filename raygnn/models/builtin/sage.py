"""`model.name: sage`: GraphSAGE with mean aggregation (Hamilton et al., 2017)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from raygnn.models.builtin.base import BuiltInModel
from raygnn.models.builtin.heterogeneous import HeteroConvolution, HeteroShape
from raygnn.models.builtin.rgcn import call_rgcn_conv
from raygnn.models.linear_layer import LinearLayer, Neighbors
from raygnn.models.ops.convolution import Convolution, Rows, Summing, sums
from raygnn.models.ops.products import project

if TYPE_CHECKING:
    from torch import Tensor, nn

    from raygnn.models.batch import Features
    from raygnn.models.ops.block import Block


class HeteroSage(HeteroConvolution):
    """A mean and a weight for each relation. For a relation column, that is an `RGCNConv` without a root."""

    def build_convs(self, shape: HeteroShape) -> list[nn.Module]:
        from torch_geometric.nn import RGCNConv, SAGEConv

        sources = [shape.widths[source] for source, _, _ in shape.edge_widths]
        return [
            RGCNConv(width, shape.hidden, relations, root_weight=False, bias=False)
            if relations
            else SAGEConv(width, shape.hidden, root_weight=False, bias=False)
            for width, relations in zip(sources, shape.edge_relations, strict=True)
        ]

    def plain_relational_term(
        self, layer: Any, index: int, x: tuple[Tensor, Tensor], edge_index: Tensor, edge_type: Tensor
    ) -> Tensor:
        return call_rgcn_conv(layer.convs[index], x, edge_index, edge_type)

    def sampled_weights(self, layer: Any) -> list[Tensor]:
        convs = zip(layer.convs, layer.edge_relations, strict=True)
        return [conv.weight if relations else conv.lin_l.weight for conv, relations in convs]


class LayerwiseSage(Summing):
    def own(self, x: Features, message: Tensor) -> Tensor:
        return project(x, self.layer.lin_r.weight) if self.projects_first else message

    def update(self, total: Tensor, own: Tensor, rows: Rows) -> Tensor:
        total = total / rows.degree.clamp(min=1)[:, None] if self.layer.aggr == "mean" else total
        return self.finish(total, self.linear.bias) + (own if self.projects_first else self.layer.lin_r(own))


class Sage(BuiltInModel):
    pyg_class = "GraphSAGE"
    heterogeneous = HeteroSage()
    takes_relation_column = True
    first_sum = "mean"

    def linear_layers(self, conv: Any, block: Block) -> list[LinearLayer]:
        mean = Neighbors(block, conv.lin_l.weight, scale=block.inverse_size)
        return [LinearLayer(block.targets, mean, conv.lin_r.weight, conv.lin_l.bias)]

    def layerwise(self, conv: Any) -> Convolution | None:
        from torch_geometric.nn import SAGEConv

        is_plain = type(conv) is SAGEConv and conv.root_weight and not (conv.normalize or conv.project)
        return LayerwiseSage(conv, conv.lin_l) if is_plain and (sums(conv) or conv.aggr == "mean") else None


SAGE = Sage()
