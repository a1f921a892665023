"""Two hosts with network stacks of their own. `RAYGNN_TEST_HOSTS` names the folder of the scripts that make them."""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import raygnn
from tests.support.clusters import BIN, events, quiet_ray_settings
from tests.support.graphs import save_arrays, untidy_graph

LAYERS = """
import torch
from torch_geometric.nn import MessagePassing

class Conv(MessagePassing):
    def __init__(self, inputs, outputs):
        super().__init__(aggr="mean")
        self.linear = torch.nn.Linear(inputs, outputs)

    def forward(self, x, edge_index):
        x = self.linear(x)
        return x + self.propagate(edge_index, x=x)
"""
NOTEBOOK = """
import os, sys, torch, raygnn
from layers import Conv

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Conv(300, 8), Conv(8, 3)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)

head, scores = sys.argv[1:]
job = {"graph": {"arrays": f"{head}/input", "cache_dir": f"{head}/stores"}, "output": f"{head}/run"}
running = raygnn.start(job, model=Net(), training={"epochs": 3}, cluster="http://10.77.0.1:8265")
running.watch()
assert not os.listdir(head) and not running.path.exists()
run = running.wait(0)
assert isinstance(run.model, Net)
raygnn.predict(run, graph={"arrays": "input"}, output=scores, resources={"executor": "local"})
"""


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("RAYGNN_TEST_HOSTS"), reason="RAYGNN_TEST_HOSTS is not set")
def test_hosts_that_share_no_input_store_code_or_run(tmp_path):
    """The head has the input and the run. The second host joins the cluster, and has the user, with the code."""
    scripts, head, user = Path(os.environ["RAYGNN_TEST_HOSTS"]).resolve(), tmp_path / "head", tmp_path / "user"
    for folder in (head, user):
        save_arrays(folder / "input", untidy_graph(nodes=9000, edges=60_000, features=300))
    (user / "layers.py").write_text(LAYERS)
    (user / "notebook.py").write_text(NOTEBOOK)

    options = "--num-cpus 1 --object-store-memory 500000000"
    wait = "import ray, time; ray.init()\nwhile len(ray.nodes()) < 2: time.sleep(0.2)"
    first = (
        f"mount -t tmpfs tmpfs user && ray start --head {options} "
        "--node-ip-address 10.77.0.1 --dashboard-host 10.77.0.1"
        f" && timeout 120 python -c {shlex.quote(wait)} && touch up && until [ -s status ]; do sleep 0.2; done"
        " && exit $(cat status)"
    )
    second = (
        f"mount -t tmpfs tmpfs head; {shlex.join([sys.executable, str(scripts / 'ray-join')])} {options} & "
        f"until [ -e up ]; do sleep 0.2; done; cd user; "
        f"HOME=$PWD python notebook.py {shlex.quote(str(head))} ../scores; echo $? > ../status; wait"
    )
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        env = {**os.environ, **quiet_ray_settings(Path(home)), "HOME": home, "RAY_TMPDIR": home}
        env |= {"PATH": f"{BIN}:{env['PATH']}", "RAY_ADDRESS": ""}
        done = subprocess.run(
            [scripts / "two-hosts", first, second], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0, done.stdout + done.stderr
        (log,) = Path(home).glob("ray/session_2*/logs/job-driver-raygnn-fetch-*")
        assert log.stat().st_size < 1000 and not list(log.parent.glob(".raygnn*"))

    run, (copy,) = raygnn.load_run(head / "run"), (user / "raygnn_runs").iterdir()
    for role in ("trainer", "partition"):
        assert len({event["node"] for event in events(run.path, "actor_ready") if event["role"] == role}) == 2
    assert int(done.stdout.split("bytes on the link:")[1]) > 4500 * 300 * 4
    assert subprocess.run(["diff", "-r", run.path, copy]).returncode == 0
    there, here = run.predictions.to_pandas(), type(run.predictions)(tmp_path / "scores").to_pandas()
    assert len(there) == 9000 and here["id"].equals(there["id"])
    np.testing.assert_allclose(np.stack(here["scores"]), np.stack(there["scores"]), atol=1e-6)
