"""A pass keeps to the device's budget, whatever the graph. No Ray."""

import os
import re
import tempfile
import threading

import numpy as np
import pytest
import torch

from raygnn import InputError, RunError
from raygnn.fullgraph.workspace import Workspace
from raygnn.graph.format.manifest import SPLITS
from raygnn.runtime.node.readings import process_usage
from raygnn.sampling.schedule.steps import StepRange
from raygnn.spec.units import GB, MB
from raygnn.storage.space import Space
from raygnn.training.messages import Rendezvous
from tests.support.graphs import StoreContents, make_store, untidy_graph
from tests.support.passes import connected_trainer, train_whole, train_with_pyg, whole_setup


def growth_and_loss(path, setup):
    with tempfile.TemporaryDirectory() as folder:
        trainer = connected_trainer(StoreContents(path), setup, Rendezvous("", 1, 1, 60), 0, "cpu", GB, folder)
        sizes, done = [process_usage(os.getpid()).own], threading.Event()

        def watch():
            while not done.wait(0.002):
                sizes.append(process_usage(os.getpid()).own)

        threading.Thread(target=watch).start()
        try:
            trainer.begin(step_range := StepRange(range(1)))
            loss = trainer.learn(next(step_range.steps(setup.schedule))).metric_states[0].mean_loss
            trainer.begin(StepRange(splits=SPLITS, layerwise=True))
        finally:
            done.set()
            trainer.leave()
    return max(sizes) - sizes[0], loss


@pytest.fixture(scope="module")
def star(tmp_path_factory):
    """Node 0's neighbours have 61MB of features, and each of them has node 0 as its own."""
    nodes, random = 125_000, np.random.default_rng(0)
    spokes = np.stack([np.arange(nodes), np.zeros(nodes, int)])
    arrays = {
        "edge_index": np.concatenate([spokes, spokes[::-1]], axis=1),
        "x": random.standard_normal((nodes, 128), np.float32),
        "y": random.integers(4, size=nodes),
        "train_idx": np.arange(0, nodes, 1000),
    }
    return make_store(tmp_path_factory.mktemp("star"), arrays), arrays


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sage", "gat"])
def test_a_hub_whose_neighbours_pass_the_budget_is_split(ranks, star, name):
    keys = {"model": {"name": name, "hidden": 96, "dropout": 0}, "training": {"epochs": 1}}
    setup = whole_setup(star[0], **keys, resources={"device_memory": "32MB"})
    growth, loss = ranks.call(growth_and_loss, star[0].path, setup)
    assert growth < 32 * MB
    assert loss == pytest.approx(train_with_pyg(*star, **keys).losses[0], abs=1e-4)


def test_a_hub_is_refused_for_a_layer_that_needs_all_neighbours_at_once(ranks, star):
    setup = whole_setup(star[0], model="tests.support.stacks:sequential", resources={"device_memory": "32MB"})
    with pytest.raises(RunError, match=r"125,001 neighbours, for which GraphConv needs .* use GCNConv"):
        ranks.call(growth_and_loss, star[0].path, setup)


@pytest.mark.slow
def test_a_budget_too_small_for_the_model_is_refused_with_the_least_that_would_do(ranks, tmp_path):
    store, keys = (
        make_store(tmp_path, untidy_graph()),
        {"model": {"hidden": 512, "layers": 3}, "training": {"epochs": 1}},
    )

    def train(size):
        return train_whole(ranks, store, **keys, resources={"device_memory": f"{size}MB"})

    with pytest.raises(InputError, match="too little for the model's") as refusal:
        train(20)
    least = int(re.search(r"device_memory=(\d+)MB", str(refusal.value))[1])
    assert np.isfinite(train(least).losses).all()
    with pytest.raises(InputError, match="too little"):
        train(least - 1)


def test_a_chunk_for_which_memory_runs_out_is_halved():
    def compute(span, most):
        torch.empty(2**60 if span.stop - span.start > most else 1, dtype=torch.uint8)
        return list(range(span.start, span.stop))

    workspace = Workspace(torch.device("cpu"), Space(0, None), 64)
    chunks = [rows for _, rows in workspace.by_size(0, 100, 1, lambda span: compute(span, 20))]
    assert [row for rows in chunks for row in rows] == list(range(100))
    assert (workspace.halvings, len(chunks[0])) == (2, 16)
    with pytest.raises(RunError, match="a single node"):
        list(workspace.by_size(0, 100, 1, lambda span: compute(span, 0)))


def test_tables_beyond_the_limit_go_to_files_that_leave_nothing_behind(tmp_path):
    space = Space(MB, tmp_path)
    first, second = space.zeros(MB, np.uint8), space.zeros((MB, 2), np.uint8)
    assert (space.used, space.on_disk, first.any(), second.any(), list(tmp_path.iterdir())) == (MB, 2 * MB, 0, 0, [])
    del first, second
    assert (space.used, space.on_disk) == (0, 0)
    with pytest.raises(RunError, match=r"of disk for activations .* resources.local_dir"):
        space.zeros(2**50, np.uint8)
