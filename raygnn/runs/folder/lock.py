"""`LockedFolder`: an output folder that only one job at a time may write to."""

from contextlib import ExitStack
from typing import Self

from raygnn.spec.errors import InputError, RunError
from raygnn.storage.folders import Location, WriterLock, lock_lost
from raygnn.storage.locations import open_folder
from raygnn.telemetry.events import EventLog


class LockedFolder:
    """A folder and its writer lock. A subclass takes the lock, and leaving the `with` block releases it."""

    def __init__(self, location: Location, events: EventLog) -> None:
        self.location = location
        self._folder, self._events = open_folder(location), events
        self._lock: WriterLock | None = None
        self._closing = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._closing.close()

    def verify(self) -> None:
        """Raise if the lock is known to be lost. This does no I/O."""
        if self._lock is not None and self._lock.lost:
            raise lock_lost(self._folder)

    def confirm(self) -> None:
        """Raise unless this job still has the lock. Call it before each write.

        Unlike `verify`, it asks the storage if there is any doubt, as after this process was frozen.
        """
        if self._lock is None:
            raise RunError(f"This run has no lock on {self._folder}, and may not write to it")
        self._lock.confirm()
        self.verify()

    def _take_lock(self) -> None:
        with self._folder.first_contact("output"):
            self._lock = self._folder.try_lock(self._events.say)
        if self._lock is None:
            raise InputError(f"output: another run is writing to {self._folder}. Wait for it, or choose another output")
        self._closing.callback(self._release, self._lock)
        self._folder = self._lock.fenced(self._folder)

    def _release(self, lock: WriterLock) -> None:
        self._lock = None
        lock.release()
