"""Users' models that are stacks of layers, and some that are not."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch_geometric import nn as gnn
from torch_geometric.utils import dropout_edge


class Residual(nn.Module):
    """Layers that raygnn knows and does not know, skips, work in place, a parameter of its own, and a head."""

    def __init__(self, in_channels, out_channels, dropout=0.0):
        super().__init__()
        self.lift, self.norm, self.head = nn.Linear(in_channels, 8), nn.LayerNorm(8), nn.Linear(24, out_channels)
        self.layers = nn.ModuleList([gnn.GATv2Conv(8, 4, heads=2), gnn.GCNConv(8, 8), gnn.SAGEConv(8, 8, aggr="max")])
        self.scale, self.drop = nn.Parameter(torch.zeros(8)), nn.Dropout(dropout)

    def forward(self, x, edge_index):
        x, kept = self.lift(F.dropout(x, self.drop.p, self.training, inplace=self.drop.p > 0)), []
        for layer in self.layers:
            x = x + self.drop(F.elu(self.norm(layer(x, edge_index)), inplace=True)) * self.scale.exp()
            kept.append(x)
        return self.head(torch.cat(kept, dim=1)).log_softmax(dim=1)


def sequential(in_channels, out_channels):
    inner = nn.Sequential(nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, out_channels))
    steps = [
        (gnn.GraphConv(in_channels, 8), "x, edge_index -> x"),
        nn.ReLU(inplace=True),
        (gnn.GINConv(inner, train_eps=True), "x, edge_index -> x"),
    ]
    return gnn.Sequential("x, edge_index", steps)


def jumping(in_channels, out_channels):
    return gnn.GraphSAGE(in_channels, 8, 2, out_channels, jk="max")


class NoEdges(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.mlp = gnn.MLP([in_channels, 8, out_channels], norm=None)

    def forward(self, x, edge_index):
        return self.mlp(x)


class Odd(nn.Module):
    def __init__(self, in_channels, out_channels, kind):
        super().__init__()
        layers = {
            "inner dropout": lambda: gnn.GATConv(in_channels, out_channels, dropout=0.5),
            "two hops": lambda: gnn.SGConv(in_channels, out_channels, K=2),
            "degrees": lambda: gnn.ARMAConv(in_channels, out_channels),
        }
        self.kind, self.layer = kind, layers.get(kind, lambda: gnn.SAGEConv(in_channels, out_channels))()
        self.norm = gnn.BatchNorm(out_channels) if kind == "batch norm" else nn.Identity()
        self.gate = nn.Parameter(torch.zeros(1))

    def forward(self, x, edge_index):
        if self.kind == "edge dropout":
            edge_index, _ = dropout_edge(edge_index, 0.5, training=self.training)
        if self.kind == "reversed":
            edge_index = edge_index.flip(0)
        if self.kind == "branch" and x.sum() > 1e9:
            x = x * 2
        if self.kind == "chance" and torch.rand(1).item() < 0.5:
            x = x * 2
        x = self.norm(self.layer(x, edge_index))
        if self.kind == "gated":
            x = x + self.gate * x.mean(dim=0)
        if self.kind == "aliased":
            same = x
            x += 1
            x = x * same
        return x - x.mean(dim=0) if self.kind == "centred" else x


class Tuned(nn.Module):
    """With a weight that a hook computes, and attention of which only the targets' side learns."""

    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.first, self.second = gnn.GATConv(in_channels, 8), gnn.SAGEConv(8, out_channels)
        self.first.lin.requires_grad_(False)
        self.first.att_src.requires_grad_(False)
        prune.l1_unstructured(self.second.lin_l, "weight", 0.5)

    def forward(self, x, edge_index):
        return self.second(self.first(x.abs().log1p(), edge_index), edge_index)
