"""Planned memory at the first try against memory sampled from outside, for models that no simple formula fits.

Usage: python -m tests.benchmarks.planned_memory [NAME ...]
"""

import os
import re
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import raygnn
from raygnn.runtime.node.readings import process_usage
from raygnn.spec.units import MB, parse_size
from tests.benchmarks.harness import MOST_PLANNED, Goals, connected_cluster
from tests.benchmarks.memory import ONE_NODE, of_kind, watched

MODELS = "tests.benchmarks.large_models"
RELATIONS = 237
WIDE_WEIGHTS = 120 * MB


def random_graph(folder, nodes, edges, x, relations=0):
    """Save a graph. As in knowledge graphs, a few relations have most of the edges."""
    random = np.random.default_rng(0)
    arrays = {"edge_index": random.integers(nodes, size=(2, edges)), "x": x, "y": random.integers(8, size=nodes)}
    if relations:
        shares = 1 / np.arange(1, relations + 1)
        arrays["edge_type"] = random.choice(relations, edges, p=shares / shares.sum())
    np.savez(file := folder / f"{nodes}.npz", **arrays)
    return {"arrays": str(file), "undirected": False}


def with_relations(folder):
    """Return a job on a graph of FB15k-237's size."""
    x = np.random.default_rng(0).normal(size=(14_541, 64)).astype(np.float32)
    graph = random_graph(folder, len(x), 544_230, x, RELATIONS) | {"split": {"train": 0.105, "val": 0.03}}
    task = {"predict": "val", "inference": "sampled"}
    return {"graph": graph, "task": task, "training": {"epochs": 2, "batch_size": 512}}


def compare(goals, name, job, **keys):
    result, log, watch = watched(job, **keys)
    planned, measured = result["memory"][0]["planned_peak"], watch.peak()
    text = f"planned {planned / MB:.0f}MB, measured {measured / MB:.0f}MB: {planned / measured:.2f} times"
    goals.check(1 <= planned / measured <= MOST_PLANNED, f"{name}: {text}, goal 1 to {MOST_PLANNED}")
    return log, watch


def rgcn(goals, folder):
    model = {"name": "rgcn", "hidden": 64}
    compare(goals, f"The built-in rgcn, {RELATIONS} relations", with_relations(folder) | {"model": model})


def imported_rgcn(goals, folder):
    model = {"import": f"{MODELS}:Relational", "args": {"relations": RELATIONS}}
    compare(goals, f"PyG's RGCNConv, {RELATIONS} relations", with_relations(folder) | {"model": model})


def embedding(goals, folder):
    graph = random_graph(folder, 200_000, 2_000_000, np.arange(200_000)[:, None])
    job = {
        "graph": graph | {"split": {"train": 0.05, "val": 0.01}},
        "task": {"predict": "val"},
        "model": {"import": f"{MODELS}:WithEmbedding"},
        "training": {"epochs": 3},
    }
    compare(goals, "A model with nn.Embedding(200000, 32)", job)


def checkpoints(goals, folder):
    """The job runs under the budget that raygnn recommends when it refuses a smaller one."""
    job = {
        "graph": {"synthetic": {"nodes": 2000, "degree": 4}, "split": {"train": 0.1, "val": 0.02}},
        "task": {"predict": "val"},
        "model": {"import": f"{MODELS}:Wide"},
        "training": {"epochs": 3, "batch_size": 50, "lr": 1e-4},
        "checkpoints": {"every_steps": 2},
    }
    refusal = raygnn.plan(job, resources={"memory_per_node": "1GB"}).problem
    budget = re.search(r"memory_per_node=(\w+)", refusal)[1]
    driver, done = [], threading.Event()

    def watch_driver():
        while not done.wait(0.05):
            driver.append((time.time(), process_usage(os.getpid()).own))

    threading.Thread(target=watch_driver, daemon=True).start()
    name = "A model of 120MB with a checkpoint every 2 steps"
    log, watch = compare(goals, name, job, resources={"memory_per_node": budget})
    done.set()
    peak, planned_at = watch.peak(files=True), of_kind(log, "planned")[0]["time"]
    goals.check(peak <= parse_size(budget), f"It takes {peak / MB:.0f}MB with mapped files, of the advised {budget}")
    checking, training = (
        max(size for at, size in driver if (at > planned_at) == is_later) - driver[0][1] for is_later in (False, True)
    )
    text = f"The driver grows by {checking / MB:.0f}MB in its trials, and by {training / MB:.0f}MB afterwards"
    goals.check(training < WIDE_WEIGHTS, f"{text}, goal less than the weights")


if __name__ == "__main__":
    goals = Goals()
    with tempfile.TemporaryDirectory() as name, connected_cluster(*ONE_NODE):
        for case in (rgcn, imported_rgcn, embedding, checkpoints):
            if case.__name__ in sys.argv[1:] or not sys.argv[1:]:
                case(goals, Path(name))
    goals.exit()
