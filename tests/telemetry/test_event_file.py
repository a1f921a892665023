"""Events in a bucket: what is uploaded, and what a reader or a resumed run finds at any moment."""

import json
from dataclasses import dataclass, field

import pytest

from raygnn.storage.folders import LocalFolder
from raygnn.telemetry import event_file
from raygnn.telemetry.event_file import EVENTS, EventFile, read_events
from raygnn.telemetry.events import EventLog


@dataclass(frozen=True)
class Objects:
    """The calls that an `EventFile` makes of a bucket's folder. `history` has its files after each change."""

    files: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    uploads: list = field(default_factory=list)
    location: str = "s3://bucket/run"
    prefix: str = ""

    def __truediv__(self, name):
        return Objects(self.files, prefix=f"{name}/")

    def sizes(self):
        inside = {name: data for name, data in self.files.items() if name.startswith(self.prefix)}
        return {name.removeprefix(self.prefix): len(data) for name, data in inside.items()}

    def read(self, name):
        if name not in self.files:
            raise FileNotFoundError(name)
        return self.files[name]

    def blocks(self, name, size):
        return [self.read(name)]

    def write(self, name, data):
        self.files[name] = data
        self.uploads.append(len(data))
        self.history.append(dict(self.files))

    def delete(self, name):
        del self.files[name]
        self.history.append(dict(self.files))

    def delete_tree(self, name):
        for each in (self / name).sizes():
            self.delete(f"{name}/{each}")


@pytest.fixture(autouse=True)
def no_uploads_by_the_clock(monkeypatch):
    monkeypatch.setattr(event_file, "UPLOAD_S", 3600)


def write(folder, numbers):
    """Upload after each event, as a checkpoint does. Return the open file."""
    file = EventFile(folder, events := EventLog(lambda _: None), lambda: None)
    for number in numbers:
        events.emit("step", time=0, step=number)
        file.sync()
    return file


def steps(lines):
    return [json.loads(line)["step"] for line in lines.splitlines()]


def test_a_line_is_uploaded_only_a_few_times_and_the_end_leaves_one_file():
    file = write(folder := Objects(), range(2000))
    assert steps(read_events(folder)) == list(range(2000)) and max(map(len, folder.history)) < 50
    file.close()
    assert list(folder.files) == [EVENTS] and steps(folder.files[EVENTS]) == list(range(2000))
    assert sum(folder.uploads) < 6 * len(folder.files[EVENTS])


def test_after_a_kill_at_any_change_no_uploaded_line_is_lost_or_repeated(monkeypatch):
    monkeypatch.setattr(event_file, "_PARTS_MERGED", 3)
    write(folder := Objects(), range(60)).close()
    counts = []
    for files in folder.history:
        counts.append(len(found := steps(read_events(Objects(files)))))
        assert found == list(range(len(found)))
        write(resumed := Objects(files), [-1]).close()
        assert list(resumed.files) == [EVENTS] and steps(resumed.files[EVENTS]) == [*found, -1]
    assert counts == sorted(counts) and set(counts) == set(range(1, 61))


def test_a_reader_whose_parts_are_merged_away_reads_again(monkeypatch):
    file, read = write(folder := Objects(), range(12)), Objects.read

    def closing_meanwhile(self, name):
        data = read(self, name)
        monkeypatch.setattr(Objects, "read", read)
        file.close()
        return data

    assert len(folder.files) > 1
    monkeypatch.setattr(Objects, "read", closing_meanwhile)
    assert steps(read_events(folder)) == list(range(12))


def test_a_crashed_run_that_is_copied_to_a_disk_keeps_its_events(tmp_path):
    file, copy = write(folder := Objects(), range(12)), LocalFolder(tmp_path)
    for name, data in folder.files.items():
        copy.write(name, data)
    file.close()
    assert len(copy.sizes()) > 1 and steps(read_events(copy)) == list(range(12))
    write(copy, [12]).close()
    assert copy.names() == [EVENTS] and steps(copy.read(EVENTS)) == list(range(13))
