"""Ray's own autoscaler, with nodes on this machine. `tests/simulation` has a job that grows and shrinks with one."""

import json

import pytest
import ray
from ray.autoscaler._private.fake_multi_node import node_provider as fake

import raygnn
from tests.support.clusters import Cluster, connected, leftovers, wait_for


@pytest.mark.slow
def test_it_adds_the_node_that_a_job_asks_for(job, tmp_path):
    env = {
        "RAY_FAKE_CLUSTER": "1",
        "RAY_NODE_TYPE_NAME": "ray.head.default",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": fake.FAKE_HEAD_NODE_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": fake.FAKE_HEAD_NODE_ID,
    }
    config = tmp_path / "autoscaling.json"
    cluster = Cluster(["--num-cpus=0", f"--autoscaling-config={config}"], head_env=env)
    config.write_text(json.dumps(fake_provider_config(cluster.address)))
    with cluster, connected(cluster):
        assert len(ray.nodes()) == 1
        with raygnn.loader(job, resources={"executor": "ray"}) as loader:
            assert next(loader.batches()).batch_size == 13
            assert 1 < len(ray.nodes()) < 1 + 5
        wait_for(lambda: not leftovers(), f"the end of {leftovers()}")


def fake_provider_config(address):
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
            "worker": {"resources": worker, "node_config": {}, "min_workers": 0, "max_workers": 5},
        },
        "head_node_type": "ray.head.default",
        "max_workers": 5,
        "idle_timeout_minutes": 10,
        "upscaling_speed": 10,
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{name}_commands": [] for name in commands},
    }
