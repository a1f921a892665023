"""Whole jobs on two Ray nodes."""

import json
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import ray
import torch
import yaml
from torch_geometric.data import Data
from torch_geometric.nn import SAGEConv

import raygnn
from tests.support import forks
from tests.support.clusters import BIN, events, leftovers, wait_for
from tests.support.graphs import untidy_graph
from tests.support.shops import LINKS, shop_tables


@pytest.fixture
def start(cluster, tmp_path):
    processes = []

    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell's background jobs ignore it.

    def start(job, *overrides, python=()):
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
        command = [*python, BIN / "raygnn", "run", tmp_path / "job.yaml", *overrides]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        processes.append(subprocess.Popen(command, **pipes, text=True, preexec_fn=as_in_a_terminal))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()


def test_two_nodes_train_as_one_process_does(cluster, job, tmp_path):
    job["model"]["name"], job["training"]["shards"] = "gcn", 3
    run = raygnn.train(job, overrides={"resources.device": "auto", "resources.feature_cache": "240B"})
    assert not leftovers() and run.result["executor"] == "ray"

    ready = {event["name"]: event for event in events(run.path, "actor_ready")}
    assert ready["trainer 0"]["node"] == ready["sampler 0.0"]["node"] == ready["partition 0"]["node"]
    assert ready["trainer 1"]["node"] == ready["partition 1"]["node"] != ready["trainer 0"]["node"]
    assert [len(ready[name]["gpus"]) for name in ("trainer 0", "trainer 1", "sampler 0.0")] == [1, 1, 0]
    assert all(epoch["remote_bytes"] > 0 for epoch in run.result["epochs"])

    steps, alone = events(run.path, "step"), raygnn.train(job, resources={"executor": "local"}, output=tmp_path / "one")
    assert [(step["step"], step["trainers"]) for step in steps] == [(number, 2) for number in range(1, 101)]
    assert [step["loss"] for step in steps] == [step["loss"] for step in events(alone.path, "step")]
    assert [epoch["val"] for epoch in run.result["epochs"]] == [epoch["val"] for epoch in alone.result["epochs"]]
    ours, theirs = (np.stack(each.predictions.to_pandas()["scores"]) for each in (run, alone))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.slow
def test_a_notebooks_model_goes_where_the_labels_say(cluster, tmp_path):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = SAGEConv(-1, 3)

        def forward(self, x, edge_index):
            return self.conv(x, edge_index)

    data = Data(**{name: torch.as_tensor(array) for name, array in untidy_graph().items()})
    placement = {"partitions": {"market": "!spot"}, "trainers": {"market": "spot"}}
    resources = {"device": "cpu", "placement": placement, "local_dir": str(tmp_path / "local")}
    run = raygnn.train(data, model=Net(), training={"epochs": 2}, resources=resources, output=tmp_path / "run")
    markets = {node["NodeID"]: node["Labels"]["market"] for node in ray.nodes()}
    homes = {event["role"]: markets[event["node"]] for event in events(run.path, "actor_ready")}
    assert (homes["partition"], homes["trainer"], homes["sampler"]) == ("on-demand", "spot", "spot")
    assert len(run.predictions) == 90 and list((tmp_path / "local").iterdir()) == []


@pytest.mark.slow
def test_a_loader_gives_the_batches_of_a_local_one(cluster, job):
    def batches(**resources):
        with raygnn.loader(job, resources=resources) as loader:
            return [(batch.n_id.tolist(), batch.x.tolist(), batch.edge_index.tolist()) for batch in loader.batches()]

    assert batches(placement={"partitions": {"market": "spot"}}) == batches(executor="local")


@pytest.mark.slow
def test_two_trainers_rank_links_and_predict_as_one_does(cluster, tmp_path):
    graph, task = shop_tables(tmp_path / "shop") | {"partitions": 2}, LINKS | {"decoder": "distmult"}
    keys = {"model": {"hidden": 8, "embeddings": 4}, "training": {"epochs": 2}, "resources": {"executor": "local"}}
    run = raygnn.train(graph=graph, task=task, output=tmp_path / "run", **keys)
    on_ray = {"executor": "ray", "trainers": 2, "device": "cpu"}
    ours, theirs = (
        raygnn.predict(run, output=tmp_path / name, top_k=3, resources=resources).to_pandas()
        for name, resources in (("ray", on_ray), ("local", {}))
    )
    assert len(events(tmp_path / "ray", "actor_ready", "_events.jsonl")) > 4
    pd.testing.assert_frame_equal(ours, theirs, atol=1e-5)


@pytest.mark.slow
def test_two_nodes_that_each_have_their_own_known_links_evaluate_as_one_process_does(cluster, job, tmp_path):
    job["task"], job["training"]["epochs"] = {"name": "link_prediction", "metric": "mrr", "inference": "sampled"}, 2
    run = raygnn.train(job, overrides={"resources.feature_cache": "0B"})
    alone = raygnn.train(job, resources={"executor": "local"}, output=tmp_path / "one")
    assert len({event["node"] for event in events(run.path, "actor_ready") if event["role"] == "partition"}) == 2
    for split in ("val", "test"):
        assert run.metrics[split] == pytest.approx(alone.metrics[split], abs=1e-6)


@pytest.mark.slow
def test_ctrl_c_ends_a_run_whose_graph_actors_never_loaded_torch(start, job):
    process = start(job, "training.epochs=100000")
    wait_for(lambda: events(job["output"], "epoch") or process.poll() is not None, "an epoch")
    actors = events(job["output"], "actor_ready")
    has_torch = {e["role"] for e in actors if "libtorch" in Path(f"/proc/{e['pid']}/maps").read_text()}
    assert {event["role"] for event in actors} == {"partition", "sampler", "trainer"}
    assert has_torch == {"trainer"}
    with pytest.raises(raygnn.InputError, match="another run is writing"):
        raygnn.train(job)

    process.send_signal(signal.SIGINT)
    output = process.communicate(timeout=60)[0]
    assert (process.returncode, output.splitlines()[-1]) == (75, "Interrupted.")
    assert "Traceback" not in output
    assert raygnn.load_run(job["output"]).result["status"] == "interrupted"
    wait_for(lambda: not any(psutil.pid_exists(event["pid"]) for event in actors), "the actors' processes to end", 20)


@pytest.mark.slow
def test_an_error_in_the_model_is_shown_once(start, job, tmp_path):
    (tmp_path / "mine.py").write_text((Path(__file__).parents[1] / "support/models.py").read_text())
    process = start({**job, "model": "mine:Fails"}, python=forks.python())
    output = process.communicate(timeout=180)[0]
    assert process.returncode == 1
    assert output.count("Traceback") == output.count("raise KeyError") == output.count("File ") == 1
    assert raygnn.load_run(job["output"]).result["status"] == "failed"


@pytest.mark.slow
def test_a_submitted_job_reads_tables_and_leaves_its_results(cluster, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    rows = [f"page-{n},{n % 2},{['blog', 'shop'][n % 2]}\n" for n in range(60)]
    (project / "pages.csv").write_text("id,paid,label\n" + "".join(rows))
    (project / "links.csv").write_text(
        "source,target\n" + "".join(f"page-{n},page-{(n + 2) % 60}\n" for n in range(60))
    )
    graph = {"nodes": {"path": "pages.csv", "features": ["paid"]}, "edges": "links.csv"}
    (project / "job.yaml").write_text(yaml.safe_dump({"graph": graph, "training": {"epochs": 20, "lr": 0.02}}))

    def submit(output):
        command = [BIN / "ray", "job", "submit", f"--address={cluster.dashboard_url}", "--working-dir=.", "--"]
        env = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        command += ["raygnn", "run", "job.yaml", f"output={output}"]
        return subprocess.run(command, cwd=project, env=env, capture_output=True, text=True, timeout=300)

    refused = submit("results")
    assert "exit code 2" in refused.stdout and "which Ray deletes" in refused.stdout
    done = submit(tmp_path / "run")
    assert done.returncode == 0, done.stdout
    assert "epoch 20/20" in done.stdout and "━" not in done.stdout
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert (result["status"], result["graph"]["partitions"], result["metrics"]["test"]["accuracy"]) == (
        "succeeded",
        2,
        1,
    )
    table = raygnn.load_run(tmp_path / "run").predictions.to_pandas()
    assert table[["id", "prediction"]].to_numpy()[:2].tolist() == [["page-0", "blog"], ["page-1", "shop"]]
