"""Memory that the processes of one node share and change, one at a time.

It is a file without a name, as a `LocalCopy` is, so the kernel frees it with the last process that has it open. It is
not in `/dev/shm`, which many containers keep small. The kernel also releases the lock of a process that is killed.
"""

import ctypes
import fcntl
import mmap
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from raygnn.embeddings.settings import MEMORY_NAME
from raygnn.storage.local_copy import path_for_others

_POLL_S, _CHECK_PERIOD_S = 0.0002, 0.5


class SharedMemory:
    """One process's handle on the memory. New memory is zeros, and takes no pages until it is used."""

    def __init__(self, path: Path | None = None) -> None:
        """Open the memory that another handle gave as its `path`, or else create an empty one."""
        self._file = os.fdopen(os.open(path, os.O_RDWR) if path else _create(), "r+b", buffering=0)
        self.path, self._thread_lock = path_for_others(self._file), threading.Lock()

    def map(self, start: int, size: int) -> np.ndarray:
        """Return a writable array of `size` bytes from `start`, which is a multiple of the page size.

        If the memory ends before that, it is extended. So hold the lock, unless nobody else can be extending it.
        """
        if os.fstat(self._file.fileno()).st_size < start + size:
            self._file.truncate(start + size)
        return np.frombuffer(mmap.mmap(self._file.fileno(), size, offset=start), np.uint8)

    def try_lock(self) -> bool:
        if not self._thread_lock.acquire(blocking=False):
            return False
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._thread_lock.release()
            return False
        return True

    def lock(self, check: Callable[[], None]) -> None:
        """Wait for the lock. Its holder may be frozen, so `check` is called now and then, and may raise."""
        checked_at = time.monotonic()
        while not self.try_lock():
            time.sleep(_POLL_S)
            if time.monotonic() - checked_at > _CHECK_PERIOD_S:
                check()
                checked_at = time.monotonic()

    def unlock(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_UN)
        self._thread_lock.release()

    def close(self) -> None:
        self._file.close()


def _create() -> int:
    """Call `memfd_create`, which `os` lacks in builds of Python that were made for an old C library."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(MEMORY_NAME.encode(), 1)  # MFD_CLOEXEC
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor
