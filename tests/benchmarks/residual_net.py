"""A module as a user would write it, for `tests.benchmarks.user_models`. It knows nothing of raygnn."""

from torch import nn
from torch_geometric.nn import SAGEConv


class ResidualNet(nn.Module):
    def __init__(self, in_channels, out_channels, width, layers, dropout):
        super().__init__()
        self.embed, self.head = nn.Linear(in_channels, width), nn.Linear(width, out_channels)
        self.convs = nn.ModuleList(SAGEConv(width, width) for _ in range(layers))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(layers))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x, edge_index):
        x = self.embed(x)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = x + self.dropout(norm(conv(x, edge_index)).relu())
        return self.head(x)
