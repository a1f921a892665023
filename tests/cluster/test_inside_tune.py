"""`raygnn.train` inside a user's own `Tuner`, whose trial holds every CPU in a placement group that captures tasks."""

import pytest
from ray import tune

import raygnn
from tests.support.clusters import events


@pytest.mark.slow
def test_a_trial_trains_on_its_own_cpus_and_sees_every_node(cluster, job, tmp_path):
    job["graph"]["partitioner"], job["training"]["epochs"] = "hash", 1  # Its tasks would find no free CPU.
    job["resources"] = {"device": "cpu", "wait_timeout_s": 0}

    def trial(config):
        return {"epochs": len(raygnn.train(job).result["epochs"])}

    both_cpus = tune.with_resources(trial, tune.PlacementGroupFactory([{"CPU": 1}, {"CPU": 1}]))
    (result,) = tune.Tuner(both_cpus, run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0)).fit()
    assert result.error is None and result.metrics["epochs"] == 1
    (planned,) = events(job["output"], "planned")
    assert [sum("trainer" in name for name in node["actors"]) for node in planned["nodes"]] == [1, 1]
