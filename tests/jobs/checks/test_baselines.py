"""What a run records and says about its stronger baselines."""

import html
import json

import numpy as np
import pandas as pd
import pytest

import raygnn
from raygnn.jobs.checks import baselines
from raygnn.runs.scores import defeat_lines
from tests.jobs.checks.test_scores import EDGES, NODES, RESOURCES, X, graph, train
from tests.support.baselines import computed
from tests.support.graphs import make_store
from tests.support.places import bucket, s3_server  # noqa: F401


def test_a_gnn_that_loses_is_told_so_in_the_log_and_the_report(tmp_path, capsys):
    labels = pd.DataFrame(
        {"id": np.tile(NODES.id, 5), "at": np.arange(5).repeat(300), "y": np.tile(X + NODES.id % 2, 5)}
    )
    task = {"name": "node_regression", "labels": {"path": labels, "label": "y", "time": "at"}}
    given = {"nodes": {"path": NODES[["id", "x"]], "features": "x"}, "edges": EDGES, "static": True}
    run = train(tmp_path / "run", graph=given, task=task, training={"epochs": 1, "lr": 1e-9})
    own, found = run.metrics, run.baselines
    assert found == json.loads((run.path / "result.json").read_text())["baselines"]
    assert found["repeat"]["test"]["rmse"] == 0 and found["features"]["test"]["rmse"] == pytest.approx(0.5, abs=0.05)
    val, test = (f"{each} rmse {found['features'][each]['rmse']:.4f}" for each in own)
    page = html.unescape((run.path / "report.html").read_text())
    for text in (capsys.readouterr().out, page, str(raygnn.report(run))):
        assert f"A model of the features alone has {val}, {test}." in text
        assert f"The GNN loses to repeating the past on val rmse ({own['val']['rmse']:.4f} against 0.0000) and" in text
    assert '<p class="defeat">The GNN loses to a model of the features alone' in page
    assert "<th>test features baseline</th>" in page and "<th>val repeat baseline</th>" in page


@pytest.mark.parametrize(
    ("task", "own", "other", "words"),
    [
        ("node_classification", {"accuracy": 0.8, "macro_f1": 0.1}, {"accuracy": 0.7, "macro_f1": 0.9}, None),
        ("node_classification", {"accuracy": 0.7}, {"accuracy": 0.70001}, "only ties with the commonest class"),
        ("node_classification", {"loss": 0.1, "my:own": 0, "accuracy": 0.6}, {"my:own": 1, "accuracy": 0.5}, None),
        ("node_regression", {"rmse": 0.9}, {"rmse": 1.0}, None),
        ("node_regression", {"my:error": 2.0, "rmse": 0.9}, {"my:error": 1.0, "rmse": 1.0}, "on test my:error (2"),
        ("link_prediction", {"roc_auc": 0.9, "mrr": 0.1}, {"roc_auc": 0.6, "mrr": 0.2}, "to popularity on test mrr"),
    ],
)
def test_the_main_metric_decides_in_its_own_direction(task, own, other, words):
    result = {"task": task, "metrics": {"val": {}, "test": own}, "baselines": {"val": {}, "test": other}}
    first = next(iter(own))
    lines = defeat_lines(result | {"metric": first, "minimize": first in ("loss", "rmse", "my:error")})
    assert [words in line for line in lines] == [True] if words else not lines


def test_a_history_that_is_too_long_is_left_out_with_a_note(tmp_path, monkeypatch):
    monkeypatch.setattr(baselines, "_MOST_LINKS", 100)
    edges, task = {"path": (EDGES % 40).assign(at=range(299)), "time": "at"}, {"name": "link_prediction"}
    found = computed(make_store(tmp_path, edges=edges, task=task), task)
    assert "repeat" not in found.metrics and "no baseline that repeats the past" in found.notes[0]


@pytest.mark.slow
def test_features_in_a_bucket_give_the_same_unless_they_are_too_large(tmp_path, bucket, capsys, monkeypatch):  # noqa: F811
    raygnn.partition(graph=graph() | {"partitions": 3}, output=bucket.location)
    far = {"graph": {"store": bucket.location}, "resources": RESOURCES | {"trainers": 2}}
    found = train(tmp_path / "far", **far).baselines
    assert "features" in found and found == train(tmp_path / "near").baselines
    monkeypatch.setattr(baselines, "_MOST_DOWNLOADED", 100)
    assert "features" not in train(tmp_path / "large", **far).baselines
    assert "There is no baseline of the features alone" in capsys.readouterr().out
