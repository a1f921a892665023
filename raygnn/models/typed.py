"""The built-in model for graphs of several types or with edge features, as a plain module of PyG layers."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import GATConv, RGCNConv, SAGEConv
from torch_geometric.utils import scatter

Triple = tuple[str, str, str]


class TypedGNN(nn.Module):
    """`num_layers` layers, each with ReLU and dropout, and then a linear layer for each of `out_types`.

    `rgcn` first brings every type to the hidden width, since its relations share their bases.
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
        self.node_types, self.out_types = list(in_channels), list(out_types)
        self.inputs = nn.ModuleList(
            nn.Linear(width, hidden_channels) for width in in_channels.values() if conv == "rgcn"
        )
        hidden, edges = (
            dict.fromkeys(in_channels, hidden_channels),
            dict(zip(map(tuple, edge_types), edge_channels, strict=True)),
        )
        self.layers = nn.ModuleList(
            TypedLayer(conv, hidden if depth or self.inputs else in_channels, edges, hidden_channels, heads, bases)
            for depth in range(num_layers)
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

    An edge type with features adds the mean of a linear layer on those, and `gat` also attends by them.
    """

    def __init__(
        self, conv: str, widths: Mapping[str, int], edges: Mapping[Any, int], hidden: int, heads: int, bases: int | None
    ) -> None:
        super().__init__()
        self.conv, self.edge_types = conv, list(edges)
        self.roots = nn.ModuleList(nn.Linear(width, hidden) for width in widths.values() if conv != "rgcn")
        self.convs = nn.ModuleList([RGCNConv(hidden, hidden, len(edges), bases)] if conv == "rgcn" else [])
        for (source, _, target), width in edges.items():
            if conv == "sage":
                self.convs.append(SAGEConv(widths[source], hidden, root_weight=False, bias=False))
            elif conv == "gat":
                ends = widths[source], widths[target]
                self.convs.append(
                    GATConv(ends, hidden // heads, heads, add_self_loops=False, edge_dim=width or None, bias=False)
                )
        widths_of = enumerate(edges.values())
        self.edge_linears = nn.ModuleDict({str(at): nn.Linear(width, hidden) for at, width in widths_of if width})

    def forward(
        self, x: dict[str, Tensor], edge_index: Mapping[Triple, Tensor], edge_attr: Mapping[Triple, Tensor] | None
    ) -> dict[str, Tensor]:
        roots = zip(x.items(), self.roots, strict=True)
        out = self._relational(x, edge_index) if self.conv == "rgcn" else {name: root(h) for (name, h), root in roots}
        for at, triple in enumerate(self.edge_types):
            source, _, target = triple
            if edge_index[triple].numel() == 0:
                continue
            attr = (edge_attr or {})[triple] if str(at) in self.edge_linears else None
            if self.conv != "rgcn":
                more = [attr] * (self.conv == "gat")
                out[target] = out[target] + self.convs[at]((x[source], x[target]), edge_index[triple], *more)
            if attr is not None:
                messages = self.edge_linears[str(at)](attr)
                out[target] = out[target] + scatter(messages, edge_index[triple][1], 0, len(x[target]), "mean")
        return out

    def _relational(self, x: dict[str, Tensor], edge_index: Mapping[Triple, Tensor]) -> dict[str, Tensor]:
        sizes = list(map(len, x.values()))
        first = dict(zip(x, accumulate(sizes, initial=0), strict=False))
        edges = [edge_index[t] + edge_index[t].new_tensor([[first[t[0]]], [first[t[2]]]]) for t in self.edge_types]
        relation = torch.cat([torch.full_like(each[0], at) for at, each in enumerate(edges)])
        out = self.convs[0](torch.cat(list(x.values())), torch.cat(edges, dim=1), relation)
        return dict(zip(x, out.split(sizes), strict=True))
