"""`raygnn.TypedGNN`: the built-in model for heterogeneous graphs and edge features, as a plain module of PyG layers."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.utils import scatter

from raygnn.models.builtin.base import heterogeneous_models, model_named
from raygnn.models.builtin.heterogeneous import ByEdgeType, EdgeType, HeteroConvolution, HeteroShape
from raygnn.models.deep import make_norms, make_skips
from raygnn.spec.errors import InputError, listing


class TypedGNN(nn.Module):
    """`num_layers` layers, each with ReLU and dropout, and then a linear layer for each of `out_types`.

    Args:
        conv: The `model.name` whose layers it uses, such as `sage`.
        in_channels: The input width of each node type.
        edge_types: Each edge type, as (source type, relation, target type).
        edge_channels: The number of features of each edge type.
        edge_relations: The number of relations in each edge type's relation column, or 0 if it has none.
        relation_numbers: Each relation's value in `edge_type_dict`, type after type. An edge type without a relation
            column counts as one relation. By default they are numbered from 0.
        norm: `layer` for a `torch.nn.LayerNorm` for each node type, before each ReLU, or `none`.
        residual: Whether each layer adds its input to its output, through a linear layer if their widths differ.
    """

    def __init__(
        self,
        conv: str,
        in_channels: Mapping[str, int],
        edge_types: Sequence[Sequence[str]],
        edge_channels: Sequence[int],
        hidden_channels: int,
        num_layers: int,
        out_channels: int,
        out_types: Sequence[str],
        dropout: float = 0.0,
        heads: int = 1,
        bases: int | None = None,
        edge_relations: Sequence[int] = (),
        relation_numbers: Sequence[int] = (),
        norm: str = "none",
        residual: bool = False,
    ) -> None:
        super().__init__()
        if conv not in (choices := heterogeneous_models()):
            raise InputError(f"TypedGNN has no conv {conv!r}. Choose from: {listing(choices)}")
        convolution = model_named(conv).heterogeneous
        assert convolution is not None
        if any(edge_relations) and not model_named(conv).takes_relation_column:
            raise InputError(f"TypedGNN's {conv} takes no edge_relations. Give each relation an edge type of its own")
        relations = list(edge_relations) or [0] * len(edge_types)
        self.node_types, self.out_types = list(in_channels), list(out_types)
        self.inputs = nn.ModuleList(
            nn.Linear(width, hidden_channels) for width in in_channels.values() if convolution.needs_equal_widths
        )
        hidden = dict.fromkeys(in_channels, hidden_channels)
        edges: dict[Any, int] = dict(zip(map(tuple, edge_types), edge_channels, strict=True))
        ends = list(accumulate((max(1, count) for count in relations), initial=0))
        numbers, spans = list(relation_numbers or range(ends[-1])), zip(edges, relations, ends, strict=False)
        self._numbers = {triple: numbers[first : first + count] for triple, count, first in spans if count}
        self.layers = nn.ModuleList(
            TypedLayer(
                convolution, HeteroShape(widths, edges, hidden_channels, heads, bases, relations), norm, residual
            )
            for widths in [hidden if depth or self.inputs else in_channels for depth in range(num_layers)]
        )
        convolution.link_layers(list(self.layers))
        self.dropout = nn.Dropout(dropout)
        self.outputs = nn.ModuleList(nn.Linear(hidden_channels, out_channels) for _ in out_types)

    def forward(self, x_dict: Any, edge_index_dict: Any, edge_attr_dict: Any = None, edge_type_dict: Any = None) -> Any:
        """`edge_type_dict` has the number of each edge's relation, for the edge types that have a relation column.

        For a graph of one type, plain tensors may stand for the dicts, and the result is then one too.
        """
        if isinstance(x_dict, Tensor):
            (name,), (triple,) = self.node_types, self.layers[0].edge_types  # type: ignore[misc]
            of_edges = [{triple: each} for each in (edge_index_dict, edge_attr_dict, edge_type_dict)]
            return self.forward({name: x_dict}, *of_edges)[name]
        h = {name: x_dict[name] for name in self.node_types}
        h |= {name: linear(h[name]) for name, linear in zip(self.node_types, self.inputs, strict=False)}
        relations = {triple: self._positions(triple, (edge_type_dict or {}).get(triple)) for triple in self._numbers}
        for layer in self.layers:
            out = layer(h, edge_index_dict, edge_attr_dict, relations)
            h = {name: self.dropout(x.relu()) for name, x in out.items()}
        return {name: linear(h[name]) for name, linear in zip(self.out_types, self.outputs, strict=True)}

    def _positions(self, triple: EdgeType, edge_type: Tensor | None) -> Tensor:
        """Return the position of each edge's relation among those of its edge type."""
        if edge_type is None:
            raise InputError(f"The edges of {triple} have relations. Pass each edge's number in edge_type_dict")
        numbers, order = torch.tensor(self._numbers[triple], device=edge_type.device).sort()
        found = torch.searchsorted(numbers, edge_type.long().contiguous()).clamp(max=len(numbers) - 1)
        if len(unknown := edge_type[numbers[found] != edge_type]):
            raise InputError(f"edge_type_dict: the edges of {triple} have no relation number {int(unknown[0])}")
        return order[found]


class TypedLayer(nn.Module):
    """A node's own row through a linear layer, plus a term for each edge type that leads to it.

    `convolution` makes and computes both. An edge type with features also adds the mean of a linear layer on those.
    Any skip and norm are part of the layer, so that its output is all that a layer-wise pass must keep for the next.
    """

    def __init__(self, convolution: HeteroConvolution, shape: HeteroShape, norm: str, residual: bool) -> None:
        super().__init__()
        self.convolution, self.edge_types = convolution, list(shape.edge_widths)
        self.edge_relations, self.relation_counts = shape.edge_relations, shape.relation_counts
        self.roots = nn.ModuleList(convolution.build_roots(shape))
        self.convs = nn.ModuleList(convolution.build_convs(shape))
        widths = enumerate(shape.edge_widths.values())
        self.edge_linears = nn.ModuleDict({str(at): nn.Linear(width, shape.hidden) for at, width in widths if width})
        self.skips = make_skips(residual, ((width, shape.hidden) for width in shape.widths.values()))
        self.norms = make_norms(norm, len(shape.widths), shape.hidden)

    def forward(
        self, x: dict[str, Tensor], edge_index: ByEdgeType, edge_attr: ByEdgeType | None, relations: ByEdgeType
    ) -> dict[str, Tensor]:
        """`relations` has each edge's index into its type's relations, for the types with a relation column."""
        out = self.convolution.plain_roots(self, x, edge_index, relations)
        for at, triple in enumerate(self.edge_types):
            (source, _, target), edges = triple, edge_index[triple]
            if edges.numel() == 0:
                continue
            attr, ends = (edge_attr or {})[triple] if str(at) in self.edge_linears else None, (x[source], x[target])
            if triple in relations:
                term = self.convolution.plain_relational_term(self, at, ends, edges, relations[triple])
            else:
                term = self.convolution.plain_term(self, at, ends, edges, attr)
            if term is not None:
                out[target] = out[target] + term
            if attr is not None:
                messages = self.edge_linears[str(at)](attr)
                out[target] = out[target] + scatter(messages, edges[1], 0, len(x[target]), "mean")
        out |= {name: out[name] + skip(x[name]) for name, skip in zip(x, self.skips, strict=False)}
        return out | {name: norm(out[name]) for name, norm in zip(x, self.norms, strict=False)}
