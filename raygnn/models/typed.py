"""`raygnn.TypedGNN`: the built-in model for heterogeneous graphs and edge features, as a plain module of PyG layers."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch_geometric.utils import scatter

from raygnn.models.builtin.base import heterogeneous_models, model_named
from raygnn.models.builtin.heterogeneous import EdgeType, HeteroConvolution, HeteroShape
from raygnn.spec.errors import InputError, listing


class TypedGNN(nn.Module):
    """`num_layers` layers, each with ReLU and dropout, and then a linear layer for each of `out_types`.

    Args:
        conv: The `model.name` whose layers it uses, such as `sage`.
        in_channels: The input width of each node type.
        edge_types: Each edge type, as (source type, relation, target type).
        edge_channels: The number of features of each edge type.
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
    ) -> None:
        super().__init__()
        if conv not in (choices := heterogeneous_models()):
            raise InputError(f"TypedGNN has no conv {conv!r}. Choose from: {listing(choices)}")
        convolution = model_named(conv).heterogeneous
        assert convolution is not None
        self.node_types, self.out_types = list(in_channels), list(out_types)
        self.inputs = nn.ModuleList(
            nn.Linear(width, hidden_channels) for width in in_channels.values() if convolution.needs_equal_widths
        )
        hidden = dict.fromkeys(in_channels, hidden_channels)
        edges: dict[Any, int] = dict(zip(map(tuple, edge_types), edge_channels, strict=True))
        self.layers = nn.ModuleList(
            TypedLayer(convolution, HeteroShape(widths, edges, hidden_channels, heads, bases))
            for widths in [hidden if depth or self.inputs else in_channels for depth in range(num_layers)]
        )
        self.dropout = nn.Dropout(dropout)
        self.outputs = nn.ModuleList(nn.Linear(hidden_channels, out_channels) for _ in out_types)

    def forward(self, x_dict: Any, edge_index_dict: Any, edge_attr_dict: Any = None) -> Any:
        """For a graph of one type, plain tensors may stand for the dicts, and the result is then one too."""
        if isinstance(x_dict, Tensor):
            (name,), (triple,) = self.node_types, self.layers[0].edge_types  # type: ignore[misc]
            return self.forward({name: x_dict}, {triple: edge_index_dict}, {triple: edge_attr_dict})[name]
        h = {name: x_dict[name] for name in self.node_types}
        h |= {name: linear(h[name]) for name, linear in zip(self.node_types, self.inputs, strict=False)}
        for layer in self.layers:
            h = {name: self.dropout(x.relu()) for name, x in layer(h, edge_index_dict, edge_attr_dict).items()}
        return {name: linear(h[name]) for name, linear in zip(self.out_types, self.outputs, strict=True)}


class TypedLayer(nn.Module):
    """A node's own row through a linear layer, plus a term for each edge type that leads to it.

    `convolution` makes and computes both. An edge type with features also adds the mean of a linear layer on those.
    """

    def __init__(self, convolution: HeteroConvolution, shape: HeteroShape) -> None:
        super().__init__()
        self.convolution, self.edge_types = convolution, list(shape.edge_widths)
        self.roots = nn.ModuleList(convolution.build_roots(shape))
        self.convs = nn.ModuleList(convolution.build_convs(shape))
        widths = enumerate(shape.edge_widths.values())
        self.edge_linears = nn.ModuleDict({str(at): nn.Linear(width, shape.hidden) for at, width in widths if width})

    def forward(
        self, x: dict[str, Tensor], edge_index: Mapping[EdgeType, Tensor], edge_attr: Mapping[EdgeType, Tensor] | None
    ) -> dict[str, Tensor]:
        out = self.convolution.plain_roots(self, x, edge_index)
        for at, edge_type in enumerate(self.edge_types):
            (source, _, target), edges = edge_type, edge_index[edge_type]
            if edges.numel() == 0:
                continue
            attr = (edge_attr or {})[edge_type] if str(at) in self.edge_linears else None
            if (term := self.convolution.plain_term(self, at, (x[source], x[target]), edges, attr)) is not None:
                out[target] = out[target] + term
            if attr is not None:
                messages = self.edge_linears[str(at)](attr)
                out[target] = out[target] + scatter(messages, edges[1], 0, len(x[target]), "mean")
        return out
