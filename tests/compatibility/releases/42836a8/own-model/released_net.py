import torch
from released_parts import activate
from torch_geometric.nn import SAGEConv


class Net(torch.nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.first, self.second = SAGEConv(in_channels, 4), SAGEConv(4, out_channels)

    def forward(self, x, edge_index):
        return self.second(activate(self.first(x, edge_index)), edge_index)
