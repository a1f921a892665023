"""Nodes that answer the driver cannot reach each other."""

import pytest


def sizes(job):
    return [event["trainers"] for event in job.events("resized")]


@pytest.mark.parametrize("store", ["plain", "learned"])
@pytest.mark.parametrize("alone", [0, 2], ids=["the driver's node", "another node"])
def test_training_goes_on_without_a_node_that_is_cut_off(simulate, store, alone):
    job, cluster = simulate(1, 1, 1, store=store, epochs=6)
    job.start({"resources.trainers.min": 2}).expect("step", step=7, trainers=3)
    others = [node for node in cluster.nodes if node is not cluster.nodes[alone]]
    cluster.cut([cluster.nodes[alone]], others)
    began = job.loop.now()
    job.expect("step", trainers=2)
    assert job.loop.now() - began < 60, "the job does not wait for resources.step_timeout_s"
    assert job.nodes_of("trainer") == [node.id for node in others]
    assert (cluster.nodes[alone].id in job.nodes_of("partition")) == (alone == 0)
    assert f"The network between node node0{alone} and {others[0].id}, {others[1].id} does not work" in job.notes
    assert job.ends_as_if_undisturbed() and (job.redone(), sizes(job)) == (0, [2])


def test_a_job_begins_with_the_trainers_that_can_meet(simulate):
    job, cluster = simulate(1, 1, 1, epochs=3)
    cluster.cut(cluster.nodes[1:2], cluster.nodes[2:])
    assert job.start().expect("step")["trainers"] == 2
    assert job.ends_as_if_undisturbed()


def test_the_only_trainer_with_the_state_saves_before_it_goes(simulate):
    job, cluster = simulate(0, 1, epochs=12)
    job.start({"checkpoints.every_steps": None}).expect("step", step=2)
    cluster.cut(cluster.nodes[1:2], [cluster.add_node(cpus=2)])
    job.expect("step", trainers=2)
    assert job.nodes_of("trainer") == ["node02"] * 2
    assert job.ends_as_if_undisturbed() and job.redone() == 0


def test_partitions_leave_a_node_that_the_trainers_cannot_reach(simulate):
    job, cluster = simulate(0, epochs=4)
    trainers = cluster.add_node(labels={"for": "trainers"})
    for _ in range(2):
        cluster.add_node(labels={"for": "partitions"})
    placement = {role: {"for": role} for role in ("trainers", "partitions")}
    job.start({"resources.placement": placement, "resources.step_timeout_s": 30}).expect("step")
    lost = cluster.worker("partition 0").node
    cluster.cut([trainers], [lost])
    job.expect("actor_ready", name="partition 0")
    assert lost.id not in job.nodes_of("partition") and job.ends_as_if_undisturbed()


def test_a_node_comes_back_once_its_network_works(simulate):
    job, cluster = simulate(1, 1)
    job.behaviour.shard_s = 2
    job.start().expect("step", trainers=2)
    cluster.cut(cluster.nodes[:1], cluster.nodes[1:])
    job.expect("step", trainers=1)
    cluster.mend()
    job.expect("step", trainers=2)


def test_a_job_that_cannot_have_its_minimum_saves_and_names_the_network(simulate):
    job, cluster = simulate(1, 1, 1)
    settings = {"trainers.min": 3, "max_failures": 1, "memory_per_node": "1200MB", "wait_timeout_s": 60}
    job.start({f"resources.{key}": value for key, value in settings.items()}).expect("step", step=3)
    cluster.cut(cluster.nodes[:2], cluster.nodes[2:])
    error = job.wait()
    assert error.resumable and "The network between node" in str(error) and not sizes(job)
    assert job.events("checkpoint")[-1]["step"] == job.events("step")[-1]["step"]
