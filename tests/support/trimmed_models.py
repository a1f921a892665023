"""Models that can be trimmed, and models that would compute something else if they were."""

import logging
import math
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric import nn as pyg
from torch_geometric.utils import degree

from tests.support.own_models import Steps

SEEN, SETTINGS = [], {"slope": 0.1}


class Residual(nn.Module):
    def __init__(self, in_channels, out_channels, dropout=0.0):
        super().__init__()
        self.first, self.last, self.dropout = nn.Linear(in_channels, 8), nn.Linear(8, out_channels), dropout
        self.convs = nn.ModuleList(pyg.SAGEConv(8, 8) for _ in range(3))
        self.norms = nn.ModuleList(nn.LayerNorm(8) for _ in range(3))

    def forward(self, data):
        h = self.first(F.dropout(data.x, self.dropout, self.training))
        for conv, norm in zip(self.convs, self.norms, strict=True):
            h = h + F.dropout(norm(conv(h, data.edge_index)).relu(), self.dropout, self.training)
        return self.last(h)


class OnEdges(nn.Module):
    """It learns its edges' weights from their features."""

    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.gate, self.encode = nn.Linear(2, 1), nn.Linear(2, in_channels)
        self.a, self.b = pyg.GINEConv(nn.Linear(in_channels, 8)), pyg.GCNConv(8, 8, improved=True)
        self.c = pyg.GATConv(8, out_channels, edge_dim=2)

    def forward(self, x, edge_index, edge_attr, edge_weight):
        h = self.a(x, edge_index, self.encode(edge_attr)).relu()
        h = self.b(h, edge_index, edge_weight * self.gate(edge_attr).sigmoid()[:, 0])
        return self.c(h, edge_index, edge_attr=edge_attr)


class Edges(pyg.MessagePassing):
    """A layer of the user's own, which takes no pair."""

    def __init__(self, by_degree=False, keeps=False):
        super().__init__("max")
        self.linear, self.by_degree, self.keeps = nn.Linear(8, 8), by_degree, keeps

    def forward(self, x, edge_index):
        h = self.linear(x) * (1 + degree(edge_index[1], len(x))[:, None] if self.by_degree else 1)
        if self.keeps:
            self.kept = h.detach()
        return self.propagate(edge_index, h=h)

    def message(self, h_i, h_j):
        return h_j - 0.5 * h_i


class Centring(pyg.SAGEConv):
    """It gathers its outputs' mean in training, and subtracts that in evaluation."""

    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, x, edge_index):
        h = super().forward(x, edge_index)
        if self.training:
            self.mean.data.lerp_(h.data.mean(dim=0), 0.1)
        return h if self.training else h - self.mean


class Reversing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def _in_turn(model, h, edge_index):
    for layer in model.layers:
        h = layer(h, edge_index).tanh()
    return h


def _reshaping(model, h, edge_index):
    count, kept = h.size(0), [h]
    for layer in model.layers:
        h = layer(h, edge_index.to(h.device))
        h.relu_()
        left, right = h.view(count, 2, -1).softmax(dim=1).flatten(1).chunk(2, dim=1)
        kept.append(h := h + torch.cat([right, left], dim=1) / math.sqrt(h.size(1)))
    return torch.stack(kept).mean(dim=0)


def _sage(count):
    return [pyg.SAGEConv(8, 8) for _ in range(count)]


def _gin(*steps, **settings):
    return pyg.GINConv(nn.Sequential(*steps), **settings)


STEPS = {
    "sums": lambda: (
        _in_turn,
        pyg.SAGEConv(8, 8, "sum", normalize=True, project=True),
        pyg.GraphConv(8, 8, "mean"),
        pyg.SAGEConv(8, 8, root_weight=False, bias=False),
    ),
    "gcn": lambda: (
        _in_turn,
        pyg.GCNConv(8, 8, add_self_loops=False),
        pyg.GCNConv(8, 8, improved=True),
        pyg.GCNConv(8, 8, normalize=False),
    ),
    "gin": lambda: (
        _in_turn,
        _gin(nn.Linear(8, 8), nn.LayerNorm(8), nn.ReLU(), nn.Linear(8, 8), train_eps=True),
        _gin(nn.Tanh(), nn.Linear(8, 8), eps=0.3),
    ),
    "attention": lambda: (
        _in_turn,
        pyg.GATConv(8, 4, 2, residual=True, add_self_loops=False),
        pyg.GATv2Conv(8, 8, 2, concat=False, share_weights=True, bias=False),
    ),
    "not fused": lambda: (_in_turn, pyg.SAGEConv(8, 8, "max"), pyg.TransformerConv(8, 4, 2), Edges()),
    "deeper than the sample": lambda: (_in_turn, pyg.GCNConv(8, 8), pyg.GATConv(8, 8), *_sage(3)),
    "reshaping": lambda: (_reshaping, *_sage(2)),
}


def steps(in_channels, out_channels, kind):
    return Steps(in_channels, out_channels, *STEPS[kind]())


class Between(nn.Module):
    """Does `BETWEEN[kind]` between two layers."""

    def __init__(self, in_channels, out_channels, kind):
        super().__init__()
        self.a, self.b, self.kind = pyg.SAGEConv(in_channels, 8), pyg.SAGEConv(8, out_channels), kind
        self.gate, self.calls, self.temperature = nn.Parameter(torch.zeros(1)), 0, 1.0
        self.extra = EXTRA.get(kind, nn.Identity)()

    def forward(self, x, edge_index):
        return self.b(BETWEEN[self.kind](self, self.a(x, edge_index), edge_index), edge_index)


def _counting(model, h, edge_index):
    model.calls += model.training
    return h


def _without_gradient(model, h, edge_index):
    with torch.no_grad():
        scale = h.abs()
    return h * scale


def _aliasing(model, h, edge_index):
    same = h
    h += 1
    return h * same


def _clamping(model, h, edge_index):
    h.data.clamp_(-100, 100)
    return h


def _scaling(model, h, edge_index):
    return model.extra(h) if model.training else h / model.extra.running_var.sqrt()


def _hooked():
    module = nn.Identity()
    module.register_forward_hook(lambda *_: None)
    return module


EXTRA = {
    "batch norm": lambda: nn.BatchNorm1d(8),
    "graph-wise norm": lambda: pyg.LayerNorm(8),
    "node-wise norm": lambda: pyg.LayerNorm(8, mode="node"),
    "hook": _hooked,
    "statistics": Centring,
    "scaled": lambda: nn.BatchNorm1d(8),
    "two hops": lambda: pyg.APPNP(2, 0.1),
    "degrees": lambda: Edges(by_degree=True),
    "padded": lambda: pyg.SAGEConv(8, 8, "lstm"),
    "auxiliary value": lambda: Edges(keeps=True),
}
BETWEEN = {
    **dict.fromkeys(("batch norm", "graph-wise norm", "node-wise norm", "hook"), lambda model, h, _: model.extra(h)),
    **dict.fromkeys(("two hops", "degrees", "padded", "auxiliary value"), lambda model, *given: model.extra(*given)),
    "gated mean": lambda model, h, _: h + model.gate * h.mean(dim=0),
    "node count": lambda model, h, _: h / h.size(0),
    "by hand": lambda model, h, edge_index: h.index_add(0, edge_index[1], h[edge_index[0]]),
    "branch": lambda model, h, _: h if h.sum() > 0 else -h,
    "noise": lambda model, h, _: h + torch.randn_like(h) * model.training,
    "layer drop": lambda model, h, _: h * (not model.training or random.random() < 0.999),
    "counter": _counting,
    "global list": lambda model, h, _: (model.training and SEEN.append(h)) or h,
    "print": lambda model, h, _: (model.training and print("in forward")) or h,
    "log": lambda model, h, _: logging.getLogger(__name__).debug("in forward") or h,
    "no_grad": _without_gradient,
    "own gradient": lambda model, h, _: Reversing.apply(h),
    "alias": _aliasing,
    "statistics": lambda model, *given: model.extra(*given),
    "scaled": _scaling,
    "clamped": _clamping,
    "frozen parameter": lambda model, h, _: h * next(model.a.parameters()).detach().sum(),
    "settings": lambda model, h, _: F.leaky_relu(h, SETTINGS["slope"]) / model.temperature,
}


class Squeezing(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.conv = pyg.SAGEConv(in_channels, out_channels)

    def forward(self, x, edge_index):
        return self.conv(x, edge_index).unsqueeze(1).squeeze()


class HeteroSums(nn.Module):
    def __init__(self, metadata, out_channels):
        super().__init__()
        makers = (
            lambda: pyg.GATv2Conv((-1, -1), 8, add_self_loops=False),
            lambda: pyg.GINConv(nn.Linear(8, 8)),
            lambda: pyg.GraphConv(8, out_channels),
        )
        self.convs = nn.ModuleList(pyg.HeteroConv({each: make() for each in metadata[1]}, "mean") for make in makers)

    def forward(self, data):
        h = data.x_dict
        for conv in self.convs:
            h = {name: x.relu() for name, x in conv(h, data.edge_index_dict).items()}
        return h


def compiled(in_channels, out_channels, how, norm=None):
    """The backend captures graphs as any does, and needs no compiler."""
    model = pyg.GraphSAGE(in_channels, 8, 2, out_channels, norm=norm)
    if how == "whole":
        return torch.compile(model, backend="eager")
    if how == "parts":
        model.convs[0] = torch.compile(model.convs[0], backend="eager")
    elif how == "in place":
        model.compile(backend="eager")
    elif how == "function":
        model.forward = torch.compile(model.forward, backend="eager")
    return model
