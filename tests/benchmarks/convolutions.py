"""Sampled training of `gcn` and `gat` against DGL's on the reference graph, as medians of alternating runs.

Usage: python -m tests.benchmarks.convolutions [--nodes N] [--repeats N]

Both systems train 3 layers of 256 in fp32, `gat` with 4 heads, with fan-outs of 15, 10 and 5 and no dropout. Both have
the whole graph on this machine, and two data-parallel trainers of one thread with 1,024 seeds a step each. Steps are
all alike, so an epoch has only a few. The goal is against DGL as it is installed. Its time with a tuned allocator is
given beside that.

The rows and edges of a step are counted in both. These things differ:

- DGL draws a node's neighbours anew for each layer, with that layer's fan-out. raygnn draws them once, as PyG does, so
  a seed has its 15 in every layer. Its first layer has about 11% more edges, and 5% fewer input rows.
- raygnn adds each node's self loop to the sample, as PyG does. DGL's sample has none.
- raygnn's `gcn` normalises by the degrees in the whole graph, and DGL's by those in the sample.
"""

import argparse
import tempfile
from functools import cache, partial
from pathlib import Path
from statistics import mean

from tests.benchmarks.harness import Goals, epoch_s, in_turn
from tests.benchmarks.one_host import run_job, store_of
from tests.benchmarks.peers import REFERENCE_NODES, TUNED_ALLOCATOR, run_in_dgl, with_fewer_seeds

MODELS = {"gcn": {}, "gat": {"heads": 4}}
ALLOCATORS = {"DGL": {}, "DGL tuned": TUNED_ALLOCATOR}
BATCH_SIZE, STEPS, GOAL = 2048, 4, 2


def run_ours(store, name, seed):
    job = {
        "graph": {"store": store},
        "model": {"name": name, "hidden": 256, "layers": 3, "dropout": 0, **MODELS[name]},
        "training": {"epochs": 4, "batch_size": BATCH_SIZE, "num_neighbors": [15, 10, 5], "lr": 0.003},
        "resources": {"trainers": 2, "device": "cpu"},
    }
    run = run_job(job, seed)
    counts = [rank["counts"] for event in run["events"] if event["event"] == "timing" for rank in event["ranks"]]
    rows, edges, shards = (sum(each[key] for each in counts) for key in ("nodes", "edges", "shards"))
    return run | {"rows": rows / shards, "edges": edges / shards}


@cache
def run_all_theirs(arrays, allocator, seed):
    """One process trains both models, and so loads the graph once."""
    return run_in_dgl("peer_dgl_sampled.py", arrays, seed, *MODELS, OMP_NUM_THREADS="1", **ALLOCATORS[allocator])


def run_theirs(arrays, allocator, name, seed):
    return run_all_theirs(arrays, allocator, seed)[name]


def check_goals(goals, name, ours, theirs, tuned):
    (rows, edges), (their_rows, their_edges) = (
        [mean(run[key] for run in runs) for key in ("rows", "edges")] for runs in (ours, theirs)
    )
    goals.check(
        abs(rows / their_rows - 1) <= 0.1 and abs(edges / their_edges - 1) <= 0.15,
        f"{name} does the same work: a trainer's first layer has {rows:,.0f} rows and {edges:,.0f} edges against "
        f"DGL's {their_rows:,.0f} and {their_edges:,.0f}, goal within 10% and 15%",
    )
    step_s, their_s, tuned_s = (epoch_s(*runs) / STEPS for runs in (ours, theirs, tuned))
    text = f"{name}: {step_s:.3f} s a step against DGL's {their_s:.3f} s"
    goals.check(GOAL * step_s <= their_s, f"{text}, {their_s / step_s:.2f} times faster, goal {GOAL}")
    print(
        f"       With its allocator tuned DGL takes {tuned_s:.3f} s, and {name} is {tuned_s / step_s:.2f} times faster"
    )
    goals.check_plans(name, ours)


if __name__ == "__main__":
    goals, parser = Goals(), argparse.ArgumentParser(__doc__)
    parser.add_argument("--nodes", type=int, default=REFERENCE_NODES)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        arrays = with_fewer_seeds(options.nodes, STEPS * BATCH_SIZE, Path(scratch, "arrays"))
        store = store_of(arrays, Path(scratch, "store"))
        systems = {"raygnn": partial(run_ours, store)} | {
            each: partial(run_theirs, arrays, each) for each in ALLOCATORS
        }
        runners = {f"{name} in {system}": partial(run, name) for name in MODELS for system, run in systems.items()}
        runs = in_turn(runners, options.repeats)
    for name in MODELS:
        check_goals(goals, name, *(runs[f"{name} in {system}"] for system in systems))
    goals.exit()
