"""Whole nodes come and go, and so does the driver."""

import pytest

import raygnn


def wanted(cluster):
    return sum("wants a trainer" in each.name for each in cluster.reservations)


def test_nodes_are_added_killed_frozen_and_drained(simulate):
    job, cluster = simulate(1)
    job.start({"resources.heartbeat_timeout_s": 5}).expect("step", trainers=1)
    first = cluster.worker("trainer 0")
    assert wanted(cluster) == 2

    def add_node(trainers):
        node = cluster.add_node()
        job.expect("step", trainers=trainers)
        job.expect("step")
        assert {worker.name.split()[0] for worker in node.workers if worker.is_alive} >= {"trainer", "partition"}
        return node

    killed, frozen = add_node(2), add_node(3)
    assert len(set(job.nodes_of("partition"))) == 3 and not wanted(cluster)
    cluster.kill_node(killed)
    job.expect("step", trainers=2)

    cluster.freeze_node(frozen)
    job.expect("step", trainers=1)
    assert frozen.is_listed, "the job does not wait for Ray to declare it dead"

    drained, lost = add_node(2), job.events("actor_lost")
    cluster.drain(drained)
    job.expect("node_draining", node=drained.id)
    job.loop.run_until(lambda: not any(worker.is_alive for worker in drained.workers), 60, "the job to leave")
    assert (job.events("actor_lost"), cluster.worker("trainer 0")) == (lost, first)
    assert job.ends_as_if_undisturbed()
    assert (job.redone(), [event["trainers"] for event in job.events("resized")]) == (0, [2, 3, 2, 1, 2, 1])


def test_below_its_minimum_a_job_waits_with_its_state_saved(simulate):
    job, cluster = simulate(0, 1)
    job.start({"checkpoints.every_steps": None, "resources.wait_timeout_s": 15}).expect("step", step=3)
    cluster.drain(cluster.nodes[1])
    job.expect("waiting")
    job.loop.run_for(5)
    saved = job.events("checkpoint")[-1]["step"]
    assert job.events("step")[-1]["step"] == saved and "Waiting up to 15 s" in job.notes and not job.nodes_of("trainer")
    node = cluster.add_node()
    assert job.expect("step")["step"] == saved + 1

    cluster.kill_node(node)
    error = job.wait()
    assert error.resumable and "Waited 15 s for nodes for 1 trainer" in str(error)
    last = job.events("checkpoint")[-1]["step"]
    assert "resources.wait_timeout_s" in str(error) and last >= saved and f"Step {last} is saved" in job.notes


def test_trainers_that_share_a_core_move_to_a_new_node(simulate):
    job, cluster = simulate(1, epochs=12)
    job.start({"resources.trainers": 2}).expect("step", trainers=2)
    cluster.add_node()
    job.loop.run_until(lambda: job.nodes_of("trainer") == ["node00", "node01"], 60, "a move")
    assert job.ends_as_if_undisturbed()
    assert (job.redone(), job.events("resized"), job.events("actor_lost")) == (0, [], [])


@pytest.mark.slow
def test_an_autoscaler_grows_a_job_from_no_trainer_to_one_and_on_to_three(simulate):
    job, cluster = simulate(0)
    cluster.most_nodes = 2
    job.start().expect("step", trainers=1)
    cluster.most_nodes = 9
    cluster.grant()
    job.expect("step", trainers=3)
    assert len(set(job.nodes_of("trainer"))) == 3
    assert job.ends_as_if_undisturbed()
    assert len(cluster.nodes) == 1 + 3, "the demand outlasted the need"


@pytest.mark.slow
def test_training_starts_without_a_late_node_which_then_joins(simulate):
    job, cluster = simulate(1, 1, epochs=30)
    cluster.add_node(slowness=10)
    job.start({"resources.placement.partitions": {"ray.io/node-id": "node00"}})
    assert job.expect("step")["trainers"] == 2
    job.expect("step", trainers=3)
    assert job.ends_as_if_undisturbed() and not job.events("actor_lost")


def test_a_node_that_the_others_cannot_reach_is_given_up(simulate):
    job, cluster = simulate(1, epochs=12)
    job.start().expect("step")
    cluster.add_node(is_reachable=False)
    assert job.ends_as_if_undisturbed()
    assert "Starting nothing there for 300 s" in job.notes and not job.events("resized")


def test_the_driver_is_killed_and_then_interrupted(simulate):
    job, cluster = simulate(1, 1, epochs=8)
    job.start().expect("step", step=13)
    job.kill_driver()
    assert not cluster.workers() and not cluster.reservations
    assert raygnn.load_run(job.output).result["status"] == "running"

    assert job.start({"resources.trainers": 1, "checkpoints.every_steps": None}).expect("resumed")["step"] == 10
    job.expect("step", step=17)
    job.interrupt()
    began = job.loop.now()
    assert isinstance(job.wait(), KeyboardInterrupt)
    assert job.loop.now() - began < 3, "`ray job stop` kills after 3 s, and here a step takes about one"
    last = job.events("step")[-1]["step"]
    assert (raygnn.load_run(job.output).result["status"], job.events("checkpoint")[-1]["step"]) == ("interrupted", last)

    assert job.start({"resources.trainers": 3}).expect("resumed")["step"] == last
    assert job.ends_as_if_undisturbed()


@pytest.mark.parametrize("store", ["plain", "learned"])
def test_without_its_head_a_job_saves_and_can_be_resumed(simulate, store):
    job, cluster = simulate(1, 1, store=store, epochs=3)
    job.start({"checkpoints.every_steps": None}).expect("step", step=3)
    cluster.has_head = False
    error, last = job.wait(), job.events("step")[-1]["step"]
    assert error.resumable and "Lost Ray's head" in str(error)
    cluster.has_head = True
    assert job.start().expect("resumed")["step"] == last
    assert job.ends_as_if_undisturbed()


def test_a_job_saves_when_a_node_is_about_to_kill_for_memory(simulate):
    job, cluster = simulate(1, 1, epochs=5)
    job.start({"checkpoints.every_steps": None, "checkpoints.every_s": 3600}).expect("step", step=3)
    cluster.nodes[1].is_near_kill = True
    saved = job.expect("checkpoint")["step"]
    for trainer in cluster.workers("trainer"):
        cluster.kill(trainer)
    assert 3 < saved < 10 and job.notes.count("Ray may soon kill for memory on node01") == 1
    assert job.ends_as_if_undisturbed() and job.redone() <= 1
