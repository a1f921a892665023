"""Whole-graph training, and prediction from a finished run, on two Ray nodes."""

import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import raygnn
from raygnn.runs.predictions import Predictions
from raygnn.storage.folders import open_folder
from tests.support.bucket_servers import serving_s3
from tests.support.clusters import BIN, events, wait_for
from tests.support.graphs import StoreContents, save_arrays, untidy_graph
from tests.support.passes import train_whole


@pytest.fixture
def starting_together(monkeypatch):
    """An elastic job begins without a trainer that is late, as one can be on a busy machine. These jobs wait for it."""
    monkeypatch.setattr("raygnn.api.staffing.GROWTH_PATIENCE_S", 120)


def scores_by_pyg(run, graph):
    return run.model(torch.as_tensor(graph["x"]), torch.as_tensor(graph["edge_index"])).softmax(dim=1).detach().numpy()


def kill_a_trainer(folder, after, name="events.jsonl"):
    wait_for(lambda: after(events(folder, name=name)), "the moment to kill a trainer")
    os.kill(next(e["pid"] for e in events(folder, "actor_ready", name) if e["name"] == "trainer 1"), signal.SIGKILL)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.slow
def test_a_killed_trainer_does_not_change_the_curve(cluster, job, ranks, starting_together):
    job["model"] |= {"name": "gat", "layers": 3}
    job["training"] = {"mode": "full_graph", "epochs": 120, "lr": 0.01}
    job["resources"]["trainers"] = {"min": 1, "max": 2}
    assert "are assumed" in str(raygnn.plan(job))
    with ThreadPoolExecutor(1) as pool:
        killing = pool.submit(kill_a_trainer, job["output"], lambda log: any(e.get("step") == 5 for e in log))
        run = raygnn.train(job)
        killing.result()

    steps = events(run.path, "step")
    assert [step["step"] for step in steps] == list(range(1, 121))
    assert steps[0]["trainers"] == 2 and any(step["trainers"] == 1 for step in steps)
    alone = train_whole(
        ranks, StoreContents(Path(run.result["graph"]["store"])), model=job["model"], training=job["training"]
    )
    np.testing.assert_allclose([step["loss"] for step in steps], alone.losses, atol=1e-4, rtol=0)
    np.testing.assert_allclose(
        np.stack(run.predictions.to_pandas()["scores"]), scores_by_pyg(run, untidy_graph()), atol=1e-5
    )
    first = events(run.path, "dependencies")[0]
    assert [layer["layer"] for layer in first["layers"]] == [1, 2, 3]
    assert all(costs["link"]["byte_s"] > 0 and min(costs["vertex_s"]) > 0 for costs in first["costs"])


def test_predicting_for_some_nodes_of_new_tables_without_labels(cluster, tmp_path, capsys):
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
            "nodes": {"path": tmp_path / f"{name}.csv", "features": features},
            "edges": tmp_path / f"{name}-links.csv",
        }

    old = tables("old", np.arange(60), ["blue", "green", "red"], labelled=True)
    run = raygnn.train(
        graph=old, training={"epochs": 3}, resources={"device": "cpu", "trainers": 1}, output=tmp_path / "run"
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


@pytest.mark.slow
def test_predicting_survives_a_lost_worker_and_is_marked_only_at_the_end(cluster, job, tmp_path, starting_together):
    run, scores = raygnn.train(job, training={"epochs": 1}, resources={"trainers": 1}), tmp_path / "scores"
    graph = untidy_graph(nodes=6000, edges=30_000, seed=1)
    arrays = save_arrays(tmp_path / "new", {name: graph[name] for name in ("x", "edge_index")})

    def kill():
        kill_a_trainer(scores, lambda log: any(e.get("step") == 5 for e in log), "_events.jsonl")
        return (scores / "_SUCCESS").exists()

    with ThreadPoolExecutor(1) as pool:
        was_marked = pool.submit(kill)
        found = raygnn.predict(
            run, output=scores, graph={"arrays": arrays}, resources={"trainers": {"min": 1, "max": 2}}
        )
    assert not was_marked.result() and (scores / "_SUCCESS").exists() and events(scores, "actor_lost", "_events.jsonl")
    np.testing.assert_allclose(np.stack(found.to_pandas()["scores"]), scores_by_pyg(run, graph), atol=1e-5)


@pytest.mark.slow
def test_a_model_that_is_no_stack_predicts_by_sampling(cluster, job, tmp_path, capsys):
    job["model"], job["resources"]["trainers"] = {"import": "tests.support.stacks:Odd", "args": {"kind": "branch"}}, 1
    run = raygnn.train(job, training={"epochs": 1, "eval_num_neighbors": [-1, -1]})
    table = raygnn.predict(run, output=tmp_path / "scores", seeds=range(40, 50), embeddings=True).to_pandas()
    assert capsys.readouterr().out.count("Predicting by sampling, since the model cannot run layer by layer") == 2
    np.testing.assert_allclose(np.stack(table["scores"]), scores_by_pyg(run, untidy_graph())[40:50], atol=1e-5)
    np.testing.assert_array_equal(np.stack(table["embedding"]), untidy_graph()["x"][40:50])


@pytest.mark.slow
def test_a_sampled_job_with_no_room_for_the_last_pass_samples_instead(cluster, job, capsys):
    run = raygnn.train(job, training={"epochs": 1}, resources={"device_memory": "2MB"})
    assert "Predicting by sampling, since there is no room" in capsys.readouterr().out
    assert len(run.predictions) == 90


SLOW_MODEL = """
import time
from torch_geometric.nn import GraphConv, Sequential

class Slow(GraphConv):
    def forward(self, x, edge_index):
        time.sleep(0.1 * (len(x) > 100))
        return super().forward(x, edge_index)

def make(in_channels, out_channels):
    return Sequential("x, edge_index", [(Slow(in_channels, out_channels), "x, edge_index -> x")])
"""


@pytest.mark.slow
@pytest.mark.long
def test_a_long_pass_outlasts_the_deadline_resumes_and_predicts_into_a_bucket(cluster, tmp_path, monkeypatch):
    """The prediction is made from another folder, after the store has been deleted."""
    project, graph = tmp_path / "project", untidy_graph(nodes=6000, edges=40_000)
    save_arrays(project / "input", graph)
    (project / "unhurried.py").write_text(SLOW_MODEL)
    job = {
        "graph": {"arrays": "input", "cache_dir": "stores"},
        "model": "unhurried:make",
        "training": {"mode": "full_graph", "epochs": 1},
        "resources": {"device": "cpu", "trainers": 1, "device_memory": "14MB", "step_timeout_s": 3},
        "output": str(tmp_path / "run"),
    }
    (project / "job.yaml").write_text(json.dumps(job))
    raygnn.train(project / "job.yaml")
    run = raygnn.train(project / "job.yaml", training={"epochs": 2})
    assert [event["step"] for event in events(run.path, "step")] == [1, 2] and events(run.path, "resumed")
    assert min(epoch["train_s"] for epoch in run.result["epochs"]) > 3 and not events(run.path, "actor_lost")

    shutil.rmtree(project / "stores")
    with serving_s3() as server:
        for name, value in server.settings.items():
            monkeypatch.setenv(name, value)
        command = [BIN / "raygnn", "predict", run.path, "--output", f"{server.uri}/scores", "task.predict=test"]
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"RAY_ADDRESS": "local"}, check=True, timeout=200)
        table = Predictions(f"{server.uri}/scores").to_pandas()
        assert "_SUCCESS" in open_folder(f"{server.uri}/scores").names()
    assert table["id"].tolist() == sorted(graph["test_idx"])
    np.testing.assert_allclose(np.stack(table["scores"]), scores_by_pyg(run, graph)[table["id"]], atol=1e-5)
