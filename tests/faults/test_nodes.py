"""Whole nodes come and go. Results are compared to the last bit."""

import json
import signal

import pytest
import ray
from ray.autoscaler._private.fake_multi_node import node_provider as fake

from tests.support.clusters import Cluster, connected, family, leftovers, signal_all, wait_for
from tests.support.victims import NODE, is_alive

pytestmark = pytest.mark.slow
BARE_HEAD = ["--num-cpus=0"]


def homes(victim, role):
    return {name: event["node"] for name, event in victim.actors(role).items()}


def test_nodes_are_added_killed_frozen_and_drained(victim, undisturbed):
    with Cluster(NODE) as cluster, connected(cluster):
        victim.start("resources.heartbeat_timeout_s=5").expect("step", trainers=1)
        first = victim.actors()["trainer 0"]
        wait_for(lambda: sum("wants a trainer" in name for name in leftovers()) == 2, "the job's demand")

        def add_node(trainers):
            victim.mark()
            victim.order("more slowly")  # On a slow machine, the joins would take all the steps that there are.
            node = cluster.add_node(NODE)
            victim.expect("resized", trainers=trainers)
            victim.cancel("more slowly")
            victim.expect("step", trainers=trainers)
            here = [each.pid for each in family(node.pid)]
            actors = [event for event in victim.actors().values() if event["pid"] in here]
            assert {event["role"] for event in actors} == {"trainer", "sampler", "partition"}
            victim.mark()
            return node, [event["pid"] for event in actors], actors[0]["node"]

        killed, pids, _ = add_node(2)
        frozen, frozen_pids, _ = add_node(3)
        assert len(set(homes(victim, "partition").values())) == 3
        cluster.kill_node(killed)
        assert victim.was_lost(*pids)
        victim.expect("step", trainers=2)

        # This is how a node looks whose network has gone: no connection closes.
        victim.mark()
        signal_all(family(frozen.pid), signal.SIGSTOP)
        victim.expect("resized", trainers=1)
        victim.expect("step", trainers=1)
        cluster.kill_node(frozen)
        assert victim.was_lost(*frozen_pids)

        _, pids, node_id = add_node(2)
        lost = victim.events("actor_lost")
        cluster.drain(node_id)
        victim.expect("node_draining", node=node_id)
        wait_for(lambda: not any(map(is_alive, pids)), "the job to leave the drained node")
        victim.expect("step", trainers=1)
        assert (victim.events("actor_lost"), victim.actors()["trainer 0"]) == (lost, first)
        result = victim.finish()
        assert (victim.redone(), [event["trainers"] for event in victim.events("resized")]) == (0, [2, 3, 2, 1, 2, 1])
        wait_for(lambda: not leftovers(), f"the end of {leftovers()}")
        assert result == undisturbed()


@pytest.mark.long
def test_below_its_minimum_a_job_waits_with_its_state_saved(victim):
    with Cluster(BARE_HEAD, NODE) as cluster, connected(cluster):
        victim.start("checkpoints.every_steps=null", "resources.wait_timeout_s=15").expect("step", step=3)
        cluster.drain(victim.actors()["trainer 0"]["node"])
        saved = victim.expect("checkpoint")["step"]
        wait_for(lambda: "Waiting up to 15 s" in victim.log and not victim.actors(), "the job to wait")
        assert victim.events("step")[-1]["step"] == saved
        node = cluster.add_node(NODE)
        assert victim.expect("step")["step"] == saved + 1
        assert victim.redone() == 0

        cluster.kill_node(node)
        victim.wait(75)
        assert "Waited 15 s for nodes for 1 trainer" in victim.log and "resources.wait_timeout_s" in victim.log
        assert f"Step {victim.events('checkpoint')[-1]['step']} is saved" in victim.log


@pytest.mark.long
def test_trainers_that_share_a_core_move_to_a_new_node(victim, undisturbed):
    with Cluster(NODE) as cluster, connected(cluster):
        victim.start("resources.trainers=2").expect("step", trainers=2)
        cluster.add_node(NODE)
        wait_for(lambda: len(set(homes(victim, "trainer").values())) == len(victim.actors("trainer")) == 2, "a move")
        assert victim.finish() == undisturbed()
        assert (victim.redone(), victim.events("resized"), victim.events("actor_lost")) == (0, [], [])


@pytest.mark.long
def test_rays_autoscaler_grows_a_job_from_no_trainer_to_one_and_on_to_three(victim, undisturbed, tmp_path):
    """The autoscaler reads its file again and again, so the test can raise its limit."""
    env = {
        "RAY_FAKE_CLUSTER": "1",
        "RAY_NODE_TYPE_NAME": "ray.head.default",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": fake.FAKE_HEAD_NODE_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": fake.FAKE_HEAD_NODE_ID,
    }
    config = tmp_path / "autoscaling.json"
    cluster = Cluster([*BARE_HEAD, f"--autoscaling-config={config}"], head_env=env)
    config.write_text(json.dumps(fake_provider_config(cluster.address, most=1)))
    with cluster, connected(cluster):
        assert len(ray.nodes()) == 1
        victim.start().expect("step", trainers=1)
        config.with_suffix(".new").write_text(json.dumps(fake_provider_config(cluster.address, most=5)))
        config.with_suffix(".new").replace(config)
        victim.expect("step", trainers=3)
        assert len(set(homes(victim, "trainer").values())) == 3
        assert len(ray.nodes()) < 1 + 5, "the demand outlasted the need"
        assert victim.finish() == undisturbed()


def fake_provider_config(address, most):
    worker = {"CPU": 1, "object_store_memory": 300_000_000}
    # Ray's wheel lacks the defaults that the type `fake_multinode` reads, so the provider is named by its class.
    provider = {"type": "external", "module": f"{fake.__name__}.FakeMultiNodeProvider"}
    provider |= {"launch_multiple": True, "use_node_id_as_ip": True, "gcs_address": address}
    commands = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
    return {
        "cluster_name": "tests",
        "provider": provider | {"head_node_id": fake.FAKE_HEAD_NODE_ID, "disable_node_updaters": True},
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "worker": {"resources": worker, "node_config": {}, "min_workers": 0, "max_workers": most},
        },
        "head_node_type": "ray.head.default",
        "max_workers": most,
        "idle_timeout_minutes": 10,
        "upscaling_speed": 10,
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{name}_commands": [] for name in commands},
    }
