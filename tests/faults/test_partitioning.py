"""A build's tasks on real Ray nodes, under real kills, and other work of nodes that have only a bucket."""

import os
import signal
import subprocess
import sys
from contextlib import closing, contextmanager, suppress

import psutil
import pytest
import ray

import raygnn
from raygnn import InputError
from raygnn.graph.dataflow.runner import ThreadRunner
from raygnn.graph.dataflow.tasks import task
from raygnn.runtime.ray.build.runner import RayRunner
from raygnn.spec.errors import TimedOut
from raygnn.spec.job import Resources
from raygnn.spec.units import MB
from raygnn.storage.locations import open_folder
from tests.support.clusters import Cluster, connected, family, leftovers, signal_all, wait_for
from tests.support.graphs import StoreContents
from tests.support.places import bucket, contents, s3_server  # noqa: F401
from tests.support.victims import LOCALLY, Result, Victim

pytestmark = pytest.mark.slow
GRAPH = {"synthetic": {"nodes": 120_000, "features": 4}, "partitions": 3}  # Its edges are several blocks.
WORKER = ["--num-cpus=1", "--labels=pool=build"]


@pytest.fixture(scope="module")
def cluster(s3_server):  # noqa: F811
    """The driver's node has no CPU for tasks."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in s3_server.settings.items():
            patch.setenv(name, value)
        with Cluster(["--num-cpus=0"], WORKER) as nodes:
            yield nodes


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return contents(open_folder(raygnn.partition(graph=GRAPH, output=tmp_path_factory.mktemp("plain") / "store").path))


@contextmanager
def driver(cluster, output, prelude=""):
    """It says when each task is done."""
    code = f"from raygnn.graph.dataflow import steps; steps.PROGRESS_PERIOD_S = 0; {prelude}\nimport raygnn;"
    command = [sys.executable, "-uc", f"{code}raygnn.partition(graph={GRAPH}, output={str(output)!r})"]
    with subprocess.Popen(command, env=os.environ | cluster.settings, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(process, words):
    assert any(words in line for line in process.stdout), words


def builders(node):
    found = []
    for process in family(node.pid):
        with suppress(psutil.Error):
            found += [process] * " ".join(process.cmdline()).startswith(("ray::Builder", "ray::sorting"))
    return found


def test_tasks_write_to_a_bucket_and_a_killed_builder_is_replaced(cluster, bucket, undisturbed, tmp_path):  # noqa: F811
    with driver(cluster, bucket) as process:
        read_until(process, "sorting the edges, 1 of")
        signal_all(wait_for(lambda: builders(cluster._processes[-1]), "a builder"), signal.SIGKILL)
        assert process.wait(180) == 0
    assert contents(bucket) == undisturbed


def test_tasks_keep_to_placement_and_memory_per_node(cluster, tmp_path, monkeypatch):
    def pools(selector, memory=None, timeout_s=120):
        resources = Resources(placement={"partitions": selector}, memory_per_node=memory, start_timeout_s=timeout_s)
        with closing(RayRunner(cluster.address, resources, ThreadRunner(), print)) as runner:
            where = task(100 * MB, lambda: ray.get_runtime_context().get_node_labels().get("pool"))
            return set(runner.run("looking", [where] * 3))

    with connected(cluster):
        assert pools({"pool": "build"}) == {"build"}
        with pytest.raises(TimedOut, match=r"a node that resources\.placement\.partitions selects"):
            pools({"pool": "other"}, timeout_s=1)
        with pytest.raises(InputError, match=r"needs 350MB on one node.*300MB at most"):
            pools({"pool": "build"}, "300MB")
        wait_for(lambda: not leftovers(), "the builders' end")


def only_empty_steps(runner, step, tasks):
    assert not any(each.needs.memory for each in tasks), f"the driver was {step}"
    yield from (each.call() for each in tasks)


def test_nodes_read_tables_from_a_bucket(cluster, bucket, tmp_path, monkeypatch):  # noqa: F811
    for part in range(3):
        bucket.write(f"edges/part-{part}.csv", f"source,target\na{part},b{part}\nb{part},c\n".encode())
    job = {"graph": {"edges": f"{bucket}/edges"}, "task": "link_prediction"}
    here = StoreContents(raygnn.partition(job, overrides=LOCALLY, output=tmp_path / "here").path)
    monkeypatch.setattr("raygnn.graph.dataflow.runner.SMALL_STEP_BYTES", 1)
    monkeypatch.setattr(ThreadRunner, "run", only_empty_steps)
    with connected(cluster):
        raygnn.partition(job, output=f"{bucket}/store")
    assert contents(bucket / "store") == contents(open_folder(here.path))
    assert len(here.user_ids()) == 7


def test_a_job_in_a_bucket_is_begun_locally_and_resumes_on_a_cluster(cluster, bucket, tmp_path):  # noqa: F811
    victim = Victim(tmp_path)
    victim.cancel("slowly")
    keys = {"graph.arrays": None, "graph.store": raygnn.partition(victim.job, output=f"{bucket}/store").path}
    keys |= {"training.epochs": 6, "task.inference": "sampled", "output": f"{bucket}/run"}
    calm = raygnn.train(victim.job, overrides=keys | LOCALLY | {"output": tmp_path / "calm"})
    raygnn.train(victim.job, overrides=keys | LOCALLY | {"training.epochs": 3})
    with connected(cluster):
        run = raygnn.train(victim.job, overrides=keys)
    assert run.result["executor"] == "ray"
    for name in (bucket / "run").sizes():
        (victim.output / name).parent.mkdir(parents=True, exist_ok=True)
        (victim.output / name).write_bytes((bucket / "run").read(name))
    assert [event["step"] for event in victim.events("resumed")] == [12]
    assert Result.of(victim.output) == Result.of(calm.path)


def test_a_build_outlives_its_driver_and_then_a_node(cluster, undisturbed, tmp_path):
    """The nodes are made to find another file than the driver's mark, so all that they read and write crosses nodes."""
    output = tmp_path / "out/store"
    apart = (
        "from raygnn.runtime.ray.build import driver_disk as d;"
        "d.Stamp.of = lambda path: d.Stamp(path, -1, 0); d.is_here = lambda stamp: True"
    )
    with driver(cluster, output, apart) as process:
        read_until(process, "reading the edges, 1 of")
        signal_all(family(process.pid), signal.SIGKILL)
    assert not (output / "manifest.json").exists()
    first = output / ".raygnn-pieces/generating-the-graph-1/0"
    written = first.stat().st_mtime_ns

    with driver(cluster, output, apart) as process:
        read_until(process, "Resuming the build")
        read_until(process, "sorting the edges, 1 of")
        assert first.stat().st_mtime_ns == written
        cluster.kill_node(cluster._processes[-1])
        cluster.add_node(WORKER)
        assert process.wait(180) == 0
    assert contents(open_folder(output)) == undisturbed
    assert [entry.name for entry in output.parent.iterdir()] == ["store"]
