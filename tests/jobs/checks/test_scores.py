"""What a job's scores mean, and how it says so."""

import html
import json

import numpy as np
import pandas as pd
import pytest

import raygnn
from tests.support.places import bucket, s3_server  # noqa: F401
from tests.tasks.test_metrics import sklearn_areas

RESOURCES = {"executor": "local", "device": "cpu"}
X = np.random.default_rng(0).standard_normal(300)
NODES = pd.DataFrame({"id": range(300), "x": X, "label": np.where(X + np.sin(np.arange(300)) > 1.8, "fraud", "ok")})
NODES["fold"] = ["train", "val", "test"] * 100
EDGES = pd.DataFrame({"source": range(299), "target": range(1, 300)})
FLIPPED = NODES.assign(label=NODES.label.map({"fraud": "ok", "ok": "fraud"}))


def undefined(y, scores):
    return np.nan


def graph(nodes=NODES):
    return {"nodes": {"path": nodes, "features": "x"}, "edges": EDGES, "split": "fold"}


def train(output, nodes=NODES, **keys):
    given = {"graph": graph(nodes), "model": {"hidden": 8}, "training": {"epochs": 1}, "resources": RESOURCES}
    return raygnn.train(output=output, **given | keys)


def is_of(predictions, name):
    table = predictions.to_pandas()
    scores = np.stack(table.scores)[:, predictions.classes.index(name)]
    return predictions.positive == name and np.array_equal(table.score, scores)


def test_scores_are_of_the_rare_class_and_stand_beside_the_baseline(tmp_path, capsys):
    run, test = train(tmp_path / "run", training={"epochs": 20, "lr": 0.05}), NODES.fold == "test"
    is_fraud, score = (NODES.label[test] == "fraud").to_numpy(), run.predictions.to_pandas().score[test].to_numpy()
    precision = sklearn_areas(is_fraud, score)[1]
    assert is_of(run.predictions, "fraud") and run.metrics["test"]["average_precision"] == pytest.approx(precision)
    assert run.baselines["test"]["average_precision"] == pytest.approx(is_fraud.mean()) and precision > 0.3
    assert run.result["positive"] == json.loads((run.path / "model/model.json").read_text())["positive"] == "fraud"

    log, words = (
        capsys.readouterr().out,
        f"average_precision of 'fraud' {precision:.4f} (baseline {is_fraud.mean():.4f})",
    )
    for text in (log, repr(run), run._repr_html_(), str(raygnn.report(run)), str(raygnn.report(run, run))):
        assert words in html.unescape(text)
    assert "(sampled)" in log and "Scored with all neighbours on 100 val nodes and 100 test nodes." in log
    assert is_of(raygnn.predict(run, output=tmp_path / "new", graph=graph(FLIPPED), resources=RESOURCES), "fraud")


def test_a_given_positive_class_stays_with_the_model(tmp_path):
    run = train(tmp_path / "run", task={"positive": "ok"})
    assert is_of(run.predictions, "ok") and run.baselines["test"]["average_precision"] > 0.8
    assert is_of(raygnn.predict(run, output=tmp_path / "again", resources=RESOURCES), "ok")
    assert is_of(train(tmp_path / "warm", training={"epochs": 1, "init_from": run.path}).predictions, "ok")


def test_a_run_of_the_first_release_goes_on_with_its_second_class_and_its_accuracy(tmp_path):
    store = str(raygnn.partition(graph=graph(), output=tmp_path / "store").path)
    model = {"hidden": 8, "edge_weight": False, "trim": False}
    keys = {"graph": {"store": store}, "model": model, "task": {"inference": "layerwise"}}
    as_released = {"shard_by": "partition", "hub_degree": -1, "stored_sum": False}
    run = train(tmp_path / "run", training={"epochs": 1, **as_released}, **keys)
    (run.path / "result.json").write_text(json.dumps(run.result | {"defaults": 1}))
    run = train(run.path, training={"epochs": 2}, **keys)
    assert is_of(run.predictions, "ok") and next(iter(run.result["epochs"][1]["val"])) == "accuracy"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"task": {"positive": "fruad"}}, "task.positive: there is no class 'fruad'. Choose from: fraud, ok"),
        (
            {"task": {"metric": "roc_auc"}, "nodes": NODES.assign(label=NODES.label.mask(NODES.fold == "val", "ok"))},
            "task.metric: roc_auc cannot pick the best epoch, since a label has only one value in the val split's 100",
        ),
        (
            {"task": {"name": "link_prediction", "metric": "recall@299", "k": 299}, "graph": {"edges": EDGES}},
            "task.metric: recall@299 cannot pick the best epoch. It is 1 for any model",
        ),
    ],
)
def test_what_cannot_be_scored_is_refused_before_training(tmp_path, keys, message):
    with pytest.raises(raygnn.InputError, match=message):
        train(tmp_path / "run", **keys)
    assert not (tmp_path / "run/result.json").exists()


def test_the_scale_a_small_split_and_a_missing_metric_are_named(tmp_path, capsys):
    nodes = NODES.assign(label=np.exp(X), fold=["train"] * 299 + ["test"])
    task = {"name": "node_regression", "transform": "log", "metric": ["rmse", f"{__name__}:undefined"]}
    run, log = train(tmp_path / "run", nodes, task=task), capsys.readouterr()
    for words in (
        f"test rmse of log(label) {run.metrics['test']['rmse']:.4f} (baseline {abs(X[-1] - X[:-1].mean()):.4f})",
        "There is no validation split, so the last epoch's model is kept.",
        "There is no test r2, since a label has only one value",
        f"There is no test {__name__}:undefined, since it did not return a finite number.",
        "on 1 test node. The baseline is the mean.",
    ):
        assert words in log.out


@pytest.mark.slow
def test_popularity_is_the_same_from_a_bucket_with_other_partitions_and_trainers(tmp_path, bucket):  # noqa: F811
    random, task = np.random.default_rng(0), "link_prediction"
    edges = pd.DataFrame({"source": random.integers(60, size=400), "target": random.geometric(0.1, 400)})
    raygnn.partition(graph={"edges": edges, "partitions": 3}, task=task, output=bucket.location)
    one = train(tmp_path / "one", graph={"edges": edges}, task=task)
    two = train(tmp_path / "two", graph={"store": bucket.location}, task=task, resources=RESOURCES | {"trainers": 2})
    assert one.baselines == two.baselines and one.baselines["test"].keys() == one.metrics["test"].keys() - {"loss"}
