"""A whole job whose memory is not what the plan expected."""

import pytest

import raygnn
from tests.support.clusters import events


@pytest.mark.slow
def test_a_spike_is_measured_and_pressure_at_work_costs_cache_but_not_the_result(cluster, job, tmp_path):
    args = {"spike_mb": 400, "hoard_mb": 1500, "events": f"{job['output']}/events.jsonl"}
    job["training"]["epochs"] = 30
    run = raygnn.train(
        job, model={"import": "tests.support.models:Hoarder", "args": args}, resources={"memory_per_node": "1800MB"}
    )
    trainers = [event for event in events(run.path, "actor_ready") if event["role"] == "trainer"]
    assert [event["peak_bytes"] > event["settled_bytes"] + 300 * 2**20 for event in trainers] == [True, True]
    assert [node["over_plan"] for node in run.result["memory"]] == [True, True]
    traffic = [epoch["remote_bytes"] for epoch in run.result["epochs"]]
    assert min(traffic[-5:]) > 1.3 * min(traffic[:9])

    model = {"import": "tests.support.models:Net", "trim": False}  # A `Hoarder` cannot be trimmed.
    calm = raygnn.train(job, model=model, resources={"executor": "local"}, output=tmp_path / "calm")
    assert [step["loss"] for step in events(run.path, "step")] == [step["loss"] for step in events(calm.path, "step")]
