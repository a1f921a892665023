"""`raygnn partition` beside DGL's and METIS's partitioning, and at ten times the graph.

Usage: python -m tests.benchmarks.partitioning [NAME ...] [runs=1]

`scale`, `train` and `hash` run only when they are named. The Facebook graph is looked for in RAYGNN_TEST_DATA.
The goals for time are met twice over, so one run decides them. `runs=3` gives medians of alternating runs.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import pymetis
from scipy.sparse import csr_array

import raygnn
from raygnn.graph.format.manifest_file import read_manifest
from tests.benchmarks.harness import Goals
from tests.benchmarks.hosts import run_raygnn
from tests.benchmarks.peers import REFERENCE_NODES, dgl_python, reference_arrays
from tests.support.graphs import save_arrays

RUNS = next((int(word[5:]) for word in sys.argv if word.startswith("runs=")), 1)
TIMEOUT_S = 3600
SPLIT = {"train": 0.08192, "val": 0.01, "test": 0.02}
# A process inherits its parent's peak, so a small one stands between.
METER = (
    f"import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, timeout={TIMEOUT_S}, stdout=2);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def measure(command_in):
    """Return the wall time in seconds and the peak resident set in MB of a whole process."""
    with tempfile.TemporaryDirectory() as folder:
        command, env = command_in(Path(folder)), os.environ | {"DGLBACKEND": "pytorch", "RAY_ADDRESS": "local"}
        began = time.perf_counter()
        done = subprocess.run([sys.executable, "-c", METER, *command], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return time.perf_counter() - began, int(done.stdout) / 1024


def ours(**graph):
    def command_in(folder):
        (folder / "job.yaml").write_text(json.dumps({"graph": {**graph, "partitions": 2}}))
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


def scale(goals):
    """Both graphs are generated as they are read, since the larger one's arrays would take long to make."""
    sizes = REFERENCE_NODES, 10 * REFERENCE_NODES
    small, large = alternating({f"{n:,} nodes": ours(synthetic={"nodes": n}, split=SPLIT) for n in sizes})
    for name, unit, before, after in zip(("time", "memory"), (" s", "MB"), small, large, strict=True):
        text = (
            f"{name} at ten times the graph: {after:.1f}{unit} against {before:.1f}{unit}, {after / before:.1f} times"
        )
        goals.check(after <= 10 * before, text)


def hashed(goals):
    """Without a cluster, so that the driver runs the tasks in turn."""
    graph = {"synthetic": {"nodes": REFERENCE_NODES}, "split": SPLIT}
    (seconds, memory), _ = alternating({name: ours(**graph, partitioner=name) for name in ("hash", "mincut")})
    print(f"       hash: {seconds:.1f} s and {memory:.0f}MB")


def train_at_scale(goals):
    """One epoch of the reference job on two hosts."""
    with tempfile.TemporaryDirectory() as folder:
        graph = {"synthetic": {"nodes": 10 * REFERENCE_NODES}, "split": SPLIT}
        store = raygnn.partition(graph=graph, output=Path(folder) / "store")
        run = run_raygnn(store.path, 1, 0, ["resources.memory_per_node=6GB", "task.inference=sampled"])
    text = f"{run['graph']['edges']:,} edges: {run['epochs'][0]['train_s']:.0f} s an epoch"
    print(f"       {text}, test accuracy {run['metrics']['test']['accuracy']:.2%}, {run['link_bytes']:,} bytes")
    for node in run["memory"]:
        text = ", ".join(f"{key} {node[key] / 2**20:.0f}MB" for key in ("budget", "planned_peak", "measured_peak"))
        goals.check(node["measured_peak"] <= node["budget"], text)


if __name__ == "__main__":
    goals, names = Goals(), [word for word in sys.argv[1:] if "=" not in word] or ["dgl", "cut"]
    for name in names:
        {"dgl": dgl, "cut": cut, "scale": scale, "hash": hashed, "train": train_at_scale}[name](goals)
    goals.exit()
