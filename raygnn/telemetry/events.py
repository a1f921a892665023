"""A run's events: a line of JSON for each thing that happens, written as it does."""

import errno
import json
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from raygnn.telemetry.clock import Clock

Event = dict[str, Any]
_LONGEST_PERIOD_S = 30


class EventLog:
    """Any thread may use it. Lines are held while there is no file, or no room in it."""

    def __init__(self, listener: Callable[[Event], None]) -> None:
        self._listeners = [listener]
        self._file: IO[bytes] | None = None
        self._size = 0
        self._held: deque[bytes] = deque()
        self._lock = threading.RLock()

    def write_to(self, file: IO[bytes] | None) -> None:
        """Append to `file` from now on."""
        with self._lock:
            self.flush()
            self._file, self._size = file, os.fstat(file.fileno()).st_size if file else 0
            self.flush()

    def emit(self, event: str, **fields: Any) -> None:
        with self._lock:
            record = {"time": time.time(), "event": event, **fields}
            line = json.dumps(_finite(record), ensure_ascii=False) + "\n"
            self._held.append(line.encode(errors="backslashreplace"))
            self.flush()
            try:
                for listener in self._listeners:
                    listener(record)
            except OSError as error:  # What it prints may go to the same full disk.
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise

    @contextmanager
    def also_to(self, listener: Callable[[Event], None]) -> Iterator[None]:
        self._listeners = [*self._listeners, listener]
        try:
            yield
        finally:
            self._listeners = [each for each in self._listeners if each is not listener]

    def say(self, text: str) -> None:
        self.emit("note", text=text)

    def flush(self) -> int:
        """Write the lines for which there is room, and return the size of the file's whole lines."""
        with self._lock:
            while self._file is not None and self._held:
                line, written = self._held[0], 0
                with suppress(OSError):
                    written = os.pwrite(self._file.fileno(), line, self._size)
                if written < len(line):
                    with suppress(OSError):
                        os.ftruncate(self._file.fileno(), self._size)
                    break
                self._size += written
                self._held.popleft()
            return self._size


class Pace:
    """For events that recur: each second at first, and more rarely as a run gets long, so that its file stays small."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._began = self._last = clock.now()

    def is_due(self) -> bool:
        now = self._clock.now()
        if is_due := now - self._last >= min(_LONGEST_PERIOD_S, max(1, (now - self._began) / 60)):
            self._last = now
        return is_due


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
