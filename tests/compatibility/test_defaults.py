"""Runs of release 42836a8 keep the defaults that they began under. `write_defaults.py` describes the folder."""

import shutil
import sys

import numpy as np
import pandas as pd
import pytest

import raygnn
from tests.compatibility.release import RELEASE
from tests.compatibility.test_stored import (
    RESOURCES,
    assert_as_the_release,
    assert_close,
    checksums,
    events,
    read_json,
)
from tests.support.marks import slow_but

DEFAULTS = RELEASE / "defaults"
every_job = pytest.mark.parametrize("name", slow_but(["gcn", "own", "edges", "links", "arrays"], "gcn"))


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A copy, as if the release had written it there. Its stores are gone."""
    monkeypatch.chdir(copy := shutil.copytree(DEFAULTS, tmp_path / "project"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for file in copy.glob("*/spec.yaml"):
        file.write_text(file.read_text().replace("/srv/raygnn-defaults", str(tmp_path)))
    yield copy
    sys.modules.pop("three_layers", None)


def test_the_fixtures_are_as_the_release_wrote_them():
    found = checksums(DEFAULTS)
    del found["SHA256SUMS"]
    assert found == dict(line.split()[::-1] for line in (DEFAULTS / "SHA256SUMS").read_text().splitlines())


@every_job
def test_a_run_goes_on_as_the_release_would_have(project, name):
    """In two parts, so that the second finds what the first has recorded."""
    before = events(project / name)
    for epochs in (2, 3):
        run = raygnn.train(f"{name}.yaml", output=name, training={"epochs": epochs}, resources=RESOURCES)
    assert_as_the_release(run, project, name, before)


@every_job
@pytest.mark.parametrize("given", [False, True], ids=["own graph", "given graph"])
def test_a_model_predicts_as_it_was_trained(project, name, given):
    graph = f"{name}.yaml" if given else None
    scores = raygnn.predict(name, output="scores", graph=graph, resources=RESOURCES).to_pandas()
    stored = pd.read_parquet(project / name / "predictions")
    column = "scores" if "scores" in stored else "score"
    if given and name == "links":  # On a given graph, the held-out links carry messages too.
        assert scores[["source", "target"]].equals(stored[["source", "target"]])
    else:
        assert_close(np.stack(scores[column]), np.stack(stored[column]))


def test_the_keys_that_ask_for_the_earlier_defaults_give_the_same_losses(project):
    keys = {"graph.nodes.scale": "none", "graph.nodes.na_values": [], "graph.nodes.match_case": True}
    keys |= {"graph.ignore": "split", "graph.merge_repeats": "first", "model.edge_weight": False, "training.epochs": 3}
    run = raygnn.train("gcn.yaml", output="new", overrides=keys, resources=RESOURCES)
    assert_close([e["loss"] for e in run.result["epochs"]], read_json(project / "expected.json")["gcn"]["epoch_losses"])


def test_a_job_with_some_of_those_keys_is_the_same_job(project):
    run = raygnn.train("gcn.yaml", output="gcn", overrides={"graph.nodes.scale": "none"}, resources=RESOURCES)
    assert run.result["version"] == 1


def test_starting_afresh_takes_todays_defaults(project):
    run = raygnn.train("gcn.yaml", output="gcn", overwrite=True, resources=RESOURCES)
    assert list(run.predictions.to_pandas().split) == list(pd.read_csv("nodes.csv").split)
