"""Models that differ in how they are called, how far they look, and what they take from a batch."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import all_reduce
from torch_geometric import nn as pyg
from torch_geometric.utils import scatter


class Steps(nn.Module):
    """`step(self, h, edge_index)` is what lies between two linear layers of width 8."""

    def __init__(self, in_channels, out_channels, step, *layers):
        super().__init__()
        self.first, self.last, self.step = nn.Linear(in_channels, 8), nn.Linear(8, out_channels), step
        self.layers = nn.ModuleList(layers)

    def forward(self, x, edge_index):
        return self.last(self.step(self, self.first(x), edge_index))


def _thrice(model, h, edge_index):
    for _ in range(3):
        h = model.layers[0](h, edge_index).relu()
    return h


def _by_hand(model, h, edge_index):
    for _ in range(3):
        h = h + scatter(h[edge_index[0]], edge_index[1], dim_size=len(h), reduce="mean")
    return h


def _once(model, h, edge_index):
    return model.layers[0](h, edge_index)


def _centred(model, h, edge_index):
    return _thrice(model, h - h.mean(dim=0), edge_index)


def _side_by_side(model, h, edge_index):
    return sum(layer(h, edge_index) for layer in model.layers)


def _with_zero_gate():
    layer = pyg.SAGEConv(8, 8)
    nn.init.zeros_(layer.lin_l.weight)
    return layer


_STEPS = {
    "loop": lambda: (_thrice, pyg.SAGEConv(8, 8)),
    "by hand": lambda: (_by_hand,),
    "branches": lambda: (_side_by_side, pyg.SAGEConv(8, 8), pyg.GATConv(8, 8), pyg.GCNConv(8, 8)),
    "appnp": lambda: (_once, pyg.APPNP(10, 0.1)),
    "sgc": lambda: (_once, pyg.SGConv(8, 8, K=3, cached=True)),
    "cheb": lambda: (_once, pyg.ChebConv(8, 8, K=4, normalization="rw")),
    "tag": lambda: (_once, pyg.TAGConv(8, 8, K=3)),
    "gated": lambda: (_once, pyg.GatedGraphConv(8, 4)),
    "centred": lambda: (_centred, _with_zero_gate()),
    "graph norm": lambda: (_once, pyg.GraphSAGE(8, 8, 3, norm="graph_norm")),
    "layer norm": lambda: (_once, pyg.GCN(8, 8, 4, norm="layer_norm")),
    "node norm": lambda: (_once, pyg.GAT(8, 8, 3, norm="layer_norm", norm_kwargs={"mode": "node"}, dropout=0.5)),
    "batch norm": lambda: (_once, pyg.GIN(8, 8, 3, norm="batch_norm")),
}


def steps(in_channels, out_channels, kind, num_layers=None):
    return Steps(in_channels, out_channels, *_STEPS[kind]())


class Base(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.a, self.b = pyg.GraphConv(in_channels, 8), pyg.GraphConv(8, out_channels)

    def forward(self, x, edge_index):
        return self.run(x, edge_index)

    def run(self, x, edges, weight=None):
        return self.b(self.a(x, edges, weight).relu(), edges, weight)


class Weighted(Base):
    def forward(self, x, edge_index, edge_weight=None):
        return self.run(x, edge_index, edge_weight)


class LogWeighted(Base):
    def forward(self, x, edge_index, edge_weight):
        return self.run(x, edge_index, edge_weight.log1p())


class Reordered(Base):
    def forward(self, edge_index, features, *, weights=None):
        return self.run(features, edge_index, weights)


class TakesData(Base):
    def forward(self, data, return_hidden=False):
        assert data.y is None and data.batch is None
        return self.run(data.x, data.edge_index, data.edge_weight)


class TakesMatrix(Base):
    def forward(self, x, adj_t):
        x = self.a.lin_rel(adj_t @ x) + self.a.lin_root(x)
        return self.b(x.relu(), adj_t)


class NeedsIds(Base):
    def forward(self, x, edge_index, n_id):
        return self.run(x, edge_index)


class Relational(nn.Module):
    def __init__(self, in_channels, out_channels, num_relations):
        super().__init__()
        self.a, self.b = pyg.RGCNConv(in_channels, 8, num_relations), pyg.RGCNConv(8, out_channels, num_relations)

    def forward(self, x, edge_index, edge_type):
        return self.b(self.a(x, edge_index, edge_type).relu(), edge_index, edge_type)


class RelationalData(Relational):
    def forward(self, data):
        return super().forward(data.x, data.edge_index, data.edge_type)


class Looking(Base):
    def __init__(self, out_channels, rows=10):
        super().__init__(4, out_channels)
        self.table = nn.Embedding(rows, 4)

    def forward(self, x, edge_index):
        return self.run(self.table(x[:, 0]), edge_index)


class LookingInAVector(Looking):
    def forward(self, x, edge_index):
        return self.run(self.table(x), edge_index)


class Converting(Looking):
    def forward(self, x, edge_index):
        assert x.is_floating_point()
        return self.run(self.table(x[:, 0].long()) + x[:, -1:], edge_index)


class Indexing(Looking):
    def forward(self, x, edge_index):
        return self.run(self.table.weight[x[:, 0].to(torch.long)], edge_index)


class TakesHeteroData(nn.Module):
    def __init__(self, metadata, out_channels):
        super().__init__()
        self.inner = pyg.to_hetero(Lazy(out_channels), metadata)

    def forward(self, data):
        return self.inner(data.x_dict, data.edge_index_dict)


class Lazy(nn.Module):
    def __init__(self, out_channels):
        super().__init__()
        self.a, self.b, self.c = (pyg.SAGEConv((-1, -1), width) for width in (8, 8, out_channels))

    def forward(self, x, edge_index):
        return self.c(self.b(self.a(x, edge_index).relu(), edge_index).relu(), edge_index)


class OneWay(nn.Module):
    """It knows only the edges that lead away from users."""

    def __init__(self, out_channels):
        super().__init__()
        self.conv = pyg.HGTConv(-1, 8, (["user", "item"], [("user", "buys", "item")]))
        self.last = pyg.Linear(-1, out_channels)

    def forward(self, x_dict, edge_index_dict):
        return {"user": self.last((x_dict | self.conv(x_dict, edge_index_dict))["user"])}


def sequential(in_channels, out_channels, depth):
    widths = [in_channels, *[8] * (depth - 1), out_channels]
    return pyg.Sequential("x, e", [(pyg.SAGEConv(*widths[at : at + 2]), "x, e -> x") for at in range(depth)])


class Reducing(Base):
    def forward(self, x, edge_index):
        all_reduce(x.sum(dim=0))
        return self.run(x, edge_index)


class ReducingIfItCan(Base):
    def forward(self, x, edge_index):
        if self.training and dist.is_available() and dist.is_initialized():
            dist.all_gather([x, x], x)
        return self.run(x, edge_index)


class Counting(Base):
    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels)
        self.world = dist.get_world_size() if dist.is_initialized() else 1


class Asking(Base):
    def forward(self, x, edge_index):
        self.is_distributed = dist.is_initialized()
        return self.run(x, edge_index)


def synchronised(in_channels, out_channels):
    return nn.SyncBatchNorm.convert_sync_batchnorm(pyg.GIN(in_channels, 8, 2, out_channels, norm="batch_norm"))


def gathering_loss(out, y):
    return nn.functional.cross_entropy(out, y) / (dist.get_world_size() if dist.is_initialized() else 1)


def worst_loss(out, y):
    return nn.functional.cross_entropy(out, y, reduction="none").max()


def mean_loss(out, y):
    return nn.functional.cross_entropy(out, y)
