"""`EventFile`: the `events.jsonl` in a run folder.

An object in a bucket cannot be appended to, so there events go to a local file, and a thread uploads its new lines now
and then. They go into a hidden folder of *parts*, each named by the offset at which it continues the file. Parts are
merged as they pile up, and the file itself is replaced when it has doubled and at the end. So a line is uploaded only a
few times, however long the run is.
"""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from raygnn.spec.errors import RunError
from raygnn.storage.folders import BLOCK_BYTES, Folder
from raygnn.telemetry.events import EventLog

EVENTS = "events.jsonl"
UPLOAD_S = 3.0
_PARTS_MERGED = 16  # This many parts become one, and this many of those again, so that a reader has few to fetch.
_READ_TRIES = 3


def read_events(folder: Folder, name: str = EVENTS) -> bytes:
    """Return an event file with its parts. If its run merges some meanwhile, read it again."""
    lines = bytearray()
    for _ in range(_READ_TRIES):
        try:
            listed = (folder / _parts_of(name)).sizes()
        except PermissionError:  # The right to read is enough for a finished run, which has no parts.
            return folder.read(name)
        lines = bytearray(folder.read(name))
        for part in _parts_from(folder, name, len(lines)):
            lines += part
        if all(int(start) + size <= len(lines) for start, size in listed.items() if start.isdecimal()):
            break
    return bytes(lines)


def delete_parts(folder: Folder, name: str = EVENTS) -> None:
    """Remove an event file's parts. Do so before starting the file afresh, or they could seem to continue it."""
    folder.delete_tree(_parts_of(name))


class EventFile:
    """Directs an `EventLog` to a file in `folder`, until `close`."""

    def __init__(self, folder: Folder, events: EventLog, confirm: Callable[[], None], name: str = EVENTS) -> None:
        """Append after the file's last complete line. `confirm` raises unless this job still has the folder's lock."""
        self._folder, self._events, self._confirm, self._name = folder, events, confirm, name
        self._uploading, self._closed = threading.Lock(), threading.Event()
        self._file: IO[bytes]
        if isinstance(folder.location, Path):
            (folder.location / name).touch()
            self._file = (folder.location / name).open("r+b")
        else:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 - `close` closes it
            with suppress(FileNotFoundError):
                self._file.writelines(folder.blocks(name, BLOCK_BYTES))
        self._file.writelines(_parts_from(folder, name, self._file.seek(0, os.SEEK_END)))
        self._file.truncate(_whole_lines(self._file))
        self._in_file = self._uploaded = 0  # The first upload replaces the file, and any parts of an earlier run.
        self._parts: list[tuple[int, int]] = []  # each part's offset, and how many times its lines were merged
        events.write_to(self._file)
        if isinstance(folder.location, str):
            threading.Thread(target=self._keep_uploading, name="raygnn-events", daemon=True).start()
        else:
            delete_parts(folder, name)  # A run folder that was copied from a bucket may have parts.

    def sync(self, *, whole: bool = False) -> None:
        """Flush the events, and upload them if the folder is in a bucket. With `whole`, leave no parts there."""
        with self._uploading:
            size = self._events.flush()
            if isinstance(self._folder.location, str) and size > (self._in_file if whole else self._uploaded):
                self._confirm()
                if whole or size >= 2 * self._in_file:
                    self._upload_file(size)
                else:
                    self._upload_part(size)

    def close(self) -> None:
        self._closed.set()
        try:
            with suppress(RunError):
                self.sync(whole=True)
        except OSError as error:
            self._events.say(f"Warning: the last events could not be written to {self._folder}: {error}")
        finally:
            self._events.write_to(None)
            self._file.close()

    def _upload_file(self, size: int) -> None:
        self._folder.write(self._name, self._read(0, size))
        self._in_file, self._uploaded, self._parts = size, size, []
        delete_parts(self._folder, self._name)

    def _upload_part(self, size: int) -> None:
        """Upload the new lines, together with the latest parts if those are due to be merged."""
        kept, start, merges, others = self._parts, self._uploaded, 0, _PARTS_MERGED - 1
        while len(kept) >= others and kept[-others][1] == merges:
            kept, start, merges = kept[:-others], kept[-others][0], merges + 1
        self._folder.write(_part(self._name, start), self._read(start, size))
        replaced, self._parts, self._uploaded = self._parts[len(kept) + 1 :], [*kept, (start, merges)], size
        for offset, _ in replaced:
            self._folder.delete(_part(self._name, offset))

    def _read(self, start: int, stop: int) -> bytes:
        self._file.seek(start)
        return self._file.read(stop - start)

    def _keep_uploading(self) -> None:
        while not self._closed.wait(UPLOAD_S):
            with suppress(OSError, RunError):
                self.sync()


def _parts_of(name: str) -> str:
    return f".{name}.parts"


def _part(name: str, offset: int) -> str:
    return f"{_parts_of(name)}/{offset:015}"


def _parts_from(folder: Folder, name: str, offset: int) -> Iterator[bytes]:
    """Yield the parts that continue a file of `offset` bytes. Any that a killed run left from a merge are skipped."""
    with suppress(FileNotFoundError):
        while part := folder.read(_part(name, offset)):
            offset += len(part)
            yield part


def _whole_lines(file: IO[bytes]) -> int:
    """Return the file's size up to its last newline. A killed run may have left half a line after that."""
    end = file.seek(0, os.SEEK_END)
    while end:
        start = file.seek(max(0, end - 4096))
        if (newline := file.read(end - start).rfind(b"\n")) >= 0:
            return start + newline + 1
        end = start
    return 0
