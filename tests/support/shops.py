"""A small graph of several types, as a `HeteroData` object and as tables, and models of a user's for it."""

import numpy as np
import pandas as pd
import torch
from torch_geometric import nn as pyg
from torch_geometric.data import HeteroData

BUYS = "user", "buys", "item"
LINKS = {"name": "link_prediction", "target": "buys"}


def shop(seed=0, columns=False):
    """Users have no features, there are fewer brands than partitions, and nobody follows anybody."""
    random, data = np.random.default_rng(seed), HeteroData()
    data["user"].num_nodes = 24
    data["item"].x = torch.tensor(random.standard_normal((18, 5)), dtype=torch.float32)
    data["item"].y = (data["item"].x[:, 0] > 0).long()
    data["brand"].x = torch.eye(2)
    pairs = [
        (user, item) for user in range(22) for item in range(17) if random.random() < 0.1 + 0.4 * (user % 3 == item % 3)
    ]
    data[BUYS].edge_index = torch.tensor(random.permutation(pairs)).t()
    data["brand", "makes", "item"].edge_index = torch.stack([torch.arange(18) % 2, torch.arange(18)])
    data["user", "follows", "user"].edge_index = torch.empty(2, 0, dtype=torch.long)
    if columns:
        data[BUYS].edge_attr = torch.tensor(random.standard_normal((len(pairs), 2)), dtype=torch.float32)
        data[BUYS].edge_label = (data[BUYS].edge_attr[:, 0] > 0).long()
    return data


def shop_tables(folder, seed=0):
    """Return the `graph` section. Ids are text."""
    data = shop(seed)
    folder.mkdir(parents=True, exist_ok=True)
    items = pd.DataFrame(data["item"].x.numpy(), columns=list("abcde"))
    items.assign(id=[f"i{n}" for n in range(18)]).to_csv(folder / "items.csv", index=False)
    rows = [(f"u{user}", f"i{item}") for user, item in data[BUYS].edge_index.t().tolist()]
    pd.DataFrame(rows, columns=["who", "what"]).to_csv(folder / "buys.csv", index=False)
    buys = {
        "path": str(folder / "buys.csv"),
        "source": "who",
        "target": "what",
        "source_type": "user",
        "target_type": "item",
    }
    return {
        "node_types": {"user": {}, "item": {"path": str(folder / "items.csv"), "features": list("abcde")}},
        "edge_types": {"buys": buys},
        "undirected": True,
        "split": {"val": 0.15, "test": 0.15},
    }


def stored_graph(store, learned=None):
    """Return `x_dict`, `edge_index_dict` and `edge_attr_dict` of what a store holds, by input id."""
    manifest, x, edge_index, edge_attr = store.manifest, {}, {}, {}
    for index, kind in enumerate(manifest.node_types):
        parts = [torch.tensor(store.x(index))] if kind.features.width else []
        x[kind.name] = torch.cat(parts + ([torch.as_tensor(learned[index])] if index in (learned or {}) else []), dim=1)
    for index, name in enumerate(manifest.edge_names):
        edge_index[name.triple] = torch.tensor(np.stack(store.ends(index)))
        if manifest.edge_types[index].columns.width:
            edge_attr[name.triple] = torch.tensor(store.edge_array(index, "edge_attr"))
    return x, edge_index, edge_attr


class ByType(torch.nn.Module):
    """With a residual, lazy layers and edge features."""

    def __init__(self, metadata, out_channels):
        super().__init__()
        node_types, edge_types = metadata
        self.first = torch.nn.ModuleDict({name: pyg.Linear(-1, 8) for name in node_types})
        self.convs = torch.nn.ModuleList(
            pyg.HeteroConv({each: pyg.GATConv((8, 8), 8, add_self_loops=False, edge_dim=2) for each in edge_types})
            for _ in range(2)
        )
        self.last = pyg.Linear(8, out_channels)

    def forward(self, x_dict, edge_index_dict, edge_attr_dict=None):
        h = {name: self.first[name](x) for name, x in x_dict.items()}
        for conv in self.convs:
            out = conv(h, edge_index_dict, edge_attr_dict=edge_attr_dict or {})
            h = {name: torch.dropout(x + out.get(name, 0), 0.2, self.training).tanh() for name, x in h.items()}
        return {name: self.last(x) for name, x in h.items()}


class Transformer(torch.nn.Module):
    def __init__(self, in_channels, out_channels, metadata):
        super().__init__()
        self.first, self.second = pyg.HGTConv(in_channels, 8, metadata, 2), pyg.HGTConv(8, out_channels, metadata)

    def forward(self, x_dict, edge_index_dict):
        return self.second(self.first(x_dict, edge_index_dict), edge_index_dict)


def converted(out_channels, metadata):
    return pyg.to_hetero(pyg.GraphSAGE(-1, 8, 2, out_channels), metadata)


class Centred(ByType):
    def forward(self, x_dict, edge_index_dict):
        return super().forward({name: x - x.mean(dim=0) for name, x in x_dict.items()}, edge_index_dict)


def hinge(positive, negatives):
    return (1 + negatives - positive[:, None]).relu().sum(dim=1)


def lowest_score(y, scores):
    return scores.min()
