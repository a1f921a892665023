import json
import math

import pytest

from raygnn import InputError
from raygnn.runs.checkpoints.files import RECORD, STATE, Checkpoint, Checkpoints
from raygnn.storage.locations import open_folder
from tests.support.clusters import free_port
from tests.support.places import child, on_small_disk


def at(step):
    return Checkpoint(step, {"loss": [step / 3, 5e-324, -math.inf], "name": "é"}, bytes(range(step, step + 99)))


def test_the_newest_comes_back_exactly_and_old_ones_are_pruned(place):
    checkpoints = Checkpoints(place, 2, pytest.fail)
    assert checkpoints.latest() is None
    place.write("notes.txt", b"the user's")
    names = [checkpoints.write(at(step)) for step in (8, 10, 10)]
    assert names == ["000001-step-8", "000002-step-10", "000003-step-10"]
    assert place.names() == [*names[1:], "notes.txt"]
    assert Checkpoints(place, 2, pytest.fail).latest() == at(10)


@pytest.mark.parametrize(
    ("file", "change"),
    [(STATE, lambda data: b"\1" + data[1:]), (STATE, lambda data: data[:-1]), (STATE, None), (RECORD, lambda _: b"")],
)
def test_a_damaged_one_is_skipped_and_not_counted(place, file, change):
    said = []
    checkpoints = Checkpoints(place, 2, said.append)
    good, bad = checkpoints.write(at(1)), checkpoints.write(at(2))
    if change:
        place.write(f"{bad}/{file}", change(place.read(f"{bad}/{file}")))
    else:
        place.delete(f"{bad}/{file}")
    assert checkpoints.latest() == at(1)
    assert len(said) == 1 and f"damaged checkpoint {place}/{bad}: {file}" in said[0]
    newest = checkpoints.write(at(3))
    assert place.names() == [good, newest]


def test_no_flipped_bit_of_the_record_goes_unnoticed(tmp_path):
    checkpoints = Checkpoints(open_folder(tmp_path), 2, lambda _: None)
    checkpoints.write(at(1))
    file = tmp_path / checkpoints.write(at(2)) / RECORD
    whole = file.read_bytes()
    for bit in range(8 * len(whole)):
        flipped = bytearray(whole)
        flipped[bit // 8] ^= 1 << bit % 8
        file.write_bytes(flipped)
        found = checkpoints.latest()
        assert found == at(1) or (found == at(2) and json.loads(flipped) == json.loads(whole))


def test_one_from_a_later_release_is_refused(tmp_path):
    folder = open_folder(tmp_path)
    folder.write(f"000001-step-1/{RECORD}", b'{"format": "raygnn-checkpoint", "version": 3}')
    with pytest.raises(InputError, match=r"version 3.*Upgrade raygnn"):
        Checkpoints(folder, 2, pytest.fail).latest()


@pytest.mark.slow
def test_a_server_that_cannot_be_reached_is_not_damage(bucket, monkeypatch):
    checkpoints = Checkpoints(bucket, 2, pytest.fail)
    checkpoints.write(at(1))
    read = type(bucket).read

    def cut_off(folder, name):
        if name == STATE:
            monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{free_port()}")
        return read(folder, name)

    monkeypatch.setattr(type(bucket), "read", cut_off)
    with pytest.raises(OSError, match=f"{bucket}/000001-step-1/{STATE}"):
        checkpoints.latest()


@pytest.mark.parametrize("changes", [1, 2, 3, 4])
def test_a_kill_after_any_change_leaves_a_whole_one_and_no_warning(place, changes):
    checkpoints = Checkpoints(place, 1, pytest.fail)
    checkpoints.write(at(1))
    code = f"""
from raygnn.runs.checkpoints.files import Checkpoint, Checkpoints
made = []
def fatal(method):
    def change(*arguments):
        method(*arguments)
        made.append(method)
        if len(made) == {changes}:
            os.kill(os.getpid(), 9)
    return change
kind = type(folder)
kind.write, kind.delete = fatal(kind.write), fatal(kind.delete)
Checkpoints(folder, 1, print).write(Checkpoint(2, {{}}, b"new"))
"""
    assert child(code, place).wait(60) == -9
    assert checkpoints.latest() == (at(1) if changes == 1 else Checkpoint(2, {}, b"new"))
    name = checkpoints.write(at(3))
    assert place.sizes().keys() == {f"{name}/{RECORD}", f"{name}/{STATE}"}


def test_a_kill_inside_a_file_leaves_the_last_one(tmp_path):
    checkpoints = Checkpoints(open_folder(tmp_path), 2, pytest.fail)
    first = checkpoints.write(at(1))
    code = """
import resource
from raygnn.runs.checkpoints.files import Checkpoint, Checkpoints
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
Checkpoints(folder, 2, print).write(Checkpoint(2, {"text": "x" * 9000}, b"new"))
"""
    assert child(code, open_folder(tmp_path)).wait(60) < 0
    assert 5000 in open_folder(tmp_path).sizes().values() and checkpoints.latest() == at(1)
    last = checkpoints.write(at(3))
    assert open_folder(tmp_path).names() == [first, last]


@pytest.mark.parametrize("large", ["{}, bytes(300_000)", "{'text': 'x' * 300_000}, b''"])
def test_a_full_disk_leaves_the_last_one_whole(tmp_path, large):
    code = f"""
import sys, pathlib
from raygnn.runs.checkpoints.files import Checkpoint, Checkpoints
from raygnn.storage.locations import open_folder
folder = open_folder(pathlib.Path(sys.argv[1]))
checkpoints = Checkpoints(folder, 1, print)
checkpoints.write(Checkpoint(1, {{}}, b"old"))
try:
    checkpoints.write(Checkpoint(2, {large}))
except OSError as error:
    print(error.strerror, folder.names(), checkpoints.latest().state)
"""
    assert on_small_disk(code, tmp_path) == "No space left on device ['000001-step-1'] b'old'\n"
