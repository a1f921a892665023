"""`model.name: hgt`: the heterogeneous graph transformer (Hu et al., 2020). Attention is always in float32."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from raygnn.models.builtin.base import BuiltInModel
from raygnn.models.builtin.gat import GAT
from raygnn.models.builtin.heterogeneous import ByEdgeType, HeteroConvolution, HeteroShape

if TYPE_CHECKING:
    from torch import Tensor, nn

    from raygnn.models.batch import Batch, Features

_MOST_COPIES = 2  # of keys and values that `HGTConv.forward` may make, for each of the graph's nodes and edges


class HeteroHgt(HeteroConvolution):
    """One `HGTConv` serves all types. It knows them by their indices, since it makes attribute names of their names.

    `HGTConv` has no output for a node type that no edge type leads to. Such nodes keep their input.
    """

    needs_equal_widths = True
    attends_across_types = True
    row_copies = 4

    def build_roots(self, shape: HeteroShape) -> list[nn.Module]:
        return []

    def build_convs(self, shape: HeteroShape) -> list[nn.Module]:
        from torch_geometric.nn import HGTConv

        index = {name: str(at) for at, name in enumerate(shape.widths)}
        edges = [(index[source], str(at), index[target]) for at, (source, _, target) in enumerate(shape.edge_widths)]
        return [HGTConv(shape.hidden, shape.hidden, (list(index.values()), edges), shape.heads)]

    def plain_roots(
        self, layer: Any, x: dict[str, Tensor], edge_index: ByEdgeType, edge_type: ByEdgeType
    ) -> dict[str, Tensor]:
        """Run the whole layer.

        `HGTConv.forward` copies every source for each edge type. Where hundreds of relations would make that far
        larger than the graph, the same function is computed from the edges.
        """
        from raygnn.models.ops.hgt_layer import hgt_conv

        (conv,), counts = layer.convs, list(map(len, x.values()))
        edges = {at: edge_index[name] for at, name in enumerate(layer.edge_types) if edge_index[name].numel()}
        copies = sum(len(x[layer.edge_types[at][0]]) for at in edges)
        if 0 < copies <= _MOST_COPIES * (sum(counts) + sum(each.shape[1] for each in edges.values())):
            by_index = dict(zip(conv.node_types, x.values(), strict=True))
            out = by_index | conv(by_index, {conv.edge_types[at]: each for at, each in edges.items()})
            return dict(zip(x, out.values(), strict=True))
        ordered = {at: tuple(each[:, each[1].argsort(stable=True)]) for at, each in edges.items()}
        return dict(zip(x, hgt_conv(conv, list(x.values()), counts, ordered), strict=True))

    def plain_term(
        self, layer: Any, index: int, x: tuple[Tensor, Tensor], edge_index: Tensor, edge_attr: Tensor | None
    ) -> None:
        return None

    def compile_kernels(self) -> None:
        GAT.compile_kernels()

    def sampled_layer(self, layer: Any, x: Sequence[Features], batch: Batch, hops_left: int) -> list[Tensor]:
        from raygnn.models.ops.hgt_layer import hgt_layer

        return hgt_layer(layer, x, batch, hops_left)


class Hgt(BuiltInModel):
    """Always a `TypedGNN`, even on a homogeneous graph."""

    settings = ("heads",)
    between_layers = ("norm",)  # `HGTConv` has a residual connection of its own, with a learned gate.
    heterogeneous = HeteroHgt()


HGT = Hgt()
