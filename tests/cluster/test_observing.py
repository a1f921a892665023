"""A job that is sent to a cluster, as the dashboard, Prometheus, TensorBoard and its report show it."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

import raygnn
from raygnn.reporting.record import Record
from raygnn.reporting.step_profile import StepProfile
from tests.support.clusters import BIN, TOKEN, events, free_port, wait_for
from tests.support.watchers import CLUSTERS, Tab, chromium, prometheus

ROOT = Path(__file__).parents[2]


@pytest.fixture
def job_file(tmp_path):
    (tmp_path / "project").mkdir()
    job = yaml.safe_load((ROOT / "jobs/quickstart.yaml").read_text()) | {"output": str(tmp_path / "run")}
    (tmp_path / "project/job.yaml").write_text(yaml.safe_dump(job))
    return tmp_path / "project/job.yaml"


def trainers_at_work(folder):
    return next((step["trainers"] for step in reversed(events(folder, "step"))), 0)


def look_at_the_dashboard(browser, cluster, running, run_name):
    tab = Tab(browser, cluster.dashboard_url)
    tab.page.goto(f"{cluster.dashboard_url}/#/jobs/{running.name}")
    tab.page.get_by_label("Authentication Token").last.fill(TOKEN)
    tab.page.get_by_role("button", name="Submit").click()
    tab.page.get_by_text(running.name).first.wait_for()
    for title in ("Actor Table", "Placement Group Table"):
        tab.page.get_by_text(title).click()
    for name in ("trainer 1", "partition 0"):
        wait_for(lambda: tab.page.get_by_text(f"{run_name} {name}", exact=True).count() >= 2, f"two rows of {name}", 30)  # noqa: B023
    tab.page.close()


@pytest.mark.slow
def test_a_submitted_job_is_seen_everywhere(cluster, job_file, tmp_path, capsys):
    keys = {
        "training": {"epochs": 5000},
        "resources": {"trainers": {"min": 1, "max": 2}},
        "tensorboard": tmp_path / "board",
    }
    with prometheus(cluster, tmp_path) as ask:
        running, folder = raygnn.start(job_file, cluster=cluster.dashboard_url, **keys), tmp_path / "run"
        try:
            wait_for(lambda: trainers_at_work(folder) == 2 or running.status != "running", "a step of both trainers")
            assert (running.status, running.path) == ("running", folder), running.log
            run_name = events(folder, "planned")[0]["run"]
            with chromium() as browser:
                look_at_the_dashboard(browser, cluster, running, run_name)

            dashboard = json.loads((CLUSTERS / "grafana.json").read_text())
            queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
            queries += re.findall(r"label_values\((\w+)", json.dumps(dashboard))
            for query in queries:
                wait_for(lambda: ask(query.replace("$run", run_name)), query, 60)  # noqa: B023
            wait_for(lambda: ask('ray_raygnn_workers{role="trainer"}')[0]["value"][1] == "2", "a count of 2", 60)

            assert "): running" in str(raygnn.report(folder))
            resizes = len(events(folder, "resized"))
            os.kill(next(e["pid"] for e in events(folder, "actor_ready") if e["name"] == "trainer 1"), signal.SIGKILL)
            wait_for(lambda: len(events(folder, "resized")) == resizes + 2, "the trainer's return")
            wait_for(lambda: events(folder)[-1]["time"] > events(folder, "resized")[-1]["time"] + 3, "more steps")
            wait_for(
                lambda: len(StepProfile.of(Record.read(folder)).ranks) == 2, "both trainers to have done most steps"
            )
        finally:
            running.stop()
    running.watch()
    log = capsys.readouterr().out
    assert (running.status, running.wait().result["status"]) == ("stopped", "interrupted")
    assert "is saved" in log and run_name in log, log
    assert len(log.splitlines()) < 25 + raygnn.load_run(folder).result["wall_s"] / 5, "a long run's log stays short"

    losses = EventAccumulator(str(tmp_path / "board"), {"tensors": 0}).Reload().Tensors("train/loss")
    assert [float(make_ndarray(each.tensor_proto)) for each in losses] == pytest.approx(
        [step["loss"] for step in events(folder, "step")]
    )
    with chromium() as browser:
        tab = Tab(browser, (folder / "report.html").as_uri())
        tab.page.goto((folder / "report.html").as_uri())
        text = tab.page.inner_text("body")
        assert (tab.errors, tab.refused, tab.page.locator("svg").count()) == ([], [], 6)
    for part in ("Bottleneck", "gradients", "sampler 1.0", "Lost trainer 1", "1 trainer instead of 2"):
        assert part in text


@pytest.mark.slow
def test_what_keeps_a_job_from_a_cluster_is_named(cluster, job_file):
    def submit(address, *overrides, **env):
        command = [BIN / "raygnn", "submit", job_file, "--cluster", address, *overrides]
        env = {name: value for name, value in (os.environ | env).items() if value}
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
        assert done.returncode == 2 and done.stderr.count("\n") == 1, done.stdout + done.stderr
        return done.stderr

    assert "no Ray dashboard answers" in submit(f"http://127.0.0.1:{free_port()}")
    assert "token, or there is none" in submit(cluster.dashboard_url, RAY_AUTH_TOKEN="", HOME=str(job_file.parent))
    assert "not 'a; b $(c)'" in submit(cluster.dashboard_url, "training.epochs=a; b $(c)")
