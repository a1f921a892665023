import json
import os
import signal
import time
from pathlib import Path

import pytest
import ray
import torch
from ray import tune
from torch_geometric.data import Data
from torch_geometric.nn import SAGEConv

import raygnn
from tests.support.clusters import events
from tests.support.graphs import untidy_graph

pytestmark = pytest.mark.slow


def assert_same_as_alone(search, job, folder, **keys):
    overrides = search.best_params | {"resources.executor": "local"}
    alone = raygnn.train(job, overrides=overrides, **keys | {"output": folder})
    assert [each["loss"] for each in search.best_run.result["epochs"]] == [e["loss"] for e in alone.result["epochs"]]
    torch.testing.assert_close(search.best_run.model.state_dict(), alone.model.state_dict(), rtol=0, atol=0)


def test_a_search_on_two_nodes_reuses_actors_and_outlives_ctrl_c_and_a_kill(cluster, tmp_path, capfd):
    notes, scratch, driver = tmp_path / "notes", tmp_path / "scratch", os.getpid()
    notes.mkdir()

    class Net(torch.nn.Module):  # No other process can import it, like a class in a cell.
        def __init__(self):
            super().__init__()
            self.first, self.second = SAGEConv(6, 8), SAGEConv(8, 3)

        def forward(self, x, edge_index):
            return self.second(torch.dropout(self.first(x, edge_index).relu(), 0.3, self.training), edge_index)

    class Script:
        """Trials 1 and 2 wait for each other, and then interrupt the driver. Trial 4 kills its actor, once."""

        def on_start(self, run):
            self.trial = int(Path(run.path, "spec.yaml").read_text().partition("-trial-")[2][:1] or 0)
            place = {"pid": os.getpid(), "node": ray.get_runtime_context().get_node_id(), "path": str(run.path)}
            (notes / f"{self.trial} {time.time()}").write_text(json.dumps(place))

        def __call__(self, event):
            if self.trial in (1, 2) and event.get("step") == 2:
                end = time.monotonic() + 120
                while len(list(notes.iterdir())) < 2 and time.monotonic() < end:
                    time.sleep(0.05)
                if self.trial == 1:
                    os.kill(driver, signal.SIGINT)
                    (tmp_path / "interrupted").touch()
                while not (tmp_path / "interrupted").exists() and time.monotonic() < end:
                    time.sleep(0.05)
            if self.trial == 4 and len(list(notes.glob("4 *"))) == 1:
                os.kill(os.getpid(), signal.SIGKILL)

    data = Data(**{name: torch.as_tensor(array) for name, array in untidy_graph().items()})
    keys = {"model": Net(), "training": {"epochs": 6, "batch_size": 20}, "output": tmp_path / "search"}
    keys["resources"] = {"device": "cpu", "local_dir": str(scratch)}
    space = {"training.lr": tune.grid_search([0.03, 0.02, 1e-5, 1e-6])}
    with pytest.raises(KeyboardInterrupt):
        raygnn.tune(data, space, callbacks=[Script()], **keys)
    search = raygnn.tune(data, space, callbacks=[Script()], **keys)

    starts = {n: [json.loads(file.read_text()) for file in sorted(notes.glob(f"{n} *"))] for n in (1, 2, 3, 4)}
    assert [len(each) for each in starts.values()] == [2, 2, 1, 2]
    assert starts[1][0]["node"] != starts[2][0]["node"]
    assert sum(starts[number][0]["path"].startswith(str(scratch)) for number in (1, 2)) == 1
    assert starts[3][0]["pid"] in (starts[1][1]["pid"], starts[2][1]["pid"])
    assert all(events(search.path / f"trials/00{number}", "resumed") for number in (1, 2))
    assert all(trial["score"] is not None for trial in search.trials)
    assert list(scratch.iterdir()) == []
    assert "tune" not in capfd.readouterr().err.lower()
    assert_same_as_alone(search, data, tmp_path / "alone", **keys)


def test_trials_with_two_trainers_keep_their_workers(cluster, job, tmp_path):
    job["training"]["epochs"] = 2
    search = raygnn.tune(job, {"training.lr": tune.grid_search([0.01, 0.02])}, scheduler="fifo")
    ready = [events(search.path / f"trials/00{number}", "actor_ready") for number in (1, 2)]
    first, second = ({each["pid"] for each in log if each["role"] == "trainer"} for log in ready)
    assert len(first & second) == 2
    assert_same_as_alone(search, job, tmp_path / "alone")
