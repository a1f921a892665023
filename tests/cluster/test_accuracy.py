"""The example jobs on real graphs, with two partitions and two trainers on two Ray nodes."""

import shutil
from pathlib import Path
from statistics import mean

import pandas as pd
import pytest

import raygnn
from tests.support.clusters import events

pytestmark = pytest.mark.slow
JOBS = Path(__file__).parents[2] / "jobs"


def train(job, output, **keys):
    run = raygnn.train(JOBS / job, output=output, resources={"device": "cpu"}, **keys)
    for role in ("trainer", "partition"):
        assert len({event["node"] for event in events(run.path, "actor_ready") if event["role"] == role}) == 2
    return run


@pytest.mark.timeout(1200)
def test_cora(real_graphs, cluster, tmp_path, monkeypatch):
    shutil.copytree(real_graphs / "planetoid", tmp_path / "planetoid", copy_function=shutil.copyfile)
    (tmp_path / "planetoid/Cora").chmod(0o755)
    monkeypatch.setenv("PLANETOID_ROOT", str(tmp_path / "planetoid"))
    whole = [train("cora-full.yaml", tmp_path / str(seed), seed=seed).metrics["test"]["accuracy"] for seed in range(3)]
    sampled = train("cora.yaml", tmp_path / "sampled").metrics["test"]["accuracy"]
    print("Cora:", whole, sampled)
    assert mean(whole) >= 0.80
    assert sampled == pytest.approx(whole[0], abs=0.005), "sampling every neighbour is the same training"


def test_facebook(real_graphs, cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("FACEBOOK_DIR", str(real_graphs / "facebook"))
    run = train("facebook.yaml", tmp_path / "run")
    print("Facebook:", run.metrics)
    table = run.predictions.to_pandas().merge(pd.read_csv(real_graphs / "facebook/facebook_target.csv"), on="id")
    test = table[table["split"] == "test"]
    assert len(table) == 22_470
    assert (test["prediction"] == test["page_type"]).mean() == run.metrics["test"]["accuracy"] >= 0.93
