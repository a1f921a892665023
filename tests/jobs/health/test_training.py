"""The checks that train fail on a run that differs from the reference, or does not recover."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from typer.testing import CliRunner

from raygnn.api import checking
from raygnn.cli import app
from raygnn.jobs.health import cluster
from raygnn.jobs.health.findings import Finding
from raygnn.jobs.health.training import Outcome, SmallJob, check_training, judge_kernels

LOCALLY = {"executor": "local", "device": "cpu", "graph_on": "device"}
LOST = {"event": "actor_lost", "name": "trainer 0", "cause": "It was killed"}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """It samples on its device, so that it can stand for each of the check's runs."""
    return SmallJob(tmp_path_factory.mktemp("check"), 1, 1).run("reference", LOCALLY)


def with_events(run, after_step, *events):
    at = next(at for at, each in enumerate(run.events) if each["event"] == "step" and each["step"] == after_step) + 1
    inserted = [{"time": run.events[at - 1]["time"], "step": after_step, **each} for each in events]
    return replace(run, events=[*run.events[:at], *inserted, *run.events[at:]])


def with_loss(run, step, change):
    events = [e | {"loss": e["loss"] + change} if e["event"] == "step" and e["step"] == step else e for e in run.events]
    return replace(run, events=events)


def with_kernels(run, **changes):
    (event,) = run.of_kind("kernels")
    return replace(
        run, events=[*run.events, event | {"trainers": [*event["trainers"], event["trainers"][0] | changes]}]
    )


def recovered(run, after_step=19):
    return with_events(run, after_step, {"event": "killed"}, LOST, {"event": "actor_ready", "name": "trainer 0"})


def failures(reference, **runs):
    """Return the findings that fail, if the runs have these outcomes and the others are sound."""
    outcomes = {"base": reference, "host": reference, "device": recovered(reference)} | runs
    job = mock.Mock(trainers=1, **{"run.side_effect": outcomes.values()})
    return [f"{each.subject}: {each.text}" for each in check_training(job, {}, print) if each.has_failed]


def test_differences_within_the_tolerance_pass(reference):
    assert failures(reference, host=replace(with_loss(reference, 7, 9e-4), scores=reference.scores + 0.009)) == []


@pytest.mark.parametrize(
    ("name", "spoil", "expected"),
    [
        ("base", lambda run: replace(run, accuracy=0.5), "Reference: one CPU trainer"),
        ("base", lambda run: Outcome([], error="No room"), "Reference: No room"),
        ("host", lambda run: with_loss(run, 48, 0.002), "graph_on: host: 48 steps"),
        ("host", lambda run: with_loss(run, 2, np.nan), "graph_on: host: 48 steps"),
        ("host", lambda run: replace(run, scores=run.scores + 0.02), "graph_on: host: 48 steps"),
        ("host", lambda run: replace(run, events=run.until("epoch").events), "graph_on: host: it made 8 steps"),
        ("host", lambda run: with_events(run, 5, LOST), "graph_on: host: trainer 0 was lost"),
        ("host", lambda run: Outcome([], error="No room"), "graph_on: host: No room"),
        ("device", lambda run: recovered(with_loss(run, 19, 0.002)), "graph_on: device: 19 steps"),
        ("device", lambda run: recovered(with_loss(run, 20, 0.002)), "Recovery: trainer 0 was killed"),
        ("device", lambda run: replace(recovered(run), error="Timed out"), "Recovery: the job did not survive"),
        ("device", lambda run: with_events(run, 19, {"event": "killed"}), "Recovery: no replacement"),
        ("device", lambda run: recovered(run, 48), "Recovery: no replacement"),
        ("device", lambda run: with_events(recovered(run), 30, LOST), "Recovery: the kill of trainer 0 also"),
        ("device", lambda run: recovered(with_kernels(run, graph_on="host")), "Kernels: a trainer did not"),
    ],
)
def test_a_spoiled_run_fails_its_check_alone(reference, name, spoil, expected):
    (found,) = failures(reference, **{name: spoil(reference)})
    assert found.startswith(expected)


def test_the_kernels_in_use_are_named(reference):
    assert str(judge_kernels(with_kernels(reference, triton=["draw"]))) == "ok    Kernels: Triton's draw"
    slow = judge_kernels(with_kernels(reference, why_torch="No compiler"))
    assert (slow.status, slow.text) == ("note", "1 of 2 trainers used torch's operations: No compiler")


@pytest.mark.parametrize(
    ("status", "exit_code", "last"), [("note", 0, "Training works"), ("FAIL", 1, "1 check failed")]
)
def test_the_exit_status_is_0_only_without_a_failure(monkeypatch, status, exit_code, last):
    findings = [Finding(status, "Devices", "one", "Do this."), Finding("ok", "Recovery", "two")]
    monkeypatch.setattr(checking, "backend_for", mock.MagicMock())
    monkeypatch.setattr(cluster, "check_cluster", lambda *_: (each for each in findings))
    result = CliRunner().invoke(app, ["check"])
    assert result.exit_code == exit_code
    assert f"{status}  Devices: one\n      Do this.\nok    Recovery: two\n{last}" in result.stdout


@pytest.mark.parametrize("override", ["training.epochs=1", "resources.executor=local", "resources.devcie=cpu"])
def test_a_key_that_the_check_does_not_take_is_refused(monkeypatch, override):
    monkeypatch.setattr(checking, "backend_for", lambda _: pytest.fail("Ray was started"))
    result = CliRunner().invoke(app, ["check", override])
    assert result.exit_code == 2 and override.partition("=")[0] in result.stderr
