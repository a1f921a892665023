"""Locks that the kernel drops when their holder dies."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Lock:
    descriptor: int | None

    def release(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)


def try_lock(path: Path) -> Lock | None:
    """Lock an existing file or folder, or return None if it is held.

    A file system that has no locks grants every request.
    """
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        return None if isinstance(error, BlockingIOError) else Lock(None)
    return Lock(descriptor)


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
