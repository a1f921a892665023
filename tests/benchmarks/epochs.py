"""The reference job on two one-core hosts: raygnn against DistDGL, as medians of alternating runs.

Usage: python -m tests.benchmarks.epochs [CASE ...] [--help]

Epoch time leaves out evaluation and the first epoch. Bytes are those of a whole run, with loading and evaluation. They
hardly vary, so only the first round trains all the epochs, and the later ones end after one timed epoch.

`raygnn` does DistDGL's work in fp32, and then its default exact evaluation. `labor` is a different algorithm: it
samples with LABOR, takes the first layer's sum over all neighbours from a table, and multiplies in bf16.
"""

import argparse
import json
import tempfile
import timeit
from functools import partial
from pathlib import Path
from statistics import median

import torch

import raygnn
from raygnn.graph.format.manifest_file import read_manifest
from raygnn.models.cpu import onednn
from tests.benchmarks.harness import Goals, epoch_s, in_turn
from tests.benchmarks.hosts import distdgl_partitions, run_distdgl, run_raygnn, scripts
from tests.benchmarks.peers import FOLDER, REFERENCE_NODES, TUNED_ALLOCATOR, reference_arrays

CASES, WHEN_NAMED = ("dgl", "raygnn", "dgl-tuned", "labor"), ("bf16", "quarter-cache")
ALLOCATORS = {"dgl": {}, "dgl-tuned": TUNED_ALLOCATOR}
TITLES = {"labor": "labor (a different algorithm: LABOR, the stored sum and bf16)"}
FASTER = [("raygnn", "dgl", 2.5), ("raygnn", "dgl-tuned", 1.7), ("labor", "dgl", 6), ("bf16", "dgl", 4)]
# The allocator changes neither bytes nor accuracy, so only the quicker of DistDGL's two cases trains all the epochs.
FEWER_BYTES = [("raygnn", "dgl-tuned", 20), ("quarter-cache", "dgl-tuned", 2)]
POINTS_BEHIND = [
    ("raygnn", "dgl-tuned", 0),
    ("labor", "raygnn", 0.5),
    ("bf16", "raygnn", 0.5),
    ("quarter-cache", "dgl-tuned", 0),
]
COMPUTE_SHARE = 0.85


def runners(cases, options, store):
    """Return, for each case, a function from a round's number to a run."""

    def theirs(case, seed):
        epochs = options.epochs if (case, seed) == ("dgl-tuned", 0) else "brief"
        return run_distdgl(options.nodes, epochs, seed, ALLOCATORS[case])

    def ours(case, seed):
        return run_raygnn(store, 2 if seed else options.epochs, seed, overrides[case])

    if ALLOCATORS.keys() & cases:
        distdgl_partitions(options.nodes)
    raygnn.partition(graph={"arrays": str(reference_arrays(options.nodes)), "partitions": 2}, output=store)
    manifest = read_manifest(store)
    first = manifest.node_types[0].offsets[1]
    quarter = min(first, options.nodes - first) // 4 * manifest.dimensions.row_bytes
    overrides = {
        "raygnn": [],
        "labor": ["training.sampling=labor", "training.num_neighbors=[15,10,-1]", "training.precision=bf16"],
        "bf16": ["training.precision=bf16"],
        "quarter-cache": [f"resources.feature_cache={quarter}B", "task.inference=sampled"],
    }
    return {case: partial(theirs if case in ALLOCATORS else ours, case) for case in cases}


def measure(options, store):
    file = FOLDER / f"distdgl-{options.nodes}-runs.json"
    saved = json.loads(file.read_text()) if file.exists() else {}
    reused = saved if options.cached else {}
    for case in reused:
        print(f"       {case} is taken from {file}")
    runs = in_turn(runners([case for case in options.cases if case not in reused], options, store), options.repeats)
    file.write_text(json.dumps(saved | {case: runs[case] for case in ALLOCATORS if case in runs}, indent=1))
    return reused | runs


def compute_share(runs):
    timed = [run["epochs"][1:] for run in runs]
    return median(sum(each["compute_s"] for each in run) / sum(each["train_s"] for each in run) for run in timed)


def described(runs):
    first, text = runs[0], f"{epoch_s(*runs):.2f} s an epoch"
    if "precision" in first:
        text += f" in {first['precision']}, {compute_share(runs):.1%} of it arithmetic"
    if "metrics" in first:
        text += (
            f"; in {len(first['epochs'])} epochs, {first['link_bytes'] / 1e6:,.0f} million bytes and a test accuracy "
            f"of {first['metrics']['test']['accuracy']:.2%} ({first.get('inference', 'sampled')})"
        )
    return text


def accuracy(run, *, sampled):
    """DistDGL evaluates by sampling. So does raygnn's validation in each epoch, but not its final test."""
    return (run["epochs"][-1]["val"] if sampled else run["metrics"]["test"])["accuracy"]


def check_goals(goals, runs):
    def measured(table):
        for case, other, goal in table:
            if case in runs and other in runs:
                yield f"{TITLES.get(case, case)} against {other}", case, other, goal

    def alike(name, case, other):
        """Return the pairs of runs that trained for as long as each other, and were evaluated."""
        both = zip(runs[case], runs[other], strict=False)
        pairs = [(a, b) for a, b in both if len(a["epochs"]) == len(b["epochs"]) and "metrics" in b]
        if not pairs:
            print(f"       {name}: bytes and accuracy are not compared, since the numbers of epochs differ")
        return pairs

    for name, case, other, goal in measured(FASTER):
        ratio = epoch_s(*runs[other]) / epoch_s(*runs[case])
        goals.check(ratio >= goal, f"{name}: {ratio:.2f} times faster, goal {goal}")
    for name, case, other, goal in measured(FEWER_BYTES):
        for ours, theirs in alike(name, case, other):
            ratio, epochs = theirs["link_bytes"] / ours["link_bytes"], len(ours["epochs"])
            goals.check(ratio >= goal, f"{name}: {ratio:.2f} times fewer bytes in {epochs} epochs, goal {goal}")
    for name, case, other, goal in measured(POINTS_BEHIND):
        score = partial(accuracy, sampled=other in ALLOCATORS)
        if points := [round(100 * (score(ours) - score(theirs)), 4) for ours, theirs in alike(name, case, other)]:
            text = f"{'validation' if other in ALLOCATORS else 'test'} accuracy {median(points):+.2f} points"
            goals.check(median(points) >= -goal, f"{name}: {text} (rounds: {points}), goal at most {goal} behind")
    if "raygnn" in runs:
        share = compute_share(runs["raygnn"])
        goals.check(share >= COMPUTE_SHARE, f"raygnn: {share:.1%} of the time is arithmetic, goal {COMPUTE_SHARE:.0%}")
    for case in (case for case in runs if case not in ALLOCATORS):
        goals.check_plans(case, runs[case])


def product_rate(dtype):
    """One core's best rate, in GFLOP/s, at the product that most of a step's arithmetic is in."""
    torch.set_num_threads(1)
    rows, weight = torch.randn(1024, 200, dtype=dtype), torch.randn(256, 200, dtype=dtype)
    seconds = min(timeit.repeat(lambda: onednn.linear(rows, weight), number=1, repeat=200))
    return 2 * len(rows) * weight.numel() / seconds / 1e9


def read_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=f"default: {' '.join(CASES)}; {' '.join(WHEN_NAMED)}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=5, help="of the first round")
    parser.add_argument("--quick", action="store_true", help="one run of two epochs")
    parser.add_argument("--nodes", type=int, default=REFERENCE_NODES)
    parser.add_argument("--cached", action="store_true", help="reuse DistDGL's last runs")
    parser.add_argument("--store", type=Path, help="keep raygnn's store here, instead of partitioning afresh")
    options, known = parser.parse_args(), CASES + WHEN_NAMED
    if options.quick:
        options.repeats, options.epochs = 1, 2
    if set(options.cases) - set(known) or options.epochs < 2 or options.repeats < 1:
        parser.error(f"it takes at least 2 epochs and 1 repeat, and the cases are {', '.join(known)}")
    return options


if __name__ == "__main__":
    options, goals = read_options(), Goals()
    scripts()
    for dtype in (torch.float32, torch.bfloat16):
        print(f"       One core multiplies {dtype} matrices at {product_rate(dtype):.0f} GFLOP/s")
    with tempfile.TemporaryDirectory() as scratch:
        runs = measure(options, (options.store or Path(scratch) / "store").resolve())
    for case, each in runs.items():
        print(f"       {TITLES.get(case, case)}, median of {len(each)}: {described(each)}")
    check_goals(goals, runs)
    goals.exit()
