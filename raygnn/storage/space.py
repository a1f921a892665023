"""Allocate large working arrays in memory up to a limit, and beyond it in memory-mapped temporary files."""

import math
import mmap
import os
import socket
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from raygnn.spec.errors import NoRoom
from raygnn.spec.units import KB, format_size

_SMALL = 32 * KB


class Space:
    """An allocator of arrays that spills to `folder` once `limit` bytes are in memory."""

    def __init__(self, limit: int, folder: Path | None) -> None:
        """Without a `folder`, an array that would pass the limit raises `NoRoom`."""
        self.limit, self._folder = limit, folder
        self.used = self.on_disk = self.most_on_disk = 0

    @property
    def can_spill(self) -> bool:
        return self._folder is not None

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Return an array of zeros. A large one has its own `mmap`, so dropping it returns the memory to the system."""
        size = math.prod(map(int, np.atleast_1d(shape))) * np.dtype(dtype).itemsize
        if size <= _SMALL:
            return np.zeros(shape, dtype)
        fits = self.used + size <= self.limit
        pages = _in_memory(size) if fits else self.in_a_file(size)
        self._count(size, fits)
        weakref.finalize(pages, self._count, -size, fits)
        return np.frombuffer(pages, dtype).reshape(shape)

    def copy(self, array: np.ndarray) -> np.ndarray:
        copy = self.zeros(array.shape, array.dtype)
        copy[...] = array
        return copy

    def _count(self, size: int, in_memory: bool) -> None:
        self.used += size * in_memory
        self.on_disk += size * (not in_memory)
        self.most_on_disk = max(self.most_on_disk, self.on_disk)

    def in_a_file(self, size: int) -> mmap.mmap:
        """Map a new temporary file. Its disk space is reserved now, since a full disk would later cause a SIGBUS."""
        problem = "Its local folder is in memory too"
        if self._folder is not None:
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryFile(dir=self._folder) as file:
                    os.posix_fallocate(file.fileno(), 0, size)
                    return mmap.mmap(file.fileno(), size)
            except OSError as error:
                problem = f"{self._folder}: {error.strerror}"
        raise NoRoom(
            f"A trainer on {socket.gethostname()} needs at least {format_size(self.on_disk + size)} of disk for "
            f"activations that do not fit in memory. {problem}. Set resources.local_dir to a larger disk"
        )


def _in_memory(size: int) -> mmap.mmap:
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # Rows are read at random, and large pages spare most of the look-ups.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages
