"""A holder freezes with a request in flight: the server holds the request back until a successor has done its work."""

import json

import pytest

from raygnn import RunError
from raygnn.runs.folder.resuming import Identity
from raygnn.runs.folder.run_folder import RunFolder, read_result
from raygnn.storage.buckets import fencing, objects
from raygnn.telemetry.events import EventLog
from tests.support.fake_bucket import error
from tests.support.places import contents

JOB = Identity({"seed": 0})


def held(folder):
    return folder.try_lock(lambda _: None).fenced(folder)


def hold_back(server, method, ending, meanwhile):
    server.intercept(method, ending, lambda request: [meanwhile(), server.serve(request)][1])


def files(folder):
    return {name: data for name, data in contents(folder).items() if not name.startswith(".")}


@pytest.mark.parametrize("written_before", [False, True])
@pytest.mark.parametrize("method", ["PUT", "HEAD"])
def test_a_late_write_does_not_replace_a_successors(remote, server, written_before, method):
    first = held(remote) / "inner"
    if written_before:
        (first if method == "PUT" else remote / "inner").write("a", b"early")
    hold_back(server, method, "/a", lambda: held(remote).write("inner/a", b"successor's"))
    with pytest.raises(RunError, match=r"has lost its lock on .*a place: another run"):
        first.write("a", b"late")
    assert files(remote) == {"inner/a": b"successor's"}


def test_a_late_result_does_not_replace_that_of_the_same_job_resumed(remote, server):
    def run():
        return RunFolder(remote.location, JOB, overwrite=False, events=EventLog(lambda _: None))

    with run() as first:
        first.claim({}, JOB)
        second = run()
        hold_back(server, "PUT", "result.json", lambda: second.__enter__().claim({}, JOB))
        with pytest.raises(RunError, match="has lost its lock"):
            first.write_result("failed")
    assert read_result(remote.location)["status"] == "running"
    second.write_result("succeeded")
    second.__exit__()
    assert json.loads(remote.read("result.json"))["status"] == "succeeded"


def test_a_successor_writes_over_what_landed_before_its_own_write(remote, server):
    first = held(remote)
    first.write("a", b"early")
    second = held(remote)
    hold_back(server, "PUT", "/a", lambda: first.write("a", b"late"))
    second.write("a", b"successor's")
    assert files(remote) == {"a": b"successor's"}


def test_a_write_whose_answer_was_lost_succeeds(remote, server):
    folder = held(remote)
    for data in (b"created", b"replaced"):
        server.intercept("PUT", "a.json", lambda request: server.serve(request) and error(503, "SlowDown"))
        folder.write("a.json", data)
        assert files(remote) == {"a.json": data}


def test_a_holder_may_delete_move_and_write_again(remote):
    folder = held(remote)
    for _ in range(2):
        folder.write("inner/a", b"1")
        folder.move("inner/a", "b")
        folder.write("b", b"2")
        folder.write("inner/a", b"3")
        assert files(remote) == {"inner/a": b"3", "b": b"2"}
        folder.delete("inner")


@pytest.mark.parametrize(
    "change",
    [
        lambda f: f.delete("a"),
        lambda f: f.move("a", "b"),
        lambda f: f.write("a", bytes(30)),
        lambda f: f.write("c", b""),
    ],
    ids=["delete", "move", "upload", "create"],
)
def test_a_holder_that_does_not_yet_know_of_its_successor_changes_nothing(remote, monkeypatch, change):
    monkeypatch.setattr(fencing, "MOST_FENCED_BYTES", 20)
    monkeypatch.setattr(objects, "PART_BYTES", 10)
    first = held(remote)
    held(remote).write("a", b"successor's")
    with pytest.raises(RunError, match="has lost its lock"):
        change(first)
    assert files(remote) == {"a": b"successor's"}
