"""`raygnn.LightGCN`: the module of `model.name: lightgcn`."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import LGConv
from torch_geometric.utils import remove_self_loops


class LightConv(LGConv):
    """PyG's `LGConv` on the graph without its self loops."""

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return super().forward(x, remove_self_loops(edge_index)[0])


class LightGCN(nn.Module):
    """The mean of the nodes' inputs and of each layer's outputs (He et al., 2020). It has no weights.

    The inputs are learned embeddings. All node types and all edge types are treated as one.
    """

    def __init__(self, num_layers: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.convs = nn.ModuleList(LightConv() for _ in range(num_layers))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Any, edge_index: Any) -> Any:
        """Take and return tensors, or dicts by type as `HeteroData` has them."""
        if isinstance(x, Mapping):
            sizes = [len(rows) for rows in x.values()]
            first = dict(zip(x, accumulate(sizes, initial=0), strict=False))
            edges = [torch.stack([e[0] + first[kind[0]], e[1] + first[kind[2]]]) for kind, e in edge_index.items()]
            out = self.forward(torch.cat(list(x.values())), torch.cat(edges, dim=1))
            return dict(zip(x, out.split(sizes), strict=True))
        total = x
        for conv in self.convs:
            x = conv(x, edge_index)
            x = self.dropout(x) if self.dropout.p else x
            total = total + x
        return total / (len(self.convs) + 1)
