"""Modules as a user would write them, for `tests.benchmarks.planned_memory`. They know nothing of raygnn."""

from torch import nn
from torch_geometric.nn import RGCNConv, SAGEConv


class WithEmbedding(nn.Module):
    """Its one feature is each node's id, which it looks up in a table of 25MB."""

    def __init__(self, out_channels):
        super().__init__()
        self.table, self.first, self.second = nn.Embedding(200_000, 32), SAGEConv(32, 64), SAGEConv(64, out_channels)

    def forward(self, x, edge_index):
        return self.second(self.first(self.table(x[:, 0]), edge_index).relu(), edge_index)


class Wide(nn.Module):
    """It has 120MB of weights."""

    def __init__(self, in_channels, out_channels, width=3230):
        super().__init__()
        self.conv = SAGEConv(in_channels, 64)
        hidden = [each for _ in range(3) for each in (nn.Linear(width, width), nn.ReLU())]
        self.mlp = nn.Sequential(nn.Linear(64, width), nn.ReLU(), *hidden, nn.Linear(width, out_channels))

    def forward(self, x, edge_index):
        return self.mlp(self.conv(x, edge_index).relu())


class Relational(nn.Module):
    def __init__(self, in_channels, out_channels, relations, width=64):
        super().__init__()
        self.first, self.second = RGCNConv(in_channels, width, relations), RGCNConv(width, out_channels, relations)

    def forward(self, x, edge_index, edge_type):
        return self.second(self.first(x, edge_index, edge_type).relu(), edge_index, edge_type)
