"""A job that is sent to a cluster, as the dashboard, Prometheus, TensorBoard and its report show it."""

import json
import os
import re
import signal
import subprocess
import time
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
STAMP = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
STATUS = re.compile(
    rf"{STAMP} epoch \d+/5000, step \d+/\d+ \| ETA \d\w+ \| [\d,]+ seeds/s \| memory \S+B of \S+B planned.* \| "
    r"straggler: trainer 0 \| lost: trainer 1 \(\w+ ago, replaced\)"
)


@pytest.fixture
def job_file(tmp_path):
    (tmp_path / "project").mkdir()
    job = yaml.safe_load((ROOT / "jobs/quickstart.yaml").read_text()) | {"output": str(tmp_path / "run")}
    (tmp_path / "project/job.yaml").write_text(yaml.safe_dump(job))
    return tmp_path / "project/job.yaml"


def trainers_at_work(folder):
    return next((step["trainers"] for step in reversed(events(folder, "step"))), 0)


def is_named_while_paused(pid, running):
    """With the pause between two tries of `wait_for`, the process is stopped for nine tenths of the time."""
    os.kill(pid, signal.SIGSTOP)
    try:
        time.sleep(0.9)
        log = running.log
    finally:
        os.kill(pid, signal.SIGCONT)
    return re.search(r"Straggler: trainer 0 on node \S+ was paused", log) and STATUS.search(log)


def look_at_the_dashboard(browser, cluster, running, run_name):
    """Read the job's page as a person would. Return how many tasks its bar shows as finished."""
    page = Tab(browser, cluster.dashboard_url).page
    page.set_viewport_size({"width": 1500, "height": 1150})
    page.goto(f"{cluster.dashboard_url}/#/jobs/{running.name}")
    page.get_by_label("Authentication Token").last.fill(TOKEN)
    page.get_by_role("button", name="Submit").click()
    page.get_by_text("Reverse:").get_by_role("checkbox").click()
    wait_for(lambda: STATUS.search(page.inner_text("body")), "the status among the newest lines")
    finished = wait_for(lambda: re.search(r"^(\d+) / 100$", page.inner_text("body"), re.MULTILINE), "a bar of 100")

    for title in ("Actor Table", "Placement Group Table"):
        page.get_by_text(title).click()
    for name in ("trainer 1", "partition 0"):
        wait_for(lambda: page.get_by_text(f"{run_name} {name}", exact=True).count() >= 2, f"two rows of {name}", 30)  # noqa: B023
    trainer = page.get_by_role("row").filter(has_text=re.compile(r"trainer 0: \S+B reserved, besides \S+B shared"))
    trainer.get_by_role("link").first.click()
    own_log = re.compile(rf"{STAMP} Ready after .* Memory: \S+B of \S+B reserved")
    wait_for(lambda: own_log.search(page.inner_text("body")), "the trainer's own log")
    page.close()
    return int(finished[1])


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

            dashboard = json.loads((CLUSTERS / "grafana.json").read_text())
            queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
            queries += re.findall(r"label_values\((\w+)", json.dumps(dashboard))
            for query in queries:
                wait_for(lambda: ask(query.replace("$run", run_name)), query, 60)  # noqa: B023
            wait_for(lambda: ask('ray_raygnn_workers{role="trainer"}')[0]["value"][1] == "2", "a count of 2", 60)

            assert "): running" in str(raygnn.report(folder))
            resizes = len(events(folder, "resized"))
            pids = {event["name"]: event["pid"] for event in events(folder, "actor_ready")}
            assert not events(folder, "paused")
            os.kill(pids["trainer 1"], signal.SIGKILL)
            wait_for(lambda: len(events(folder, "resized")) == resizes + 2, "the trainer's return")
            wait_for(lambda: is_named_while_paused(pids["trainer 0"], running), "the straggler to be named")
            with chromium() as browser:
                percent = look_at_the_dashboard(browser, cluster, running, run_name)
            assert percent <= 100 * events(folder, "step")[-1]["step"] / events(folder, "training_started")[0]["steps"]
            wait_for(
                lambda: len(StepProfile.of(Record.read(folder)).ranks) == 2, "both trainers to have done most steps"
            )
        finally:
            running.stop()
    running.watch()
    log = capsys.readouterr().out
    assert (running.status, running.wait().result["status"]) == ("stopped", "interrupted")
    assert "is saved" in log and run_name in log, log
    assert re.search(rf"^{STAMP} Lost trainer 1", log, re.MULTILINE) and "Ready after" not in log
    assert len(log.splitlines()) < 30 + raygnn.load_run(folder).result["wall_s"] / 3, "a long run's log stays short"

    losses = EventAccumulator(str(tmp_path / "board"), {"tensors": 0}).Reload().Tensors("train/loss")
    assert [float(make_ndarray(each.tensor_proto)) for each in losses] == pytest.approx(
        [step["loss"] for step in events(folder, "step")]
    )
    with chromium() as browser:
        tab = Tab(browser, (folder / "report.html").as_uri())
        tab.page.goto((folder / "report.html").as_uri())
        text = tab.page.inner_text("body")
        assert (tab.errors, tab.refused, tab.page.locator("svg").count()) == ([], [], 7)
    for part in ("Bottleneck", "gradients", "sampler 1.0", "Lost trainer 1", "trainer 0 for", "1 trainer instead of 2"):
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
