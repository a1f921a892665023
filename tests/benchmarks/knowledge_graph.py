"""FB15k-237: the filtered MRR of the two example jobs, and an R-GCN step against plain torch's. No Ray.

Usage: python -m tests.benchmarks.knowledge_graph [step] [embeddings] [compgcn]

The graph is looked for in RAYGNN_TEST_DATA. Without arguments, all three parts run.
"""

import contextlib
import io
import os
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

import raygnn
from raygnn.spec.loading.loader import load_spec
from tests.benchmarks.example_jobs import run_parts
from tests.support.examples import JOBS
from tests.support.scored import LOCAL

TEST_TRIPLES, MOST_MINUTES = 20_466, 30
WIDTH, LAYERS, BATCH, STEPS, MOST_SLOWER = 64, 2, 8192, 8, 2


def score(job, least, goals, folder):
    began = time.monotonic()
    run = raygnn.train(JOBS / f"{job}.yaml", output=folder / job, resources=LOCAL)
    minutes, test, triples = (time.monotonic() - began) / 60, run.metrics["test"], run.result["split_sizes"]["test"]
    hits = ", ".join(f"hits@{k} {test[f'hits@{k}']:.3f}" for k in (1, 3, 10))
    goals.check(
        test["mrr"] >= least and triples == TEST_TRIPLES,
        f"{job}: filtered MRR {test['mrr']:.3f} over both directions of {triples:,} test triples, goal {least:.2f} "
        f"({hits}; validation MRR {run.metrics['val']['mrr']:.3f})",
    )
    goals.check(minutes <= MOST_MINUTES, f"{job}: the job took {minutes:.1f} minutes, goal {MOST_MINUTES}")


class PlainRgcn(torch.nn.Module):
    """R-GCN on the whole graph. The edges are grouped by relation and target beforehand, with one mean for each."""

    def __init__(self, head, relation, tail):
        super().__init__()
        nodes, relations = int(max(head.max(), tail.max())) + 1, int(relation.max()) + 1
        keys, order = (torch.cat([relation, relation + relations]) * nodes + torch.cat([tail, head])).sort()
        groups, sizes = keys.unique_consecutive(return_counts=True)
        self.source, self.starts = torch.cat([head, tail])[order], sizes.cumsum(0) - sizes
        self.target, self.counts = groups % nodes, (groups // nodes).bincount().tolist()
        self.x = torch.nn.Parameter(torch.randn(nodes, WIDTH) / 10)
        self.weights = torch.nn.ParameterList(torch.randn(2 * relations, WIDTH, WIDTH) / WIDTH for _ in range(LAYERS))
        self.roots = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
        self.relations = torch.nn.Parameter(torch.ones(relations, WIDTH))

    def forward(self, head, relation, tail):
        h = self.x
        for weights, root in zip(self.weights, self.roots, strict=True):
            means = F.embedding_bag(self.source, h, self.starts, mode="mean").split(self.counts)
            messages = torch.cat([rows @ weight for rows, weight in zip(means, weights.unbind(), strict=True)])
            h = root(h).index_add(0, self.target, messages).relu()
        query, other = h[head] * self.relations[relation], torch.randint_like(tail, len(h))
        return (F.softplus(-(query * h[tail]).sum(dim=1)) + F.softplus((query * h[other]).sum(dim=1))).mean()


def plain_clocks():
    (file,) = Path(os.environ["FB15K_237_DIR"]).glob("train.txt*")
    table = pd.read_csv(file, sep="\t", header=None)
    head, tail = torch.tensor(pd.factorize(table[[0, 2]].to_numpy().ravel())[0]).view(-1, 2).t()
    relation = torch.tensor(pd.factorize(table[1])[0])
    model, clocks = PlainRgcn(head, relation, tail), []
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for links in torch.randperm(len(head)).split(BATCH)[:STEPS]:
        optimizer.zero_grad()
        model(head[links], relation[links], tail[links]).backward()
        optimizer.step()
        clocks.append(time.process_time())
    return clocks


def raygnn_clocks(folder):
    clocks = []

    def note(event):
        clocks.extend([time.process_time()] * (event["event"] == "step"))
        return len(clocks) >= STEPS

    overrides = {
        "task": {"name": "link_prediction", "decoder": "distmult", "ranking": False, "predict": []},
        "model": {"name": "rgcn", "layers": LAYERS, "hidden": WIDTH, "embeddings": WIDTH, "dropout": 0},
        "training": {"epochs": 1, "batch_size": BATCH, "num_neighbors": [-1] * LAYERS},
    }
    graph = load_spec(JOBS / "fb15k-237-compgcn.yaml").graph
    with contextlib.redirect_stdout(io.StringIO()):
        raygnn.train(graph=graph, **overrides, output=folder / "step", resources=LOCAL, callbacks=[note])
    return clocks[:STEPS]


def step(goals, folder):
    """Both have the same layers over all edges, in both directions. raygnn's step also samples, and hides its links."""
    ours, plain = (median(np.diff(clocks)) for clocks in (raygnn_clocks(folder), plain_clocks()))
    goals.check(
        ours <= MOST_SLOWER * plain,
        f"An R-GCN step of {LAYERS} layers takes {ours:.2f} CPU seconds, {ours / plain:.2f} times plain torch's "
        f"{plain:.2f}, goal at most {MOST_SLOWER}",
    )


PARTS = {
    "step": step,
    "embeddings": partial(score, "fb15k-237", 0.30),
    "compgcn": partial(score, "fb15k-237-compgcn", 0.25),
}

if __name__ == "__main__":
    run_parts(PARTS)
