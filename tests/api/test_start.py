"""`raygnn.start`, without Ray."""

import datetime
import subprocess
import sys

import numpy as np
import pytest

import raygnn
from raygnn.jobs.background.objects import Objects
from raygnn.spec.loading.loader import parse_overrides
from tests.support.clusters import wait_for
from tests.support.victims import is_alive


def test_a_mistake_in_the_spec_is_raised_at_once_and_one_in_the_data_by_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])
    with pytest.raises(raygnn.InputError, match="Did you mean 'epochs'"):
        raygnn.start(graph={"edges": "a.csv"}, training={"epoch": 1})
    running = raygnn.start(graph={"edges": tmp_path / "a.csv"}, resources={"executor": "local"})
    with pytest.raises(TimeoutError, match="which goes on"):
        running.wait(0)
    with pytest.raises(raygnn.InputError, match=r"^graph.edges.path: there is no file"):
        running.wait(60)
    assert (running.status, running.path) == ("failed", None)


def test_what_a_model_prints_is_not_taken_for_the_runs_folder_or_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "noisy.py").write_text(
        "import os\nprint('The run folder is /a\\nerror: b\\nc', flush=True)\nos._exit(3)"
    )
    running = raygnn.start(graph={"synthetic": {}}, model="noisy:Net", resources={"executor": "local"})
    with pytest.raises(raygnn.RunError, match=r"ended with status 3: c$"):
        running.wait(120)
    assert running.path is None and "The run folder is /a" in running.log


def test_overrides_reach_a_cluster_as_they_were_meant():
    given = {"from": datetime.date(2024, 1, 31), "lr": np.float32(0.5), "decay": 1e-5}
    assert parse_overrides([f"a={Objects().as_yaml(given, 'a')}"]) == {"a": given | {"from": "2024-01-31"}}
    with pytest.raises(raygnn.InputError, match="Name an edge type as"):
        Objects().as_yaml({("user", "buys", "item"): [5]}, "training.num_neighbors")


def test_a_run_ends_with_the_process_that_started_it(tmp_path):
    (tmp_path / "stuck.py").write_text("import pathlib, time\npathlib.Path('imported').touch()\ntime.sleep(300)")
    job = {"graph": {"synthetic": {}}, "model": "stuck:Net", "resources": {"executor": "local"}}
    code = f"import raygnn, time; print(raygnn.start({job}).name, flush=True); time.sleep(300)"
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as parent:
        try:
            pid = int(parent.stdout.readline().split()[1])
            wait_for((tmp_path / "imported").exists, "the child to be at work")
        finally:
            parent.kill()
    wait_for(lambda: not is_alive(pid), "the child's end", 30)
