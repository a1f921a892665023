"""Memory that a machine's node agents have promised and that no reading shows yet, so that no two jobs spend it."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from raygnn.storage.locks import Lock, taking_turns, try_lock

_TIMEOUT_S = 5


class Ledger:
    """A file for each agent that has promises out, locked while that agent lives."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder or Path(tempfile.gettempdir()) / f"raygnn-promises-{os.getuid()}"
        self._own = self._folder / uuid.uuid4().hex
        self._lock: Lock | None = None

    @contextmanager
    def turn(self) -> Iterator[int]:
        """Yield the bytes that others have promised. No other agent decides anything until the block ends."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        with taking_turns(self._folder, _TIMEOUT_S):
            yield sum(_promised_in(file) for file in self._folder.iterdir() if file != self._own)

    @property
    def has_promises(self) -> bool:
        return self._lock is not None

    def promise(self, size: int) -> None:
        """Replace this agent's entry. It belongs inside `turn`."""
        if size > 0:
            self._own.write_text(str(size))
            self._lock = self._lock or try_lock(self._own)
        elif self._lock is not None:
            self._own.unlink(missing_ok=True)
            self._lock.release()
            self._lock = None


def _promised_in(file: Path) -> int:
    with suppress(OSError, ValueError):
        lock = try_lock(file)
        if lock is None:
            return int(file.read_text())
        lock.release()
        file.unlink()
    return 0
