"""`model.name: rgcn`: the relational graph convolutional network (Schlichtkrull et al., 2018)."""

from __future__ import annotations

from itertools import accumulate
from typing import TYPE_CHECKING, Any

from raygnn.models.builtin.base import BuiltInModel
from raygnn.models.builtin.heterogeneous import ByEdgeType, HeteroConvolution, HeteroShape

if TYPE_CHECKING:
    from torch import Tensor, nn


def call_rgcn_conv(conv: Any, x: Any, edge_index: Tensor, edge_type: Tensor) -> Tensor:
    """Call an `RGCNConv` without pyg-lib's kernel, which takes one mean over all relations, not one for each."""
    from torch_geometric import backend

    earlier, backend.use_segment_matmul = backend.use_segment_matmul, False
    try:
        return conv(x, edge_index, edge_type)
    finally:
        backend.use_segment_matmul = earlier


class HeteroRgcn(HeteroConvolution):
    """One `RGCNConv` serves all edge types and has the root too. Its relations share bases, and so need one width."""

    needs_equal_widths = True

    def build_roots(self, shape: HeteroShape) -> list[nn.Module]:
        return []

    def build_convs(self, shape: HeteroShape) -> list[nn.Module]:
        from torch_geometric.nn import RGCNConv

        return [RGCNConv(shape.hidden, shape.hidden, sum(shape.relation_counts), shape.bases)]

    def plain_roots(
        self, layer: Any, x: dict[str, Tensor], edge_index: ByEdgeType, edge_type: ByEdgeType
    ) -> dict[str, Tensor]:
        """Run the whole layer, on the graph with all node types concatenated."""
        import torch

        sizes = list(map(len, x.values()))
        first = dict(zip(x, accumulate(sizes, initial=0), strict=False))
        edges = [edge_index[t] + edge_index[t].new_tensor([[first[t[0]]], [first[t[2]]]]) for t in layer.edge_types]
        firsts = zip(layer.edge_types, accumulate(layer.relation_counts, initial=0), strict=False)
        relation = torch.cat([start + edge_type.get(t, torch.zeros_like(edge_index[t][0])) for t, start in firsts])
        out = call_rgcn_conv(layer.convs[0], torch.cat(list(x.values())), torch.cat(edges, dim=1), relation)
        return dict(zip(x, out.split(sizes), strict=True))

    def plain_term(
        self, layer: Any, index: int, x: tuple[Tensor, Tensor], edge_index: Tensor, edge_attr: Tensor | None
    ) -> None:
        return None

    def plain_relational_term(
        self, layer: Any, index: int, x: tuple[Tensor, Tensor], edge_index: Tensor, edge_type: Tensor
    ) -> None:
        return None

    def sampled_roots(self, layer: Any, node_types: int) -> list[tuple[Tensor, Tensor]]:
        (conv,) = layer.convs
        return [(conv.root.t(), conv.bias)] * node_types

    def sampled_weights(self, layer: Any) -> list[Tensor]:
        (conv,) = layer.convs
        weights = conv.weight
        if conv.comp is not None:
            weights = (conv.comp @ weights.flatten(1)).unflatten(1, conv.root.shape)
        parts = weights.split(layer.relation_counts)  # Indexing would make a whole gradient for each edge type.
        return [each if count else each.squeeze(0).t() for each, count in zip(parts, layer.edge_relations, strict=True)]


class Rgcn(BuiltInModel):
    """Always a `TypedGNN`, even on a homogeneous graph."""

    settings = ("bases",)
    heterogeneous = HeteroRgcn()
    takes_relation_column = True


RGCN = Rgcn()
