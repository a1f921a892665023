"""The example that opens each guide runs in an empty folder.

The first run is just as it is pasted. Later guides' `raygnn run` goes without Ray, which takes most of their time.
Their workers are forks that have imported torch, and so are all commands of those that then need no Ray.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import raygnn
from tests.support import forks
from tests.support.clusters import events

DOCS = Path(__file__).parents[2] / "docs"
# The example of cluster.md needs two terminals. tests/cluster_files runs its cluster, and kills a node of it.
# That of gpus.md needs a GPU, after a `raygnn check` that tests/cluster runs.
# That of shared-cluster.md takes minutes, and tests/benchmarks/sharing.py runs its jobs.
# That of dashboard.md is the job that tests/cluster/test_observing.py submits and looks at.
ELSEWHERE = "cluster", "dashboard", "gpus", "shared-cluster"
GUIDES = [DOCS / "first-run.md", *sorted(page for page in (DOCS / "guides").glob("*.md") if page.stem not in ELSEWHERE)]
WITHOUT_RAY = """
python() { %s "$@"; }
raygnn() { [[ "$1" != @(run|tune) ]] || set -- "$@" resources.executor=local; python "$(type -P raygnn)" "$@"; }
"""
LOCAL_ONLY = {"bottleneck", "callbacks", "comparing", "nightly", "node-prediction", "own-model", "predicting", "tuning"}
LOCAL_ONLY |= {"knowledge-graphs", "recommenders", "temporal-links", "databases", "text", "serving"}


def case(page):
    return pytest.param(page, id=page.stem, marks=[pytest.mark.without_ray] * (page.stem in LOCAL_ONLY))


@pytest.mark.slow
@pytest.mark.parametrize("page", [case(page) for page in GUIDES])
def test_the_example_runs(page, tmp_path, monkeypatch, request):
    if page.stem != "first-run":
        request.getfixturevalue("forked_workers")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    example = page.read_text().split("\n## Example\n")[1].split("\n## ")[0]
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```", example, re.DOTALL | re.MULTILINE)
    assert blocks
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    python = forks.python() if page.stem in LOCAL_ONLY else [sys.executable]
    prelude = "" if page.stem == "first-run" else WITHOUT_RAY % shlex.join(python)
    for language, code in blocks:
        command = ["bash", "-e", "-c", prelude + code] if language == "sh" else [*python, "-c", code]
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"PATH": path}, check=True)
    if page.stem == "callbacks":
        check_mlflow_has_the_runs(tmp_path)


def check_mlflow_has_the_runs(folder):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{folder}/mlflow.db")
    logged = client.search_runs([client.get_experiment_by_name("raygnn").experiment_id])
    assert [each.info.status for each in logged] == ["FINISHED"] * 2
    for each in logged:
        run = raygnn.load_run(each.data.tags["raygnn.folder"])
        losses = {point.step: point.value for point in client.get_metric_history(each.info.run_id, "train/loss")}
        assert losses == {event["step"]: event["loss"] for event in events(run.path, "step")}
        assert len(losses) == run.result["stopped"]["step"] and each.data.params["model.name"] == "sage"
        assert each.data.metrics["final_test/accuracy"] == run.metrics["test"]["accuracy"]
