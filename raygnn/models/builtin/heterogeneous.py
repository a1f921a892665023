"""`HeteroConvolution`: a built-in model's part in a layer of `TypedGNN`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn

    from raygnn.models.batch import Batch, Features
    from raygnn.models.ops.block import Block

EdgeType = tuple[str, str, str]
ByEdgeType = Mapping[EdgeType, "Tensor"]
SampledTerm = Callable[[int, "Features", "Features", "Block"], "Tensor"]
"""Takes an edge type's index, its sources' and its targets' inputs, and its block. Returns the targets' aggregates."""
SampledMessages = Callable[[int, "Tensor", "Tensor | None", "Block"], "Tensor"]
"""The same, but with inputs and a result that have a row for each edge. A target's aggregate is the sum of its rows."""


@dataclass(frozen=True)
class HeteroShape:
    """The sizes of one layer of `TypedGNN`."""

    widths: Mapping[str, int]
    """The input width of each node type."""
    edge_widths: Mapping[EdgeType, int]
    """The number of features of each edge type."""
    hidden: int
    heads: int
    bases: int | None
    edge_relations: Sequence[int]
    """The number of relations in each edge type's relation column, or 0 if it has none."""

    @property
    def relation_counts(self) -> list[int]:
        """The number of relations of each edge type. One without a relation column is one relation."""
        return [max(1, count) for count in self.edge_relations]


class HeteroConvolution:
    """A node's output is its own input through a linear layer (the root), plus a term for each edge type into it.

    `layer` is always the `TypedLayer` that holds the modules. `plain_*` methods use PyG's own layers, and are the saved
    model's `forward`. `sampled_*` methods compute the same on the blocks of a sampled batch.
    """

    needs_equal_widths = False
    """Whether every node type is first brought to the hidden width by a linear layer."""
    reads_targets = False
    """Whether `sampled_messages` needs the targets' inputs."""
    adds_up_relations = True
    """Whether a relation column adds a term for each relation that a node has, and so more for more neighbours."""
    attends_across_types = False
    """Whether one softmax spans a node's edges of all types, so that a type counts by its share of the sample."""
    row_copies = 1
    """How many times the memory of a usual layer its plain `forward` takes, for each node and edge."""

    def build_roots(self, shape: HeteroShape) -> list[nn.Module]:
        from torch import nn

        return [nn.Linear(width, shape.hidden) for width in shape.widths.values()]

    def build_convs(self, shape: HeteroShape) -> list[nn.Module]:
        """Return the PyG layers, usually one for each edge type."""
        raise NotImplementedError

    def link_layers(self, layers: Sequence[Any]) -> None:
        """Add to the model's layers, once all are built, whatever one of them derives from the one before."""

    def plain_roots(
        self, layer: Any, x: dict[str, Tensor], edge_index: ByEdgeType, edge_type: ByEdgeType
    ) -> dict[str, Tensor]:
        """Return the output that the edge types' terms are added to."""
        return {name: root(h) for (name, h), root in zip(x.items(), layer.roots, strict=True)}

    def plain_term(
        self, layer: Any, index: int, x: tuple[Tensor, Tensor], edge_index: Tensor, edge_attr: Tensor | None
    ) -> Tensor | None:
        """Return the term of edge type `index`, or None if `plain_roots` has included it."""
        term: Tensor = layer.convs[index](x, edge_index)
        return term

    def plain_relational_term(
        self, layer: Any, index: int, x: tuple[Tensor, Tensor], edge_index: Tensor, edge_type: Tensor
    ) -> Tensor | None:
        """As `plain_term`, for an edge type with a relation column. The model must set `takes_relation_column`."""
        raise NotImplementedError

    def compile_kernels(self) -> None:
        """As `BuiltInModel.compile_kernels`."""

    def sampled_layer(self, layer: Any, x: Sequence[Features], batch: Batch, hops_left: int) -> list[Tensor]:
        """Return the outputs for each type's nodes within `hops_left` of the seeds, before any skip and norm.

        This sums the roots and terms that the methods below give. A layer of another form overrides it instead.
        """
        from raygnn.models.ops.typed_layer import typed_layer

        return typed_layer(layer, x, batch, hops_left)

    def sampled_roots(self, layer: Any, node_types: int) -> list[tuple[Tensor, Tensor]]:
        """Return the root's weight and bias for each node type."""
        return [(root.weight, root.bias) for root in layer.roots]

    def sampled_weights(self, layer: Any) -> Sequence[Tensor]:
        """Return each edge type's weight, if its term is a linear map of the neighbours' mean.

        It has the shape `[outputs, inputs]`, or with a relation column `[relations, inputs, outputs]` as in `RGCNConv`.
        Any other convolution overrides the two methods below instead.
        """
        raise NotImplementedError

    def sampled_terms(self, layer: Any) -> SampledTerm:
        from raygnn.models.ops.relations import relational_convolve

        weights = self.sampled_weights(layer)

        def term(index: int, x: Features, own: Features, block: Block) -> Tensor:
            if block.all_edges.relation is not None:
                return relational_convolve(x, weights[index], block)
            return block.convolve(x, weights[index], block.mean_weight)

        return term

    def sampled_messages(self, layer: Any) -> SampledMessages:
        weights = self.sampled_weights(layer)
        return lambda index, x, _, block: (x @ weights[index].t()) * block.mean_weight[:, None]
