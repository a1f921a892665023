"""`raygnn partition` beside DGL's and METIS's partitioning.

Usage: python -m tests.benchmarks.partitioning [NAME ...] [runs=1]

The Facebook graph is looked for in RAYGNN_TEST_DATA.
The goals for time are met twice over, so one run decides them. `runs=3` gives medians of alternating runs.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import pymetis
from scipy.sparse import csr_array

import raygnn
from raygnn.graph.format.manifest_file import read_manifest
from tests.benchmarks.harness import Goals
from tests.benchmarks.hosts import METER, metered
from tests.benchmarks.peers import dgl_python, reference_arrays
from tests.support.graphs import save_arrays

RUNS = next((int(word[5:]) for word in sys.argv if word.startswith("runs=")), 1)
TIMEOUT_S = 3600
SPLIT = {"train": 0.08192, "val": 0.01, "test": 0.02}


def measure(command_in):
    """Return the wall time in seconds and the peak resident set in MB of a whole process."""
    with tempfile.TemporaryDirectory() as folder:
        command, env = command_in(Path(folder)), os.environ | {"DGLBACKEND": "pytorch", "RAY_ADDRESS": "local"}
        done = subprocess.run(
            [sys.executable, "-c", METER, *command], env=env, capture_output=True, text=True, timeout=TIMEOUT_S
        )
        assert done.returncode == 0, done.stderr
        seconds, peak = metered(done.stdout)
        return seconds, peak / 2**20


def ours(task="node_classification", **graph):
    def command_in(folder):
        (folder / "job.yaml").write_text(json.dumps({"graph": {**graph, "partitions": 2}, "task": task}))
        return [sys.executable, "-m", "raygnn", "partition", folder / "job.yaml", "--output", folder / "store"]

    return command_in


def alternating(commands):
    """Return each command's median time and memory. A small graph goes first, so that the kernels are compiled."""
    measure(ours(synthetic={"nodes": 30_000}))
    measure(ours(arrays=str(reference_arrays(20_000))))
    runs = {name: [] for name in commands}
    for _ in range(RUNS):
        for name, command_in in commands.items():
            runs[name].append(measure(command_in))
            print("       {}: {:.1f} s, {:.0f}MB".format(name, *runs[name][-1]), flush=True)
    return [[median(figures) for figures in zip(*each, strict=True)] for each in runs.values()]


def dgl(goals):
    arrays, script = reference_arrays(), Path(__file__).with_name("dgl_partition.py")
    commands = {"raygnn": ours(arrays=str(arrays)), "DGL": lambda folder: [dgl_python(), script, arrays, folder]}
    (seconds, memory), (peer_seconds, peer_memory) = alternating(commands)
    text = f"{seconds:.1f} s against DGL's {peer_seconds:.1f} s: {peer_seconds / seconds:.1f} times faster"
    goals.check(3 * seconds <= peer_seconds, text)
    text = f"{memory:.0f}MB against DGL's {peer_memory:.0f}MB: {memory / peer_memory:.1%}"
    goals.check(4 * memory <= peer_memory, text)


def compare_cuts(goals, name, arrays):
    """Plain METIS balances only the nodes, where raygnn balances edges and seeds too."""
    with tempfile.TemporaryDirectory() as folder:
        store = raygnn.partition(graph={"arrays": arrays, "undirected": True}, output=Path(folder) / "store")
        manifest = read_manifest(store.path)
    source, target = np.load(arrays / "edge_index.npy").astype(np.int32)
    graph = csr_array((source != target, (source, target)), shape=(manifest.nodes,) * 2)
    graph = graph + graph.T
    graph.eliminate_zeros()
    part = np.array(pymetis.part_graph(2, pymetis.CSRAdjacency(graph.indptr, graph.indices)).vertex_part, np.int8)
    metis = np.count_nonzero(np.repeat(part, np.diff(graph.indptr)) != part[graph.indices])
    text = f"{name}: {manifest.cut:,} of {manifest.edges:,} edges cut against METIS's {metis:,}"
    balance = f"largest load {max(store.balance.values()):.3f} of the mean"
    goals.check(manifest.cut <= 1.15 * metis, f"{text}: {manifest.cut / metis:.3f} times, {balance}")


def cut(goals):
    compare_cuts(goals, "reference graph", reference_arrays())
    if not os.environ.get("RAYGNN_TEST_DATA"):
        goals.check(False, "Facebook: RAYGNN_TEST_DATA does not name the folder of real graphs")
        return
    file = Path(os.environ["RAYGNN_TEST_DATA"]) / "facebook/facebook_edges.csv"
    pairs = np.loadtxt(file, int, delimiter=",", skiprows=1)
    nodes = pairs.max() + 1
    with tempfile.TemporaryDirectory() as folder:
        arrays = {"edge_index": pairs.T, "x": np.ones((nodes, 1)), "y": np.zeros(nodes, int)}
        compare_cuts(goals, "Facebook", save_arrays(folder, arrays))


if __name__ == "__main__":
    goals, names = Goals(), [word for word in sys.argv[1:] if "=" not in word] or ["dgl", "cut"]
    for name in names:
        {"dgl": dgl, "cut": cut}[name](goals)
    goals.exit()
