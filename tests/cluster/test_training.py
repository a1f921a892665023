"""Whole jobs on two Ray nodes."""

import json
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
import torch
import yaml
from torch_geometric.data import Data
from torch_geometric.nn import GCN, SAGEConv

import raygnn
from tests.support.clusters import BIN, events, leftovers, wait_for
from tests.support.graphs import StoreContents, untidy_graph


@pytest.fixture
def start(cluster, tmp_path):
    processes = []

    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell's background jobs ignore it.

    def start(job, *overrides):
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
        command = [BIN / "raygnn", "run", tmp_path / "job.yaml", *overrides]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        processes.append(subprocess.Popen(command, **pipes, text=True, preexec_fn=as_in_a_terminal))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()


def test_two_nodes_train_as_one_process_does(cluster, job, ranks, capsys):
    job["model"]["name"], job["training"]["shards"] = "gcn", 3
    job["training"]["eval_num_neighbors"] = [-1, -1]
    run = raygnn.train(job, overrides={"resources.device": "auto", "resources.feature_cache": "240B"})
    assert not leftovers()

    ready = {event["name"]: event for event in events(run.path, "actor_ready")}
    assert ready["trainer 0"]["node"] == ready["sampler 0.0"]["node"] == ready["partition 0"]["node"]
    assert ready["trainer 1"]["node"] == ready["partition 1"]["node"] != ready["trainer 0"]["node"]
    assert [len(ready[name]["gpus"]) for name in ("trainer 0", "trainer 1", "sampler 0.0")] == [1, 1, 0]
    assert all(epoch["remote_bytes"] > 0 for epoch in run.result["epochs"])

    store = StoreContents(Path(run.result["graph"]["store"]))
    steps = events(run.path, "step")
    assert [(step["step"], step["trainers"]) for step in steps] == [(number, 2) for number in range(1, 101)]
    alone = ranks.train(store, model=job["model"], training=job["training"])
    np.testing.assert_allclose([step["loss"] for step in steps], alone.losses, atol=1e-4, rtol=0)

    graph, table = untidy_graph(), run.predictions.to_pandas()
    assert type(run.model) is GCN
    scores = run.model(torch.as_tensor(graph["x"]), torch.as_tensor(graph["edge_index"])).softmax(dim=1).detach()
    assert table["id"].tolist() == list(range(90))
    np.testing.assert_allclose(np.stack(table["scores"]), scores, atol=1e-5)
    for split in ("val", "test"):
        rows = table[table["split"] == split]
        assert run.metrics[split]["accuracy"] == (rows["prediction"] == graph["y"][rows["id"]]).mean()
    accuracies = [epoch["val"]["accuracy"] for epoch in run.result["epochs"]]
    assert run.metrics["val"] == pytest.approx(run.result["epochs"][run.result["best_epoch"] - 1]["val"])
    assert run.metrics["val"]["accuracy"] == max(accuracies)

    before = (run.path / "events.jsonl").read_bytes()
    assert raygnn.train(run.path / "spec.yaml").metrics == raygnn.load_run(run.path).metrics == run.metrics
    assert "already finished" in capsys.readouterr().out
    with pytest.raises(raygnn.InputError, match=r"differs in seed \(was 0, now 1\)\."):
        raygnn.train(job, overrides={"resources.device": "auto"}, seed=1)
    assert (run.path / "events.jsonl").read_bytes() == before


def test_a_notebooks_model_on_a_data_object_stops_early(cluster, tmp_path):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = SAGEConv(-1, 3)

        def forward(self, x, edge_index):
            return self.conv(x, edge_index)

    data = Data(**{name: torch.as_tensor(array) for name, array in untidy_graph().items() if name != "test_idx"})
    placement = {"partitions": {"market": "!spot"}, "trainers": {"market": "spot"}}
    run = raygnn.train(
        data,
        model=Net(),
        task={"predict": "val"},
        training={"epochs": 500, "patience": 3, "lr": 0.1},
        resources={"device": "cpu", "placement": placement, "local_dir": str(tmp_path / "local")},
        output=tmp_path / "run",
    )
    assert len(run.result["epochs"]) == run.result["best_epoch"] + 3
    assert (run.metrics["test"], len(run.predictions)) == ({}, 19)
    markets = {node["NodeID"]: node["Labels"]["market"] for node in ray.nodes()}
    homes = {event["role"]: markets[event["node"]] for event in events(run.path, "actor_ready")}
    assert (homes["partition"], homes["trainer"], homes["sampler"]) == ("on-demand", "spot", "spot")
    assert list((tmp_path / "local").iterdir()) == []

    assert torch.equal(raygnn.load_run(run.path, model=Net()).model.conv.lin_l.weight, run.model.conv.lin_l.weight)
    with pytest.raises(raygnn.InputError, match="was passed as an object"):
        raygnn.load_run(run.path).model  # noqa: B018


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
    process = start({**job, "model": "mine:Fails"})
    output = process.communicate(timeout=180)[0]
    assert process.returncode == 1
    assert output.count("Traceback") == output.count("raise KeyError") == output.count("File ") == 1
    assert raygnn.load_run(job["output"]).result["status"] == "failed"


@pytest.mark.slow
def test_a_loss_that_is_not_finite_stops_the_run(cluster, job):
    with pytest.raises(raygnn.RunError, match=r"The loss is (nan|inf) at step 2,"):
        raygnn.train(job, training={"lr": 1e30}, resources={"trainers": 1})
    assert [step["loss"] is None for step in events(job["output"], "step")] == [False, True]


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


def test_a_job_waits_for_a_busy_cluster_and_gives_up_at_its_deadline(cluster, job, capsys):
    held = ray.util.placement_group([{"memory": 5.5 * 2**30}] * 2, "STRICT_SPREAD")
    assert held.wait(30)
    wait_for(lambda: ray.available_resources()["memory"] < 2**31, "Ray to report the reservation")
    with pytest.raises(raygnn.RunError, match=r"Waited 1 s for memory that other jobs hold.*resources.wait_timeout_s"):
        raygnn.train(job, resources={"wait_timeout_s": 1})
    assert "would first wait for memory" in str(raygnn.plan(job))
    ray.util.remove_placement_group(held)
    assert not Path(job["output"]).exists()
