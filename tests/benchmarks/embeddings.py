"""What learned embeddings cost a step on Gowalla: with built-in `sage` on one Ray node, and when every row changes.

Usage: python -m tests.benchmarks.embeddings
"""

import os
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch

import raygnn
from raygnn.embeddings.partitions import MappedPartitions
from raygnn.embeddings.shared_table import SharedTable
from raygnn.reporting.record import Record
from raygnn.reporting.step_profile import StepProfile
from raygnn.training.data.embeddings import LearnedInputs
from tests.benchmarks.harness import Goals, connected_cluster
from tests.support.graphs import StoreContents
from tests.support.ranks import setup_for

STEPS = 100
TASK = {"name": "link_prediction", "ranking": False, "predict": []}


def visits():
    """Nearly all links are for training, so that the run spends its time on steps."""
    edges = {"path": Path(os.environ["RAYGNN_TEST_DATA"], "gowalla/visits.parquet").resolve()}
    return {
        "node_types": {"user": {}, "item": {}},
        "edge_types": {
            "visits": edges | {"source": "user", "target": "item", "source_type": "user", "target_type": "item"}
        },
        "undirected": True,
        "ignore": ["split"],
        "split": {"train": 0.998, "val": 0.001, "test": 0.001},
        "partitions": 1,
    }


def seconds(step, count=12):
    """Return the median CPU time of `step(number)`."""
    times = []
    for number in range(1, count + 1):
        began = time.process_time()
        step(number)
        times.append(time.process_time() - began)
    return median(times)


def all_rows_s(store):
    """Return the time to pull all rows, push their gradients and update them, and `SparseAdam`'s for the update."""
    setup, done = setup_for(store, task=TASK), [0]
    (table := SharedTable(store.manifest, 0, setup.learned)).align(0, 1)
    inputs = LearnedInputs(setup.dims, store.view(), MappedPartitions({0: table}, 1, None), lambda: done[0])
    nodes = {at: np.arange(each.count) for at, each in enumerate(store.manifest.node_types)}
    leaves = {at: (ids, torch.zeros(len(ids), 64, requires_grad=True)) for at, ids in nodes.items()}
    for _, leaf in leaves.values():
        leaf.grad = torch.randn_like(leaf)

    def step(number):
        inputs.push(number, 0, leaves)
        done[0] = number
        inputs.pull(nodes)

    ours, weights = seconds(step), [leaf for _, leaf in leaves.values()]
    for leaf in weights:
        leaf.grad = leaf.grad.to_sparse(1)
    optimizer = torch.optim.SparseAdam(weights)
    return ours, seconds(lambda _: optimizer.step(), 5)


if __name__ == "__main__":
    goals = Goals()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        with connected_cluster(["--num-cpus=2", f"--memory={4 * 2**30}"]):
            store = raygnn.partition(graph=visits(), task=TASK, output=Path(folder, "store")).path
            keys = {"model": "sage", "task": TASK, "resources": {"trainers": 1, "cpus_per_trainer": 1}}
            stop = [lambda event: event["event"] == "step" and event["step"] >= STEPS]
            run = raygnn.train(graph={"store": store}, callbacks=stop, output=Path(folder, "run"), **keys)
        profile = StepProfile.of(Record.read(run.path))
        ours, plain = all_rows_s(StoreContents(store))
    spent = profile.ranks[0].seconds["embeddings"]
    share = spent / profile.wall_s
    print(f"       sage: embeddings take {1000 * spent:.1f} ms of a step's {1000 * profile.wall_s:.1f}, or {share:.0%}")
    goals.check(
        ours <= plain,
        f"all rows: pull, push and update take {1000 * ours:.0f} ms, {ours / plain:.2f} times the update alone by "
        f"torch's SparseAdam ({1000 * plain:.0f} ms), goal 1 at most",
    )
    goals.exit()
