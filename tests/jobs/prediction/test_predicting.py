"""Whole-graph training, and prediction from a finished run."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import raygnn
from raygnn.jobs.saved.predictions import Predictions
from raygnn.storage.locations import open_folder
from tests.support import forks
from tests.support.bucket_servers import serving_s3
from tests.support.clusters import BIN, events
from tests.support.graphs import StoreContents, save_arrays, untidy_graph
from tests.support.passes import train_whole


def scores_by_pyg(run, graph):
    return run.model(torch.as_tensor(graph["x"]), torch.as_tensor(graph["edge_index"])).softmax(dim=1).detach().numpy()


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.slow
def test_whole_graph_training_gives_the_curve_of_plain_ranks(job, ranks):
    job["model"] |= {"name": "gat", "layers": 3}
    job["training"] = {"mode": "full_graph", "epochs": 100, "lr": 0.01}
    assert "are assumed" in str(raygnn.plan(job))
    run = raygnn.train(job)
    store = StoreContents(Path(run.result["graph"]["store"]))
    alone = train_whole(ranks, store, model=job["model"], training=job["training"])
    np.testing.assert_allclose([step["loss"] for step in events(run.path, "step")], alone.losses, atol=1e-4, rtol=0)
    np.testing.assert_allclose(
        np.stack(run.predictions.to_pandas()["scores"]), scores_by_pyg(run, untidy_graph()), atol=1e-5
    )
    assert [layer["layer"] for layer in events(run.path, "dependencies")[0]["layers"]] == [1, 2, 3]


def test_predicting_for_some_nodes_of_new_tables_without_labels(tmp_path, capsys):
    def tables(name, nodes, colours, labelled):
        table = pd.DataFrame(
            {"id": [f"{n:03}" for n in nodes], "colour": [colours[n % 3] for n in nodes], "age": nodes}
        )
        table["age"] /= 50
        table.assign(**{"label": table["colour"] + " one"} if labelled else {}).to_csv(
            tmp_path / f"{name}.csv", index=False
        )
        pairs = pd.DataFrame({"source": np.roll(table["id"], 3), "target": table["id"]})
        pairs.to_csv(tmp_path / f"{name}-links.csv", index=False)
        features = ["colour", "age"] if labelled else ["age", "colour"]
        return {
            "nodes": {"path": tmp_path / f"{name}.csv", "features": features, "scale": "none"},
            "edges": tmp_path / f"{name}-links.csv",
        }

    old = tables("old", np.arange(60), ["blue", "green", "red"], labelled=True)
    run = raygnn.train(
        graph=old, training={"epochs": 3}, resources={"executor": "local", "device": "cpu"}, output=tmp_path / "run"
    )
    before, new = contents(run.path), tables("new", np.arange(30), ["red", "amber", "green"], labelled=False)
    (tmp_path / "ids.txt").write_text("id\n007\n020\n\n003\n007\n")
    scores = raygnn.predict(
        run.path, output=tmp_path / "scores", graph=new, seeds=tmp_path / "ids.txt", embeddings=True
    )

    table, nodes = pd.read_parquet(tmp_path / "scores"), np.arange(30)
    x = np.column_stack([np.array([[0, 0, 1], [0, 0, 0], [0, 1, 0]])[nodes % 3], nodes / 50]).astype(np.float32)
    graph = {"x": x, "edge_index": np.stack([np.roll(nodes, 3), nodes])}
    hidden = run.model.convs[0](torch.as_tensor(x), torch.as_tensor(graph["edge_index"])).relu().detach()
    assert (table["id"].tolist(), scores.classes) == (["003", "007", "020"], ["blue one", "green one", "red one"])
    np.testing.assert_allclose(np.stack(table["scores"]), scores_by_pyg(run, graph)[[3, 7, 20]], atol=1e-5)
    np.testing.assert_allclose(np.stack(table["embedding"]), hidden[[3, 7, 20]], atol=1e-5)
    assert json.loads((tmp_path / "scores/_SUCCESS").read_text())["rows"] == 3
    assert "has not seen colour be 'amber'" in capsys.readouterr().out
    assert contents(run.path) == before

    def refused(message, **arguments):
        with pytest.raises(raygnn.InputError, match=message):
            raygnn.predict(run, **{"output": tmp_path / "other"} | arguments)

    refused("holds finished predictions", output=tmp_path / "scores")
    refused("Choose an empty or new folder", output=tmp_path, overwrite=True)
    refused("inside the run", output=run.path / "scores")
    refused(r"no node '7' \(2 such ids in all\)", seeds="007,7,x")
    refused("model.hidden cannot be set", overrides={"model.hidden": 3})
    refused("The least that would do is resources.device_memory=", resources={"device_memory": "2MB"})
    refused("it lacks colour; it has id, which", graph=new | {"nodes": new["nodes"] | {"features": ["age", "id"]}})
    new["nodes"]["features"][0] = {"column": "age", "encoding": "category"}
    refused("age is a category, and was 1 number", graph=new)
    assert not (tmp_path / "other").exists()


def test_predicting_on_a_new_graph_of_arrays(job, tmp_path):
    run, graph = raygnn.train(job, training={"epochs": 1}), untidy_graph(nodes=6000, edges=30_000, seed=1)
    arrays = save_arrays(tmp_path / "new", {name: graph[name] for name in ("x", "edge_index")})
    found = raygnn.predict(run, output=tmp_path / "scores", graph={"arrays": arrays})
    np.testing.assert_allclose(np.stack(found.to_pandas()["scores"]), scores_by_pyg(run, graph), atol=1e-5)


def test_a_model_that_is_no_stack_predicts_by_sampling(job, tmp_path, capsys):
    job["model"], job["resources"]["trainers"] = {"import": "tests.support.stacks:Odd", "args": {"kind": "branch"}}, 1
    run = raygnn.train(job, training={"epochs": 1, "eval_num_neighbors": [-1, -1]})
    table = raygnn.predict(run, output=tmp_path / "scores", seeds=range(40, 50), embeddings=True).to_pandas()
    assert capsys.readouterr().out.count("Predicting by sampling, since the model cannot run layer by layer") == 1
    assert json.loads((tmp_path / "scores/_SUCCESS").read_text())["inference"] == run.result["inference"] == "sampled"
    np.testing.assert_allclose(np.stack(table["scores"]), scores_by_pyg(run, untidy_graph())[40:50], atol=1e-5)
    np.testing.assert_array_equal(np.stack(table["embedding"]), untidy_graph()["x"][40:50])


OWN_MODEL = """
from torch_geometric.nn import GraphConv, Sequential

class Own(GraphConv):
    pass

def make(in_channels, out_channels):
    return Sequential("x, edge_index", [(Own(in_channels, out_channels), "x, edge_index -> x")])
"""


@pytest.mark.slow
def test_a_pass_in_chunks_resumes_and_predicts_into_a_bucket(tmp_path, monkeypatch):
    """The prediction is made from another folder, after the store has been deleted."""
    project, graph = tmp_path / "project", untidy_graph(nodes=6000, edges=40_000)
    save_arrays(project / "input", graph)
    (project / "in_chunks.py").write_text(OWN_MODEL)
    job = {
        "graph": {"arrays": "input", "cache_dir": "stores"},
        "model": "in_chunks:make",
        "training": {"mode": "full_graph", "epochs": 1},
        "resources": {"executor": "local", "device": "cpu", "device_memory": "14MB"},
        "output": str(tmp_path / "run"),
    }
    (project / "job.yaml").write_text(json.dumps(job))
    raygnn.train(project / "job.yaml")
    run = raygnn.train(project / "job.yaml", training={"epochs": 2})
    assert [event["step"] for event in events(run.path, "step")] == [1, 2] and events(run.path, "resumed")
    assert events(run.path, "chunks")[0]["trainers"][0]["chunks"] > 10

    shutil.rmtree(project / "stores")
    with serving_s3() as server:
        for name, value in server.settings.items():
            monkeypatch.setenv(name, value)
        command = [
            *forks.python(),
            BIN / "raygnn",
            "predict",
            run.path,
            "--output",
            f"{server.uri}/scores",
            "task.predict=test",
        ]
        subprocess.run([*command, "--trust-code"], cwd=tmp_path, check=True, timeout=200)
        table = Predictions(f"{server.uri}/scores").to_pandas()
        assert "_SUCCESS" in open_folder(f"{server.uri}/scores").names()
    assert table["id"].tolist() == sorted(graph["test_idx"])
    np.testing.assert_allclose(np.stack(table["scores"]), scores_by_pyg(run, graph)[table["id"]], atol=1e-5)
