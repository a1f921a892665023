"""Batches that are sampled and gathered on the device equal the host's, field for field."""

import numpy as np
import pytest

from raygnn.sampling.schedule.steps import Step
from raygnn.training.data.device import drawing, edges, features
from tests.support.graphs import make_store, untidy_graph
from tests.support.marks import slow_but
from tests.support.on_device import (
    FAN_OUTS,
    BothLoaders,
    compare,
    compare_on_a_random_graph,
    compute_as_on_a_gpu,
    triton_ops,
)
from tests.support.ranks import setup_for
from tests.support.shops import BUYS, shop


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(drawing, "EDGES_IN_A_SCAN", 500)
    for module in (edges, features):
        monkeypatch.setattr(module, "PIECE_BYTES", 8000)


@pytest.mark.parametrize("seed", slow_but(range(24), *range(4)))
def test_random_graphs_give_equal_batches(tmp_path, seed):
    compare_on_a_random_graph(tmp_path, seed, FAN_OUTS)


@pytest.mark.parametrize("seed", slow_but(range(6), 0, 1))
def test_so_does_labor(tmp_path, seed):
    compare_on_a_random_graph(tmp_path, seed, [-1, 0, 1, 2, 5, 15, 40], sampling="labor")


@pytest.mark.parametrize("seed", slow_but(range(2), 0))
def test_so_do_the_triton_kernels(tmp_path, monkeypatch, seed):
    compute_as_on_a_gpu(monkeypatch, triton_ops())
    compare_on_a_random_graph(tmp_path, seed, [-1, 0, 2, 3])


@pytest.mark.parametrize("kind", ["plain", "weights", "links"])
def test_every_algorithm_draws_the_hosts_edges(tmp_path, kind):
    """In-degrees reach about 1,500, so each fan-out meets rows that are shorter, a little longer and far longer."""
    random, graph = np.random.default_rng(0), untidy_graph(nodes=600)
    graph["edge_index"] = np.stack([random.integers(600, size=9000), (600 * random.random(9000) ** 4).astype(int)])
    graph |= {"edge_weight": random.random(9000).astype(np.float32) + 0.1} if kind == "weights" else {}
    task = {"name": "link_prediction"} if kind == "links" else {}
    store = make_store(tmp_path, {name: graph[name] for name in ("x", "edge_index")} if task else graph, 2, task=task)
    for fan_out in FAN_OUTS:
        setup = setup_for(
            store, task=task, training={"num_neighbors": [2, fan_out], "batch_size": 300, "sampling": "uniform"}
        )
        compare(BothLoaders(store, setup).trust_the_device(), setup, [Step("train", 0, 0)])
    for fan_out, hub_degree in ((1, 0), (9, 0), (40, 512), (3, -1)):
        training = {"num_neighbors": [2, fan_out], "batch_size": 30, "sampling": "labor", "hub_degree": hub_degree}
        setup = setup_for(store, task=task, training=training)
        compare(BothLoaders(store, setup).trust_the_device(), setup, [Step("train", 0, 0)])


def test_labelled_edges_of_a_typed_graph_give_equal_batches(tmp_path):
    task = {"name": "edge_classification", "target": BUYS[1]}
    store = make_store(tmp_path, None, 3, data=shop(columns=True), task=task, undirected=True)
    setup = setup_for(store, task=task, training={"num_neighbors": [3, 2], "batch_size": 16, "shards": 2})
    compare(BothLoaders(store, setup).trust_the_device(), setup, [Step("train", 1, 0), Step("val", 0)])
