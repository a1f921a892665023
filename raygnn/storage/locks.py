"""File locks (`flock`), which the kernel releases when the process that has them dies."""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

_DELETION_S = 60


@dataclass
class Lock:
    """An acquired file lock. `descriptor` is None after `release`, and on a file system without locks."""

    descriptor: int | None

    def release(self) -> None:
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            os.close(descriptor)


def try_lock(path: Path, *, shared: bool = False) -> Lock | None:
    """Lock an existing file or folder, or return None if it is held.

    A file system that has no locks grants every request.
    """
    writes = not shared and path.is_file() and os.access(path, os.W_OK)  # NFS asks that of an exclusive lock.
    descriptor = os.open(path, os.O_RDWR if writes else os.O_RDONLY)
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        return None if isinstance(error, BlockingIOError) else Lock(None)
    return Lock(descriptor)


def share_lock(path: Path) -> Lock:
    """Take a shared lock on a file, as its readers do. Wait for a process that has locked it to delete it."""
    deadline = time.monotonic() + _DELETION_S
    while (lock := try_lock(path, shared=True)) is None:
        if time.monotonic() > deadline:
            raise OSError(errno.EBUSY, f"Another process has kept it locked for {_DELETION_S} s", str(path))
        time.sleep(0.02)
    return lock


@contextmanager
def taking_turns(path: Path, patience_s: float) -> Iterator[None]:
    """Hold the lock on `path` to avoid doing work twice. After `patience_s`, go ahead without it."""
    deadline = time.monotonic() + patience_s
    while (lock := try_lock(path)) is None and time.monotonic() < deadline:
        time.sleep(0.02)
    try:
        yield
    finally:
        if lock is not None:
            lock.release()
