"""What a job starts, and what it does when the cluster or its memory is not as planned."""

import numpy as np
import pytest

import raygnn
from raygnn.spec.units import GB, MB
from tests.support.marks import slow_but


def roles(cluster):
    return sorted(worker.name.split()[0] for worker in cluster.workers() if worker.reservation)


def test_partitions_get_processes_only_once_another_node_needs_them(simulate):
    job, cluster = simulate(1, epochs=12)
    job.start({"resources.placement.partitions": {"ray.io/node-id": "node00"}}).expect("step")
    assert roles(cluster) == ["agent", "sampler", "store", "trainer"]
    cluster.add_node()
    job.expect("step", trainers=2)
    assert job.nodes_of("partition") == ["node00"] * 3
    assert job.ends_as_if_undisturbed() and not job.events("actor_lost")


@pytest.mark.parametrize("trouble", slow_but(["slow", "killed", "too late"], "killed"))
def test_training_goes_on_while_such_a_partition_has_trouble_starting(simulate, trouble):
    job, cluster = simulate(1, epochs=40)
    at_home = {"ray.io/node-id": "node00"}
    job.start({"resources.placement.partitions": at_home, "resources.start_timeout_s": 60}).expect("step")
    cluster.nodes[0].slowness = {"slow": 30, "killed": 1, "too late": 500}[trouble]
    if trouble == "killed":
        cluster.at_call(
            lambda worker, method, moment: (worker.name, method) == ("partition 1", "construct"), cluster.kill
        )
    cluster.add_node()
    assert job.ends_as_if_undisturbed()
    begun = [at for at, _, method in cluster.trace if method == "step"]
    assert max(np.diff(begun)) < 3 and sum(method == "leave" for _, _, method in cluster.trace) <= 2
    assert [event["trainers"] for event in job.events("resized")] == ([] if trouble == "too late" else [2])


def test_whole_graph_training_on_one_node_starts_no_sampler(simulate):
    job, cluster = simulate(1)
    job.start({"training.mode": "full_graph"}).expect("step")
    assert roles(cluster) == ["agent", "store", "trainer"]


def test_a_loader_on_one_node_starts_no_store_worker(simulate):
    job, cluster = simulate(1)

    def load():
        with raygnn.loader(job.spec) as loader:
            return next(loader.batches()).batch_size, roles(cluster)

    assert job.drive(load).wait() == (13, ["agent", "sampler", "trainer"])


def test_a_slow_partition_does_not_fail_the_rendezvous(simulate):
    job, cluster = simulate(1, epochs=1)
    cluster.add_node(slowness=100, labels={"holds": "partitions"})
    placement = {"partitions": {"holds": "partitions"}, "trainers": {"holds": "!partitions"}}
    job.start({"resources.placement": placement, "resources.trainers": 2, "resources.rendezvous_timeout_s": 8})
    job.expect("actor_ready", role="trainer")
    began = job.loop.now()
    job.expect("step")
    assert job.loop.now() - began > 8 and job.ends_as_if_undisturbed()


def test_a_job_waits_for_a_busy_cluster_and_gives_up_at_its_deadline(simulate):
    job, cluster = simulate(1, epochs=1)
    held = cluster.reserve("another job", [{"memory": 4.8 * GB}], {"ray.io/node-id": "node00"})
    error = job.start({"resources.wait_timeout_s": 30}).wait()
    assert "Waited 30 s for memory that other jobs hold" in str(error) and "resources.wait_timeout_s" in str(error)
    assert not job.output.exists()
    assert "would first wait for memory" in str(job.drive(lambda: raygnn.plan(job.spec)).wait())

    job.start().loop.run_for(100)
    held.release()
    assert job.ends_as_if_undisturbed()


def test_a_killed_or_frozen_probe_is_sent_again(simulate):
    job, cluster = simulate(1, epochs=1)

    def is_probe(worker, method, moment):
        return worker.name.startswith("a probe")

    cluster.at_call(is_probe, lambda probe: (cluster.kill(probe), cluster.at_call(is_probe, cluster.freeze)))
    assert job.start().ends_as_if_undisturbed()
    killed, frozen, *_ = cluster.nodes[0].workers
    assert killed.lost.killed and frozen.frozen_since and "probe" in frozen.name


@pytest.mark.slow
def test_a_measured_spike_leads_to_a_new_plan_and_informs_the_next(simulate):
    job, cluster = simulate(2, epochs=1)
    job.spec["model"], job.behaviour.peak_bytes = {"import": "tests.support.models:Net"}, 1550 * MB
    job.spec["resources"] |= {"memory_per_node": "2350MB", "trainers": 2}

    def fits():
        return job.drive(lambda: raygnn.plan(job.spec)).wait().fits

    assert fits()
    # The driver hears from the trainer that was measured only after the agent has refused the other.
    cluster.at_call(
        lambda worker, method, moment: worker.name.startswith("trainer") and (method, moment) == ("start", "after"),
        lambda trainer: cluster.freeze(trainer, 3),
    )
    error = job.start().wait()
    assert isinstance(error, raygnn.InputError) and "Planning again with what was measured" in job.notes
    assert all(part in str(error) for part in ("does not fit", "resources.trainers.min=1", "was measured"))
    assert not fits()

    job.start({"resources.trainers.min": 1}).finish()
    assert [event["trainers"] for event in job.events("step")] == [1] * 4


@pytest.mark.parametrize(("setting", "waited"), [(1800, 120), (40, 40)])
def test_a_survey_that_gets_no_answer_says_how_long_it_waited(simulate, setting, waited):
    job, cluster = simulate(1)

    def freeze_each(probe):
        cluster.freeze(probe)
        cluster.at_call(lambda worker, method, moment: True, freeze_each)

    cluster.at_call(lambda worker, method, moment: True, freeze_each)
    began, error = job.loop.now(), job.start({"resources.start_timeout_s": setting}).wait()
    assert waited <= job.loop.now() - began < waited + 2 and f"Waited {waited} s for the driver's node" in str(error)
    assert error.resumable and ("resources.start_timeout_s" in str(error)) == (setting == waited)
