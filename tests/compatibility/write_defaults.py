"""Have release 42836a8 run jobs whose results rest on defaults that have changed since, as `write_fixtures.py` does.

    RELEASE/.venv/bin/python tests/compatibility/write_defaults.py tests/compatibility/releases/42836a8/defaults

Each job `NAME.yaml` has its run of one epoch in `NAME/`. `expected.json` has what the release gave when it went on
with a copy of that for two more.
"""

import json
import os
import random
import sys
from pathlib import Path

import numpy as np
import yaml
from write_fixtures import outcome, raygnn, write_csv, writing

PLACE = Path("/srv/raygnn-defaults")
NET = """\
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
"""
NODES = {"path": "nodes.csv", "features": ["size", "land"]}
WEIGHTED = {"nodes": NODES, "edges": {"path": "edges.csv", "weight": "share"}, "undirected": True}
RATED = {"path": "edges.csv", "label": "low", "features": ["stars"], "source_type": "user", "target_type": "item"}
JOBS = {
    "gcn": {"graph": WEIGHTED, "model": {"name": "gcn", "hidden": 4}, "task": {"metric": "average_precision"}},
    "own": {"graph": WEIGHTED, "model": "three_layers:Net"},
    "edges": {
        "graph": {"node_types": {"user": NODES, "item": NODES}, "edge_types": {"rates": RATED}},
        "model": {"hidden": 4},
        "task": "edge_classification",
    },
    "links": {
        "graph": {"nodes": NODES, "edges": "edges.csv"},
        "model": {"hidden": 4},
        "task": {"name": "link_prediction", "negatives": {"in_shard": True}},
    },
    "arrays": {"graph": {"arrays": "graph.npz"}, "model": {"name": "rgcn", "hidden": 4}},
}


def write_inputs():
    rng, count = random.Random(3), 60
    lands, splits = ["de", "DE", "NA", "fr"], ["train", "val", "test"]
    nodes = [
        (at, rng.randint(2, 9), rng.choice(lands), "ok" if at % 4 else "bad", rng.choice(splits)) for at in range(count)
    ]
    write_csv(Path("nodes.csv"), "id size land label split", nodes)
    pairs = [(at, (at + rng.randint(1, 4)) % count) for at in range(count) for _ in range(3)]
    stars = [rng.randint(1, 5) for _ in pairs]
    edges = [
        (*pair, rng.randint(1, 8) / 8, star, int(star < 3), rng.randint(0, 999))
        for pair, star in zip(pairs, stars, strict=True)
    ]
    write_csv(Path("edges.csv"), "source target share stars low time", edges)
    x = np.array([[size] for _, size, *_ in nodes], np.float32)
    np.savez("graph.npz", x=x, y=np.arange(count) % 3, edge_index=np.array(pairs).T, edge_type=np.array(stars) % 2)
    Path("three_layers.py").write_text(NET)


def main(destination):
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    with writing(PLACE, "project", destination) as project:
        project.mkdir()
        os.chdir(project)
        write_inputs()
        expected = {}
        for name, job in JOBS.items():
            job |= {"graph": job["graph"] | {"partitions": 2}, "checkpoints": {"keep": 1}, "resources": {"trainers": 1}}
            job |= {"training": {"epochs": 1, "batch_size": 32, "shards": 2, "lr": 0.02}}
            Path(f"{name}.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
            raygnn("run", f"{name}.yaml", f"output={name}")
            expected[name] = outcome(f"{name}.yaml", PLACE / name, "training.epochs=3", copy_of=name)
        Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
