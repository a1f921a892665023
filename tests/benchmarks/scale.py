"""Builds far larger than the reference graph's, on one and two hosts of one core each.

Usage: python -m tests.benchmarks.scale [billion] [links] [parquet] [share=1]

`share=0.1` makes every graph but the reference a tenth as large, for a quick look. All files are temporary, and take
up to 40GB under TMPDIR.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raygnn.graph.build.estimate import BuildEstimate
from raygnn.graph.format.manifest import SPLITS
from raygnn.graph.format.manifest_file import read_manifest
from raygnn.sources.synthetic import SyntheticGraph
from raygnn.spec.graph import Synthetic
from raygnn.spec.task import Task
from raygnn.spec.units import GB, format_size
from tests.benchmarks.harness import Goals
from tests.benchmarks.hosts import on_ray, reference_job
from tests.benchmarks.partitioning import SPLIT, TIMEOUT_S, measure, ours
from tests.benchmarks.peers import REFERENCE_NODES, released
from tests.support.steps import new_steps

SHARE = next((float(word[6:]) for word in sys.argv if word.startswith("share=")), 1)
BILLION_NODES, PARQUET_NODES, LINKS_PER_NODE, FILES = 23_200_000, 2_000_000, 21.6, 16
BUDGET = "resources.memory_per_node=8GB"


def show(text):
    print(f"       {text}", flush=True)


@contextmanager
def disk_peak(folder):
    """Yield a list whose last entry is, after the block, the most that the folder's disk had more in use."""
    before, peak, done = shutil.disk_usage(folder).used, [0], threading.Event()

    def watch():
        while not done.wait(0.5):
            peak.append(max(peak[-1], shutil.disk_usage(folder).used - before))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peak
    finally:
        done.set()


def build(graph, store, **options):
    """Build on the hosts, which share the disk."""
    job = {"graph": graph | {"split": SPLIT, "partitions": 2}}
    ran = on_ray("partition", job, ["--output", store, BUDGET], timeout_s=TIMEOUT_S, **options)
    for line in re.findall(r"The build's steps.*|Lost .*", ran.log):
        show(line)
    return ran, read_manifest(store)


def build_and_train(nodes):
    with tempfile.TemporaryDirectory() as folder:
        store, output = Path(folder, "store"), Path(folder, "run")
        with disk_peak(folder) as disk:
            built, manifest = build({"synthetic": {"nodes": nodes}, "feature_dtype": "fp16"}, store, watched=True)
        show(
            f"{nodes:,} nodes and {manifest.edges:,} edges: built in {built.seconds:.0f} s, with a store of "
            f"{format_size(sum(manifest.files.values()))} and {manifest.cut / manifest.edges:.1%} of the edges cut"
        )
        job, settings = reference_job(store, 1, 0, output), [BUDGET, "task.inference=sampled"]
        trained = on_ray("run", job, settings, hidden=store, watched=True, timeout_s=TIMEOUT_S)
        result = json.loads((output / "result.json").read_text())
    show(
        f"trained in {trained.seconds:.0f} s, with an epoch of {result['epochs'][0]['train_s']:.0f} s, to a test "
        f"accuracy of {result['metrics']['test']['accuracy']:.2%}. {format_size(trained.link_bytes)} crossed the link"
    )
    return manifest, built, trained, result, disk[-1]


def billion(goals):
    """The graphs are generated as they are read. In training, host 1 does not see the store."""
    small, *small_runs, _, _ = build_and_train(REFERENCE_NODES)
    large, built, trained, result, disk = build_and_train(round(SHARE * BILLION_NODES))
    goals.check(large.edges >= SHARE * 10**9, f"{large.edges:,} edges")
    for name, ran in (("building", built), ("training", trained)):
        goals.check(ran.driver_bytes < GB, f"{name}: the driver's peak is {format_size(ran.driver_bytes)}")
        hosts = " and ".join(map(format_size, ran.host_bytes))
        goals.check(max(ran.host_bytes) <= 8 * GB, f"{name}: the hosts' peaks are {hosts}, without mapped files")
    for node in result["memory"]:
        text = ", ".join(f"{key} {format_size(node[key])}" for key in ("budget", "planned_peak", "measured_peak"))
        goals.check(node["measured_peak"] <= node["budget"], text)
    times = large.edges / small.edges
    for name, after, before in (
        ("the build", built.seconds, small_runs[0].seconds),
        ("build and training", built.seconds + trained.seconds, sum(ran.seconds for ran in small_runs)),
    ):
        text = f"{name}: {after:.0f} s against {before:.1f} s for {times:.1f} times the edges"
        goals.check(after <= 1.3 * times * before, f"{text}, {after / before / times:.2f} times linear")
    estimate = BuildEstimate.of(large.dimensions, mincut=True, links=False)
    seconds = estimate.seconds(2, 1, 2)
    goals.check(0.5 <= seconds / built.seconds <= 2, f"the plan predicts {seconds:.0f} s for the build")
    text = f"the plan predicts {format_size(estimate.disk)} of disk, and the build took {format_size(disk)}"
    goals.check(0.9 <= estimate.disk / disk <= 1.3, text)


def links(goals):
    """One process, without a cluster, so that its peak is that of the whole build."""
    measure(ours("link_prediction", synthetic={"nodes": 30_000, "features": 16}))  # It compiles the kernels.
    peaks = []
    for wanted in (2e6, SHARE * 20e6, SHARE * 200e6):
        with tempfile.TemporaryDirectory() as folder, disk_peak(folder) as disk:
            command = ours("link_prediction", synthetic={"nodes": round(wanted / LINKS_PER_NODE), "features": 16})
            seconds, peak = measure(lambda _, folder=folder, command=command: command(Path(folder)))
            manifest = read_manifest(Path(folder, "store"))
        count, estimate = (
            sum(map(manifest.targets.size, SPLITS)),
            BuildEstimate.of(manifest.dimensions, mincut=True, links=True),
        )
        show(
            f"{count:,} links: {seconds:.0f} s, {peak:.0f}MB and {format_size(disk[-1])} of disk. The plan predicts "
            f"{estimate.seconds(len(os.sched_getaffinity(0)), 1, 2):.0f} s and {format_size(estimate.disk)}"
        )
        peaks.append(peak)
    goals.check(peaks[1] <= 1.5 * peaks[0], f"ten times the links: {peaks[1] / peaks[0]:.2f} times the memory")
    goals.check(count >= 0.99 * SHARE * 200e6, f"it runs at {count:,} links")


def export(nodes, folder):
    """Write a generated graph as Parquet with text ids, and return the job's `graph`."""
    ids = pa.array([f"user-{number:016x}" for number in np.random.default_rng(0).integers(2**63, size=nodes)])
    with SyntheticGraph(Synthetic(nodes=nodes), Task()).open(new_steps(folder)) as graph:
        x, y = np.concatenate(list(graph.nodes[0].features())), graph.labels.y.read()
        source, target = np.concatenate([[chunk.source, chunk.target] for chunk in graph.edges[0].chunks()], axis=1)
    for name in ("nodes", "edges"):
        (folder / name).mkdir()
    for part, rows in enumerate(np.array_split(np.arange(nodes), FILES)):
        table = {"id": ids.take(rows), "label": y[rows], **{f"x{at}": column for at, column in enumerate(x[rows].T)}}
        pq.write_table(pa.table(table), folder / f"nodes/part-{part:02}.parquet", use_dictionary=False)
    for part, ends in enumerate(zip(*(np.array_split(each, FILES) for each in (source, target)), strict=True)):
        pq.write_table(
            pa.table(list(map(ids.take, ends)), ["source", "target"]), folder / f"edges/part-{part:02}.parquet"
        )
    size = sum(file.stat().st_size for file in folder.glob("*/*.parquet"))
    show(f"{nodes:,} nodes and {len(source):,} rows of edges in {format_size(size)} of Parquet")
    return {
        "nodes": {"path": str(folder / "nodes"), "features": "x0.."},
        "edges": str(folder / "edges"),
        "undirected": True,
    }


def parquet(goals):
    """A manifest has the checksum of every file, so equal manifests mean equal stores."""
    with tempfile.TemporaryDirectory() as name:
        folder, runs = Path(name), {}
        graph = export(round(SHARE * PARQUET_NODES), folder)

        def run(name, **options):
            ran, manifest = build(graph, folder / "store", **options)
            runs[name] = (folder / "store/manifest.json").read_bytes()
            shutil.rmtree(folder / "store")
            show(f"{name}: {ran.seconds:.1f} s, with a driver of {format_size(ran.driver_bytes)}")
            return ran, manifest

        (one, _), (two, manifest) = run("one host", hosts=1), run("two hosts")
        killed, _ = run("two hosts, one killed half-way", kill_after_s=round(two.seconds / 2))
        (folder / "job.yaml").write_text(json.dumps({"graph": graph | {"split": SPLIT, "partitions": 2}}))
        command = [sys.executable, "-m", "raygnn", "partition", "job.yaml", "--output", "store"]
        env = os.environ | {"PYTHONPATH": str(released()), "RAY_ADDRESS": "local"}
        subprocess.run(command, cwd=folder, env=env, check=True, stdout=subprocess.DEVNULL, timeout=TIMEOUT_S)
        cut = read_manifest(folder / "store").cut
    goals.check(one.seconds >= 1.6 * two.seconds, f"two hosts are {one.seconds / two.seconds:.2f} times faster")
    goals.check(
        manifest.cut <= 1.1 * cut, f"{manifest.cut:,} edges are cut, {manifest.cut / cut:.3f} times the release's"
    )
    goals.check("Lost " in killed.log, "the killed host had a task")
    goals.check(len(set(runs.values())) == 1, "the three stores have the same bytes")


if __name__ == "__main__":
    goals, parts = Goals(), {"billion": billion, "links": links, "parquet": parquet}
    for name in [word for word in sys.argv[1:] if "=" not in word] or parts:
        print(f"== {name}")
        parts[name](goals)
    goals.exit()
