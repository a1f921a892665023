"""The reference job on two one-core hosts: raygnn against DistDGL, as medians of alternating runs.

Epoch time leaves out validation and the first epoch. Bytes are those of a whole run, with loading and evaluation.
"""

import argparse
import json
import tempfile
import timeit
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mean, median

import torch

import raygnn
from raygnn.graph.format.manifest_file import read_manifest
from tests.benchmarks.harness import Goals
from tests.benchmarks.hosts import run_distdgl, run_raygnn, scripts
from tests.benchmarks.peers import FOLDER, REFERENCE_NODES, reference_arrays

CASES = ("dgl", "raygnn", "dgl-keep", "bf16", "quarter-cache", "layerwise")
ALLOCATORS = {"dgl": {}, "dgl-keep": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}}
FASTER = [("raygnn", "dgl", 2.2), ("raygnn", "dgl-keep", 1.4), ("bf16", "dgl", 4)]
FEWER_BYTES = [("raygnn", "dgl", 10), ("quarter-cache", "dgl", 2)]
POINTS_BEHIND = [("raygnn", "dgl", 0), ("quarter-cache", "dgl", 0), ("bf16", "raygnn", 0.5)]
COMPUTE_SHARE = 0.85


@dataclass(frozen=True)
class Figures:
    epochs: int
    epoch_s: float
    link_bytes: float
    accuracy: float
    compute_share: float | None

    @classmethod
    def of(cls, runs):
        timed = [run["epochs"][1:] for run in runs]
        shares = [
            sum(epoch["compute_s"] for epoch in epochs) / sum(epoch["train_s"] for epoch in epochs)
            for epochs in timed
            if "compute_s" in epochs[0]
        ]
        return cls(
            len(runs[0]["epochs"]),
            median(mean(epoch["train_s"] for epoch in epochs) for epochs in timed),
            median(run["link_bytes"] for run in runs),
            median(run["metrics"]["test"]["accuracy"] for run in runs),
            median(shares) if shares else None,
        )

    def __str__(self):
        share = "" if self.compute_share is None else f", {self.compute_share:.1%} arithmetic"
        link = f"{self.link_bytes / 1e6:,.0f} million bytes in {self.epochs} epochs"
        return f"{self.epoch_s:.2f} s an epoch, {link}, test accuracy {self.accuracy:.2%}{share}"


def runner(case, nodes, store):
    """Return a function from epochs and a seed to a run."""
    if case in ALLOCATORS:
        return partial(run_distdgl, nodes, settings=ALLOCATORS[case])
    raygnn.partition(graph={"arrays": str(reference_arrays(nodes)), "partitions": 2}, output=store)
    manifest = read_manifest(store)
    first = manifest.node_types[0].offsets[1]
    quarter = min(first, nodes - first) // 4 * manifest.dimensions.row_bytes
    overrides = {"bf16": ["training.precision=bf16"], "quarter-cache": [f"resources.feature_cache={quarter}B"]}
    overrides["layerwise"] = ["task.inference=layerwise"]
    return partial(run_raygnn, store, overrides=overrides.get(case, []))


def measure(options, store):
    file = FOLDER / f"distdgl-{options.nodes}.json"
    saved = json.loads(file.read_text()) if options.cached and file.exists() else {}
    runs = {case: found for case, found in saved.items() if len(found[0]["epochs"]) >= options.epochs}
    for case in runs:
        print(f"{case} is taken from {file}")
    runners = {case: runner(case, options.nodes, store) for case in options.cases if case not in runs}
    for repeat in range(options.repeats):
        for case, run in runners.items():
            runs.setdefault(case, []).append(found := run(options.epochs, repeat))
            times = " ".join(f"{epoch['train_s']:.2f}" for epoch in found["epochs"])
            print(f"run {repeat + 1} of {case}: {Figures.of([found])} (epochs: {times})", flush=True)
            if options.cached and case in ALLOCATORS:
                saved[case] = runs[case]
                file.write_text(json.dumps(saved, indent=1))
    return runs


def check_goals(goals, figures):
    def measured(table, whole_runs=True):
        for case, other, goal in table:
            if whole_runs and other == "dgl" and other not in figures:
                other = "dgl-keep"  # The allocator changes neither bytes nor accuracy.
            if case in figures and other in figures:
                if not whole_runs or figures[case].epochs == figures[other].epochs:
                    yield f"{case} against {other}", figures[case], figures[other], goal
                else:
                    skipped.add(f"{case} against {other}")

    skipped = set()
    for name, ours, theirs, goal in measured(FASTER, whole_runs=False):
        ratio = theirs.epoch_s / ours.epoch_s
        goals.check(ratio >= goal, f"{name}: {ratio:.2f} times faster, goal {goal}")
    for name, ours, theirs, goal in measured(FEWER_BYTES):
        ratio = theirs.link_bytes / ours.link_bytes
        goals.check(ratio >= goal, f"{name}: {ratio:.2f} times fewer bytes in {ours.epochs} epochs, goal {goal}")
    for name, ours, theirs, goal in measured(POINTS_BEHIND):
        points = round(100 * (ours.accuracy - theirs.accuracy), 4)
        goals.check(points >= -goal, f"{name}: accuracy {points:+.2f} points, goal at most {goal} behind")
    if "raygnn" in figures and (share := figures["raygnn"].compute_share) is not None:
        goals.check(share >= COMPUTE_SHARE, f"raygnn: {share:.1%} of the time is arithmetic, goal {COMPUTE_SHARE:.0%}")
    for name in sorted(skipped):
        print(f"       {name}: bytes and accuracy are not compared, since the numbers of epochs differ")


def product_rate(dtype):
    """One core's best rate, in GFLOP/s, at the product that most of a step's arithmetic is in."""
    torch.set_num_threads(1)
    rows, weight = torch.randn(1024, 201, dtype=dtype), torch.randn(201, 256, dtype=dtype)
    return 2 * len(rows) * weight.numel() / min(timeit.repeat(lambda: rows @ weight, number=1, repeat=200)) / 1e9


def read_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=f"some of {', '.join(CASES)}; default: all")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="one run of two epochs")
    parser.add_argument("--nodes", type=int, default=REFERENCE_NODES)
    parser.add_argument("--cached", action="store_true", help="reuse DistDGL's saved runs, and save new ones")
    parser.add_argument("--store", type=Path, help="keep raygnn's store here, instead of partitioning afresh")
    options = parser.parse_args()
    if options.quick:
        options.repeats, options.epochs = 1, 2
    if set(options.cases) - set(CASES) or options.epochs < 2 or options.repeats < 1:
        parser.error(f"it takes at least 2 epochs and 1 repeat, and the cases are {', '.join(CASES)}")
    return options


if __name__ == "__main__":
    options, goals = read_options(), Goals()
    scripts()
    for dtype in (torch.float32, torch.bfloat16):
        print(f"One core multiplies {dtype} matrices at {product_rate(dtype):.0f} GFLOP/s")
    with tempfile.TemporaryDirectory() as scratch:
        runs = measure(options, (options.store or Path(scratch) / "store").resolve())
    figures = {case: Figures.of(each) for case, each in runs.items()}
    for case, each in figures.items():
        print(f"{case}, median of {len(runs[case])}: {each}")
    check_goals(goals, figures)
    goals.exit()
