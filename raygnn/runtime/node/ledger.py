"""Memory that node agents have promised to starting workers, shared among all the jobs on a machine.

The operating system still shows such memory as free, so without the ledger two jobs could both count on it.
"""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from raygnn.storage.locks import Lock, taking_turns, try_lock

_TIMEOUT_S = 5


class Ledger:
    """One agent's entry in the ledger: a file with its promised bytes, which is locked while that agent lives."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder or Path(tempfile.gettempdir()) / f"raygnn-promises-{os.getuid()}"
        self._own = self._folder / uuid.uuid4().hex
        self._lock: Lock | None = None

    @contextmanager
    def turn(self) -> Iterator[int]:
        """Lock the ledger for the block, and yield the bytes that other agents have promised."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        with taking_turns(self._folder, _TIMEOUT_S):
            yield sum(_promised_in(file) for file in self._folder.iterdir() if file != self._own)

    @property
    def has_promises(self) -> bool:
        return self._lock is not None

    def promise(self, size: int) -> None:
        """Set the bytes that this agent has promised. Call this inside `turn`."""
        if size > 0:
            self._own.write_text(str(size))
            self._lock = self._lock or try_lock(self._own)
        elif self._lock is not None:
            self._own.unlink(missing_ok=True)
            self._lock.release()
            self._lock = None


def _promised_in(file: Path) -> int:
    """Return the bytes in another agent's entry. A dead agent's entry is deleted, and counts as 0."""
    with suppress(OSError, ValueError):
        lock = try_lock(file)
        if lock is None:
            return int(file.read_text())
        lock.release()
        file.unlink()
    return 0
