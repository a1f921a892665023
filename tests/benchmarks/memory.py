"""Planned memory against memory sampled from outside, on real jobs.

Usage: python -m tests.benchmarks.memory [NAME ...]
"""

import contextlib
import io
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import raygnn
from raygnn.graph.format.manifest_file import read_manifest
from raygnn.planning.placement.planner import guessing
from tests.benchmarks.harness import MOST_PLANNED, Goals, connected_cluster
from tests.benchmarks.watch import MB, Watch
from tests.support import nodes
from tests.support.clusters import events

ONE_NODE, TWO_NODES = [["--num-cpus=2"]], [["--num-cpus=1"]] * 2
REFERENCE = {
    "graph": {"synthetic": {"nodes": 500_000}, "split": {"train": 0.08192, "val": 0.01, "test": 0.02}, "partitions": 2},
    "task": {"predict": ["val", "test"]},
    "model": {"name": "sage", "hidden": 256, "layers": 3, "dropout": 0},
    "training": {"epochs": 3, "batch_size": 2048},
    "resources": {"trainers": 2},
}
ATTENTION = {
    "graph": {"synthetic": {"nodes": 200_000, "degree": 30, "features": 256}, "split": {"train": 0.05, "val": 0.01}},
    "task": {"predict": "val"},
    "model": {"name": "gat", "hidden": 256, "heads": 4},
    "training": {"epochs": 3, "batch_size": 1024, "num_neighbors": [20, 10]},
}
SMALL = {
    "graph": {"synthetic": {"nodes": 30_000, "degree": 20}, "split": {"train": 0.1, "val": 0.03}, "partitions": 2},
    "model": {"name": "gcn", "hidden": 64},
    "training": {"epochs": 200},
    "resources": {"trainers": 2},
}


def watched(job, period_s=0.2, **keys):
    with tempfile.TemporaryDirectory() as folder, Watch(period_s) as watch, contextlib.redirect_stdout(io.StringIO()):
        run = raygnn.train(job, output=Path(folder) / "run", **keys)
        log = events(run.path)
    return run.result, log, watch


def of_kind(log, kind):
    return [event for event in log if event["event"] == kind]


def compare(goals, name, job, cluster):
    with connected_cluster(*cluster):
        result, log, watch = watched(job)
    a_pid_on = {event["node"]: event["pid"] for event in of_kind(log, "actor_ready")}
    for index, node in enumerate(result["memory"]):
        planned, measured = node["planned_peak"], watch.peak(a_pid_on[node["node"]])
        text = f"planned {planned / MB:.0f}MB, measured {measured / MB:.0f}MB, {planned / measured - 1:+.1%}"
        goals.check(1 <= planned / measured <= MOST_PLANNED, f"{name}, node {index}: {text}")
    actors = of_kind(log, "planned")[-1]["nodes"][0]["actors"]
    print("       planned", {name: sizes["steady"] // MB for name, sizes in actors.items()})
    print("       measured", watch.peaks_by_class())
    return log, watch


def reference(goals):
    compare(goals, "reference job on two nodes", REFERENCE, TWO_NODES)


def attention(goals):
    compare(goals, "GAT on one node", ATTENTION, ONE_NODE)
    compare(goals, "GATv2 on one node", ATTENTION | {"model": ATTENTION["model"] | {"name": "gatv2"}}, ONE_NODE)


def own_model(goals):
    model = {"import": "torch_geometric.nn:GraphSAGE", "args": {"hidden_channels": 128, "num_layers": 2}}
    compare(goals, "imported model on one node", ATTENTION | {"model": model}, ONE_NODE)


def flat(goals):
    log, watch = compare(goals, "GCN for 200 epochs on two nodes", SMALL, TWO_NODES)
    ends = [event["time"] for event in of_kind(log, "epoch")]
    early, late = (median(size for at, size in watch.series() if ends[a] <= at <= ends[a + 19]) for a in (20, 180))
    goals.check(late <= 1.02 * early, f"epochs 21-40 take {early / MB:.0f}MB, and 181-200 take {late / MB:.0f}MB")


def spike(goals):
    model = {"import": "tests.benchmarks.spiky:Spiky", "args": {"spike_mb": 1024, "spike_s": 6}}
    keys = {"model": model, "training": {"epochs": 2}}
    with connected_cluster(*ONE_NODE):
        for memory, text in (("4GB", "learning the peak"), ("4GB", "knowing it"), (None, "all at once")):
            resources = {"trainers": 4, "memory_per_node": memory}
            _, _, watch = watched(SMALL, 0.1, resources=resources, **keys)
            peak = watch.peak(files=True) / MB
            goals.check(
                (peak <= 4096) == (memory is not None),
                f"4 trainers with a 1GB spike, {text}: {peak:.0f}MB against 4096MB",
            )


WIDE = {
    "graph": {"synthetic": {"nodes": 400_000, "degree": 20, "features": 2048}, "split": {"train": 0.02, "val": 0.002}},
    "task": {"predict": "val"},
    "model": {"name": "sage", "hidden": 32},
    "training": {"epochs": 2, "batch_size": 128, "num_neighbors": [10, 5]},
}


def large_features(goals):
    with connected_cluster(*ONE_NODE):
        result, log, watch = watched(WIDE, 0.02, resources={"memory_per_node": "1500MB"})
        features = read_manifest(Path(result["graph"]["store"])).dimensions.row_bytes * result["graph"]["nodes"] / MB
        peak = watch.peak(files=True) / MB
        goals.check(
            peak <= 1500 <= features / 2,
            f"{features:.0f}MB of features train in {peak:.0f}MB of 1500MB, mapped pages counted",
        )
        assert of_kind(log, "planned")[0]["nodes"][0]["features_on_disk"]


def samplers(goals):
    """The partition is on the second node, so it is a copy there. Sampling touches all of its edges.

    It is over three times a Python process with Numba, so a sampler with edges of its own would stand out.
    """
    job = {
        "graph": {"synthetic": {"nodes": 200_000, "degree": 800, "features": 4}, "split": {"train": 0.1}},
        "task": {"predict": []},
        "model": {"hidden": 8},
        "training": {"epochs": 2},
    }
    with connected_cluster(["--num-cpus=0"], ["--num-cpus=2"]):
        peaks = []
        for count in (1, 4):
            result, log, watch = watched(job, resources={"samplers": count})
            (pid,) = [event["pid"] for event in of_kind(log, "actor_ready") if event["role"] == "partition"]
            peaks.append((watch.peak(pid) / MB, (watch.peak(pid, files=True) - watch.peak(pid)) / MB))
        size = sum(read_manifest(Path(result["graph"]["store"])).partition_files(0).values()) / MB
    each, mapped = (peaks[1][0] - peaks[0][0]) / 3, peaks[1][1] - peaks[0][1]
    text = f"with a partition of {size:.0f}MB, a further sampler takes {each:.0f}MB, and three map {mapped:+.0f}MB more"
    goals.check(each < size / 2 and mapped < size / 4, text)


def planning(goals):
    cluster = [nodes.node(str(index), (48, 64, 128)[index % 3], cpus=16) for index in range(1000)]
    planner = nodes.planner({"resources.trainers": 4000, "resources.samplers": 1, "training.batch_size": 4_000_000})
    graph = replace(nodes.GRAPH, nodes=10**9, edges=2 * 10**10)
    began = time.perf_counter()
    layout = planner.layout(cluster, guessing(graph, 2000))
    described = layout.describe()
    seconds, actors = time.perf_counter() - began, sum(len(node.actors) for node in layout.nodes)
    goals.check(
        seconds < 2 and described.endswith("fits."),
        f"{actors} actors on {len(layout.nodes)} nodes are planned in {seconds:.2f} s",
    )


if __name__ == "__main__":
    goals, cases = Goals(), (reference, attention, flat, own_model, spike, large_features, samplers, planning)
    for case in cases:
        if case.__name__ in sys.argv[1:] or not sys.argv[1:]:
            case(goals)
    goals.exit()
