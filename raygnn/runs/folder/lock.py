"""An output folder that one job at a time may write to."""

from contextlib import ExitStack
from typing import Self

from raygnn.spec.errors import InputError, RunError
from raygnn.storage.folders import Location, WriterLock, lock_lost
from raygnn.storage.locations import open_folder
from raygnn.telemetry.events import EventLog


class LockedFolder:
    def __init__(self, location: Location, events: EventLog) -> None:
        self.location = location
        self._folder, self._events = open_folder(location), events
        self._hold: WriterLock | None = None
        self._closing = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._closing.close()

    def verify(self) -> None:
        """Raise if the lock is known to be lost. This does no I/O."""
        if self._hold is not None and self._hold.lost:
            raise lock_lost(self._folder)

    def confirm(self) -> None:
        """As `verify`, but find out if in doubt, as after this process was frozen. Call it before writing."""
        if self._hold is None:
            raise RunError(f"This run does not hold {self._folder}, and may not write to it")
        self._hold.confirm()
        self.verify()

    def _take_lock(self) -> None:
        with self._folder.first_contact("output"):
            self._hold = self._folder.try_lock(self._events.say)
        if self._hold is None:
            raise InputError(f"output: another run is writing to {self._folder}. Wait for it, or choose another output")
        self._closing.callback(self._release, self._hold)
        self._folder = self._hold.fenced(self._folder)

    def _release(self, hold: WriterLock) -> None:
        self._hold = None
        hold.release()
