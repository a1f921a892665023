"""The driver, or the whole cluster, ends. The same command goes on. Results are compared to the last bit."""

import os
import signal
import subprocess

import pytest

import raygnn
from raygnn.storage.folders import open_folder
from tests.support.bucket_servers import serving_s3
from tests.support.clusters import BIN, Cluster, connected, leftovers, wait_for
from tests.support.victims import EPOCHS, NODE, STEPS_PER_EPOCH, Result, is_alive

pytestmark = pytest.mark.slow


def checkpoints(victim):
    return sorted(file.parent for file in (victim.output / "checkpoints").glob("*/checkpoint.json"))


def kill_driver(victim):
    pids = [event["pid"] for event in victim.actors().values()]
    victim.process.kill()
    victim.wait(-signal.SIGKILL)
    wait_for(lambda: not any(map(is_alive, pids)), "the actors to end with their driver")


def test_the_driver_is_killed_and_signalled_and_resumes_on_other_trainers(victim, undisturbed):
    with Cluster(NODE, NODE) as cluster, connected(cluster):
        victim.start().expect("step")
        with pytest.raises(raygnn.InputError, match="another run is writing"):
            raygnn.train(victim.job)

        victim.cancel("slowly")
        victim.expect("checkpoint", step=20)
        stop_inside_a_write(victim)
        kill_driver(victim)
        victim.order("slowly")
        *_, good, damaged = checkpoints(victim)
        weights = damaged / "trainer.safetensors"
        weights.write_bytes(weights.read_bytes()[:-1] + b"?")
        assert victim.status() == "running"

        with pytest.raises(raygnn.InputError, match=r"differs in training\.batch_size \(was 13, now 14\)"):
            raygnn.train(victim.job, training={"batch_size": 14})
        with pytest.raises(raygnn.InputError, match="cannot share the 3 shards"):
            raygnn.train(victim.job, training={"shards": "auto"}, resources={"trainers": 4})

        victim.start("resources.trainers=1", "training.shards=auto", "graph.partitions=auto")
        assert victim.expect("resumed")["step"] == int(good.name.split("-")[-1])
        assert damaged.name in victim.log
        victim.expect("step", trainers=1)
        victim.process.send_signal(signal.SIGTERM)
        victim.wait(75)
        last = victim.events("step")[-1]["step"]
        assert (victim.status(), victim.events("checkpoint")[-1]["step"]) == ("interrupted", last)

        assert victim.start(f"training.epochs={EPOCHS - 5}", "resources.trainers=1").finish() != undisturbed()
        victim.order("slowly")
        assert victim.start("resources.trainers=3").finish() == undisturbed()
        assert [event["step"] for event in victim.events("resumed")[1:]] == [last, STEPS_PER_EPOCH * (EPOCHS - 5)]
        assert len(checkpoints(victim)) == 2
        wait_for(lambda: not leftovers(), f"the end of {leftovers()}")


def stop_inside_a_write(victim):
    """Leave the driver stopped while a checkpoint has its folder, but not yet the record that completes it."""

    def unfinished():
        folders = sorted((victim.output / "checkpoints").iterdir())
        return not (folders[-1] / "checkpoint.json").exists()

    while True:
        assert victim.process.poll() is None, "no checkpoint was caught being written"
        if unfinished():
            victim.process.send_signal(signal.SIGSTOP)
            if unfinished():
                return
            victim.process.send_signal(signal.SIGCONT)


def test_a_job_in_a_bucket_resumes_on_a_new_cluster(victim, undisturbed, monkeypatch, tmp_path):
    with serving_s3() as server:
        for name, value in server.settings.items():
            monkeypatch.setenv(name, value)
        store, output = f"{server.uri}/store", f"{server.uri}/run"
        raygnn.partition(victim.job, output=store)
        in_the_bucket = "graph.arrays=null", f"graph.store={store}", f"output={output}"
        folder = open_folder(output)

        with Cluster(NODE, NODE) as cluster, connected(cluster):
            victim.start(*in_the_bucket, "checkpoints.every_steps=3")
            wait_for(lambda: sum(name.endswith("checkpoint.json") for name in folder.sizes()) >= 2, "checkpoints")
            victim.process.kill()
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a new head"))
        with Cluster(["--num-cpus=0"], NODE) as cluster, connected(cluster):
            victim.cancel("slowly")
            victim.start(*in_the_bucket).wait(0)
            assert "Resuming after step" in victim.log
            calm = undisturbed()

        run = raygnn.load_run(output)
        assert (run.metrics, run.predictions.to_arrow().to_pylist()) == (calm.metrics, calm.predictions)
        for name in folder.sizes():
            (victim.output / name).parent.mkdir(parents=True, exist_ok=True)
            (victim.output / name).write_bytes(folder.read(name))
        assert Result.of(victim.output) == calm


@pytest.mark.long
def test_ray_job_stop_saves_within_its_default_grace_period(victim):
    with Cluster(NODE, dashboard=True) as cluster:
        env = {name: value for name, value in (os.environ | cluster.settings).items() if name != "RAY_ADDRESS"}

        def job(command, *args):
            line = [BIN / "ray", "job", command, f"--address={cluster.dashboard_url}", *args]
            subprocess.run(line, env=env, check=True, timeout=120, capture_output=True)

        run = ["raygnn", "run", victim.job, "checkpoints.every_steps=null"]
        job("submit", "--no-wait", "--submission-id=mine", "--", *run)
        wait_for(lambda: len(victim.events("step")) > 1, "some steps")
        job("stop", "mine")
        assert victim.events("checkpoint")[-1]["step"] == victim.events("step")[-1]["step"]
        assert victim.status() == "interrupted"
