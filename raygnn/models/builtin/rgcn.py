"""`model.name: rgcn`: the relational graph convolutional network (Schlichtkrull et al., 2018)."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from raygnn.models.builtin.base import BuiltInModel
from raygnn.models.builtin.heterogeneous import EdgeType, HeteroConvolution, HeteroShape

if TYPE_CHECKING:
    from torch import Tensor, nn


class HeteroRgcn(HeteroConvolution):
    """One `RGCNConv` serves all edge types and has the root too. Its relations share bases, and so need one width."""

    needs_equal_widths = True

    def build_roots(self, shape: HeteroShape) -> list[nn.Module]:
        return []

    def build_convs(self, shape: HeteroShape) -> list[nn.Module]:
        from torch_geometric.nn import RGCNConv

        return [RGCNConv(shape.hidden, shape.hidden, len(shape.edge_widths), shape.bases)]

    def plain_roots(self, layer: Any, x: dict[str, Tensor], edge_index: Mapping[EdgeType, Tensor]) -> dict[str, Tensor]:
        """Run the whole layer, on the graph with all node types concatenated."""
        import torch

        sizes = list(map(len, x.values()))
        first = dict(zip(x, accumulate(sizes, initial=0), strict=False))
        edges = [edge_index[t] + edge_index[t].new_tensor([[first[t[0]]], [first[t[2]]]]) for t in layer.edge_types]
        relation = torch.cat([torch.full_like(each[0], at) for at, each in enumerate(edges)])
        out = layer.convs[0](torch.cat(list(x.values())), torch.cat(edges, dim=1), relation)
        return dict(zip(x, out.split(sizes), strict=True))

    def plain_term(
        self, layer: Any, index: int, x: tuple[Tensor, Tensor], edge_index: Tensor, edge_attr: Tensor | None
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
        return [each.t() for each in weights.unbind()]  # Indexing would make a whole gradient for each relation.


class Rgcn(BuiltInModel):
    """Always a `TypedGNN`, even on a homogeneous graph."""

    settings = ("bases",)
    heterogeneous = HeteroRgcn()


RGCN = Rgcn()
