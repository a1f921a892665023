"""Sampling on one thread. The sides of each comparison take turns, shard by shard.

Usage: python -m tests.benchmarks.sampling [SHARDS] [pyg-lib] [labor] [hubs]

- pyg-lib: one shard of the reference job, by raygnn's sampler and by pyg-lib's, on the same graph and seeds. raygnn's
  time includes choosing the seeds, which pyg-lib is given.
- labor: that shard by LABOR and uniformly, with its three hops, and with the two that are left beside a stored sum.
- hubs: 10 edges of each of 8 hubs, as their degree grows a hundredfold. `training.hub_degree: -1` scans them, as
  raygnn 0.1 did.
"""

import json
import select
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from itertools import count, islice, starmap
from pathlib import Path
from timeit import timeit

import numpy as np

import raygnn
from raygnn.graph.format.manifest import global_id_file
from raygnn.graph.format.manifest_file import read_manifest
from raygnn.graph.format.store_files import in_place
from raygnn.sampling.neighbors.sampler import Sampler
from raygnn.sampling.samplers.base import UNIFORM, EdgeQuery
from raygnn.sampling.samplers.labor import LABOR
from raygnn.sampling.samplers.weighted import WEIGHTED
from raygnn.sampling.schedule.steps import Schedule
from raygnn.sampling.view import GraphView
from tests.benchmarks.harness import Goals
from tests.benchmarks.peers import pyg_lib_python, reference_arrays
from tests.support.graphs import make_store

FAN_OUTS, WARM_UP, GOAL = [15, 10, 5], 4, 3.5
HUBS, HUB_DEGREES, HUB_GOAL = 8, (5_000, 500_000), 3


@contextmanager
def pyg_lib():
    def sample(seeds):
        print(json.dumps([seeds.tolist(), FAN_OUTS]), file=peer.stdin, flush=True)
        assert select.select([peer.stdout], [], [], 120)[0], "waited 120 s for pyg-lib"
        return json.loads(peer.stdout.readline())

    command = [pyg_lib_python(), "-I", Path(__file__).with_name("peer_pyg_lib.py"), reference_arrays()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
        try:
            yield sample
        finally:
            peer.kill()


def shards_of(store, sampler=UNIFORM, fan_outs=FAN_OUTS):
    """Yield the seconds that each of the reference job's shards takes, and its subgraph's nodes and edges."""
    manifest = read_manifest(store)
    schedule = Schedule(0, 1, 2048, 2, {"train": manifest.targets.size("train")}, fan_outs, fan_outs, sampler)
    targets = in_place(store, manifest)
    sampler = Sampler(GraphView.of_files(targets, manifest), targets, schedule)
    for step in (step for epoch in count() for step in schedule.steps("train", epoch)):
        began = time.perf_counter()
        subgraph = sampler.shard(step, step.index % 2).subgraph
        yield time.perf_counter() - began, *subgraph.nodes, *subgraph.edges


def medians_of(names, turns, shards):
    """Print and return each side's median seconds, nodes and edges. `turns` yields those of all sides."""
    found = np.array(list(islice(turns, WARM_UP, WARM_UP + shards)))
    medians = np.median(found, axis=0)
    for side, (seconds, nodes, edges) in enumerate(medians):
        low, high = 1000 * np.percentile(found[:, side, 0], [25, 75])
        timing = f"{1000 * seconds:.1f} ms (median of {shards}, quartiles {low:.1f} and {high:.1f})"
        print(
            f"{names[side]}: {timing}, {nodes:,.0f} nodes (at most {found[:, side, 1].max():,.0f}), {edges:,.0f} edges"
        )
    return medians


def sizes(seconds, nodes, edges):
    return seconds, len(nodes.n_id), len(edges.source)


def against_pyg_lib(store, shards, goals):
    input_id = np.argsort(np.load(store / global_id_file(0)))
    with pyg_lib() as peer:
        turns = ((sizes(*own), peer(input_id[own[1].n_id[: own[1].hop_ends[0]]])) for own in shards_of(store))
        ours, theirs = medians_of(("raygnn", "pyg-lib"), turns, shards)
    goals.check(np.allclose(ours[1:], theirs[1:], rtol=0.01), "both sample as many nodes and edges, within 1%")
    goals.check(theirs[0] / ours[0] >= GOAL, f"raygnn is {theirs[0] / ours[0]:.2f} times faster, goal {GOAL}")


def labor_against_uniform(store, shards, goals):
    sides = [(sampler, fan_outs) for fan_outs in (FAN_OUTS, [*FAN_OUTS[:2], 0]) for sampler in (UNIFORM, LABOR)]
    turns = zip(*(starmap(sizes, shards_of(store, *side)) for side in sides), strict=True)
    uniform, labor, _, two_hops = medians_of([f"{each.name} {fan_outs}" for each, fan_outs in sides], turns, shards)
    goals.check(labor[1] < uniform[1] / 2, f"LABOR has {labor[1] / uniform[1]:.0%} of the nodes, goal under 50%")
    share = two_hops[0] / uniform[0]
    goals.check(share < 1, f"its two hops take {share:.0%} of the time of three uniform ones, goal under 100%")


def hub_calls(folder, degree):
    """Return, by name, functions that sample a graph's hubs with a key. Its weights are heavy-tailed."""
    random, edges = np.random.default_rng(0), HUBS * degree
    arrays = {"edge_index": np.stack([random.integers(degree, size=edges), np.arange(edges) % HUBS])}
    arrays |= {"edge_weight": random.pareto(0.5, edges), "y": np.arange(degree) % 2}
    view, hubs = make_store(folder, arrays).view(), np.arange(HUBS, dtype=np.int32)
    hidden = {"": np.empty(0, np.int64), ", with hidden links": hubs.astype(np.int64) * degree + 5}
    samplers = {"weighted": WEIGHTED, "labor": LABOR, "scanned": WEIGHTED.with_hub_degree(-1)}
    return {
        name + words: partial(view.draw, hubs, 0, 10, query=EdgeQuery(sampler, pairs))
        for name, sampler in samplers.items()
        for words, pairs in hidden.items()
    }


def hubs_as_they_grow(folder, shards, goals):
    small, large = (hub_calls(folder, degree) for degree in HUB_DEGREES)
    seconds = {
        name: np.median(
            [[timeit(partial(each[name], key), number=1) for each in (small, large)] for key in range(shards)], 0
        )
        for name in small
    }
    for name, (low, high) in seconds.items():
        text = (
            f"{name}: {1000 * low:.2f} ms at degree {HUB_DEGREES[0]:,}, and {1000 * high:.2f} ms at {HUB_DEGREES[1]:,}"
        )
        if name.startswith("scanned"):
            print(text)
        else:
            goals.check(high < HUB_GOAL * low, f"{text}, goal under {HUB_GOAL} times as long")


if __name__ == "__main__":
    goals, shards = Goals(), int(sys.argv[1]) if sys.argv[1:] else 60
    cases = sys.argv[2:] or ["pyg-lib", "labor", "hubs"]
    with tempfile.TemporaryDirectory() as scratch:
        if cases != ["hubs"]:
            graph = {"arrays": str(reference_arrays()), "partitions": 2}
            store = raygnn.partition(graph=graph, output=Path(scratch) / "reference").path
        for case in cases:
            compare = {"pyg-lib": against_pyg_lib, "labor": labor_against_uniform, "hubs": hubs_as_they_grow}[case]
            compare(Path(scratch) if case == "hubs" else store, shards, goals)
    goals.exit()
