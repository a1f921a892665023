"""Sampling in padded arrays, as a CUDA graph records it. On CPU tensors the same operations run for each shard."""

import pytest
import torch

from raygnn.device_ops.with_torch import TorchOps
from raygnn.sampling.schedule.steps import Step
from raygnn.training.data.device import captured
from tests.support.graphs import make_store, untidy_graph
from tests.support.marks import slow_but
from tests.support.on_device import (
    BothLoaders,
    compare,
    compare_captured_on_a_random_graph,
    compute_as_on_a_gpu,
    triton_ops,
)
from tests.support.ranks import setup_for

STEPS = [Step("train", 0, 0), Step("val", 0)]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return make_store(tmp_path_factory.mktemp("store"), untidy_graph(), 2)


@pytest.mark.parametrize("seed", slow_but(range(12), 0, 1, 2))
def test_batches_equal_the_hosts(tmp_path, seed):
    compare_captured_on_a_random_graph(tmp_path, seed)


@pytest.mark.slow
def test_so_do_those_of_the_triton_kernels(tmp_path, monkeypatch):
    compute_as_on_a_gpu(monkeypatch, triton := triton_ops())
    compare_captured_on_a_random_graph(tmp_path, 3)
    assert triton.launched == {"draw", "claim"}


@pytest.mark.parametrize(
    ("training", "budget", "expected"),
    [
        ({"eval_num_neighbors": [-1, 2]}, 2**40, {True}),
        ({"num_neighbors": [33, 2], "eval_num_neighbors": [3, 2]}, 2**40, {False}),
        ({"sampling": "labor"}, 2**40, set()),
        ({}, 10_000, set()),
    ],
)
def test_only_small_uniform_fan_outs_are_captured_and_only_with_memory_to_spare(store, training, budget, expected):
    setup = setup_for(store, training={"num_neighbors": [3, 2]} | training)
    loaders = BothLoaders(store, setup)
    loaders.graph.capture(setup.schedule, budget)
    assert set(loaders.graph.captured) == expected
    compare(loaders.trust_the_device(), setup, STEPS)


def test_a_graph_that_gives_another_subgraph_is_given_up(store, monkeypatch, caplog):
    monkeypatch.setattr(captured, "edge_key", lambda *_: 7)
    loaders = BothLoaders(store, setup := setup_for(store, training={"num_neighbors": [3, 2]}), captured=True)
    compare(loaders, setup, STEPS)
    assert loaders.graph.sampler is not None and not loaders.graph.captured
    assert "without a CUDA graph, which is slower, since a subgraph" in caplog.text


def test_a_capture_that_fails_half_way_leaves_the_tables_clean(store, monkeypatch, caplog):
    def mark_and_fail(self, neighbours, position, table, *rest):
        table.zero_()
        raise torch.OutOfMemoryError("no room")

    setup = setup_for(store, training={"num_neighbors": [3, 2]})
    with monkeypatch.context() as patch:
        patch.setattr(TorchOps, "claim", mark_and_fail)
        loaders = BothLoaders(store, setup, captured=True)
    compare(loaders.trust_the_device(), setup, STEPS)
    assert "capturing it raised OutOfMemoryError: no room" in caplog.text
