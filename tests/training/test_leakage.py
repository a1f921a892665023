"""What must not reach a model: held-out links, and the future."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from raygnn.graph.build.targets import links
from raygnn.training.optimizer_settings import OptimizerSettings
from tests.support.graphs import make_store


def random_links(folder):
    """Each edge is listed in both directions, and a tenth of them twice."""
    random = np.random.default_rng(0)
    edges = random.integers(1500, size=(2, 3000))
    arrays = {"edge_index": np.hstack([edges, edges[::-1], edges[:, :300], edges[::-1, :300]])}
    arrays["x"] = random.standard_normal((1500, 32)).astype(np.float32)
    return make_store(folder, arrays, 2, task="link_prediction", split={"val": 0.05, "test": 0.3})


def test_links_of_a_random_graph_stay_at_chance(ranks, tmp_path, monkeypatch):
    model = {"name": "gcn", "hidden": 32, "dropout": 0, "embeddings": {"node": 8}}
    keys = {
        "task": {"name": "link_prediction", "ranking": False},
        "model": model,
        "training": {"epochs": 5, "shards": 2, "batch_size": 512},
    }
    assert ranks.train(random_links(tmp_path), 2, **keys).metrics["test"]["roc_auc"] == pytest.approx(0.5, abs=0.04)
    monkeypatch.setattr(links, "without_held_out", lambda steps, rows, *_, **__: rows.edges)
    assert ranks.train(random_links(tmp_path), 2, **keys).metrics["test"]["roc_auc"] > 0.7, "a leak would show"


def events(count, start, users, seed):
    random = np.random.default_rng(seed)
    columns = {"source": random.integers(users, size=count), "target": random.integers(users, size=count)}
    return pd.DataFrame(columns | {"time": random.integers(start, start + 100, count), "amount": random.random(count)})


@pytest.mark.parametrize(
    ("task", "model", "sampling"),
    [
        ("edge_regression", "gat", "uniform"),
        ("link_prediction", "gcn", "recent"),
        ("node_regression", "sage", "weighted"),
        ("edge_regression", "sage", "labor"),
    ],
)
def test_later_edges_change_no_score_at_an_earlier_time(ranks, tmp_path, task, model, sampling):
    """The later edges bring new nodes, and stand between the earlier ones in the file."""
    early, late = events(500, 0, 30, seed=0), events(300, 100, 40, seed=1)
    pd.DataFrame({"id": range(40), "size": np.random.default_rng(2).random(40)}).to_csv(
        tmp_path / "nodes.csv", index=False
    )
    weight = {"weight": "amount"} if sampling == "weighted" else {}
    edges = {"path": tmp_path / "edges.csv", "time": "time", "label": "amount", "features": "amount"} | weight
    labels = {"labels": {"path": tmp_path / "edges.csv", "id": "source", "time": "time", "label": "amount"}}
    graph = {"nodes": {"path": tmp_path / "nodes.csv", "features": "size"}, "edges": edges, "undirected": True}
    graph["withhold"] = False  # A node's label is that of an edge of its own moment.
    training = {"epochs": 2, "batch_size": 64, "num_neighbors": [3, 2], "sampling": sampling, "shards": 1}
    keys, scores = {"task": task, "model": {"name": model, "hidden": 8}, "training": training}, []
    for table in (early, pd.concat([early, late]).sort_index(kind="stable")):
        table.to_csv(tmp_path / "edges.csv", index=False)
        given = {"name": task} | (labels if task == "node_regression" else {})
        store = make_store(tmp_path, None, 2, task=given, split={"val_from": 60, "test_from": 80}, **graph)
        outcome = ranks.train(store, change=lambda setup: replace(setup, optimization=OptimizerSettings(0.0)), **keys)
        by_row = {
            row: at
            for split in ("train", "val", "test")
            for row, at in zip(store.seeds(split, "row"), store.seeds(split, "time"), strict=True)
        }
        scores.append(outcome.scores[[row for row in sorted(by_row) if by_row[row] < 100]])
    assert len(np.unique(scores[0])) > 100
    np.testing.assert_allclose(*scores, atol=1e-6)
