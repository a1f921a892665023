"""`OutputFolder`: a locked folder whose results are replaced atomically."""

from collections.abc import Collection
from contextlib import suppress

from raygnn.runs.folder.lock import LockedFolder
from raygnn.spec.errors import InputError, RunError
from raygnn.storage import replacement
from raygnn.storage.folders import Folder, Location
from raygnn.telemetry.events import EventLog


class OutputFolder(LockedFolder):
    """New results go to a hidden staging folder, and replace the earlier ones in one commit."""

    def __init__(self, location: Location, events: EventLog) -> None:
        super().__init__(location, events)
        self._staging = replacement.new_staging_name()
        self.has_committed = False

    def recover(self) -> None:
        """Take the lock, and complete or discard what an earlier writer left unfinished."""
        self._take_lock()
        replacement.recover(self._folder, self.confirm)
        self._closing.callback(self._drop_staged)

    @property
    def _staged(self) -> Folder:
        return self._folder / self._staging

    def _commit(self, record: str, content: bytes, earlier: Collection[str]) -> None:
        replacement.commit(self._folder, self._staging, (record, content), earlier=earlier, confirm=self.confirm)
        self.has_committed = True

    def _drop_staged(self) -> None:
        with suppress(OSError, InputError, RunError):
            replacement.recover(self._folder, self.confirm)
