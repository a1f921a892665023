"""`EventFile`: the `events.jsonl` in a run folder.

An object in a bucket cannot be appended to, so there events go to a local file, which a thread uploads now and then.
"""

import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from raygnn.spec.errors import RunError
from raygnn.spec.units import MB
from raygnn.storage.folders import BLOCK_BYTES, Folder
from raygnn.telemetry.events import EventLog

EVENTS = "events.jsonl"
UPLOAD_S, UPLOAD_S_PER_MB = 3.0, 4.0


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
        self._uploaded = self._file.truncate(_whole_lines(self._file))
        events.write_to(self._file)
        if isinstance(folder.location, str):
            threading.Thread(target=self._keep_uploading, name="raygnn-events", daemon=True).start()

    def sync(self) -> None:
        """Flush the events, and upload them if the folder is in a bucket."""
        with self._uploading:
            size = self._events.flush()
            if isinstance(self._folder.location, str) and size > self._uploaded:
                self._confirm()
                self._file.seek(0)
                self._folder.write(self._name, self._file.read(size))
                self._uploaded = size

    def close(self) -> None:
        self._closed.set()
        try:
            with suppress(RunError):
                self.sync()
        except OSError as error:
            self._events.say(f"Warning: the last events could not be written to {self._folder}: {error}")
        finally:
            self._events.write_to(None)
            self._file.close()

    def _keep_uploading(self) -> None:
        while not self._closed.wait(UPLOAD_S + UPLOAD_S_PER_MB * self._uploaded / MB):
            with suppress(OSError, RunError):
                self.sync()


def _whole_lines(file: IO[bytes]) -> int:
    """Return the file's size up to its last newline. A killed run may have left half a line after that."""
    end = file.seek(0, os.SEEK_END)
    while end:
        start = file.seek(max(0, end - 4096))
        if (newline := file.read(end - start).rfind(b"\n")) >= 0:
            return start + newline + 1
        end = start
    return 0
