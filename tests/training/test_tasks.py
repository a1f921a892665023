"""Each task's training and metrics, against plain PyG and torch on the whole graph."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from raygnn.models.building import build_module, build_network
from raygnn.models.weights import split_weights
from raygnn.tasks.base import DecoderConfig
from raygnn.tasks.heads import load_decoder
from raygnn.tasks.registry import task_for
from tests.support.graphs import make_store, untidy_graph
from tests.support.marks import slow_but
from tests.support.passes import train_whole
from tests.support.ranks import setup_for
from tests.support.shops import BUYS, shop, stored_graph

MODEL = {"name": "sage", "hidden": 8, "dropout": 0}
WHOLE = {"epochs": 20, "num_neighbors": [-1, -1], "shards": 2, "lr": 0.01}
GRAPH = untidy_graph()
X, TRAIN = GRAPH["x"], GRAPH["train_idx"]
SEVERAL = np.where(np.arange(270).reshape(90, 3) % 7, X[:, :3] > 0.3, -1)
NUMBERS = np.exp(X[:, :2] + 5)
MEAN, SCALE = torch.tensor(np.log(NUMBERS[TRAIN]).mean(axis=0)), torch.tensor(np.log(NUMBERS[TRAIN]).std(axis=0))


def masked(out, y):
    return (
        F.binary_cross_entropy_with_logits(out, y.float(), pos_weight=torch.tensor([1, 3, 1]), reduction="none")
        * (y >= 0)
    ).mean()


CASES = {
    "weights": (
        GRAPH["y"],
        {"class_weights": {2: 5}},
        lambda out, y: F.cross_entropy(out, y, torch.tensor([1.0, 1, 5])),
    ),
    "several labels": (SEVERAL, {"class_weights": {1: 3}}, masked),
    "regression": (
        NUMBERS,
        {"name": "node_regression", "transform": "log"},
        lambda out, y: F.mse_loss(out, (y.log() - MEAN) / SCALE),
    ),
    "own loss": (
        NUMBERS,
        {"name": "node_regression", "transform": "log", "loss": "torch.nn.functional:l1_loss"},
        lambda out, y: F.l1_loss(out * SCALE + MEAN, y.log()),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_tasks_on_nodes_train_as_plain_torch_does_sampled_or_whole(ranks, tmp_path, case):
    y, task, loss_of = CASES[case]
    store, keys = make_store(tmp_path, GRAPH | {"y": y}, 2, task=task), {"task": task, "model": MODEL}
    setup, losses = setup_for(store, **keys), []
    plain = build_network(setup.model_config, setup.dims, 0).module
    optimizer = torch.optim.Adam(plain.parameters(), 0.01)
    for _ in range(20):
        optimizer.zero_grad()
        loss = loss_of(plain(torch.tensor(X), torch.tensor(GRAPH["edge_index"]))[TRAIN], torch.tensor(y[TRAIN]))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    sampled, whole = ranks.train(store, 2, training=WHOLE, **keys), train_whole(ranks, store, 2, training=WHOLE, **keys)
    np.testing.assert_allclose([sampled.losses, whole.losses], [losses, losses], atol=1e-4)
    np.testing.assert_allclose(sampled.scores, whole.scores, atol=1e-3)


@pytest.mark.parametrize("layerwise", slow_but([False, True], True))
@pytest.mark.parametrize("name", ["edge_classification", "edge_regression"])
def test_tasks_on_edges_learn_from_the_edges_own_features(ranks, tmp_path, name, layerwise):
    data = shop(columns=True)
    store = make_store(tmp_path, None, 3, data=data, task=name, undirected=True, withhold=False)
    keys = {"task": name, "model": MODEL | {"embeddings": 0}, "training": WHOLE | {"epochs": 60}}
    ours = ranks.train(store, 2, layerwise=layerwise, **keys)
    assert ours.losses[-1] < 0.2 * ours.losses[0]

    plain, (weights, rest) = (
        build_module(setup_for(store, **keys).model_config),
        split_weights(ours.weights[0]),
    )
    plain.load_state_dict(weights)
    h, (user, item) = plain(*stored_graph(store, {0: np.ones((24, 1), np.float32)})), data[BUYS].edge_index
    out = load_decoder(task_for(name, store.manifest.targets), DecoderConfig(), rest)(
        h["user"][user], h["item"][item], data[BUYS].edge_attr
    ).detach()
    np.testing.assert_allclose(ours.scores, out if name == "edge_regression" else out.softmax(dim=1), atol=1e-4)


@pytest.mark.parametrize("name", ["sage", "gcn"])
def test_a_graph_that_is_only_an_edge_list_trains(ranks, tmp_path, name):
    random = np.random.default_rng(0)
    source = random.integers(120, size=900)
    rows = zip(source, source // 20 * 20 + random.integers(20, size=900), strict=True)
    (tmp_path / "links.csv").write_text("source,target\n" + "".join(f"n{a},n{b}\n" for a, b in rows))
    store = make_store(tmp_path, None, 2, task="link_prediction", edges=tmp_path / "links.csv", undirected=True)
    training = {"epochs": 8, "batch_size": 128, "eval_num_neighbors": [-1, -1], "shards": 2, "lr": 0.01}
    keys = {"task": "link_prediction", "model": {"name": name, "hidden": 16, "dropout": 0}, "training": training}
    sampled, layerwise = (ranks.train(store, 2, layerwise=each, **keys) for each in (False, True))
    assert sampled.metrics["test"]["roc_auc"] > 0.85
    np.testing.assert_allclose(layerwise.scores, sampled.scores, atol=1e-4)
    assert layerwise.metrics["test"] == pytest.approx(sampled.metrics["test"], abs=1e-3)
