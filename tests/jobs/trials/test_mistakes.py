"""Models that were written for one whole graph are refused before training, and their sound relatives are not."""

import numpy as np
import pytest
import torch
from torch import nn
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import DenseGCNConv, GraphNorm, SAGEConv

import raygnn
from raygnn import InputError
from raygnn.graph.format.dimensions import Dimensions
from raygnn.jobs.job import read_job
from raygnn.planning.memory.workload import _guess_shape
from raygnn.sampling.samplers.base import UNIFORM
from tests.support.graphs import make_store, untidy_graph

LOCAL = {"executor": "local"}


class Plain(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.conv, self.table = SAGEConv(in_channels, out_channels), nn.Embedding(500, in_channels)
        self.dense, self.norm, self.kept = DenseGCNConv(in_channels, out_channels), GraphNorm(out_channels), None

    def forward(self, x, edge_index):
        return self.conv(x, edge_index)


def made_with(forward):
    return type("Net", (Plain,), {"forward": forward})


def caching(self, x, edge_index):
    self.kept = edge_index if self.kept is None else self.kept
    return self.conv(x, self.kept)


def reducing_in_training(self, x, edge_index):
    if self.training:
        torch.distributed.all_reduce(x.mean(0))
    return self.conv(x, edge_index)


Caching, Reducing = made_with(caching), made_with(reducing_in_training)
ReadsIds = made_with(lambda self, data: self.conv(self.table(data.n_id), data.edge_index))
ReadsLabels = made_with(lambda self, data: self.conv(self.table(data.y), data.edge_index))
ScoresPairs = made_with(lambda self, x, edge_index, edge_label_index: None)
Dense = made_with(lambda self, x, adj: self.dense(x, adj)[0])
ByPosition = made_with(lambda self, x, edge_index: self.conv(self.table(torch.arange(len(x))), edge_index))
BySlice = made_with(lambda self, x, edge_index: self.conv(x + self.table.weight[: len(x)], edge_index))
Noisy = made_with(lambda self, x, edge_index: self.conv(x + torch.randn_like(x), edge_index))
WholeTable = made_with(lambda self, x, edge_index: self.conv(self.table.weight, edge_index))
Softmax = made_with(lambda self, x, edge_index: self.conv(x, edge_index).softmax(1))
Backwards = made_with(lambda self, x, edge_index: self.conv(x, edge_index.flip(0)))
BothWays = made_with(lambda self, x, edge_index: self.conv(x, edge_index.flip(0)) + self.conv(x, edge_index))
LogSoftmax = made_with(lambda self, x, edge_index: self.conv(x, edge_index).log_softmax(1))
Normed = made_with(lambda self, x, edge_index: self.norm(self.conv(x, edge_index)))


def plain(in_channels, out_channels):
    return Plain(in_channels, out_channels)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return make_store(tmp_path_factory.mktemp("store"), untidy_graph())


def job_with(name, **keys):
    return read_job({"graph": {"synthetic": {}}, "model": f"{__name__}:{name}", **keys}, None, {})


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ReadsIds", "reads data.n_id, but data has only x, edge_index"),
        ("ReadsLabels", "reads data.y"),
        ("ScoresPairs", "task.decoder scores the pairs"),
        ("Dense", "needs a dense adjacency matrix"),
        ("ByPosition", "by a node's position"),
        ("BySlice", "by a node's position"),
        ("WholeTable", "sees one subgraph at a time"),
        ("Caching", "keeps the edges of its first call"),
        ("Backwards", "the other way"),
        ("Softmax", "ends in a softmax"),
    ],
)
def test_a_model_that_would_be_wrong_on_subgraphs_is_refused(store, name, message):
    with pytest.raises(InputError, match=message):
        job_with(name).check_code(store.manifest, 1)


@pytest.mark.parametrize("name", ["LogSoftmax", "Normed", "BothWays", "Noisy"])
def test_a_sound_model_is_not(store, name):
    job = job_with(name)
    job.check_code(store.manifest, 2)
    assert job.traits(store.manifest).runs


def test_a_distributed_call_in_training_does_not_keep_a_model_from_predicting(store):
    job = job_with("Reducing")
    without_epochs = job.spec.model_copy(update={"training": job.spec.training.model_copy(update={"epochs": 0})})
    with pytest.raises(InputError, match="all_reduce"):
        job.traits(store.manifest)
    assert job.with_spec(without_epochs).traits(store.manifest).runs


def ring(nodes=40, **more):
    source = torch.arange(nodes).repeat(4)
    target = (source + torch.arange(1, 5).repeat_interleave(nodes)) % nodes
    x = torch.randn(nodes, 2, generator=torch.Generator().manual_seed(0))
    return Data(x=x, edge_index=torch.stack([source, target]), **more)


def test_a_plan_shows_that_a_metric_cannot_pick_an_epoch():
    with pytest.raises(InputError, match="cannot pick the best epoch"):
        raygnn.plan(ring(), task={"name": "link_prediction", "k": 100, "metric": "recall@100"}, resources=LOCAL)


def test_a_typed_model_without_messages_to_the_target_is_refused():
    data, graph = HeteroData(), ring()
    data["user"].x, data["user"].y, data["shop"].x = graph.x, torch.arange(40) % 2, graph.x
    data["user", "buys", "shop"].edge_index = graph.edge_index
    model = made_with(lambda self, x_dict, edge_index_dict: {"shop": x_dict["shop"]}["user"])(2, 2)
    with pytest.raises(InputError, match=r"no output for 'user'.*rev_buys"):
        raygnn.plan(data, model=model, resources=LOCAL)


def test_the_guessed_final_pass_has_each_node_at_every_hop():
    graph = Dimensions(1000, 50_000, 4, 2, 16)
    assert _guess_shape(graph, 1000, [-1, -1], UNIFORM).edges[-1] == 50_000
    assert _guess_shape(graph, 1000, [-1, -1], UNIFORM, once_a_hop=True).edges[-1] == 100_000


@pytest.mark.slow
def test_links_of_the_runs_own_input_get_the_runs_scores_from_a_model_that_a_function_made(tmp_path):
    keys = {"task": "link_prediction", "model": f"{__name__}:plain", "training": {"epochs": 1}, "resources": LOCAL}
    run = raygnn.train(ring(), output=tmp_path / "run", **keys)
    again = raygnn.predict(run, graph=ring(), output=tmp_path / "again")
    np.testing.assert_allclose(again.to_pandas().score, run.predictions.to_pandas().score, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("sampling", "fan_out", "expected"), [("auto", 2, 5.75), ("weighted", 1, 17.5)])
def test_a_loaders_weights_count_once(sampling, fan_out, expected):
    """A node's edges weigh 1, 1, 1 and 20. Their mean is 5.75, and that of a draw by weight is 17.5."""
    weight = torch.tensor([1.0, 1, 1, 20]).repeat_interleave(4000)
    data = ring(4000, edge_weight=weight, y=torch.arange(4000) % 2)
    training = {"num_neighbors": [fan_out], "sampling": sampling}
    with raygnn.loader(data, training=training, resources=LOCAL) as loader:
        weights = torch.cat([batch.edge_weight for batch in loader.batches()])
    assert weights.mean().item() == pytest.approx(expected, rel=0.1)
