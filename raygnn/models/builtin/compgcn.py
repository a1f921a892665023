"""`model.name: compgcn`: composition-based graph convolution (Vashishth et al., 2020), composed by multiplication."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from raygnn.models.builtin.base import BuiltInModel
from raygnn.models.builtin.heterogeneous import (
    ByEdgeType,
    EdgeType,
    HeteroConvolution,
    HeteroShape,
    SampledMessages,
    SampledTerm,
)
from raygnn.models.ops.products import project

if TYPE_CHECKING:
    from torch import Tensor, nn

    from raygnn.models.batch import Features
    from raygnn.models.ops.block import Block


def _direction(edge_type: EdgeType) -> str:
    return "inverse" if edge_type[1].startswith("rev_") else "original"


class HeteroCompGcn(HeteroConvolution):
    """One `CompGCNConv` serves all edge types. An edge type without a relation column is one relation."""

    needs_equal_widths = True
    adds_up_relations = False

    def build_roots(self, shape: HeteroShape) -> list[nn.Module]:
        return []

    def build_convs(self, shape: HeteroShape) -> list[nn.Module]:
        from raygnn.models.ops.composition import CompGCNConv

        return [CompGCNConv(shape.hidden, set(map(_direction, shape.edge_widths)))]

    def link_layers(self, layers: Sequence[Any]) -> None:
        from raygnn.models.ops.composition import RelationEmbeddings

        earlier = None
        for layer in layers:
            width = len(layer.convs[0].loop)
            layer.relations = earlier = RelationEmbeddings(sum(layer.relation_counts), width, earlier)

    def plain_roots(
        self, layer: Any, x: dict[str, Tensor], edge_index: ByEdgeType, edge_type: ByEdgeType
    ) -> dict[str, Tensor]:
        return {name: layer.convs[0].root(h) for name, h in x.items()}

    def plain_term(
        self, layer: Any, index: int, x: tuple[Tensor, Tensor], edge_index: Tensor, edge_attr: Tensor | None
    ) -> Tensor:
        return self.plain_relational_term(layer, index, x, edge_index, edge_index.new_zeros(edge_index.shape[1]))

    def plain_relational_term(
        self, layer: Any, index: int, x: tuple[Tensor, Tensor], edge_index: Tensor, edge_type: Tensor
    ) -> Tensor:
        numbers = edge_type + sum(layer.relation_counts[:index])
        return layer.convs[0](x, edge_index, numbers, layer.relations(), _direction(layer.edge_types[index]))

    def compile_kernels(self) -> None:
        from raygnn.models.ops import composition

        composition.compile_kernels()

    def sampled_roots(self, layer: Any, node_types: int) -> list[tuple[Tensor, Tensor]]:
        (conv,) = layer.convs
        return [(conv.lin_loop.weight * conv.loop, conv.lin_loop.bias)] * node_types

    def sampled_terms(self, layer: Any) -> SampledTerm:
        from raygnn.models.ops.composition import composed_mean

        relations = layer.relations().split(layer.relation_counts)

        def term(index: int, x: Any, own: Features, block: Block) -> Tensor:
            if block.all_edges.relation is None:
                return block.convolve(x, self._weight(layer, index) * relations[index], block.mean_weight)
            return project(composed_mean(x, relations[index], block), self._weight(layer, index))

        return term

    def sampled_messages(self, layer: Any) -> SampledMessages:
        relations = layer.relations().split(layer.relation_counts)

        def messages(index: int, x: Tensor, own: Tensor | None, block: Block) -> Tensor:
            return ((x * relations[index]) @ self._weight(layer, index).t()) * block.mean_weight[:, None]

        return messages

    def _weight(self, layer: Any, index: int) -> Tensor:
        return layer.convs[0].lins[_direction(layer.edge_types[index])].weight


class CompGcn(BuiltInModel):
    """Always a `TypedGNN`, even on a homogeneous graph."""

    heterogeneous = HeteroCompGcn()
    takes_relation_column = True


COMPGCN = CompGcn()
