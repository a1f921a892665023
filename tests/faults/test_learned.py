"""Link prediction on several types, whose learned embeddings live in the partitions."""

import signal

import pandas as pd
import pytest
import ray
import yaml

from tests.support.clusters import Cluster, connected
from tests.support.shops import LINKS, shop_tables
from tests.support.victims import NODE, Victim


def linking(home, folder):
    folder.mkdir()
    victim = Victim(home, folder)
    job = yaml.safe_load(victim.job.read_text())
    job |= {"graph": shop_tables(home / "shop") | {"partitions": 2}, "task": LINKS | {"negatives": {"in_shard": True}}}
    job["model"] |= {"import": "tests.support.models:SteeredByType", "embeddings": 4}
    job["training"] |= {"epochs": 30, "shards": 2}
    job["resources"]["trainers"]["max"] = 2
    victim.job.write_text(yaml.safe_dump(job))
    return victim


def finish(victim):
    result = victim.finish()
    return result, pd.read_parquet(victim.output / "model/embeddings/user").map(str).values.tolist()


@pytest.mark.slow
def test_interrupted_equals_uninterrupted(home, tmp_path):
    with Cluster(NODE, NODE) as cluster, connected(cluster):
        with linking(home, tmp_path / "calm") as calm:
            expected = finish(calm.start("resources.trainers=1"))
        with linking(home, tmp_path / "harmed") as victim:
            victim.start().expect("step", trainers=2)
            victim.expect("checkpoint")
            victim.strike("trainer 1")
            victim.expect("step", trainers=1)
            assert not victim.events("rolled_back")

            victim.expect("checkpoint")
            victim.expect("step")
            victim.strike("partition 1")
            assert victim.expect("rolled_back")["step"] % 10 == 0

            victim.expect("step", trainers=2)
            victim.process.send_signal(signal.SIGTERM)
            victim.wait(75)
            last = victim.events("step")[-1]["step"]
            assert victim.start().expect("resumed")["step"] == last

            victim.expect("step", trainers=2)
            head = ray.get_runtime_context().get_node_id()
            away = next(each for each in victim.actors("partition").values() if each["node"] != head)
            cluster.drain(away["node"])
            victim.expect("actor_ready", name=away["name"])
            victim.expect("epoch")
            assert finish(victim) == expected
            assert len(victim.events("rolled_back")) == 1, "a partition that moves takes its embeddings along"
