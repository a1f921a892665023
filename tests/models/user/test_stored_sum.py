"""Users' modules whose first layer reads the stored sum, against their own `forward` on the whole graph."""

import numpy as np
import pytest
import torch
from torch import nn
from torch_geometric import nn as pyg

import raygnn
from raygnn.models.building import build_network
from raygnn.sampling.schedule.steps import Step
from raygnn.training.data.loading import Loader
from raygnn.training.data.staging import Staging
from tests.support.graphs import make_store, untidy_graph
from tests.support.ranks import setup_for

FIRST = {
    "mean": lambda: pyg.SAGEConv(6, 6),
    "sum": lambda: pyg.GraphConv(6, 6),
    "gin": lambda: pyg.GINConv(pyg.MLP([6, 6, 6], norm=None), train_eps=True),
    "gin of any network": lambda: pyg.GINConv(nn.Sequential(nn.Tanh(), nn.Linear(6, 6))),
    "projected": lambda: pyg.SAGEConv(6, 6, project=True),
    "max": lambda: pyg.SAGEConv(6, 6, aggr="max"),
}


class Net(nn.Module):
    def __init__(self, first="mean", second=pyg.SAGEConv, dropout=0.0, skips=False):
        super().__init__()
        self.first, self.second, self.skip = FIRST[first](), second(6, 3), pyg.SAGEConv(6, 3) if skips else None
        self.before = nn.Dropout(dropout) if dropout else None

    def forward(self, x, edge_index):
        h = self.first(self.before(x) if self.before else x, edge_index).relu() + x
        return self.second(h, edge_index) + (self.skip(x, edge_index) if self.skip else 0)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return make_store(tmp_path_factory.mktemp("store"), untidy_graph(), 2)


class OnAPair(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = pyg.SAGEConv(6, 3)

    def forward(self, x, edge_index):
        return self.conv((x, x.tanh()), edge_index)


def network_and_batch(store, module, hops=2):
    setup = setup_for(store, model=module, training={"num_neighbors": [-1] * hops, "batch_size": 5})
    shard = store.sampler(setup.schedule).shard(Step("train", 0, 0), 0)
    loader = Loader(store.view([0], schedule=setup.schedule), 2**20, degrees=False, indexed=True)
    batch = loader.load(shard, 0, Staging(torch.device("cpu"))).batch
    assert batch.nodes[0].neighbor_sum is not None
    return build_network(setup.model_config, setup.dims, 0), batch


@pytest.mark.parametrize("first", ["mean", "sum", "gin", "gin of any network", "pair"])
def test_trimmed_or_not_it_equals_the_module_on_the_whole_graph(store, first):
    network, batch = network_and_batch(store, *((OnAPair(), 1) if first == "pair" else (Net(first), 2)))
    x, edge_index = (torch.as_tensor(untidy_graph()[name]) for name in ("x", "edge_index"))
    seeds, parameters = batch.nodes[0].input_id[: batch.nodes[0].hop_ends[0]], list(network.parameters())

    def with_gradients(out):
        return out, torch.autograd.grad(out.square().sum(), parameters)

    expected = with_gradients(network.module(x, edge_index)[seeds])
    torch.testing.assert_close(with_gradients(network.with_embeddings(batch)[0][0]), expected, atol=1e-4, rtol=1e-4)
    network.untrimmed = None  # The trimmed path must not fall back.
    torch.testing.assert_close(with_gradients(network(batch)[0]), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("args", "hops"),
    [
        *(({"first": first}, [3, -1]) for first in ("projected", "max")),
        *((args, [3, -1]) for args in ({"second": pyg.GCNConv}, {"dropout": 0.5}, {"skips": True})),
        ({}, [3, 3, -1]),
    ],
)
def test_a_module_that_needs_more_of_the_last_hop_has_none(store, args, hops):
    assert setup_for(store, model=Net(**args), training={"num_neighbors": hops}).schedule.stored_sum is None


def test_a_module_that_changes_its_first_layer_is_stopped(store):
    network, batch = network_and_batch(store, Net())
    network.module.before = nn.Tanh()
    with pytest.raises(raygnn.InputError, match=r"training\.stored_sum to false"):
        network(batch)


@pytest.mark.slow
@pytest.mark.parametrize("dropout", [0, 0.5])
def test_a_later_prediction_uses_the_stored_sum_only_if_the_run_did(job, tmp_path, dropout):
    del job["model"]
    training = {"epochs": 1, "num_neighbors": [1, -1]}
    run = raygnn.train(job, model=Net(dropout=dropout), training=training, task={"inference": "sampled"})
    later = raygnn.predict(run, seeds=list(range(20)), embeddings=True, output=tmp_path / "later").to_pandas()
    scores = np.stack(run.predictions.to_pandas()["scores"])
    np.testing.assert_allclose(np.stack(later["scores"]), scores[:20], atol=1e-5)
