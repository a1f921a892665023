"""Each write, rename and deletion of a publish fails in turn. The folder then has the old result or the new one."""

import errno
import itertools
import json
import os
import random
import uuid
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest

import raygnn
from raygnn import InputError, RunError
from raygnn.graph.build.publishing import StorePublisher
from raygnn.graph.format.store_files import open_store
from raygnn.runs.checkpoints.files import Checkpoint
from raygnn.runs.folder.resuming import Identity
from raygnn.runs.folder.run_folder import RunFolder, read_result
from raygnn.runs.folder.scoring_folder import ScoringFolder
from raygnn.storage import replacement
from raygnn.storage.locations import open_folder
from raygnn.telemetry.events import EventLog
from tests.support.places import contents

QUIET = EventLog(lambda _: None)


class Killed(BaseException):
    """After this, nothing that the process does has any effect."""


@contextmanager
def failing(place, at, is_killed):
    """Fail the change with the number `at`, before or after it takes effect. Yield the list of changes."""
    changes = []

    def counted(function, *arguments, **options):
        if any(".raygnn-lease" in str(each) for each in arguments):
            return function(*arguments, **options)
        changes.append(function)
        if is_killed and len(changes) > at:
            raise Killed
        if len(changes) == at + 1:
            if random.Random(at).random() < 0.3:  # Only the answer is lost.
                function(*arguments, **options)
            raise OSError(errno.EIO, "Input/output error")
        return function(*arguments, **options)

    def wrapped(function):
        return lambda *arguments, **options: counted(function, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        if isinstance(place.location, Path):
            patch.setattr(os, "fsync", lambda descriptor: None)
            targets = [(os, name) for name in ("replace", "rename", "unlink", "fsync")] + [(Path, "write_bytes")]
        else:
            targets = [(type(place), name) for name in ("write", "take", "move", "delete")]
        for owner, name in targets:
            patch.setattr(owner, name, wrapped(getattr(owner, name)))
        with suppress(Killed, OSError, RunError, InputError):
            yield changes


def every_failure(place, is_killed, prepare, publish):
    """Yield a folder for each change that `publish` makes, in which that change has failed."""
    for at in itertools.count():
        folder = place / uuid.uuid4().hex
        with prepare(folder) as prepared, failing(place, at, is_killed) as changes:
            publish(prepared)
        if len(changes) <= at:
            assert at > 5, "the faults were not injected"
            return
        yield folder


def plant(folder, seed, names):
    """Write files of the user's own in a seeded choice of these places."""
    chosen = {name: name.encode() for name in random.Random(seed).sample(names, 2)}
    for name, data in chosen.items():
        folder.write(name, data)
    return chosen


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.slow)])
def anywhere(request, tmp_path):
    return open_folder(tmp_path / "place") if request.param == "local" else request.getfixturevalue("bucket")


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_store_is_the_old_one_or_the_new_one(anywhere, tmp_path, is_killed):
    manifests, arrays = {}, {}
    for name, seed in (("old", 0), ("new", 1)):  # Their files have the same names and sizes.
        graph = {"synthetic": {"nodes": 20, "degree": 2, "features": 2, "seed": seed}, "partitions": 1}
        store = raygnn.partition(graph=graph, output=tmp_path / name)
        with closing(open_store(store.path)) as opened:
            few = ["nodes/0/global_id.npy", "parts/0/nodes/0/x.npy", "targets/train/y.npy"]
            for field in (opened.manifest.files, opened.manifest.checksums):
                for file in set(field) - set(few):
                    del field[file]
        manifests[name], arrays[name] = opened.manifest, {file: (store.path / file).read_bytes() for file in few}

    def publish(name, folder):
        def fill(target):
            for file, data in arrays[name].items():
                target.write(file, data)
            return manifests[name]

        StorePublisher(folder, manifests[name].fingerprint, 1, lambda: None, lambda _: None).publish(fill).close()

    @contextmanager
    def prepare(folder):
        publish("old", folder)
        own.update(plant(folder, 0, ["input.csv", "parts/0/nodes/0/x_copy.npy", "targets/notes.txt"]))
        yield folder

    own, seen = {}, set()
    for folder in every_failure(anywhere, is_killed, prepare, partial(publish, "new")):
        with closing(open_store(folder.location, download=True)) as store:
            (name,) = (name for name, each in manifests.items() if each.fingerprint == store.manifest.fingerprint)
        assert {file: folder.read(store.manifest.path_of(file)) for file in arrays[name]} == arrays[name]
        seen.add(name)
        publish("new", folder)
        left = {name.rpartition("/")[2] for name in folder.sizes().keys() - own.keys() if not name.endswith(".draft")}
        assert left == {"manifest.json", "global_id.npy", "x.npy", "y.npy"} and own.items() <= contents(folder).items()
        assert sum(name.endswith("/x.npy") for name in folder.sizes()) == 1
    assert seen == {"old", "new"}


def visible(folder, leaving_out=()):
    files = {name: data for name, data in contents(folder).items() if "/." not in f"/{name}"}
    return {name: data for name, data in files.items() if name not in leaving_out}


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_runs_results_are_the_old_ones_or_the_new_ones(anywhere, is_killed):
    parts = {"old": 3, "new": 2}

    def claimed(folder, epochs):
        identity = Identity({"training.epochs": epochs})
        run = RunFolder(folder.location, identity, overwrite=False, events=QUIET).__enter__()
        run.claim({}, identity)
        return run

    def publish(name, run):
        run.write_model(name.encode(), {"of": name})
        for part in range(parts[name]):
            open_folder(run.predictions).write(f"part-{part:05}.parquet", name.encode())
        run.succeed(of=name)

    @contextmanager
    def prepare(folder):
        with closing_run(claimed(folder, 1)) as run:
            run.checkpoints(1).write(Checkpoint(1, {"epochs": [{}], "done": 0}, b""))
            publish("old", run)
        own.update(plant(folder, 1, ["model/model.onnx", "predictions/reviewed.csv", "predictions/part-00009.parquet"]))
        with closing_run(claimed(folder, 2)) as run:
            yield run

    @contextmanager
    def closing_run(run):
        try:
            yield run
        finally:
            with pytest.MonkeyPatch.context() as patch:
                if is_killed:
                    patch.setattr(replacement, "recover", lambda *_: None)
                run.__exit__()

    own, seen = {}, set()
    for folder in every_failure(anywhere, is_killed, prepare, partial(publish, "new")):
        result = read_result(folder.location)
        name = "new" if result["status"] == "succeeded" else "old"
        found = {key: data for key, data in visible(folder, own).items() if key.startswith(("model/", "predictions/"))}
        assert name.encode() in found.pop("model/model.json") and result.get("of", "old") == name
        files = ["model/model.safetensors", *(f"predictions/part-{part:05}.parquet" for part in range(parts[name]))]
        assert found == dict.fromkeys(files, name.encode()) and own.items() <= contents(folder).items()
        seen.add(name)
    assert seen == {"old", "new"}


@pytest.mark.parametrize("is_killed", [False, True])
def test_predictions_are_the_old_ones_or_the_new_ones(anywhere, is_killed):
    files = {"old": ["part-00000.parquet", "part-00001.parquet", "_embeddings/a/part-00000.parquet"]}
    files["new"] = files["old"][:2]

    def publish(name, scoring):
        for file in files[name]:
            open_folder(scoring.predictions).write(file, name.encode())
        scoring.complete({"of": name})

    @contextmanager
    def prepare(folder):
        with ScoringFolder(folder.location, overwrite=True, events=QUIET) as scoring:
            scoring.claim()
            publish("old", scoring)
        folder.write("_embeddings/a/mine.npy", b"mine")
        with pytest.MonkeyPatch.context() as patch, ScoringFolder(folder.location, overwrite=True, events=QUIET) as new:
            new.claim()
            yield new
            if is_killed:
                patch.setattr(replacement, "recover", lambda *_: None)

    seen = set()
    for folder in every_failure(anywhere, is_killed, prepare, partial(publish, "new")):
        if "_SUCCESS" not in folder.names():  # Killed among the moves, which the next command finishes.
            assert is_killed
            with ScoringFolder(folder.location, overwrite=True, events=QUIET) as scoring:
                scoring.claim()
        found = visible(folder, ["_events.jsonl"])
        name = "new" if b"new" in found.pop("_SUCCESS") else "old"
        assert found == dict.fromkeys(files[name], name.encode()) | {"_embeddings/a/mine.npy": b"mine"}
        seen.add(name)
    assert seen == {"old", "new"}


@pytest.mark.parametrize("name", ["../thesis.tex", "link/thesis.tex"])
def test_a_journal_cannot_reach_outside_its_folder(tmp_path, name):
    (tmp_path / "thesis.tex").write_text("mine")
    folder = open_folder(tmp_path / "run")
    folder.write(".raygnn-new-0123456789ab/result.json", b"{}")
    (tmp_path / "run/link").symlink_to(tmp_path)
    journal = {"format": "raygnn-journal", "version": 1, "staging": ".raygnn-new-0123456789ab", "files": []}
    folder.write(replacement.JOURNAL, json.dumps(journal | {"record": "result.json", "remove": [name]}).encode())
    with pytest.raises(InputError, match="outside its folder"):
        replacement.recover(folder, lambda: None)
    assert (tmp_path / "thesis.tex").read_text() == "mine"


@pytest.mark.parametrize("name", ["part-00001.parquet", "_embeddings/a/part-00000.parquet"])
def test_a_users_file_is_not_replaced_by_a_new_one_of_its_name(anywhere, name):
    def publish(*files):
        with ScoringFolder(anywhere.location, overwrite=True, events=QUIET) as scoring:
            scoring.claim()
            for file in files:
                open_folder(scoring.predictions).write(file, b"scores")
            scoring.complete({})

    publish("part-00000.parquet")
    anywhere.write(name, b"mine")
    before = visible(anywhere, ["_events.jsonl"])
    with pytest.raises(InputError, match=f"did not write .*/{name}, and needs that name"):
        publish("part-00000.parquet", name)
    assert visible(anywhere, ["_events.jsonl"]) == before
