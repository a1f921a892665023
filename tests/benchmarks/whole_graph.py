"""Whole-graph training beside DGL's, and on a graph ten times the budget of a device.

Usage: python -m tests.benchmarks.whole_graph [dgl] [budget]
"""

import sys
import tempfile
from pathlib import Path
from statistics import median

import raygnn
from tests.benchmarks.harness import Goals, connected_cluster
from tests.benchmarks.hosts import run_raygnn
from tests.benchmarks.peers import TUNED_ALLOCATOR, reference_arrays, run_in_dgl
from tests.benchmarks.watch import MB, Watch
from tests.support.clusters import events

RUNS, EPOCHS, HIDDEN = 3, 8, 128
GCN = f"model={{name: gcn, hidden: {HIDDEN}, layers: 2, dropout: 0}}"
BUDGET_MB = 64


def run_dgl():
    return run_in_dgl("peer_dgl_whole.py", reference_arrays(), HIDDEN, EPOCHS, OMP_NUM_THREADS="2", **TUNED_ALLOCATOR)


def dgl(goals, folder):
    store = raygnn.partition(graph={"arrays": reference_arrays(), "partitions": 2}, output=folder / "store").path
    overrides = [GCN, f"training={{mode: full_graph, epochs: {EPOCHS}, lr: 0.01}}"]
    runners, times = {"raygnn": lambda: run_raygnn(store, EPOCHS, 0, overrides), "DGL": run_dgl}, {}
    for _ in range(RUNS):
        for name, run in runners.items():
            found = run()
            times.setdefault(name, []).append(median(epoch["train_s"] for epoch in found["epochs"][1:]))
            quality = (
                f"last loss {found['epochs'][-1]['loss']:.3f}, accuracy {found['metrics']['test']['accuracy']:.2%}"
            )
            print(f"       {name}: {times[name][-1]:.2f} s an epoch, {quality}", flush=True)
    ours, theirs = map(median, times.values())
    goals.check(
        2 * ours <= theirs, f"{ours:.2f} s an epoch against DGL's {theirs:.2f} s: {theirs / ours:.1f} times faster"
    )


def budget(goals, folder):
    """A trainer's growth is its anonymous and shared memory, sampled from outside, beyond that when it was ready."""
    nodes, features, hidden = 300_000, 320, 256
    size_mb = 4 * nodes * (features + hidden) / MB
    print(f"       Features and hidden activations: {size_mb:.0f}MB, {size_mb / BUDGET_MB:.1f} times the budget")
    job = {
        "graph": {"synthetic": {"nodes": nodes, "features": features, "degree": 10}, "partitions": 2},
        "training": {"mode": "full_graph", "epochs": 2},
        "resources": {"trainers": 2, "device": "cpu", "device_memory": f"{BUDGET_MB}MB"},
    }

    def check_goals(doing, watch, log):
        ready = [event for event in log if event["event"] == "actor_ready" and event["role"] == "trainer"]
        growth = [watch.growth(event["pid"], event["time"]) / MB for event in ready]
        usage = next(event["trainers"] for event in log if event["event"] == "chunks")
        chunks, disk = [each["chunks"] for each in usage], [round(each["disk_bytes"] / MB) for each in usage]
        text = f"{doing}: grew by {[round(each) for each in growth]}MB of {BUDGET_MB}MB, chunks {chunks}, disk {disk}MB"
        goals.check(max(growth) <= BUDGET_MB and len(chunks) == 2 and min(chunks) > 0, text)

    with connected_cluster(["--num-cpus=1"], ["--num-cpus=1"]):
        for name in ("sage", "gat"):
            with Watch(0.05) as watch:
                run = raygnn.train(job, model={"name": name, "hidden": hidden}, output=folder / name)
            check_goals(f"{name}, training", watch, events(run.path))
            with Watch(0.05) as watch:
                scores = raygnn.predict(
                    run, output=folder / f"{name}-scores", embeddings=True, resources={"trainers": 2}
                )
            check_goals(f"{name}, predicting", watch, events(scores.path, name="_events.jsonl"))


if __name__ == "__main__":
    goals = Goals()
    for name in sys.argv[1:] or ("dgl", "budget"):
        with tempfile.TemporaryDirectory() as scratch:
            {"dgl": dgl, "budget": budget}[name](goals, Path(scratch))
    goals.exit()
