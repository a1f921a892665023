import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import safetensors.torch
import torch

import raygnn
from raygnn import InputError, RunError
from raygnn.reporting.record import Record
from raygnn.runs.checkpoints.files import Checkpoint
from raygnn.runs.folder.resuming import Identity
from raygnn.runs.folder.run_folder import RunFolder, read_result
from raygnn.runs.predictions import spool
from raygnn.runs.predictions.writer import PredictionWriter
from raygnn.storage.locations import open_folder
from raygnn.telemetry import event_file
from raygnn.telemetry.events import EventLog
from tests.support.graphs import make_store, untidy_graph
from tests.support.places import child, contents, eventually

KEYS = {"the input graph": "a", "training.epochs": 5, "training.shards": 2, "training.num_neighbors": [4, 4]}
JOB = Identity(KEYS, {"training.shards": 2})
IN_THIRD_EPOCH = Checkpoint(25, {"epochs": [{}, {}], "done": 5}, b"state")


def run_folder(place, changes=None, overwrite=False, events=None):
    events = events or EventLog(lambda _: None)
    return RunFolder(place.location, Identity(KEYS | (changes or {})), overwrite=overwrite, events=events)


@contextmanager
def claimed(place, events=None):
    with run_folder(place, events=events) as folder:
        folder.claim({"seed": 0}, JOB)
        yield folder


def leave_run(place, status, checkpoint=IN_THIRD_EPOCH):
    events = EventLog(lambda _: None)
    with claimed(place, events) as folder:
        events.say("earlier")
        if checkpoint:
            folder.checkpoints(2).write(checkpoint)
        folder.write_model(b"weights", {})
        folder.succeed() if status == "succeeded" else folder.write_result(status)


def notes(place):
    return [json.loads(line)["text"] for line in place.read("events.jsonl").splitlines()]


@pytest.mark.parametrize(
    ("status", "saved", "changes", "overwrite", "outcome"),
    [
        ("succeeded", True, {"training.shards": "auto"}, False, "finished"),
        ("succeeded", True, {"training.later": 1}, False, "training.later (was not set, now 1)."),
        ("succeeded", True, {"training.num_neighbors": "auto"}, False, "training.num_neighbors (was [4, 4], now auto)"),
        ("succeeded", True, {}, True, "afresh"),
        ("succeeded", True, {"training.epochs": 6}, False, "resumes"),
        ("succeeded", True, {"training.epochs": 6}, True, "afresh"),
        ("succeeded", False, {"training.epochs": 6}, False, "training.epochs (was 5, now 6), and has no checkpoint"),
        ("succeeded", True, {"training.epochs": 4}, False, "training.epochs (was 5, now 4)."),
        ("succeeded", False, {"training.num_neighbors": [3]}, False, "training.num_neighbors (was [4, 4], now [3])."),
        ("running", True, {"training.shards": "auto"}, False, "resumes"),
        ("interrupted", True, {"training.epochs": 9}, True, "resumes"),
        ("failed", True, {"training.epochs": 3}, False, "resumes"),
        ("failed", True, {"training.epochs": 2}, False, "training.epochs (was 5, now 2; 3 epochs begun)."),
        ("failed", True, {"training.epochs": 2}, True, "afresh"),
        ("failed", True, {"the input graph": "b", "training.shards": 3}, False, "the input graph, training.shards ("),
        ("failed", True, {"the input graph": "b"}, True, "afresh"),
        ("failed", False, {"the input graph": "b"}, False, "afresh"),
    ],
)
def test_what_becomes_of_an_earlier_run(place, status, saved, changes, overwrite, outcome):
    leave_run(place, status, IN_THIRD_EPOCH if saved else None)
    before, events = contents(place), EventLog(lambda _: None)
    folder = run_folder(place, changes, overwrite, events)
    if outcome not in ("finished", "resumes", "afresh"):
        with pytest.raises(InputError, match=f"differs in {re.escape(outcome)}.*--overwrite"):
            folder.__enter__()
        assert contents(place) == before
        return
    with folder:
        assert folder.finished == (outcome == "finished")
        assert folder.checkpoint == (IN_THIRD_EPOCH if outcome == "resumes" else None)
        assert folder.resumes == (JOB if outcome == "resumes" else None)
        if not folder.finished:
            events.say("later")
            folder.claim({}, Identity({"new": 1}))
    if outcome == "finished":
        assert contents(place) == before
        return
    assert read_result(place.location).items() >= {"status": "running", "identity": {"new": 1}}.items()
    assert notes(place) == (["earlier", "later"] if outcome == "resumes" else ["later"])
    assert place.sizes().keys() == (
        set(before) if outcome == "resumes" else {name for name in before if not name.startswith("checkpoints/")}
    )


def test_a_run_whose_checkpoints_are_all_damaged_starts_afresh_with_a_warning(place):
    leave_run(place, "running")
    place.write("checkpoints/000001-step-25/trainer.safetensors", b"stale")
    with claimed(place) as folder:
        assert folder.resumes is None
    assert "damaged checkpoint" in notes(place)[0] and (place / "checkpoints").names() == []


def test_a_line_that_was_cut_off_is_dropped(place):
    leave_run(place, "running")
    place.write("events.jsonl", place.read("events.jsonl") + b'{"text": "' + b"x" * 9000)
    events = EventLog(lambda _: None)
    with claimed(place, events):
        events.say("later")
    assert notes(place) == ["earlier", "later"]


def test_nothing_is_created_before_the_claim_which_looks_again(place):
    with run_folder(place) as late:
        assert place.names() == [] and not os.path.lexists(place.location)
        with claimed(place) as first:
            for start in (run_folder(place, overwrite=True).__enter__, lambda: late.claim({}, JOB)):
                with pytest.raises(InputError, match="another run is writing"):
                    start()
            first.succeed()
        with pytest.raises(InputError, match="has just used"):
            late.claim({}, JOB)
    assert read_result(place.location)["status"] == "succeeded"


HOLDER = f"""
from raygnn import RunError
from raygnn.runs.checkpoints.files import Checkpoint
from raygnn.telemetry.events import EventLog
from raygnn.runs.folder.run_folder import RunFolder
from raygnn.runs.folder.resuming import Identity
from raygnn.storage.buckets import lease
lease.RENEW_S, lease.EXPIRY_S = 0.2, 1.5
events = EventLog(lambda _: None)
with RunFolder(folder.location, Identity({KEYS}), overwrite=False, events=events) as run:
    run.claim({{}}, Identity({KEYS}))
    events.say("before the checkpoint")
    run.checkpoints(2).write({IN_THIRD_EPOCH})
    os.kill(os.getpid(), signal.SIGSTOP)
    events.say("too late")
    write = run.checkpoints(2).write
    for use in (lambda: write(Checkpoint(26, {{}}, b"")), lambda: run.write_result("failed"), run.verify):
        try:
            use()
        except RunError as error:
            print(error)
"""


@contextmanager
def frozen_holder(place):
    with child(HOLDER, place, stdout=subprocess.PIPE) as process:
        try:
            assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
            yield process
        finally:
            process.kill()


def test_a_killed_run_is_resumed_with_its_events(place):
    with frozen_holder(place):
        pass
    with claimed(place) as folder:
        assert folder.checkpoint == IN_THIRD_EPOCH
    assert notes(place)[0] == "before the checkpoint"


@pytest.mark.slow
def test_a_frozen_run_that_was_taken_over_writes_nothing_more(bucket):
    with frozen_holder(bucket) as process:
        leave_run(bucket, "succeeded")
        before = contents(bucket)
        process.send_signal(signal.SIGCONT)
        assert process.communicate(timeout=60)[0].count("has lost its lock") == 3
    assert contents(bucket) == before


def test_a_run_whose_folder_was_deleted_leaves_the_next_one_alone(tmp_path):
    place = open_folder(tmp_path / "run")
    with claimed(place) as first:
        shutil.rmtree(place.location)
        leave_run(place, "succeeded")
        with pytest.raises(RunError, match="has lost its lock"):
            first.write_result("failed")
    assert read_result(place.location)["status"] == "succeeded"


@pytest.mark.slow
def test_events_reach_a_bucket_while_the_run_goes_on(bucket, monkeypatch):
    monkeypatch.setattr(event_file, "UPLOAD_S", 0.1)
    events = EventLog(lambda _: None)
    with claimed(bucket, events):
        events.say("meanwhile")
        assert eventually(lambda: "events.jsonl" in bucket.names()) and notes(bucket) == ["meanwhile"]


def test_a_failed_run_has_no_metrics(place):
    leave_run(place, "failed")
    with pytest.raises(InputError, match="its status is failed"):
        raygnn.load_run(place.location).metrics  # noqa: B018


def test_a_finished_run_is_loaded(place):
    trained = torch.nn.Linear(2, 3)
    with claimed(place) as folder:
        folder.write_model(safetensors.torch.save(trained.state_dict()), {"import": "a:B", "args": None})
        folder.succeed(metrics={"val": {"accuracy": 0.5}})
    run = raygnn.load_run(f"{place}/", model=torch.nn.Linear(2, 3))
    assert (run.path, run.metrics) == (place.location, {"val": {"accuracy": 0.5}})
    assert torch.equal(run.model.weight, trained.weight)


@pytest.mark.parametrize("name", ["thesis.tex", "result.json"])
def test_a_folder_of_other_files_is_never_taken(place, name):
    place.write(name, b"{}")
    with pytest.raises(InputError, match="is not a run folder"):
        run_folder(place, overwrite=True).__enter__()
    assert contents(place) == {name: b"{}"}


def test_a_run_from_a_later_release_is_refused(tmp_path):
    (tmp_path / "result.json").write_text(json.dumps({"format": "raygnn-run", "version": 3}))
    with pytest.raises(InputError, match="Upgrade raygnn"):
        raygnn.load_run(tmp_path)


@pytest.mark.parametrize("splits", [("test", "other", "train", "val"), ("val",), ()])
def test_predictions_come_out_in_the_order_of_the_input(place, tmp_path, monkeypatch, splits):
    monkeypatch.setattr(spool, "_CHUNK_BYTES", 600)
    monkeypatch.setattr(spool, "CHUNKS_PER_FILE", 3)
    monkeypatch.setattr(spool, "LEAST_ORDERED_ROWS", 20)
    store, random = make_store(tmp_path, untidy_graph(), 3), np.random.default_rng(0)
    for name, data in contents(open_folder(store.path)).items():
        place.write(f"store/{name}", data)
    output, scores, split_of = place / "run", random.random((90, 3), np.float32), {}
    leave_run(output, "succeeded")
    writer = PredictionWriter(
        (place / "store").location, store.manifest, "node_classification", (output / "predictions").location
    )
    for split in splits:
        nodes = np.array(list(store.split(split)))
        split_of |= dict.fromkeys(nodes.tolist(), None if split == "other" else split)
        writer.add(split, np.arange(3), np.zeros((3, 3), np.float32))
        for rows in np.array_split(random.permutation(len(nodes)), 3):
            writer.add(split, rows, scores[nodes[rows]])
    assert (output / "predictions").visible_names() == []
    list(writer.finish())
    saved = raygnn.load_run(output.location).predictions
    assert (saved.classes, len(saved)) == ([0, 1, 2], len(split_of))
    assert saved.to_arrow().to_pylist() == [
        {
            "id": n,
            "prediction": scores[n].argmax(),
            "split": split_of[n],
            "score": scores[n].max(),
            "scores": list(scores[n]),
        }
        for n in sorted(split_of)
    ]


def test_a_terminal_gets_a_bar_and_users_text_stays_text():
    code = (
        "from raygnn.reporting.progress import Display\n"
        "with Display() as display:\n"
        "    display.show({'event': 'training_started', 'epochs': 2, 'steps': 8})\n"
        "    display.show({'event': 'step', 'epoch': 1, 'step': 3, 'loss': 0.5})\n"
        "    display.show({'event': 'note', 'text': '[bold]a label[/bold]'})\n"
    )
    screen, terminal = pty.openpty()
    env = {"TERM": "xterm", "PYTHONUTF8": "1"}
    subprocess.run([sys.executable, "-c", code], stdout=terminal, env=env, check=True)
    shown = os.read(screen, 2**16).decode()
    assert "━" in shown and "3/8" in shown and "[bold]a label[/bold]" in shown


def test_checkpoints_upload_only_new_events_which_a_report_and_a_finished_run_have(remote, server, monkeypatch):
    monkeypatch.setattr(event_file, "UPLOAD_S", 3600)
    events, texts = EventLog(lambda _: None), ["x" * 20_000, "one", "two"]
    with claimed(remote, events) as folder:
        for text in texts:
            events.say(text)
            folder.checkpoints(2).write(IN_THIRD_EPOCH)
        assert sum(len(request.body) for request in server.requests if "events.jsonl" in request.key) < 21_000
        assert [event["text"] for event in Record.read(remote.location).events] == texts
        folder.write_model(b"weights", {})
        folder.succeed()
        assert notes(remote) == texts
    assert [name for name in remote.sizes() if "events" in name] == ["events.jsonl"]


def test_a_run_that_starts_afresh_takes_no_events_of_a_killed_one(remote):
    leave_run(remote, "running", checkpoint=None)
    remote.write(f".events.jsonl.parts/{0:015}", b'{"text": "stale"}\n')
    with claimed(remote, events := EventLog(lambda _: None)):
        events.say("later")
    assert notes(remote) == ["later"]
