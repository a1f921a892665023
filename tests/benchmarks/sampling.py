"""One shard of the reference job on one thread: raygnn's sampler against pyg-lib's, on the same graph and seeds.

Usage: python -m tests.benchmarks.sampling [SHARDS]

The two take turns, shard by shard. raygnn's time includes choosing the seeds, which pyg-lib is given.
"""

import json
import select
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path

import numpy as np

import raygnn
from raygnn.graph.format.manifest import global_id_file
from raygnn.graph.format.manifest_file import read_manifest
from raygnn.graph.format.store_files import in_place
from raygnn.sampling.neighbors.sampler import Sampler
from raygnn.sampling.schedule.steps import Schedule
from raygnn.sampling.view import GraphView
from tests.benchmarks.harness import Goals
from tests.benchmarks.peers import pyg_lib_python, reference_arrays

FAN_OUTS, WARM_UP, GOAL = [15, 10, 5], 4, 3.5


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


def turns(store, peer):
    """Yield seconds, nodes and edges, of raygnn and of the peer."""
    manifest = read_manifest(store)
    schedule = Schedule(0, 1, 2048, 2, {"train": manifest.targets.size("train")}, FAN_OUTS, FAN_OUTS)
    targets = in_place(store, manifest)
    sampler = Sampler(GraphView.of_files(targets, manifest), targets, schedule)
    input_id = np.argsort(np.load(store / global_id_file(0)))
    for step in (step for epoch in count() for step in schedule.steps("train", epoch)):
        began = time.perf_counter()
        subgraph = sampler.shard(step, step.index % 2).subgraph
        seconds, (nodes,), (edges,) = time.perf_counter() - began, subgraph.nodes, subgraph.edges
        yield (seconds, len(nodes.n_id), len(edges.source)), peer(input_id[nodes.n_id[: nodes.hop_ends[0]]])


if __name__ == "__main__":
    goals, shards = Goals(), int(sys.argv[1]) if sys.argv[1:] else 60
    with tempfile.TemporaryDirectory() as scratch, pyg_lib() as peer:
        store = raygnn.partition(graph={"arrays": str(reference_arrays()), "partitions": 2}, output=scratch).path
        found = np.array(list(islice(turns(store, peer), WARM_UP, WARM_UP + shards)))
    ours, theirs = medians = np.median(found, axis=0)
    for side, (seconds, nodes, edges) in enumerate(medians):
        low, high = 1000 * np.percentile(found[:, side, 0], [25, 75])
        timing = f"{1000 * seconds:.1f} ms (median of {shards}, quartiles {low:.1f} and {high:.1f})"
        print(f"{('raygnn', 'pyg-lib')[side]}: {timing}, {nodes:,.0f} nodes, {edges:,.0f} edges")
    goals.check(np.allclose(ours[1:], theirs[1:], rtol=0.01), "both sample as many nodes and edges, within 1%")
    goals.check(theirs[0] / ours[0] >= GOAL, f"raygnn is {theirs[0] / ours[0]:.2f} times faster, goal {GOAL}")
    goals.exit()
