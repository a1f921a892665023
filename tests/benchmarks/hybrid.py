"""`hybrid` beside `cache` and `communicate`, on two hosts with a fast link and with a throttled one. No Ray.

Usage: python -m tests.benchmarks.hybrid

Each host's process holds a trainer for each strategy, and they take their epochs in turn, so that all meet the same
noise. Times are the median epoch's, and a ratio is the median of the rounds' ratios.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from raygnn.sampling.schedule.steps import Step, StepRange
from raygnn.spec.units import GB
from raygnn.training.messages import Rendezvous
from tests.benchmarks.harness import Goals
from tests.benchmarks.hosts import ADDRESSES, TIMEOUT_S, scripts
from tests.support.graphs import StoreContents, make_store
from tests.support.passes import connected_trainer, whole_setup

STRATEGIES, EPOCHS, RATE = ("hybrid", "cache", "communicate"), 31, "400mbit"
MODEL = {"name": "gcn", "hidden": 128, "layers": 3, "dropout": 0}


def planted(folder):
    """In each partition, seeds depend on cheap nodes of the other, which have no neighbours, and on costly ones.

    The costly ones have many neighbours of their own, and seeds beside them, so their owner computes them anyway.
    """
    cheap, costly, each, nodes, random = 9000, 4000, 20, 220_000, np.random.default_rng(0)
    arrays = {"x": random.standard_normal((nodes, 100), np.float32), "y": random.integers(47, size=nodes)}
    part = make_store(folder, arrays | {"edge_index": np.array([[0], [1]])}, 2, partitioner="hash").part()
    ends = np.cumsum([cheap + costly, cheap, costly, costly * each])
    sides, edges, train = [np.split(np.flatnonzero(part == side), ends) for side in (0, 1)], [], []
    for (seeds, _, hubs, spokes, _), (_, their_cheap, their_hubs, _, _) in zip(sides, sides[::-1], strict=True):
        edges += [[np.concatenate([their_cheap, their_hubs]), seeds], [spokes, np.repeat(hubs, each)]]
        edges.append([hubs, seeds[:costly]])
        train.append(seeds)
    arrays |= {"edge_index": np.concatenate(edges, axis=1), "train_idx": np.concatenate(train)}
    return make_store(folder, arrays, 2, partitioner="hash")


def on_host(rank, path, place, result):
    store, trainers, found = StoreContents(Path(path)), {}, {}
    for generation, strategy in enumerate(STRATEGIES):
        setup = whole_setup(store, model=MODEL, training={"epochs": EPOCHS, "remote_neighbors": strategy})
        rendezvous = Rendezvous(place, generation, 2, 120)
        trainers[strategy] = connected_trainer(store, setup, rendezvous, rank, "cpu", 8 * GB, path, ADDRESSES[rank])
        found[strategy] = trainers[strategy].begin(StepRange(range(EPOCHS))).split.to_dict() | {"times": []}
    for epoch in range(EPOCHS):
        for strategy in np.roll(STRATEGIES, epoch):
            began = time.perf_counter()
            trainers[strategy].learn(Step("train", 0, epoch))
            found[strategy]["times"].append(time.perf_counter() - began)
    if rank == 0:
        Path(result).write_text(json.dumps(found))
    os._exit(0)


def compare(goals, name, store, throttled, folder):
    place, result = folder / f"meeting-{time.monotonic_ns()}", folder / "result.json"
    place.touch()
    shape = f"tc qdisc add dev wire root tbf rate {RATE} burst 128kb latency 50ms && " * throttled
    run = [sys.executable, "-m", __spec__.name]
    commands = [shape + shlex.join([*run, str(rank), str(store.path), str(place), str(result)]) for rank in (0, 1)]
    subprocess.run([scripts() / "two-hosts", *commands], check=True, timeout=TIMEOUT_S, stdout=subprocess.DEVNULL)
    found = json.loads(result.read_text())
    hybrid, *pure = rounds = [np.array(found[strategy]["times"][1:]) for strategy in STRATEGIES]
    times = list(map(median, rounds))
    cached, communicated = (sum(each[key] for each in found["hybrid"]["layers"]) for key in ("cached", "communicated"))
    share, ratio = cached / (cached + communicated), max(median(hybrid / each) for each in pure)
    figures = ", ".join(
        f"{strategy} {seconds:.3f} s (predicted {found[strategy]['predicted_s']:.3f})"
        for strategy, seconds in zip(STRATEGIES, times, strict=True)
    )
    text = f"{name}, {RATE if throttled else 'fast'} link: {figures}; {share:.0%} cached, {ratio:.2f} of the better"
    text += "".join(
        f", {key} has shares {each['nodes']}"
        for key, each in found.items()
        if each["nodes"] != found["hybrid"]["nodes"]
    )
    goals.check(ratio <= 0.9 and 0.1 <= share <= 0.9 if name == "planted" else ratio <= 1.05, text)


if __name__ == "__main__" and len(sys.argv) > 1:
    on_host(int(sys.argv[1]), *sys.argv[2:])
elif __name__ == "__main__":
    goals = Goals()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for mixing in (0.002, 0.5):
            store = make_store(folder, partitions=2, synthetic={"nodes": 60_000, "degree": 20, "mixing": mixing})
            for throttled in (False, True):
                compare(goals, f"{store.manifest.cut / store.manifest.edges:.1%} cut", store, throttled, folder)
        compare(goals, "planted", planted(folder), True, folder)
    goals.exit()
