"""Two hosts with network stacks of their own. `RAYGNN_TEST_HOSTS` names the folder of the scripts that make them."""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import yaml

import raygnn
from tests.support.clusters import BIN, events, quiet_ray_settings
from tests.support.graphs import save_arrays, untidy_graph


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("RAYGNN_TEST_HOSTS"), reason="RAYGNN_TEST_HOSTS is not set")
def test_the_second_host_sees_neither_input_nor_store_nor_code(tmp_path):
    scripts, private = Path(os.environ["RAYGNN_TEST_HOSTS"]).resolve(), tmp_path / "private"
    save_arrays(private / "input", untidy_graph(nodes=9000, edges=60_000, features=300))
    (private / "mine.py").write_text((Path(__file__).parents[1] / "support/models.py").read_text())
    job = {"graph": {"arrays": "input", "cache_dir": "stores"}, "model": "mine:Net", "output": str(private / "run")}
    (private / "job.yaml").write_text(yaml.safe_dump({**job, "training": {"epochs": 3}}))

    hidden, options = shlex.quote(str(private)), "--num-cpus 1 --object-store-memory 500000000"
    wait = "import ray, time; ray.init()\nwhile len(ray.nodes()) < 2: time.sleep(0.2)"
    first = (
        f"ray start --head --node-ip-address 10.77.0.1 --include-dashboard false {options} && "
        f"timeout 120 python -c {shlex.quote(wait)} && raygnn run {hidden}/job.yaml"
    )
    second = f"mount -t tmpfs tmpfs {hidden} && {shlex.join([sys.executable, str(scripts / 'ray-join')])} {options}"
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        env = {**os.environ, **quiet_ray_settings(Path(home)), "HOME": home, "RAY_TMPDIR": home}
        env |= {"PATH": f"{BIN}:{env['PATH']}", "RAY_ADDRESS": ""}
        done = subprocess.run(
            [scripts / "two-hosts", first, second], env=env, capture_output=True, text=True, timeout=400
        )
    assert done.returncode == 0, done.stdout + done.stderr

    run = raygnn.load_run(private / "run")
    for role in ("trainer", "partition"):
        assert len({event["node"] for event in events(run.path, "actor_ready") if event["role"] == role}) == 2
    assert len(run.predictions) == 9000
    assert int(done.stdout.split("bytes on the link:")[1]) > 4500 * 300 * 4
