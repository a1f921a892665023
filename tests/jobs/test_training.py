"""Whole jobs, on the local executor."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.nn import GCN, SAGEConv

import raygnn
from tests.support.clusters import events
from tests.support.graphs import StoreContents, untidy_graph


def test_a_job_trains_as_a_plain_rank_does_and_predicts_as_pyg(job, ranks, capsys):
    job["model"]["name"], job["training"]["shards"] = "gcn", 3
    job["training"]["eval_num_neighbors"] = [-1, -1]
    run = raygnn.train(job)
    assert run.result["executor"] == "local"

    store = StoreContents(Path(run.result["graph"]["store"]))
    steps = events(run.path, "step")
    assert [(step["step"], step["trainers"]) for step in steps] == [(number, 1) for number in range(1, 101)]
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
        raygnn.train(job, seed=1)
    assert (run.path / "events.jsonl").read_bytes() == before


def test_a_notebooks_model_on_a_data_object_stops_early(tmp_path):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = SAGEConv(-1, 3)

        def forward(self, x, edge_index):
            return self.conv(x, edge_index)

    data = Data(**{name: torch.as_tensor(array) for name, array in untidy_graph().items() if name != "test_idx"})
    run = raygnn.train(
        data,
        model=Net(),
        task={"predict": "val"},
        training={"epochs": 500, "patience": 3, "lr": 0.1},
        resources={"executor": "local", "device": "cpu"},
        output=tmp_path / "run",
    )
    assert len(run.result["epochs"]) == run.result["best_epoch"] + 3
    assert (run.metrics["test"], len(run.predictions)) == ({}, 19)

    assert torch.equal(raygnn.load_run(run.path, model=Net()).model.conv.lin_l.weight, run.model.conv.lin_l.weight)
    with pytest.raises(raygnn.InputError, match="was passed as an object"):
        raygnn.load_run(run.path).model  # noqa: B018


def test_an_error_in_the_model_is_shown_with_the_users_frames_only(job):
    with pytest.raises(raygnn.RunError) as raised:
        raygnn.train(job, model={"import": "tests.support.models:Fails"})
    text = str(raised.value)
    assert text.count("Traceback") == text.count("raise KeyError") == text.count("File ") == 1
    assert raygnn.load_run(job["output"]).result["status"] == "failed"


def test_a_loss_that_is_not_finite_stops_the_run(job):
    with pytest.raises(raygnn.RunError, match=r"The loss is (nan|inf) at step 2,"):
        raygnn.train(job, training={"lr": 1e30}, resources={"trainers": 1})
    assert [step["loss"] is None for step in events(job["output"], "step")] == [False, True]
