"""Objects from a notebook that go to a cluster with a job, through a stand-in for Ray's dashboard."""

import shlex
import threading

import pandas as pd
import pytest
import torch
from torch_geometric.data import Data

import raygnn
from raygnn.jobs.background import objects, upload
from raygnn.jobs.background.objects import read_job_with_objects
from raygnn.spec.loading.loader import parse_overrides
from tests.support.graphs import untidy_graph

CELL = """
import torch
from torch_geometric.nn import MessagePassing

SLOPE = 0.3

class Conv(MessagePassing):
    def __init__(self, inputs, outputs):
        super().__init__(aggr="mean")
        self.linear = torch.nn.Linear(inputs, outputs)

    def forward(self, x, edge_index):
        return self.linear(x + self.propagate(edge_index, x=x))

    def message(self, x_j):
        return SLOPE * x_j
"""
LOCAL = {"resources": {"executor": "local"}, "training": {"epochs": 2}}


@pytest.fixture
def data():
    graph = untidy_graph()
    return Data(**{name: torch.as_tensor(graph[name]) for name in ("x", "edge_index", "y")})


@pytest.fixture
def model():
    exec(CELL, cell := {"__name__": "__main__"})
    return cell["Conv"](6, 3)


def received(dashboard, tmp_path):
    """Return the job as the cluster's head would load it."""
    dashboard.package.extractall(folder := tmp_path / "received")
    _, _, file, *overrides = shlex.split(dashboard.request["entrypoint"])
    return read_job_with_objects(folder / file, parse_overrides(overrides), folder / objects.FILE)


@pytest.mark.slow
def test_a_cells_model_and_dataframes_train_there_and_predict_here(dashboard, data, model, tmp_path):
    nodes = pd.DataFrame(data.x.numpy(), columns=list("abcdef")).assign(label=data.y.abs().numpy()).rename_axis("id")
    edges = pd.DataFrame(data.edge_index.T.numpy(), columns=["source", "target"])
    job = {"graph": {"nodes": {"path": nodes, "features": list("abcdef")}}, **LOCAL}
    callbacks = [lambda event: event["event"] == "epoch" and print("The callback saw epoch", event["epoch"])]
    running = raygnn.start(job, graph={"edges": edges}, model=model, callbacks=callbacks, cluster=dashboard.url)
    dashboard.run_as_ray_would()
    dashboard.unshare()
    run = running.wait()
    assert "The callback saw epoch 2" in running.log
    assert type(run.model) is type(model) and not torch.equal(run.model.linear.weight, model.linear.weight)
    assert raygnn.predict(run, output=tmp_path / "scores").to_arrow().equals(run.predictions.to_arrow())
    same = raygnn.train(job, graph={"edges": edges}, model=model, output=tmp_path / "same")
    assert same.metrics == run.metrics and same.result["identity"] == run.result["identity"]


def test_a_view_is_sent_without_the_tensor_that_it_is_a_view_of(dashboard, data, tmp_path, monkeypatch):
    monkeypatch.setattr(upload, "MOST_BYTES", 50_000)
    data.x = x = torch.randn(10_000, 6)[:90]
    raygnn.start(data, cluster=dashboard.url, seed=3)
    job = received(dashboard, tmp_path)
    assert job.spec.seed == 3 and torch.equal(job.data.x, x) and data.x is x


def test_the_tables_of_a_job_spec_are_sent(dashboard, tmp_path):
    spec = raygnn.JobSpec(graph={"edges": pd.DataFrame({"source": [1], "target": [2]})}, task="link_prediction")
    raygnn.start(spec, cluster=dashboard.url)
    assert received(dashboard, tmp_path).spec.graph.edges.path.table.to_pydict() == {"source": [1], "target": [2]}


@pytest.mark.parametrize("large", ["data", "table", "model"])
def test_objects_past_the_limit_are_refused_before_anything_is_sent(dashboard, data, monkeypatch, large):
    monkeypatch.setattr(upload, "MOST_BYTES", 5000)
    job = {"data": data, "table": {"graph": {"edges": pd.DataFrame({"source": range(1000)})}}}.get(large)
    keys = {"model": torch.nn.Linear(100, 100)} if large == "model" else {}
    with pytest.raises(raygnn.InputError, match=r"take more than the 4\.\dKB .* raygnn\.partition"):
        raygnn.start(job, cluster=dashboard.url, **keys)
    assert dashboard.sent is None


def test_what_cannot_be_sent_or_loaded_is_explained(dashboard, model, tmp_path, monkeypatch):
    with pytest.raises(raygnn.InputError, match=r"model\.args: a Conv cannot be sent"):
        raygnn.start({}, cluster=dashboard.url, overrides={"model.args": {"inner": model}})
    raygnn.start(graph={"synthetic": {}}, cluster=dashboard.url, model=model)
    monkeypatch.setattr(objects, "python_version", lambda: "3.99")
    with pytest.raises(raygnn.InputError, match=r"cannot run on the cluster's 3\.99"):
        received(dashboard, tmp_path)
    model.lock = threading.Lock()
    with pytest.raises(raygnn.InputError, match="Remove open files, locks"):
        raygnn.start({}, cluster=dashboard.url, model=model)
