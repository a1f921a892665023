"""`raygnn runs`, and reports on several runs. The run folders are written as a job writes them, without training."""

import math
import re
import shutil
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from typer.testing import CliRunner

import raygnn
from raygnn.cli import app
from raygnn.runs.folder.resuming import INPUT, Identity
from raygnn.runs.folder.run_folder import RunFolder
from raygnn.spec.loading.loader import load_spec
from raygnn.spec.loading.variables import as_recorded, as_written
from raygnn.storage.buckets import lease
from raygnn.storage.locations import open_folder
from raygnn.storage.locks import try_lock
from raygnn.telemetry.events import EventLog
from tests.reporting.test_report import MARKUP, make_run, rank
from tests.support.places import bucket, gs_server, place, s3_server  # noqa: F401

RELEASED = Path(__file__).parents[1] / "compatibility/releases/42836a8"
LINKS = {"task": "link_prediction"}


@contextmanager
def running(location, overrides=None, data="a", metric="accuracy", score=0.5):
    """Yield a run folder whose first epoch has ended."""
    spec, log = load_spec({"graph": {"synthetic": {}}}, overrides), EventLog(lambda _: None)
    values = spec.to_dict()
    values["model"]["args"] = as_written(spec.model.args)
    keys = {INPUT: data, "seed": spec.seed, "task.name": spec.task.name, "task.class_weights": spec.task.class_weights}
    identity = Identity(keys | {"model.args": as_recorded(spec.model.args)})
    log.emit("run_started")
    with RunFolder(location, identity, overwrite=False, events=log) as folder:
        folder.claim(values, identity)
        log.emit("epoch", epoch=1, loss=1, val={metric: score, "loss": score}, val_s=0)
        folder.sync()
        yield folder


def finished(location, overrides=None, score=0.5, test=0.5, metric="accuracy", status="succeeded", **keys):
    with running(location, overrides, keys.pop("data", "a"), metric, score) as folder:
        metrics = {"val": {metric: score}, "test": {metric: test}} if status == "succeeded" and score else {}
        epochs = [{"epoch": 1, "loss": 1, "val": {metric: score} if score else {}}]
        folder.write_result(status, metrics=metrics, epochs=epochs, best_epoch=1, wall_s=3, **keys)
    return location


def listed(*folder):
    """Return what `raygnn runs` prints, and the rest of each line of its table by the run's name."""
    result = CliRunner().invoke(app, ["runs", *map(str, folder)], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    lines = result.stdout.split("\n\n")[0].splitlines()[1:]
    return result.stdout, {line.split()[0]: " ".join(line.split()[1:]) for line in lines}


def ranks(report):
    return re.findall(r"^([A-Z]+) +(\d+) +\d\.\d{4}", str(report), re.MULTILINE)


def test_runs_of_every_status_at_any_depth(place, monkeypatch):  # noqa: F811
    monkeypatch.setattr(lease, "EXPIRY_S", 60)
    monkeypatch.setattr(lease, "_MOST_SKEW_S", math.inf)  # The server for GCS gives every object the same time.
    finished((place / "good").location, score=0.75)
    finished((place / "search/trials/0").location, {"training.lr": 0.1}, status="interrupted", score=0.25)
    finished((place / "search/trials/1").location, status="failed", score=None, error="Traceback\nThe loss is nan")
    place.write("search/trials/result.json", b'{"a": "result of Ray Tune"}\n{}\n')
    with running((place / "dead").location):
        pass
    with running((place / "alive").location, {"model.hidden": 7}, score=0.125):
        text, rows = listed(place)
    assert {name: row.split()[0] for name, row in rows.items()} == {
        "good": "succeeded",
        "search/trials/0": "interrupted",
        "search/trials/1": "failed",
        "dead": "killed",
        "alive": "running",
    }
    assert rows["good"].endswith("1/10 accuracy 0.7500 model.hidden=128 training.lr=0.003")
    assert "accuracy 0.2500 so far" in rows["search/trials/0"] and "training.lr=0.1" in rows["search/trials/0"]
    assert "accuracy 0.1250 so far" in rows["alive"] and "model.hidden=7" in rows["alive"]
    assert "search/trials/1: The loss is nan" in text and "group" not in text


@pytest.mark.slow
def test_a_lease_that_nobody_renews_is_a_killed_runs(bucket, monkeypatch):  # noqa: F811
    monkeypatch.setattr(lease.Lease, "_keep_renewing", lambda _: None)
    with running((bucket / "frozen").location):
        assert listed(bucket)[1]["frozen"].startswith("killed")


def test_another_machines_run_is_killed_only_once_it_is_silent(tmp_path, monkeypatch):
    with running(tmp_path / "far") as folder:
        folder.write_result("running", host="another machine")
    assert listed(tmp_path)[1]["far"].startswith("running")
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 600)
    assert listed(tmp_path)[1]["far"].startswith("killed")


def test_looking_for_a_writer_does_not_turn_one_away(tmp_path, monkeypatch):
    monkeypatch.setattr("raygnn.storage.folders._LOOK_S", 60)
    threading.Timer(0.02, try_lock(tmp_path, shared=True).release).start()
    lock = open_folder(tmp_path).try_lock(print)
    assert lock is not None and open_folder(tmp_path).has_writer() and open_folder(tmp_path).try_lock(print) is None
    lock.release()


@pytest.mark.parametrize(
    ("file", "change", "note"),
    [
        ("result.json", lambda text: text[:40], "its result.json is missing or damaged"),
        ("result.json", lambda text: text.replace('"version": 2', '"version": 99'), "Upgrade raygnn"),
        ("result.json", lambda text: text.replace('"status"', '"s"'), "not as raygnn wrote them"),
        ("result.json", lambda text: text.replace("0.5", '"high"'), "not as raygnn wrote them"),
        ("spec.yaml", lambda text: "{" + text, "its spec.yaml is unreadable"),
        ("spec.yaml", lambda text: "model: &a [*a]", "not as raygnn wrote them"),
    ],
)
def test_a_damaged_run_hides_no_other(tmp_path, file, change, note):
    bad = finished(tmp_path / "bad") / file
    bad.write_text(change(bad.read_text()))
    finished(tmp_path / "good")
    (tmp_path / "best").symlink_to(tmp_path / "good")
    (tmp_path / "up").symlink_to(tmp_path.parent)
    text, rows = listed(tmp_path)
    assert sorted(rows) == ["bad", "good"] and rows["good"].endswith("accuracy 0.5000")
    assert re.search(f"^bad: .*{note}", text, re.MULTILINE)


def test_the_default_folder_and_a_wrong_one(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert "There are no runs" in listed()[0] and "There are no runs" in listed(tmp_path)[0]
    finished(tmp_path / "raygnn_runs/first")
    assert list(listed()[1]) == ["first"] and list(listed(tmp_path / "raygnn_runs/first")[1]) == ["."]
    result = CliRunner().invoke(app, ["runs", str(tmp_path / "typo")])
    assert result.exit_code == 2 and "typo cannot be used" in result.stderr


def test_runs_of_the_last_release(tmp_path):
    text, rows = listed(RELEASED / "stored/pages")
    assert re.fullmatch(r"succeeded .* 3/3 accuracy 0.4118", rows["finished"]) and "differ" not in text
    assert re.fullmatch(r"interrupted .* 1/3 accuracy 0.3529 so far", rows["interrupted"])
    text, rows = listed(RELEASED)
    assert "unreadable" not in text and "Compare scores only within a group" in text
    assert "task.loss=released_loss:loss" in rows["own-model/with-loss"]
    report = raygnn.report(RELEASED / "stored/pages/finished", finished(tmp_path / "new"))
    assert re.search("defaults +0.1 +current", str(report)) and "hub_degree" not in str(report) and not ranks(report)


def test_secrets_stay_hidden(tmp_path, monkeypatch):
    for name in ("one", "two"):
        monkeypatch.setenv("HUB_TOKEN", f"SECRET-from-the-environment-{name}")
        monkeypatch.setenv("ACT", f"SECRET-{name}")
        args = {"key": "${HUB_TOKEN}", "act": "${ACT}", "login": [{"password": f"SECRET-{name}"}], "pad_token": name}
        args["uri"] = f"postgres://me:SECRET@host/{name}?key=SECRET"
        finished(tmp_path / name, {"model": {"import": "net:Net", "args": args}})
    old = shutil.copytree(RELEASED / "own-model/finished", tmp_path / "old")
    spec = re.sub(
        r"\n  args:.*(\n    .*)*", "\n  args: {hub: SECRET-that-was-expanded}", (old / "spec.yaml").read_text()
    )
    (old / "spec.yaml").write_text(spec)
    reports = [raygnn.report(*runs) for runs in ([tmp_path / "one"], [old], sorted(tmp_path.iterdir()))]
    for text in (listed(tmp_path)[0], *map(str, reports), *(each._repr_html_() for each in reports)):
        assert "SECRET" not in text and "model.args" in text
    assert "model.args.pad_token=one" in str(reports[0]) and "model.args.hub=***" in str(reports[1])
    assert len(set(re.findall(r"\$\{ACT\}#\w+", listed(tmp_path)[0]))) == 2


def test_runs_are_ranked_by_validation_and_not_by_test(tmp_path):
    runs = [
        finished(tmp_path / str(at), {"seed": at}, score=score, test=1 - score)
        for at, score in enumerate([0.5, 0.7, 0.5, 0.2])
    ]
    runs.append(finished(tmp_path / "unfinished", score=0.9, status="interrupted"))
    report = raygnn.report(*runs, finished(tmp_path / "unvalidated", score=None))
    assert ranks(report) == [("B", "1"), ("A", "2"), ("C", "2"), ("D", "4")]
    assert "B has the highest val accuracy, 0.7000, and A is 0.2000 behind." in str(report)
    assert "0.9000 so far" in str(report) and "no validation score to rank for F" in str(report)
    assert re.search(r"^run +seed\nA +0\nB +1\n", str(report), re.MULTILINE)

    errors = [finished(tmp_path / f"e{each}", {"task": "node_regression"}, each, metric="rmse") for each in (2, 1)]
    own = [finished(tmp_path / f"o{each}", score=each, metric="my:cost", minimize=True) for each in (2, 1)]
    assert ranks(raygnn.report(*errors)) == ranks(raygnn.report(*own)) == [("B", "1"), ("A", "2")]


def test_a_search_is_ranked_by_its_epochs_since_only_its_best_trial_has_a_final_pass(tmp_path):
    trials = [finished(tmp_path / str(each), score=each, status="trained") for each in (0.5, 0.6)]
    with running(tmp_path / "best") as folder:
        epochs, stopped = [{"epoch": 1, "val": {"accuracy": 0.7}}], {"callback": "f", "step": 1}
        folder.write_result("succeeded", metrics={"val": {"accuracy": 0.55}}, epochs=epochs, stopped=stopped)
    assert ranks(raygnn.report(*trials, tmp_path / "best")) == [("C", "1"), ("B", "2"), ("A", "3")]
    text, rows = listed(tmp_path)
    assert re.fullmatch("stopped .* accuracy 0.7000", rows["best"]) and "so far" not in text


@pytest.mark.parametrize(
    ("both", "other", "why"),
    [
        ({}, {"data": "b"}, "the data or split"),
        ({"overrides": LINKS}, {"overrides": LINKS | {"seed": 1}}, "the data or split"),
        ({}, {"metric": "macro_f1"}, "the metric"),
        ({"metric": "f1", "positive": "fraud"}, {"positive": "ok"}, "the metric"),
        ({"metric": "loss"}, {"overrides": {"task.class_weights": "balanced"}}, "the metric"),
    ],
)
def test_scores_that_mean_different_things_are_not_ranked(tmp_path, both, other, why):
    a, b = finished(tmp_path / "a", **both), finished(tmp_path / "b", score=0.9, **both | other)
    assert not ranks(report := raygnn.report(a, b)) and f"These runs differ in {why}," in str(report)
    assert sorted(ranks(raygnn.report(a, b, finished(tmp_path / "c", **both)))) == [("A", "1"), ("C", "1")]
    assert f"The groups differ in {why}." in listed(tmp_path)[0]


def test_the_speed_of_many_runs(tmp_path):
    slow, fast = make_run(tmp_path / "slow", [rank(0.359)], name=MARKUP), make_run(tmp_path / "fast", [rank(0.159)])
    result = CliRunner().invoke(app, ["report", *map(str, [slow, *[fast] * 27]), "--output", str(tmp_path / "a.html")])
    assert re.search(r"^AB +1 +100 +200 ms +2.00 s +2.00 +model computation$", result.stdout, re.MULTILINE)
    assert "<script" not in (tmp_path / "a.html").read_text() and "\x1b" not in result.stdout
    with pytest.raises(raygnn.InputError, match=r"report\(\*runs\)"):
        raygnn.report([slow, fast])
