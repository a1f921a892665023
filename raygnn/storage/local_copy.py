"""A node's copy of some of a store's arrays, which the other processes on that node map read-only.

The copy is one unnamed temporary file, which others open through its owner's entry in `/proc`. However the processes
end, the kernel frees the file with the last of them, so there is never anything to clean up.
"""

import os
import tempfile
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, BinaryIO
from weakref import WeakValueDictionary

import numpy as np

from raygnn.spec.errors import Fault
from raygnn.spec.units import format_size
from raygnn.storage.failures import explain
from raygnn.storage.npy import map_open

_ALIGNMENT = 4096


@dataclass(frozen=True)
class LocalArrays:
    """The path and offset of each of a store's files on this node. It can be sent to the node's other processes."""

    places: Mapping[str, tuple[Path, int]]

    @contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        path, offset = self.places[name]
        with path.open("rb") as file:
            file.seek(offset)
            yield file

    def map(self, name: str) -> np.ndarray:
        with self.open(name) as file:
            return map_open(file)


def path_for_others(file: IO[bytes]) -> Path:
    """Return a path by which the user's other processes on this node can open a file that has no name."""
    return Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")


class LocalCopy:
    """Copies a store's files into one temporary file in `folder`, which lasts as long as this object."""

    def __init__(
        self,
        sizes: Mapping[str, int],
        read: Callable[[str, int], Iterator[bytes | memoryview]],
        folder: Path,
    ) -> None:
        """`sizes` names the files to copy, and `read(name, size)` yields the blocks of one."""
        places = {}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 - it lives as long as this object
            path = path_for_others(self._file)
            for name, size in sizes.items():
                self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
                places[name] = path, self._file.tell()
                for block in read(name, size):
                    self._file.write(block)
            self._file.flush()
        except OSError as error:
            if "://" in str(error.filename):  # The bucket failed, not this disk.
                raise
            raise Fault(
                f"Could not copy {format_size(sum(sizes.values()))} of the store to "
                f"{folder} on {os.uname().nodename}: {explain(error)}. resources.local_dir chooses another folder"
            ) from None
        self.arrays, self.size = LocalArrays(places), sum(sizes.values())


class KeptCopies:
    """Holds a process's copies from one run to the next, by keys that identify their content."""

    def __init__(self) -> None:
        self._used = WeakValueDictionary[Hashable, LocalCopy]()
        self._unused: dict[Hashable, LocalCopy] = {}

    @property
    def size(self) -> int:
        return sum(copy.size for copy in self._unused.values())

    def get(self, key: Hashable, make: Callable[[], LocalCopy]) -> LocalCopy:
        """Return the last run's copy with this key. Otherwise drop that run's copies, to make room for a new one."""
        if (copy := self._unused.pop(key, None)) is None:
            self.drop_unused()
            copy = make()
        self._used[key] = copy
        return copy

    def mark_unused(self) -> None:
        """Hold on to the copies that are in use, as their run ends."""
        self._unused = dict(self._used)

    def drop_unused(self) -> None:
        self._unused = {}
