"""The plan follows the sampler: its smaller shards, and its lookup tables."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import raygnn
from raygnn.graph.format.manifest import KNOWN_LINKS
from raygnn.planning.memory.workload import measure_workload
from raygnn.sampling.samplers.base import UNIFORM
from raygnn.sampling.schedule.steps import Step
from tests.support.graphs import make_store, untidy_graph
from tests.support.ranks import setup_for


def test_labors_shards_are_guessed_smaller_than_uniform_ones_but_not_too_small(tmp_path):
    store = make_store(tmp_path, untidy_graph(nodes=3000, edges=120_000))
    schedule = setup_for(store, training={"sampling": "labor", "num_neighbors": [5, 5], "batch_size": 100}).schedule
    measured, guessed, uniform = (
        measure_workload(location, store.manifest, each).training.nodes[-1]
        for location, each in (
            (store.path, schedule),
            ("s3://not/read", schedule),
            (store.path, replace(schedule, sampler=UNIFORM)),
        )
    )
    assert measured <= guessed < 0.7 * uniform


def test_a_partition_is_planned_with_its_share_of_the_known_links(tmp_path):
    graph = {name: untidy_graph()[name] for name in ("edge_index", "x")}
    store = make_store(tmp_path, graph, 3, task="link_prediction")
    schedule, size = setup_for(store, task="link_prediction").schedule, store.manifest.files[KNOWN_LINKS]
    shares = [each.known_links for each in measure_workload("s3://not/read", store.manifest, schedule).partitions]
    assert max(shares) < 0.6 * size and sum(shares) == pytest.approx(size, abs=3)


def test_a_sampler_is_planned_no_larger_for_ten_times_the_nodes():
    def sampler(nodes):
        size = {"nodes": nodes, "edges": 20 * nodes, "features": 1}
        (node,) = raygnn.plan(cluster=[{"memory": "4TB"}], dimensions=size, task={"inference": "sampled"}).nodes
        return node["actors"]["sampler 0.0"]["steady"]

    assert sampler(10**8) < 1.01 * sampler(10**7)


@pytest.mark.parametrize("sampling", ["labor", "weighted"])
def test_the_tables_that_a_sampler_keeps_are_planned(tmp_path, sampling):
    edges = np.stack([np.arange(3, 60_000), np.arange(3, 60_000) % 3])
    graph = {"edge_index": edges, "edge_weight": np.ones(edges.shape[1]), "x": np.ones((60_000, 1))}
    store = make_store(tmp_path, graph, task="link_prediction", undirected=False)
    schedule = setup_for(store, task="link_prediction", training={"sampling": sampling, "batch_size": 8}).schedule
    planned, sampler = measure_workload(store.path, store.manifest, schedule).sampler_tables, store.sampler(schedule)
    tracemalloc.start()
    sampler.shard(Step("train", 0, 0), 0)
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept == pytest.approx(planned, rel=0.1)
