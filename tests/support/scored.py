"""Small random jobs of every task, model and sampler, and users' models that treat their neighbours in several ways."""

import numpy as np
import pandas as pd
import torch
from torch_geometric import nn as gnn

LOCAL = {"executor": "local", "device": "cpu"}
LAYERS = {
    "mean": gnn.SAGEConv,
    "attention": gnn.TransformerConv,
    "sum": gnn.GraphConv,
    "max": lambda *sizes: gnn.SAGEConv(*sizes, aggr="max"),
    "degrees": gnn.GCNConv,
    "self loops": gnn.GATConv,
    "two hops": lambda *sizes: gnn.SGConv(*sizes, K=2),
}


class Own(torch.nn.Module):
    def __init__(self, in_channels, out_channels, kind, depth=2):
        super().__init__()
        widths = [in_channels, *[8] * depth]
        self.layers = torch.nn.ModuleList(LAYERS[kind](width, 8) for width in widths[:-1])
        self.head = torch.nn.Linear(8, out_channels)

    def forward(self, x, edge_index):
        for layer in self.layers:
            x = layer(x, edge_index).tanh()
        return self.head(x)


def own(kind, depth=2):
    return {"import": "tests.support.scored:Own", "args": {"kind": kind, "depth": depth}, "layers": 2}


def random_tables(folder, task, sampler, seed=0, nodes=40, edges=320):
    """Return a `graph` section with only what finds the files, and the keys that training adds to its edges."""
    random, pairs = np.random.default_rng(seed), np.transpose(np.triu_indices(nodes, 1))
    pairs = random.permuted(random.permutation(pairs)[:edges], axis=1)
    node_table = pd.DataFrame({"id": [f"n{n}" for n in random.permutation(nodes)], "size": random.normal(size=nodes)})
    node_table["colour"] = random.choice(["red", "green", "blue"], nodes)
    edge_table = pd.DataFrame({"source": [f"n{n}" for n in pairs[:, 0]], "target": [f"n{n}" for n in pairs[:, 1]]})
    edge_table["strength"], edge_table["moment"] = random.exponential(size=edges), random.permutation(edges)
    if task != "link_prediction":
        table = node_table if task.startswith("node") else edge_table
        table["label"] = random.normal(size=len(table)) if "regression" in task else random.choice([*"abc"], len(table))
    folder.mkdir(exist_ok=True)
    node_table.to_csv(folder / "nodes.csv", index=False)
    edge_table.to_csv(folder / "edges.csv", index=False)
    graph = {"nodes": {"path": folder / "nodes.csv", "features": ["size", "colour"]}}
    keys = {"weighted": {"weight": "strength"}, "recent": {"time": "moment"}}.get(sampler, {})
    return graph | {"edges": {"path": folder / "edges.csv"}}, keys


def random_job(folder, task="node_classification", model="sage", sampler="uniform", seed=0, **graph_keys):
    """Return a job, and its bare `graph` section."""
    bare, keys = random_tables(folder / "input", task, sampler, seed)
    job = {
        "seed": seed,
        "graph": bare | {"edges": bare["edges"] | keys} | graph_keys,
        "task": {"name": task},
        "model": own(model) if model in LAYERS else {"name": model, "hidden": 8},
        "training": {"epochs": 1, "batch_size": 64, "num_neighbors": [4, 3], "sampling": sampler, "lr": 0.02},
        "resources": LOCAL,
        "output": folder / "run",
    }
    return job, bare
