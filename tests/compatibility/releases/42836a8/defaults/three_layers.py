import torch
from torch_geometric.nn import BatchNorm, GraphConv


class Net(torch.nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.a, self.b, self.c = GraphConv(in_channels, 4), GraphConv(4, 4), GraphConv(4, out_channels)
        self.norm = BatchNorm(4)

    def forward(self, x, edge_index, edge_weight):
        x = self.norm(self.a(x, edge_index, edge_weight)).relu()
        return self.c(self.b(x, edge_index, edge_weight).relu(), edge_index, edge_weight)
