"""`model.name: gin`: the graph isomorphism network (Xu et al., 2019)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from raygnn.models.builtin.base import BuiltInModel
from raygnn.models.linear_layer import LinearLayer, Neighbors
from raygnn.models.ops.convolution import Convolution, Rows, Summing, sums

if TYPE_CHECKING:
    from torch import Tensor

    from raygnn.models.batch import Features
    from raygnn.models.ops.block import Block


class LayerwiseGin(Summing):
    """If the layer's MLP begins with a linear layer, that one can go before the sum."""

    def __init__(self, layer: Any) -> None:
        from torch import nn
        from torch_geometric.nn import MLP, Linear

        steps = list(layer.nn) if type(layer.nn) is nn.Sequential else [layer.nn]
        if type(mlp := layer.nn) is MLP and len(mlp.lins) == 2 and mlp.plain_last and mlp.act is not None:
            steps = [mlp.lins[0], mlp.act, mlp.lins[1]] if isinstance(mlp.norms[0], nn.Identity) else steps
        is_linear = type(steps[0]) in (nn.Linear, Linear)
        super().__init__(layer, steps[0] if is_linear else None)
        self._rest = steps[is_linear:]

    def own(self, x: Features, message: Tensor) -> Tensor:
        return message

    def update(self, total: Tensor, own: Tensor, rows: Rows) -> Tensor:
        x = total + (1 + self.layer.eps) * own
        x = x if self.linear is None else self.finish(x, self.linear.bias)
        for step in self._rest:
            x = step(x)
        return x


class Gin(BuiltInModel):
    pyg_class = "GIN"
    first_sum = "sum"

    def linear_layers(self, conv: Any, block: Block) -> list[LinearLayer]:
        """Scale the sample's sum up to estimate the sum over all neighbours."""

        first, second = conv.nn.lins
        total = Neighbors(block, first.weight, scale=block.sampling_ratio, own_weight=1 + conv.eps)
        return [
            LinearLayer(block.targets, total, bias=first.bias, relu=True),
            LinearLayer(block.targets, root=second.weight, bias=second.bias),
        ]

    def layerwise(self, conv: Any) -> Convolution | None:
        from torch_geometric.nn import GINConv

        return LayerwiseGin(conv) if type(conv) is GINConv and sums(conv) else None


GIN = Gin()
