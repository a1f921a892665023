"""Whole jobs whose memory is not what the plan expected."""

import time
from pathlib import Path

import numpy as np
import pytest

import raygnn
from raygnn.runtime import launcher, roles
from raygnn.runtime.calls import finished
from raygnn.runtime.graph_actors import PartitionActor
from raygnn.runtime.launcher import Launch
from tests.support.clusters import events
from tests.support.graphs import StoreContents

pytestmark = pytest.mark.slow
ON_THE_HEAD = {role: {"market": "on-demand"} for role in ("trainers", "partitions")}


def notes(run):
    return " ".join(event["text"] for event in events(run.path, "note"))


def test_a_slow_partition_does_not_fail_the_rendezvous(cluster, job, monkeypatch, tmp_path):
    class SlowPartition(PartitionActor):
        def __init__(self, index, *args):
            while index == 1 and (tmp_path / "run/events.jsonl").read_text().count('"role": "trainer"') < 2:
                time.sleep(0.2)
            time.sleep(10 * index)
            super().__init__(index, *args)

    monkeypatch.setattr(roles, "PartitionActor", SlowPartition)
    run = raygnn.train(job, training={"epochs": 1}, resources={"rendezvous_timeout_s": 8})
    ready = {event["name"]: event["time"] for event in events(run.path, "actor_ready")}
    assert ready["partition 1"] > max(ready["trainer 0"], ready["trainer 1"]) + 8


def test_a_measured_spike_leads_to_a_new_plan_and_informs_the_next(cluster, job, monkeypatch):
    unheard = set()

    def refusal_first(launch, timeout_s=0, poll=Launch.poll):
        """The driver hears from the trainer that was measured only after the gate has refused the other."""
        unheard.clear()
        if "trainer 1" in launch.starting:
            unheard.add(launch._pending["trainer 0"])
        return poll(launch, timeout_s)

    monkeypatch.setattr(Launch, "poll", refusal_first)
    monkeypatch.setattr(launcher, "finished", lambda calls, *wait: finished(set(calls) - unheard, *wait))
    job["model"] = {"import": "tests.support.models:Spiky", "args": {"spike_mb": 1200, "spike_s": 0.5}}
    job["resources"] |= {"memory_per_node": "2350MB", "placement": ON_THE_HEAD}
    assert raygnn.plan(job).fits
    with pytest.raises(raygnn.InputError, match=r"does not fit.*resources\.trainers\.min=1.*was measured"):
        raygnn.train(job)
    assert not raygnn.plan(job).fits

    run = raygnn.train(job, overrides={"resources.trainers.min": 1, "training.epochs": 1})
    (trainer,) = [event for event in events(run.path, "actor_ready") if event["role"] == "trainer"]
    assert trainer["peak_bytes"] > trainer["settled_bytes"] + 1100 * 2**20


def test_pressure_at_work_costs_cache_but_not_the_result(cluster, job, ranks):
    job["model"] = {"import": "tests.support.models:Hoarder", "args": {"hoard_mb": 1500}}
    run = raygnn.train(job, resources={"memory_per_node": "1800MB"}, training={"epochs": 60})
    assert "give up cache and prefetch" in notes(run)
    traffic = [epoch["remote_bytes"] for epoch in run.result["epochs"]]
    assert min(traffic[-5:]) > 1.3 * min(traffic[:10])

    store = StoreContents(Path(run.result["graph"]["store"]))
    calm = ranks.train(store, model="tests.support.models:Net", training={**job["training"], "epochs": 60, "shards": 2})
    np.testing.assert_allclose([step["loss"] for step in events(run.path, "step")], calm.losses, atol=1e-4, rtol=0)
