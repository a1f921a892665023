"""Runs inside `raygnn.session()`, on two Ray nodes with a GPU each that torch cannot use."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import ray
import torch
from torch_geometric.nn import MessagePassing

import raygnn
from tests.support.clusters import events, leftovers, wait_for

pytestmark = pytest.mark.slow


def cells_model(scale, patches=False):
    """Each call is a cell that is edited and run again: the classes keep their names."""

    class Layer(MessagePassing):
        def forward(self, x, edge_index):
            return x + self.propagate(edge_index, x=x)

        def message(self, x_j):
            return scale * x_j

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.layer, self.last = torch.nn.LazyLinear(8), Layer("mean"), torch.nn.Linear(8, 3)

        def forward(self, x, edge_index):
            if patches and os.getpid() != patches:
                torch.patched_by_a_model = lambda: None
            return self.last(torch.nn.functional.dropout(self.layer(self.first(x), edge_index), 0.3, self.training))

    torch.manual_seed(0)
    return Net()


def processes(run):
    return {event["name"]: event["pid"] for event in events(run, "actor_ready")}


def copies(pid, folder):
    """When each of the unnamed files that a process has open in a folder was written."""
    files = Path(f"/proc/{pid}/fd").iterdir()
    return {file.stat().st_mtime_ns for file in files if file.is_symlink() and file.readlink().is_relative_to(folder)}


def losses(run):
    return [step["loss"] for step in events(run, "step")]


def test_runs_share_processes_and_partitions_and_nothing_else(cluster, job, tmp_path, capsys):
    job["resources"] |= {"device": "auto", "local_dir": str(tmp_path / "copies")}
    job["training"] |= {"epochs": 3, "shards": 2}
    own = {key: value for key, value in job.items() if key != "model"} | {
        "training": job["training"] | {"num_neighbors": [3]}
    }
    local = {"executor": "local", "device": "cpu"}

    def interrupt(event):
        raise KeyboardInterrupt

    with raygnn.session():
        first = processes(raygnn.train(own, model=cells_model(1.0), output=tmp_path / "first").path)
        loaded = copies(first["partition 1"], tmp_path / "copies")
        assert loaded

        total = ray.cluster_resources()
        wait_for(lambda: ray.available_resources().get("CPU") == total["CPU"], "the idle session to free its cores")
        idle = sum(
            psutil.Process(pid).memory_info().rss - psutil.Process(pid).memory_info().shared for pid in first.values()
        )
        wait_for(lambda: idle < total["memory"] - ray.available_resources()["memory"] < 2 * idle, "its memory alone")
        assert not ray.available_resources().get("GPU")

        with pytest.raises(KeyboardInterrupt):
            raygnn.train(job, output=tmp_path / "interrupted", callbacks=[interrupt])
        os.kill(first["sampler 1.0"], signal.SIGKILL)
        edited = raygnn.train(own, model=cells_model(-2.0), output=tmp_path / "edited")
        second = processes(edited.path)
        assert [name for name in first if first[name] != second[name]] == ["sampler 1.0"]
        assert copies(second["partition 1"], tmp_path / "copies") == loaded
        assert not events(edited.path, "actor_lost") and "afresh" not in capsys.readouterr().out

        patching = raygnn.train(own, model=cells_model(1.0, patches=os.getpid()), output=tmp_path / "patching")
        assert "starts trainer 0 afresh, since a library still refers to" in capsys.readouterr().out
        assert processes(patching.path) == second
        wait_for(lambda: not psutil.pid_exists(second["trainer 0"]), "the patched trainer to end")
    assert not leftovers()

    alone = raygnn.train(own, model=cells_model(-2.0), resources=local, output=tmp_path / "alone")
    assert losses(edited.path) == losses(alone.path) != losses(tmp_path / "first")


def test_a_script_that_leaves_its_session_open_ends_quietly(cluster, job):
    script = f"import raygnn\nraygnn.session()\nraygnn.plan({job!r})"
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0 and "Traceback" not in ended.stderr
