"""`EventLog`: a run's events, each written as a line of JSON and passed to listeners as it happens."""

import errno
import json
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from raygnn.telemetry.clock import Clock

Event = dict[str, Any]
_LONGEST_PERIOD_S = 30
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


class EventLog:
    """Writes events to a file and passes them to listeners, such as the progress display. It is thread-safe.

    Lines wait in memory until there is a file, and while its disk is full.
    """

    def __init__(self, listener: Callable[[Event], None]) -> None:
        self._listeners = [listener]
        self._file: IO[bytes] | None = None
        self._size = 0
        self._unwritten = bytearray()
        self._lock, self._is_batching = threading.RLock(), False

    def write_to(self, file: IO[bytes] | None) -> None:
        """Append to `file` from now on."""
        with self._lock:
            self.flush()
            self._file, self._size = file, os.fstat(file.fileno()).st_size if file else 0
            self.flush()

    def emit(self, event: str, **fields: Any) -> None:
        """Write an event and pass it to the listeners. `event` is its kind, such as `step`.

        Its `time` is now, unless `fields` has one.
        """
        with self._lock:
            record = {"time": time.time(), "event": event, **fields}
            try:
                line = _encode(record)
            except ValueError:
                line = _encode(_finite(record))
            self._unwritten += f"{line}\n".encode(errors="backslashreplace")
            if not self._is_batching:
                self.flush()
            self._call_listeners(record)

    @contextmanager
    def batched(self) -> Iterator[None]:
        """Write the events of a short `with` block together at its end, in one system call."""
        with self._lock:
            try:
                self._is_batching = True
                yield
            finally:
                self._is_batching = False
                self.flush()

    def notify(self, event: str, **fields: Any) -> None:
        """Pass an event to the listeners only. It is not written to the file."""
        with self._lock:
            self._call_listeners({"time": time.time(), "event": event, **fields})

    @contextmanager
    def also_to(self, listener: Callable[[Event], None]) -> Iterator[None]:
        """Add a listener for the length of a `with` block."""
        self._listeners = [*self._listeners, listener]
        try:
            yield
        finally:
            self._listeners = [each for each in self._listeners if each is not listener]

    def say(self, text: str) -> None:
        """Emit a `note`: a line of the log that the user reads."""
        self.emit("note", text=text)

    def flush(self) -> int:
        """Write the lines for which there is room, and return the size of the file's whole lines."""
        with self._lock:
            if self._file is not None and self._unwritten:
                lines, written = self._unwritten, 0
                with suppress(OSError):
                    written = os.pwrite(self._file.fileno(), lines, self._size)
                whole = lines.rfind(b"\n", 0, written) + 1
                del lines[:whole]
                self._size += whole
                if lines:
                    with suppress(OSError):
                        os.ftruncate(self._file.fileno(), self._size)
            return self._size

    def _call_listeners(self, record: Event) -> None:
        try:
            for listener in self._listeners:
                listener(record)
        except OSError as error:  # A listener may print to the same full disk.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise


class Pace:
    """A rate limit for periodic events: one a second at first, and one in 30 s in a long run, to keep its log small."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._began = self._last = clock.now()

    def is_due(self) -> bool:
        now = self._clock.now()
        if is_due := now - self._last >= min(_LONGEST_PERIOD_S, max(1, (now - self._began) / 60)):
            self._last = now
        return is_due


def _finite(value: Any) -> Any:
    """Replace NaN and the infinities, which JSON lacks, with None."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
