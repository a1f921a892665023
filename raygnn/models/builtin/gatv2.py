"""`model.name: gatv2`: graph attention in which the ranking of neighbours depends on the target (Brody et al., 2022).

It is PyG's `GAT(v2=True)`. Dropout is applied between layers, and not to the attention weights.
"""

from __future__ import annotations

from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from raygnn.models.builtin.base import BuiltInModel, EdgeDropout, LayerShape, LayerwiseSize
from raygnn.models.ops.products import project

if TYPE_CHECKING:
    from torch import Tensor

    from raygnn.models.batch import Features
    from raygnn.models.ops.block import Block


class GatV2(BuiltInModel):
    """A score needs both ends' whole rows, so there is no `layerwise`: a pass calls PyG's layer on each chunk."""

    pyg_class = "GAT"
    pyg_args = MappingProxyType({"v2": True})
    settings = ("heads",)
    attends_to_self_loop = True

    def layerwise_size(self, layer: LayerShape, *, learning: bool) -> LayerwiseSize:
        """The layer's inputs are its messages."""
        per_source = layer.inputs * (1 + learning)
        return LayerwiseSize(layer.inputs, per_source, per_target=layer.outputs, per_edge=16 * layer.all_heads)

    def prepare(self, module: Any) -> None:
        """PyG's layer would draw its masks from torch's generator, and they would depend on the chunks."""
        for conv in module.convs:
            conv.dropout = 0.0

    def compile_kernels(self) -> None:
        from raygnn.models.cpu import attention_kernels

        attention_kernels.compile_kernels(pairs=True)

    def sampled_layer(self, conv: Any, x: Features, block: Block, dropout: EdgeDropout | None) -> Tensor:
        from raygnn.models.ops import attention

        looped, shape = attention.with_self_loops(block), (-1, conv.heads, conv.out_channels)
        h = project(x, conv.lin_l.weight, conv.lin_l.bias).float().view(shape)
        as_target = project(x, conv.lin_r.weight, conv.lin_r.bias, block.targets).float().view(shape)
        score = attention.pair_scores(looped, h, as_target, conv.att, conv.negative_slope)
        out = attention.sum_by_head(looped, h, attention.softmax_with_one_loop(looped, score))
        return attention.join_heads(out, concat=conv.concat, bias=conv.bias)


GATV2 = GatV2()
