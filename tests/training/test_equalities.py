"""The equalities that carry the suite. Each is over at least 100 Adam steps with dropout on."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch_geometric import nn as pyg

from raygnn.models.ops.dropout import dropout_mask
from raygnn.sampling.kernels import derive_key
from raygnn.sampling.schedule.steps import Step
from tests.support.graphs import make_store, untidy_graph
from tests.support.marks import slow_but
from tests.support.models import Net
from tests.support.ranks import setup_for

PLAIN = {"sage": pyg.GraphSAGE, "gcn": pyg.GCN, "gat": pyg.GAT, "gatv2": partial(pyg.GAT, v2=True), "gin": pyg.GIN}
MODELS = {name: {"name": name, "hidden": 8, "dropout": 0.3, "heads": 2 if "gat" in name else 1} for name in PLAIN}
MODELS["own"] = {"import": "tests.support.models:Net"}
# 41 seeds make steps of 13, 13, 13 and 2: counts that do not divide, and a step with fewer seeds than shards.
SAMPLED = {"epochs": 25, "batch_size": 13, "num_neighbors": [3, 2], "lr": 0.01, "weight_decay": 1e-3}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stores")
    return {partitions: make_store(folder, untidy_graph(), partitions) for partitions in (1, 3)}


def assert_same(one, other):
    assert len(one.losses) >= 100
    np.testing.assert_allclose(one.losses, other.losses, atol=1e-4, rtol=0)
    for weights in other.weights:
        torch.testing.assert_close(weights, one.weights[0], atol=1e-4, rtol=0)
    np.testing.assert_allclose(one.scores, other.scores, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model", slow_but(MODELS, "sage", "own"))
def test_many_trainers_equal_one(ranks, stores, model):
    keys = {"model": MODELS[model], "training": {**SAMPLED, "shards": 3}}
    alone = ranks.train(stores[3], 1, **keys)
    assert np.mean(alone.losses[-20:]) < 0.95 * np.mean(alone.losses[:20])
    # Trainers that sample on the host and on their device share the second job.
    for held in (["nothing"] * 2, ["all", "features", "hot rows"]):
        assert_same(alone, ranks.train(stores[3], len(held), held=held, **keys))


@pytest.mark.parametrize("model", slow_but(MODELS, "gat", "gin"))
def test_partitioned_equals_unpartitioned(ranks, stores, model):
    keys = {"model": MODELS[model], "training": {**SAMPLED, "shards": 1}}
    whole = ranks.train(stores[1], **keys)
    assert_same(whole, ranks.train(stores[3], **keys))
    assert ranks.train(stores[3], held=["all"], **keys).losses == whole.losses


def test_labor_depends_on_neither_the_partitions_nor_the_trainers(ranks, stores):
    def train(store, shards, held):
        training = {**SAMPLED, "sampling": "labor", "shards": shards}
        return ranks.train(stores[store], len(held), held=held, model=MODELS["sage"], training=training)

    assert_same(train(1, 1, ["nothing"]), train(3, 1, ["all"]))
    assert_same(train(3, 2, ["nothing"]), train(3, 2, ["nothing", "all"]))


def test_the_stored_sum_depends_on_neither_the_partitions_nor_the_trainers(ranks, stores):
    def train(store, shards, held):
        training = {**SAMPLED, "num_neighbors": [3, -1], "shards": shards}
        return ranks.train(stores[store], len(held), held=held, model=MODELS["sage"], training=training)

    assert_same(train(1, 1, ["nothing"]), train(3, 1, ["hot rows"]))
    assert_same(train(3, 2, ["features"]), train(3, 2, ["edges", "nothing"]))


class KeyedDropout(torch.nn.Module):
    """Gives a plain PyG model the masks that raygnn draws, and changes nothing else."""

    def __init__(self, model, edge_index, nodes):
        super().__init__()
        self.p, self.key, self.depth, self.nodes = model.dropout.p, None, 0, torch.arange(nodes)
        source, target = edge_index
        place = torch.tensor([int((target[:edge] == target[edge]).sum()) + 1 for edge in range(len(target))])
        self.edges = torch.cat([((target << 28) + place)[source != target], self.nodes << 28])
        model.dropout = self
        for conv in model.convs:
            if isinstance(conv, pyg.GATConv | pyg.GATv2Conv):
                conv.dropout = 0.0
            if isinstance(conv, pyg.GATConv):
                conv.register_edge_update_forward_hook(lambda conv, _, alpha: self.masked(alpha, "edges", self.edges))

    def masked(self, values, what, ids):
        if not self.training:
            return values
        return values * dropout_mask(ids, values.shape[1], self.p, derive_key(self.key, what, self.depth))

    def forward(self, x):
        x = self.masked(x, "nodes", self.nodes)
        self.depth += 1
        return x


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize("model", slow_but(PLAIN, "sage", "gcn"))
def test_every_neighbour_equals_plain_pyg_on_the_whole_graph(ranks, tmp_path, model, sparse):
    graph = untidy_graph(sparse=sparse)
    store, layers = make_store(tmp_path, graph, 2), 2 if sparse else 3
    assert store.manifest.node_types[0].features.layout == ("sparse" if sparse else "dense")
    training = {"epochs": 100, "num_neighbors": [-1] * layers, "shards": 2, "lr": 0.003, "weight_decay": 1e-3}
    ours = ranks.train(store, 2, held=["all", "nothing"], model=MODELS[model], training=training)

    x, edge_index, y, train = (torch.as_tensor(graph[name]) for name in ("x", "edge_index", "y", "train_idx"))
    torch.manual_seed(0)
    plain = PLAIN[model](x.shape[1], 8, layers, 3, dropout=0.3, **({"heads": 2} if "gat" in model else {}))
    dropout = KeyedDropout(plain, edge_index, len(x))
    sampler = store.sampler(setup_for(store, training=training).schedule)
    optimizer, losses = torch.optim.Adam(plain.parameters(), 0.003, weight_decay=1e-3), []
    for epoch in range(100):
        dropout.key, dropout.depth = sampler.shard(Step("train", 0, epoch), 0).key, 0
        optimizer.zero_grad()
        loss = F.cross_entropy(plain(x, edge_index)[train], y[train])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    np.testing.assert_allclose(ours.losses, losses, atol=1e-4, rtol=1e-5)
    plain.load_state_dict(ours.weights[0])
    np.testing.assert_allclose(ours.scores, plain.eval()(x, edge_index).softmax(dim=1).detach(), atol=1e-5)


def test_a_users_module_object_predicts_as_on_the_whole_graph(ranks, stores):
    graph, module = untidy_graph(), Net(3)
    outcome = ranks.train(stores[3], 2, model=module, training={"epochs": 5, "num_neighbors": [-1, -1], "shards": 2})
    module.load_state_dict(outcome.weights[0])
    expected = module.eval()(torch.as_tensor(graph["x"]), torch.as_tensor(graph["edge_index"])).exp()
    np.testing.assert_allclose(outcome.scores, expected.detach(), atol=1e-5)
