"""What recovery costs the driver must follow the number of workers. `make bench-scale` runs 256 trainers."""

from unittest import mock

from raygnn.planning.elastic.membership import Member
from raygnn.spec.units import GB
from tests.simulation.executor import SimulatedExecutor
from tests.simulation.meter import DriverMeter
from tests.support.graphs import make_store, untidy_graph

NODES, GPUS, SILENT = 16, 4, 8
TRAINERS = NODES * GPUS


def test_half_the_nodes_fall_silent_and_come_back(simulate):
    job, cluster = simulate(*[8] * NODES, memory=64 * GB, gpus=GPUS)
    job.spec["training"] = {"epochs": 1000, "batch_size": TRAINERS, "num_neighbors": [1]}
    job.spec["resources"], job.behaviour.shard_s, job.behaviour.jitter = {}, 4, 0
    comparisons, is_same = [], Member.__eq__
    job.start().expect("step", trainers=TRAINERS)
    job.mark()
    with (
        DriverMeter(job) as meter,
        mock.patch.object(Member, "__eq__", lambda *pair: comparisons.append(None) or is_same(*pair)),
        mock.patch.object(SimulatedExecutor, "share", side_effect=lambda value: value) as share,
    ):
        for node in cluster.nodes[-SILENT:]:
            cluster.freeze_node(node, 30)
        lost_at = []
        for _ in range(SILENT * GPUS):
            job.expect("actor_lost", role="trainer")
            lost_at.append(job.loop.now())
        job.expect("resized", trainers=TRAINERS - SILENT * GPUS)
        assert share.call_count == NODES - SILENT, "the graph's description is serialised once for each node"
        job.expect("resized", trainers=TRAINERS)
    assert len(set(lost_at)) <= 2, "the nodes are pinged together, though their heartbeats do not end at once"
    assert meter.calls["connect"] == 2 * (2 * TRAINERS - SILENT * GPUS), "there was one generation for each change"
    assert meter.calls["make_room"] <= 3 * GPUS, "only the nodes whose settings change are told"
    assert len(comparisons) < 150 * TRAINERS, "no member is looked for in a list of all"


def test_partitions_follow_their_seeds_once_a_lost_node_has_stayed_away(simulate, tmp_path):
    job, cluster = simulate(*[1] * 12)
    job.spec["graph"]["store"] = str(make_store(tmp_path, untidy_graph(), partitions=12).path)
    job.spec["training"] = {"epochs": 1000, "batch_size": 12, "num_neighbors": [1]}
    job.spec["resources"], job.behaviour.shard_s, job.behaviour.jitter = {}, 4, 0
    job.start().expect("step")
    cluster.kill_node(cluster.nodes[1])
    lost_at = job.loop.now()
    job.expect("resized", trainers=11)
    assert len(job.events("actor_ready")) == 3 * 12 + 1
    job.expect("actor_ready", role="partition")
    assert job.loop.now() - lost_at > 300
    job.loop.run_for(320)
    assert len(job.events("planned")) == 3 and len(job.events("actor_ready")) > 3 * 12 + 2 and not job.redone()
