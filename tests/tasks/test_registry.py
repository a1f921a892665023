"""A new task takes one class and one entry in the registry."""

import subprocess
import sys
from typing import get_args

import numpy as np
import pandas as pd
import pytest
import torch

import raygnn
from raygnn.graph.format.manifest import Targets
from raygnn.models.decoders import label_decoder
from raygnn.spec.job import JobSpec
from raygnn.spec.loading.loader import load_section
from raygnn.spec.task import LABEL_TYPES, TASKS, LabelType, Task, TaskDescription
from raygnn.tasks.base import BaseTask, constant_baseline
from raygnn.tasks.registry import task_for

RESOURCES = {"executor": "local", "device": "cpu"}
LEVELS = (0.1, 0.9)


class Interval(BaseTask):
    """Predicts two quantiles of a number."""

    baseline_name = "the training quantiles"
    lower_is_better = ("misses",)
    output_width = score_width = 2

    def metric_names(self, options):
        return ["misses"]

    def measure(self, inputs):
        (low, high), y = inputs["scores"].T, inputs["y"][:, 0]
        return {"misses": float(np.mean((y < low) | (y > high)))}

    def baseline(self, manifest, files, schedule, *, ranks):
        return constant_baseline(files, lambda y: np.quantile(y, LEVELS))

    def prediction_columns(self, scores, positive):
        return {"prediction": scores.mean(axis=1), "interval": scores}

    def build_decoder(self, config, width):
        return label_decoder(self.targets.edges, width, self.output_width)

    def loss(self, out, y, weight, name):
        level = out.new_tensor(LEVELS)
        return torch.maximum(level * (y - out), (level - 1) * (y - out)).sum()

    def scores(self, out):
        return out


@pytest.fixture(autouse=True)
def _register(monkeypatch):
    for name, on_edges in (("node_interval", False), ("edge_interval", True)):
        entry = TaskDescription({"number": f"{__name__}:Interval"}, on_edges=on_edges, keys=("transform",))
        monkeypatch.setitem(TASKS, name, entry)


def graph(noun):
    """The label is a row's feature, with noise. Edges form a ring."""
    x, noise = np.random.default_rng(0).standard_normal((2, 400))
    own = {"x": x, "label": x + 0.3 * noise}
    nodes, edges = (
        pd.DataFrame({"id": range(400)}),
        pd.DataFrame({"source": range(400), "target": np.roll(range(400), 1)}),
    )
    if noun == "node":
        return {"nodes": {"path": nodes.assign(**own), "features": "x"}, "edges": edges}
    edges = {"path": edges.assign(**own), "features": "x", "label": "label"}
    return {"nodes": {"path": nodes.assign(one=noise[::-1]), "features": "one"}, "edges": edges}


@pytest.mark.parametrize("noun", ["node", "edge"])
def test_a_registered_task_trains_and_predicts(tmp_path, capsys, noun):
    name = f"{noun}_interval"
    store = raygnn.partition(graph=graph(noun), task=f"{noun}_regression", output=tmp_path / "store")
    job = {"graph": {"store": str(store.path)}, "model": {"hidden": 8, "dropout": 0}, "resources": RESOURCES}
    run = raygnn.train(
        **job, task={"name": name, "metric": "loss"}, training={"epochs": 40, "lr": 0.03}, output=tmp_path / "run"
    )

    assert run.result["task"] == name and list(run.metrics["test"]) == ["loss", "misses"]
    assert run.metrics["test"]["misses"] == pytest.approx(0.2, abs=0.15)
    assert run.baselines["test"]["misses"] == pytest.approx(0.2, abs=0.15)
    assert f"80 test {noun}s. The baseline is the training quantiles." in capsys.readouterr().out
    intervals = np.stack(run.predictions.to_pandas().interval)
    assert 0.4 < np.diff(intervals).mean() < 1.2  # The noise spans 0.77, and the labels 2.7.

    again = raygnn.predict(run, output=tmp_path / "again", resources=RESOURCES)
    np.testing.assert_allclose(np.stack(again.to_pandas().interval), intervals, atol=1e-5)
    assert sum(each.numel() for each in run.decoder.state_dict().values()) == {"node": 0, "edge": 226}[noun]
    with pytest.raises(raygnn.InputError, match=f"init_from.*{name}"):
        raygnn.train(**job, task=f"{noun}_regression", training={"init_from": run.path}, output=tmp_path / "warm")
    with pytest.raises(raygnn.InputError, match=f"was written for {noun}_regression, not {noun}_classification"):
        raygnn.train(**job, task=f"{noun}_classification", output=tmp_path / "other")


def test_the_spec_follows_the_registry():
    assert JobSpec.model_json_schema()["$defs"]["Task"]["properties"]["name"]["enum"] == list(TASKS)
    assert load_section(Task, {"name": "edge_interval", "transform": "log"}, "task").on_edges
    for given, message in [
        ({"name": "node_intervall"}, "is not known.*node_interval"),
        ({"name": "node_interval", "balance": True}, "is for node_classification and edge_classification"),
        ({"transform": "log"}, "is for node_regression and edge_regression and node_interval"),
    ]:
        with pytest.raises(raygnn.InputError, match=message):
            load_section(Task, given, "task")


def test_a_task_refuses_labels_that_it_does_not_take():
    assert set(LABEL_TYPES) == set(get_args(LabelType))
    with pytest.raises(raygnn.InputError, match=r"does not take several labels for each row.*node_classification"):
        task_for("node_interval", Targets(0, ["a", "b"], {}, "multilabel"))


def test_every_task_loads_without_torch():
    """The import linter cannot follow the registry's strings."""
    code = """
import sys
import raygnn.tasks.baselines.popularity
from raygnn.graph.format.manifest import Targets
from raygnn.spec.task import TASKS
from raygnn.tasks.registry import task_for
for name, each in TASKS.items():
    for kind in each.implementations:
        task_for(name, Targets(0, [], {}, kind))
assert not {"torch", "sklearn"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
