"""Models as users write them. They import nothing of raygnn."""

import os
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch_geometric.nn import BatchNorm, GCNConv, SAGEConv

from tests.support.shops import ByType


class Net(torch.nn.Module):
    """With lazy layers, dropout, and a parameter that the loss never reaches."""

    def __init__(self, out_channels, dropout=0.4):
        super().__init__()
        self.first, self.second = SAGEConv(-1, 8), SAGEConv(-1, out_channels)
        self.unused, self.dropout = torch.nn.Linear(2, 2), dropout

    def forward(self, x, edge_index):
        x = F.dropout(self.first(x, edge_index).relu(), self.dropout, self.training)
        return self.second(x, edge_index).log_softmax(dim=1)


class Stacked(Net):
    """Autograd gives both of its biases one gradient tensor."""

    def __init__(self, out_channels):
        super().__init__(out_channels)
        self.one, self.other = (torch.nn.Parameter(torch.zeros(out_channels)) for _ in range(2))

    def forward(self, x, edge_index):
        return super().forward(x, edge_index) + torch.stack([self.one, self.other]).sum(0)


class Stateful(torch.nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.conv, self.norm = GCNConv(in_channels, out_channels, cached=True), BatchNorm(out_channels)

    def forward(self, x, edge_index):
        return self.norm(self.conv(x, edge_index))


class Fails(Net):
    def forward(self, x, edge_index):
        if self.training:
            raise KeyError("the user's own mistake")
        return super().forward(x, edge_index)


class Pooled(Net):
    def forward(self, x, edge_index):
        return super().forward(x, edge_index).mean(dim=0)


class Hoarder(Net):
    """Takes `spike_mb` for a moment as it is built, and `hoard_mb` for good at its 40th step.

    It then waits until the run's events say that its node has reached both levels of back pressure.
    """

    def __init__(self, out_channels, spike_mb, hoard_mb, events):
        torch.ones(spike_mb, 2**18)
        super().__init__(out_channels)
        self.hoard_mb, self.events, self.steps = hoard_mb, Path(events), 0

    def forward(self, x, edge_index):
        self.steps += self.training
        if self.training and self.steps == 40:
            self.hoard = torch.ones(self.hoard_mb, 2**18)
            while self.events.read_text().count("give up cache and prefetch") < 4:  # twice on each of two nodes
                time.sleep(0.1)
        return super().forward(x, edge_index)


class Steering:
    """Does as the files in the folder `orders` say, so that a test can choose the moment of a fault."""

    def __init__(self, orders, *sizes):
        self.orders = Path(orders)
        self.wait_at("building")
        super().__init__(*sizes)

    def forward(self, x, edge_index):
        if min(each.min() for each in (x.values() if isinstance(x, dict) else [x]) if len(each)) < 0:  # Not a trial.
            self.wait_at("training" if self.training else "evaluating")
            time.sleep(
                0.05 * (self.orders / "slowly").exists() + 0.25 * (self.orders / f"slowly {os.getpid()}").exists()
            )
        return super().forward(x, edge_index)

    def wait_at(self, place):
        while (self.orders / f"hold {place}").exists() or (self.orders / f"hold {place} {os.getpid()}").exists():
            (self.orders / f"held {place} {os.getpid()}").touch()
            time.sleep(0.02)


class Steered(Steering, Net):
    def __init__(self, out_channels, orders):
        super().__init__(orders, out_channels)


class SteeredByType(Steering, ByType):
    def __init__(self, metadata, out_channels, orders):
        super().__init__(orders, metadata, out_channels)
