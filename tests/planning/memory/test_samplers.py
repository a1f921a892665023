"""The plan follows the sampler: its smaller shards, and its lookup tables."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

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
