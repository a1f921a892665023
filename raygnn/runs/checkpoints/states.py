"""A trainer's serialised state, as the driver holds it: in memory if it is small, and otherwise in a file."""

import os
import shutil
import weakref
from dataclasses import dataclass
from pathlib import Path

from raygnn.storage.folders import Folder, LocalFolder


@dataclass(frozen=True)
class StateFile:
    """A file that holds a state: a checkpoint's own, or a temporary one."""

    folder: Folder
    name: str

    @classmethod
    def temporary(cls, path: Path) -> "StateFile":
        """Return a state whose file is deleted once nothing refers to it."""
        state = cls(LocalFolder(path.parent), path.name)
        weakref.finalize(state, path.unlink, missing_ok=True)
        return state

    def copy_to(self, path: Path) -> None:
        """Make `path` a hard link to the file, or a copy where that is not possible."""
        with self.folder.fetched([self.name]) as local:
            try:
                os.link(local / self.name, path)
            except OSError:
                shutil.copyfile(local / self.name, path)


SavedState = bytes | StateFile
