"""The model of the features alone, against scikit-learn and torch."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from scipy import sparse
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression

from raygnn.jobs.checks import baselines
from raygnn.storage import npy
from raygnn.tasks.baselines import features, mlp
from raygnn.tasks.baselines.feature_rows import SeedFeatures
from raygnn.tasks.baselines.labels import Numbers, OneClass, SeveralLabels
from tests.support.baselines import baselines_of, computed
from tests.support.graphs import make_store, untidy_graph
from tests.support.memory import peak_of, resident

ROWS = {"train": slice(0, 900), "val": slice(900, 1200), "test": slice(1200, None)}
TRAIN, TEST = ROWS["train"], ROWS["test"]
X = np.random.default_rng(0).standard_normal((2000, 6))


def store_of(folder, x, y, partitions=1, task=None, **keys):
    nodes = np.arange(len(y))
    arrays = {"x": x.astype(np.float32), "y": y, "edge_index": np.stack([nodes, np.roll(nodes, 1)])}
    arrays |= {f"{split}_idx": nodes[rows] for split, rows in ROWS.items()}
    return make_store(folder, arrays, partitions, task=task, partitioner="hash", **keys)


def scores_of(store, task=None):
    """Return the test rows' labels and scores, as a user's metric gets them."""
    seen = []
    baselines_of(store, (task or {}) | {"metric": ["my:spy"]}, {"my:spy": lambda *given: seen.append(given) or 0})
    return seen[-1]


@pytest.mark.parametrize("kind", ["class", "labels", "numbers"])
def test_losses_and_gradients_are_torchs(kind):
    random, mean, weights = np.random.default_rng(0), np.array([0.2, 0.3, 0.5]), np.float32([1, 2, 0.5])
    x, weight, model, gradient = (
        X[:20].astype(np.float32),
        random.random(20, np.float32),
        mlp.Mlp(6, 4, 3),
        mlp.Mlp(6, 4, 3),
    )
    model.flat[:] = random.standard_normal(len(model.flat))
    first, bias, second = (torch.tensor(each, requires_grad=True) for each in (model.first, model.bias, model.second))
    z = torch.tensor(x) @ first + bias
    out = z[:, 4:] + z[:, :4].relu() @ second
    if kind == "class":
        labels, y = OneClass(mean, weights), random.integers(3, size=20)
        loss = F.cross_entropy(out, torch.tensor(y), torch.tensor(weights), reduction="none")
    elif kind == "labels":
        labels, y = SeveralLabels(mean, weights), random.integers(-1, 2, (20, 3))
        each = F.binary_cross_entropy_with_logits(
            out, torch.tensor(y == 1).float(), reduction="none", pos_weight=torch.tensor(weights)
        )
        loss = (each * torch.tensor(y >= 0)).sum(dim=1)
    else:
        labels, y = Numbers(mean, weights), random.random((20, 3))
        loss = (out - torch.tensor((y - mean) / weights)).square().sum(dim=1) / 2
    (loss * torch.tensor(weight)).mean().backward()
    model.differentiate(mlp.Examples(sparse.csr_array(x), y, weight), labels, gradient)
    np.testing.assert_allclose(labels.loss(model(x), y), loss.detach(), rtol=1e-4, atol=1e-5)
    for own, expected in zip((gradient.first, gradient.bias, gradient.second), (first, bias, second), strict=True):
        np.testing.assert_allclose(own, expected.grad, rtol=1e-4, atol=1e-5)


def test_on_words_it_is_as_good_as_logistic_regression(tmp_path):
    random = np.random.default_rng(0)
    y = random.integers(4, size=2000)
    x = random.random((2000, 300)) < 0.06 * random.random((4, 300))[y]
    store = store_of(tmp_path, x, y)
    peer = max(LogisticRegression(C=c).fit(x[TRAIN], y[TRAIN]).score(x[TEST], y[TEST]) for c in (0.1, 1))
    assert store.manifest.node_types[0].features.layout == "sparse"
    assert baselines_of(store)["features"]["test"]["accuracy"] == pytest.approx(peer, abs=0.02)


def test_on_unscaled_columns_that_interact_it_is_as_good_as_boosted_trees(tmp_path):
    x, y, task = X * [1e4, 1e-3, 1, 1, 1, 0] + 50, 1000 + X[:, 0] * X[:, 1] + abs(X[:, 2]), {"name": "node_regression"}
    peer = HistGradientBoostingRegressor(max_iter=50).fit(x[TRAIN], y[TRAIN]).score(x[TEST], y[TEST])
    assert baselines_of(store_of(tmp_path, x, y, task=task), task)["features"]["test"]["r2"] > peer > 0.5


def test_several_labels_are_learned_where_they_are_known(tmp_path):
    y = np.where(X[:, 3:5] > 1, -1, X[:, :2] > [0, 0.5])
    assert baselines_of(store_of(tmp_path, X, y))["features"]["test"]["micro_f1"] > 0.95


def test_test_rows_and_partitions_change_no_score(tmp_path, monkeypatch):
    monkeypatch.setitem(features._MOST_ROWS, "train", 200)
    y, x = (X[:, 0] + X[:, 1] ** 2 > 1).astype(int), X.copy()
    expected = scores_of(store_of(tmp_path, x, y))[1]
    x[-100:], y[TEST] = 1000, 1 - y[TEST]
    np.testing.assert_array_equal(scores_of(store_of(tmp_path, x, y, 3))[1][:-100], expected[:-100])


@pytest.mark.parametrize("task", [{}, {"balance": True}, {"class_weights": "balanced"}], ids=str)
def test_a_sample_keeps_a_rare_class_and_weighs_it_as_the_job_does(tmp_path, monkeypatch, task):
    monkeypatch.setitem(features._MOST_ROWS, "train", 200)
    y = (X[:, 0] + np.random.default_rng(1).logistic(size=2000) > 3).astype(int)
    peer = LogisticRegression(class_weight="balanced" if task else None).fit(X[TRAIN], y[TRAIN])
    scores, expected = scores_of(store_of(tmp_path, X, y), task)[1], peer.predict_proba(X[TEST])[:, 1]
    assert scores.mean() == pytest.approx(expected.mean(), rel=0.25) and np.corrcoef(scores, expected)[0, 1] > 0.85


@pytest.mark.parametrize("layout", ["fp32", "fp16", "bf16", "sparse"])
def test_rows_are_read_as_trainers_read_them(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(npy, "WINDOW_BYTES", 64)
    dtype = {} if layout == "sparse" else {"feature_dtype": layout}
    store, rows = make_store(tmp_path, untidy_graph(sparse=layout == "sparse"), 3, **dtype), np.array([7, 0, 30, 7, 9])
    found = sparse.csr_array(SeedFeatures(store.manifest, store.files).read("train", rows)).toarray()
    np.testing.assert_array_equal(found, sparse.csr_array(store.x()).toarray()[store.seeds("train", "node")[rows]])


def test_an_edge_has_both_ends_its_relation_and_its_own_features_but_no_withheld_ones(tmp_path):
    random, task = np.random.default_rng(0), {"name": "edge_regression"}
    source, target, kind = random.integers(300, size=(3, 2000))
    y = X[source, 0] - X[target, 0] + X[:, 1] + 2 * (kind % 2) + X[:, 2]  # Only the last term cannot be known.
    table = pd.DataFrame({"source": source, "target": target, "kind": kind % 2, "own": X[:, 1], "y": y})
    table["twice"] = 2 * y
    edges = {"path": table, "relation": "kind", "features": ["own", "twice"], "label": "y"}
    nodes = {"path": pd.DataFrame({"id": range(300), "x": X[:300, 0]}), "features": "x"}
    found = baselines_of(make_store(tmp_path, None, 2, nodes=nodes, edges=edges, task=task, undirected=False), task)
    assert found["features"]["test"]["rmse"] == pytest.approx(X[:, 2].std(), rel=0.1)


def test_it_takes_features_but_neither_useful_ones_nor_a_validation_split(tmp_path):
    graph = {name: each for name, each in untidy_graph().items() if name != "val_idx"}
    assert "features" not in baselines_of(make_store(tmp_path, {n: each for n, each in graph.items() if n != "x"}))
    for x in (np.ones((90, 2), np.float32), np.zeros((90, 2), np.float32), np.zeros((90, 80), np.float32)):
        found = baselines_of(make_store(tmp_path, graph | {"x": x}))
        assert found["features"]["val"] == {} and found["features"]["test"].keys() == found["test"].keys()


def test_memory_does_not_follow_the_graph(tmp_path, monkeypatch):
    x = np.random.default_rng(0).standard_normal((40_000, 64), np.float32)
    store = make_store(tmp_path, {"x": x, "y": (x[:, 0] > 0) * 1, "edge_index": np.arange(200).reshape(2, 100)})
    for name, value in {"_MOST_ROWS": {"train": 500, "val": 200}, "_VALUES_AT_ONCE": 2**15, "MOST_SCORED": 999}.items():
        monkeypatch.setattr(features, name, value)
    monkeypatch.setattr(baselines, "MOST_SCORED", 999)
    found = computed(store)
    assert found.metrics["features"]["test"]["accuracy"] > 0.9 and "999 rows" in found.notes[0]
    assert peak_of(lambda: computed(store)) < x.nbytes / 5 and not resident(store.path)
