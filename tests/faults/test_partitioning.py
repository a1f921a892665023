"""The hash partitioner's tasks on two Ray nodes, under real kills, and other work of nodes that have only a bucket."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

import raygnn
from raygnn.storage.locations import open_folder
from tests.support.clusters import Cluster, connected, family, signal_all, wait_for
from tests.support.graphs import StoreContents
from tests.support.places import bucket, contents, s3_server  # noqa: F401
from tests.support.victims import LOCALLY, Result, Victim

pytestmark = pytest.mark.slow
# Each partition's edges are several blocks.
GRAPH = {"synthetic": {"nodes": 60_000, "features": 4}, "partitioner": "hash", "partitions": 3}
WORKER = ["--num-cpus=1"]


@pytest.fixture(scope="module")
def cluster(s3_server):  # noqa: F811
    """The driver's node has no CPU for tasks, so all that they read and write crosses nodes."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in s3_server.settings.items():
            patch.setenv(name, value)
        with Cluster(["--num-cpus=0"], WORKER) as nodes:
            yield nodes


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return contents(open_folder(raygnn.partition(graph=GRAPH, output=tmp_path_factory.mktemp("plain") / "store").path))


@contextmanager
def driver(cluster, output, local_dir):
    keys = {"graph": GRAPH, "resources": {"local_dir": str(local_dir)}, "output": str(output)}
    command = [sys.executable, "-uc", f"import raygnn; raygnn.partition(**{keys})"]
    with subprocess.Popen(command, env=os.environ | cluster.settings, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def task_at_work(cluster, local_dir):
    """Wait for a task that has begun its files, and return its process."""

    def find():
        for process in (each for node in cluster._processes for each in family(node.pid)):
            with suppress(psutil.Error, OSError):
                links = (entry.readlink() for entry in list(Path(f"/proc/{process.pid}/fd").iterdir()))
                if any(link.is_relative_to(local_dir) for link in links):
                    return process

    return wait_for(find, "a task")


def test_tasks_write_to_a_bucket_and_a_killed_one_is_run_again(cluster, bucket, undisturbed, tmp_path):  # noqa: F811
    with driver(cluster, bucket, tmp_path / "local") as process:
        task_at_work(cluster, tmp_path / "local").kill()
        assert process.wait(180) == 0
    assert contents(bucket) == undisturbed


def test_nodes_read_tables_from_a_bucket(cluster, bucket, tmp_path, monkeypatch):  # noqa: F811
    for part in range(3):
        bucket.write(f"edges/part-{part}.csv", f"source,target\na{part},b{part}\nb{part},c\n".encode())
    job = {"graph": {"edges": f"{bucket}/edges"}, "task": "link_prediction"}
    here = StoreContents(raygnn.partition(job, overrides=LOCALLY, output=tmp_path / "here").path)
    monkeypatch.setattr(
        "raygnn.sources.tables.files.staging.stage_here", lambda *_: pytest.fail("the driver read them")
    )
    with connected(cluster):
        there = StoreContents(raygnn.partition(job, output=tmp_path / "there").path)
    assert (there.user_ids(), there.edges()) == (here.user_ids(), here.edges()) and len(there.user_ids()) == 7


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
    output, local_dir = tmp_path / "out/store", tmp_path / "local"
    with driver(cluster, output, local_dir) as process:
        (receipt,) = wait_for(lambda: list(output.glob(".raygnn-receipts/[0-9]")), "a partition")
        signal_all(family(process.pid), signal.SIGKILL)
    name = f"parts/{receipt.name}/edges/0/source.npy"
    written = (receipt.parents[1] / name).stat().st_mtime_ns
    assert not (output / "manifest.json").exists()

    with driver(cluster, output, tmp_path / "again") as process:
        assert "1 of 3 partitions sorted already" in process.stdout.readline()
        cluster.kill_node(cluster.node_of(task_at_work(cluster, tmp_path / "again").pid))
        cluster.add_node(WORKER)
        assert process.wait(180) == 0
    assert contents(open_folder(output)) == undisturbed
    assert (output / name).stat().st_mtime_ns == written
    assert [entry.name for entry in output.parent.iterdir()] == ["store"]
