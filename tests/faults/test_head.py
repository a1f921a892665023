"""The GCS of the cluster that a job started for itself is killed."""

import pytest

from tests.support.clusters import family, wait_for
from tests.support.victims import is_alive

pytestmark = pytest.mark.slow


def test_a_job_whose_gcs_dies_saves_and_ends_resumably(victim, forked_workers, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    victim.start("resources.trainers=1", "checkpoints.every_steps=null", "checkpoints.every_s=3600").expect("epoch")
    processes = family(victim.process.pid)
    (gcs,) = (each for each in processes if each.name() == "gcs_server")
    gcs.kill()
    victim.wait(75)
    assert "error: Lost Ray's head" in victim.log and victim.status() == "failed"
    assert victim.events("checkpoint")[-1]["step"] == victim.events("step")[-1]["step"]
    wait_for(lambda: not any(is_alive(each.pid) for each in processes), "the cluster to end with its driver")
    result, undisturbed = victim.finish()
    assert result == undisturbed and victim.redone() == 0
