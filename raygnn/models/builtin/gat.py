"""`model.name: gat`: the graph attention network (Veličković et al., 2018). Attention is always in float32."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from raygnn.models.builtin.base import BuiltInModel, EdgeDropout, LayerShape, LayerwiseSize
from raygnn.models.builtin.heterogeneous import HeteroConvolution, HeteroShape, SampledMessages, SampledTerm
from raygnn.models.ops.convolution import Convolution, Rows, sums
from raygnn.models.ops.products import project

if TYPE_CHECKING:
    from torch import Tensor, nn

    from raygnn.models.batch import Features
    from raygnn.models.ops.block import Block


class HeteroGat(HeteroConvolution):
    """Attention within each edge type, without self loops. Edge features take part in the scores."""

    reads_targets = True

    def build_convs(self, shape: HeteroShape) -> list[nn.Module]:
        from torch_geometric.nn import GATConv

        return [
            GATConv(
                (shape.widths[source], shape.widths[target]),
                shape.hidden // shape.heads,
                shape.heads,
                add_self_loops=False,
                edge_dim=edge_width or None,
                bias=False,
            )
            for (source, _, target), edge_width in shape.edge_widths.items()
        ]

    def plain_term(
        self, layer: Any, index: int, x: tuple[Tensor, Tensor], edge_index: Tensor, edge_attr: Tensor | None
    ) -> Tensor:
        return layer.convs[index](x, edge_index, edge_attr)

    def compile_kernels(self) -> None:
        GAT.compile_kernels()

    def sampled_terms(self, layer: Any) -> SampledTerm:
        from raygnn.models.ops import attention

        def term(index: int, x: Features, own: Features, block: Block) -> Tensor:
            conv = layer.convs[index]
            as_source = attention.node_scores(x, conv.lin_src.weight, conv.att_src)[:, 0]
            as_target = attention.node_scores(own, conv.lin_dst.weight, conv.att_dst, block.targets)[:, 0]
            share = self._shares(conv, attention.additive_scores(block, as_source, as_target), block)
            return attention.projected_sum_by_head(block, x, conv.lin_src.weight, share).flatten(1)

        return term

    def sampled_messages(self, layer: Any) -> SampledMessages:
        from raygnn.models.ops import attention

        def messages(index: int, x: Tensor, own: Any, block: Block) -> Tensor:
            conv = layer.convs[index]
            h = project(x, conv.lin_src.weight).float().unflatten(1, (conv.heads, -1))
            score = (h * conv.att_src).sum(-1) + attention.node_scores(own, conv.lin_dst.weight, conv.att_dst)[:, 0]
            return (h * self._shares(conv, score, block)[..., None]).flatten(1)

        return messages

    def _shares(self, conv: Any, score: Tensor, block: Block) -> Tensor:
        """Return the attention weights, given the sum of the scores of each edge's ends."""
        from torch.nn.functional import leaky_relu

        from raygnn.models.ops import attention

        if (attr := block.all_edges.attr) is not None:
            score = score + attention.node_scores(attr, conv.lin_edge.weight, conv.att_edge, block.edges)[:, 0]
        return attention.softmax(block, leaky_relu(score, conv.negative_slope))


class LayerwiseGat(Convolution):
    """For each head, a message ends with the node's score as a source, and a total with the sum of the weights."""

    aggregation, loops, projects_first = "attention", True, True

    def message(self, x: Features, rows: Rows) -> Tensor:
        import torch

        h = project(x, self.layer.lin.weight).float().unflatten(1, (self.layer.heads, -1))
        return torch.cat([h, (h * self.layer.att_src).sum(-1, keepdim=True)], dim=-1).flatten(1)

    def own(self, x: Features, message: Tensor) -> Tensor:
        return (message.unflatten(1, (self.layer.heads, -1))[..., :-1] * self.layer.att_dst).sum(-1)

    def update(self, total: Tensor, own: Tensor, rows: Rows) -> Tensor:
        total = total.unflatten(1, (self.layer.heads, -1))
        out = total[..., :-1] / total[..., -1:]
        out = out.flatten(1) if self.layer.concat else out.mean(dim=1)
        return out if self.layer.bias is None else out + self.layer.bias


class Gat(BuiltInModel):
    pyg_class = "GAT"
    settings = ("heads",)
    heterogeneous = HeteroGat()
    attends_to_self_loop = True

    def layerwise_size(self, layer: LayerShape, *, learning: bool) -> LayerwiseSize:
        width = layer.all_heads + layer.heads
        return LayerwiseSize(width, per_source=width * (1 + learning), per_target=width, per_edge=8 * width)

    def compile_kernels(self) -> None:
        from raygnn.models.cpu import attention_kernels

        attention_kernels.compile_kernels(pairs=False)

    def sampled_layer(self, conv: Any, x: Features, block: Block, dropout: EdgeDropout | None) -> Tensor:
        import torch
        from torch.nn.functional import leaky_relu

        from raygnn.models.ops import attention

        looped, att = attention.with_self_loops(block), torch.cat([conv.att_src, conv.att_dst])
        as_source, as_target = attention.node_scores(x, conv.lin.weight, att).unbind(1)
        score = leaky_relu(attention.additive_scores(looped, as_source, as_target), conv.negative_slope)
        share = attention.softmax_with_one_loop(looped, score, dropout)
        out = attention.projected_sum_by_head(looped, x, conv.lin.weight, share)
        return attention.join_heads(out, concat=conv.concat, bias=conv.bias)

    def layerwise(self, conv: Any) -> Convolution | None:
        from torch_geometric.nn import GATConv

        is_plain = type(conv) is GATConv and conv.add_self_loops and conv.lin is not None and not conv.residual
        if is_plain and sums(conv) and conv.att_src.requires_grad >= conv.att_dst.requires_grad:
            return LayerwiseGat(conv)
        return None


GAT = Gat()
