"""Real kills on three Ray nodes. Results are compared to the last bit with those of the local executor.

The faults share runs, since a start takes longer than any of them. `tests/simulation` has many more moments.
"""

import signal

import pytest
import ray
import yaml

import raygnn
from tests.support.clusters import Cluster, connected, family, leftovers, signal_all, wait_for
from tests.support.shops import LINKS, shop_tables
from tests.support.victims import NODE, is_alive

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster():
    with Cluster(NODE, NODE, NODE) as cluster, connected(cluster):
        yield cluster


def at_full_strength(victim, trainers=3):
    """A job may begin without a trainer that is late."""
    victim.mark()
    victim.expect("step", trainers=trainers)
    return victim


def test_every_kind_of_actor_is_killed_and_no_step_is_redone(cluster, victim):
    at_full_strength(victim.start())
    kill_a_sampler_and_a_partition(victim)
    kill_an_agent_and_the_store_worker(cluster, victim)
    kill_inside_an_all_reduce_and_freeze_during_the_recovery(victim)
    result, undisturbed = victim.finish()
    assert result == undisturbed and victim.redone() == 0


def kill_a_sampler_and_a_partition(victim):
    others = victim.actors()
    for name in ("sampler 1.0", "partition 2"):
        assert victim.was_lost(*victim.strike(name))
        victim.expect("actor_ready", name=name)
        victim.expect("step", trainers=3)
        del others[name]
    assert others.items() <= victim.actors().items()


def kill_an_agent_and_the_store_worker(cluster, victim):
    before = victim.actors()
    for near, title, note in (("trainer 1", "NodeAgent", "Replacing the agent"), ("trainer 0", "Store", "Lost store")):
        node = cluster.node_of(before[near]["pid"])
        (process,) = [each for each in family(node.pid) if each.name().startswith(f"ray::{title}")]
        process.kill()
        wait_for(lambda: any(note in event["text"] for event in victim.events("note")), note)  # noqa: B023
        victim.mark()
        victim.expect("epoch")
        victim.expect("epoch")
    assert victim.actors() == before


def kill_inside_an_all_reduce_and_freeze_during_the_recovery(victim):
    """While one is held in its forward pass, the others can get no further than waiting for its gradient."""
    first, resizes = victim.actors()["trainer 0"], victim.events("resized")
    victim.order(f"hold training {first['pid']}")
    victim.held("training")
    frozen = victim.strike("trainer 1", number=signal.SIGSTOP)
    assert victim.was_lost(*victim.strike("trainer 2"), *frozen)
    assert "frozen for 10 s" in victim.expect("actor_lost", name="trainer 1")["cause"]
    assert victim.events("resized") == resizes, "the recovery cannot end before the one that is held has answered"
    victim.cancel(f"hold training {first['pid']}")
    at_full_strength(victim)
    assert victim.actors()["trainer 0"] == first


def test_learned_embeddings_outlive_a_trainer_a_partition_and_the_driver(cluster, victim, tmp_path):
    job = yaml.safe_load(victim.job.read_text())
    task = LINKS | {"negatives": {"in_shard": True}}
    job |= {"graph": shop_tables(tmp_path / "shop") | {"partitions": 2}, "task": task}
    job["model"] |= {"import": "tests.support.models:SteeredByType", "embeddings": 4}
    job["training"] |= {"optimizer": "nadam", "warmup_steps": 5, "clip_grad_norm": 0.05}
    job["training"]["lr_schedule"] = {"name": "cosine", "epochs": 30, "factor": 0.1}
    job["training"]["shards"] = job["resources"]["trainers"]["max"] = 2
    victim.job.write_text(yaml.safe_dump(job))

    at_full_strength(victim.start(), 2).expect("checkpoint")
    with pytest.raises(raygnn.InputError, match="another run is writing"):
        raygnn.train(victim.job)
    assert victim.was_lost(*victim.strike("trainer 1"))
    at_full_strength(victim, 2).expect("checkpoint")
    assert not victim.events("rolled_back")

    victim.order("hold training")
    victim.held("training")
    assert victim.was_lost(*victim.strike("partition 1"))
    victim.cancel("hold training")
    victim.expect("checkpoint")
    assert all(event["step"] % 10 == 0 for event in victim.events("rolled_back"))

    pids = [event["pid"] for event in victim.actors().values()]
    victim.process.kill()
    victim.wait(-signal.SIGKILL)
    wait_for(lambda: not any(map(is_alive, pids)), "the actors to end with their driver")
    assert victim.status() == "running"
    result, undisturbed = victim.finish()
    assert result == undisturbed and result.embeddings and victim.events("resumed")


def test_a_lost_partitions_stored_sum_is_made_again(cluster, victim):
    job = yaml.safe_load(victim.job.read_text())
    job["model"], job["training"]["num_neighbors"] = {"name": "gcn", "hidden": 8, "dropout": 0.3}, [3, -1]
    job["resources"]["trainers"]["max"], job["resources"]["feature_cache"] = 2, "auto"
    victim.job.write_text(yaml.safe_dump(job))

    at_full_strength(victim.start(), 2)
    assert victim.was_lost(*victim.strike("partition 1"))
    victim.expect("actor_ready", name="partition 1")
    victim.expect("epoch")
    assert "stored sum for 3 partitions" in victim.log and "stored sum for 1 partition " in victim.log
    result, undisturbed = victim.finish()
    assert result == undisturbed and victim.redone() == 0


def test_nodes_are_frozen_drained_and_added(cluster, victim):
    """It comes last, since it takes the cluster's nodes away."""
    at_full_strength(victim.start())
    head, first = ray.get_runtime_context().get_node_id(), victim.actors()["trainer 0"]
    silent, drained = (event for event in victim.actors("trainer").values() if event["node"] != head)

    # This is how a node looks whose network has gone: no connection closes.
    node = cluster.node_of(silent["pid"])
    signal_all(family(node.pid), signal.SIGSTOP)
    victim.expect("resized", trainers=2)
    cluster.kill_node(node)
    victim.expect("step", trainers=2)

    lost = victim.events("actor_lost")
    cluster.drain(drained["node"])
    victim.expect("node_draining", node=drained["node"])
    wait_for(lambda: all(each["node"] == head for each in victim.actors().values()), "the job to leave the node")
    victim.expect("step", trainers=1)
    wait_for(lambda: sum("wants a trainer" in name for name in leftovers()) == 2, "the job's demand")

    cluster.add_node(NODE)
    at_full_strength(victim, 2)
    assert (victim.events("actor_lost"), victim.actors()["trainer 0"]) == (lost, first)
    result, undisturbed = victim.finish()
    assert result == undisturbed and victim.redone() == 0
