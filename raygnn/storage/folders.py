"""`Folder`, the interface to files on a disk or in a bucket, with its writer's lock and its local implementation.

File names are relative to the folder, with `/` between their parts.
"""

import errno
import os
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol

from raygnn.spec.errors import InputError, RunError
from raygnn.spec.units import MB
from raygnn.storage import atomic, fingerprints
from raygnn.storage.locks import Lock, try_lock

Location = Path | str
"""A local `Path`, or a `str` that is an `s3://` or `gs://` URI without a trailing slash."""

BLOCK_BYTES = 16 * MB
UNFINISHED = ".raygnn-unfinished"
"""The name of the file that marks a folder in which a store's build has begun and not ended."""
LEASE = ".raygnn-lease"
"""The name of the object that locks a folder in a bucket."""
_LOCK_TIMEOUT_S, _LOOK_S = 3600, 2


class WriterLock(Protocol):
    """The lock that makes a process a folder's only writer: `flock` on a disk, and a lease in a bucket."""

    lost: bool

    def confirm(self) -> None:
        """Bring `lost` up to date, or raise `OSError` if that cannot be determined."""

    def fenced(self, folder: "Folder") -> "Folder":
        """Return a view of the locked folder whose writes cannot overwrite those of the lock's next holder."""

    def release(self) -> None: ...


def lock_lost(folder: "Folder") -> RunError:
    return RunError(
        f"This run has lost its lock on {folder}: another run has taken the folder over, or it was "
        "deleted. Give each run an output of its own"
    )


@contextmanager
def locking(folder: "Folder", say: Callable[[str], None]) -> Iterator[WriterLock]:
    """Hold the folder's writer lock during the block. Wait up to an hour if another process has it."""
    deadline = time.monotonic() + _LOCK_TIMEOUT_S
    with folder.first_contact():
        lock = _try_lock(folder, say)
    if lock is None:
        say(f"Waiting for another process that is writing to {folder}")
    while lock is None:
        if time.monotonic() > deadline:
            raise RunError(f"Another process is still writing to {folder}. Try again when it has finished")
        time.sleep(0.1)
        lock = _try_lock(folder, lambda _: None)
    try:
        yield lock
    finally:
        lock.release()


def _try_lock(folder: "Folder", say: Callable[[str], None]) -> WriterLock | None:
    """The holder of a local folder's lock may remove the folder as it ends. That counts as a failed try."""
    if not isinstance(folder.location, Path):
        return folder.try_lock(say)
    atomic.make_folder(folder.location)
    with suppress(FileNotFoundError):
        if (lock := folder.try_lock(say)) is not None:
            lock.confirm()
            if not lock.lost:
                return lock
            lock.release()
    return None


class Folder(ABC):
    """A folder on a local disk or in a bucket.

    A missing file raises `FileNotFoundError`, and any other failure another `OSError`.
    """

    location: Location

    def __str__(self) -> str:
        return str(self.location)

    @abstractmethod
    def __truediv__(self, name: str) -> "Folder": ...

    def read(self, name: str) -> bytes:
        return b"".join(self.blocks(name, BLOCK_BYTES))

    def read_range(self, name: str, start: int, size: int) -> bytes:
        with self.open(name) as file:
            file.seek(start)
            data = file.read(size)
        if len(data) < size:
            raise OSError(errno.EIO, "The file is cut short", str(self / name))
        return data

    def blocks(self, name: str, block_bytes: int) -> Iterator[bytes]:
        with self.open(name) as file:
            while block := file.read(block_bytes):
                yield block

    def checksum(self, name: str) -> str:
        """Return the hash of a file's content."""
        with self.open(name) as file:
            return fingerprints.of_content(file)

    def contains(self, name: object) -> bool:
        """Tell whether a name stays within this folder, and leaves it neither by `..` nor through a link."""
        if not isinstance(name, str) or {"", ".", ".."} & set(name.split("/")):
            return False
        root = self.location
        return not isinstance(root, Path) or (root / name).parent.resolve().is_relative_to(root.resolve())

    def visible_names(self) -> list[str]:
        """Return `names` without the hidden ones, and without a mount point's `lost+found`."""
        return [name for name in self.names() if not name.startswith(".") and name != "lost+found"]

    @property
    @abstractmethod
    def drafts(self) -> Path:
        """The local folder in which to prepare files for this one."""

    @abstractmethod
    def first_contact(self, key: str = "") -> AbstractContextManager[None]:
        """Wrap the first use of a location that the user gave.

        An `OSError` in the block becomes an `InputError` that names `key`, the setting that the location came from.
        """

    @abstractmethod
    def open(self, name: str) -> AbstractContextManager[BinaryIO]:
        """Open a file for reading and seeking."""

    @abstractmethod
    def fetched(self, names: Iterable[str]) -> AbstractContextManager[Path]:
        """Yield a local folder that has these files until the block ends."""

    @abstractmethod
    def names(self) -> list[str]:
        """List the files and folders directly inside, in order. A missing folder has none."""

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """Return the size of each file, at every depth, by name."""

    @abstractmethod
    def write(self, name: str, data: bytes) -> None:
        """Write a file atomically: readers see the old file or the whole new one."""

    def write_blocks(self, name: str, blocks: Iterable[bytes | memoryview], size: int) -> None:
        """As `write`, for a file of about `size` bytes. A bucket takes it a block at a time."""
        self.write(name, b"".join(blocks))

    @abstractmethod
    def take(self, name: str, file: Path) -> None:
        """Move a local file here."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove a file if it is there, and the folders within this one that it leaves empty."""

    @abstractmethod
    def delete_tree(self, name: str) -> None:
        """Remove a file or a whole folder. This is only for raygnn's own hidden folders."""

    @abstractmethod
    def move(self, name: str, to: str) -> None:
        """Move a file within this folder. It replaces any file at `to`."""

    @abstractmethod
    def try_lock(self, say: Callable[[str], None]) -> WriterLock | None:
        """Create the folder if need be and take its writer lock. Return None if a live process has the lock."""

    @abstractmethod
    def has_writer(self) -> bool:
        """Tell whether a live process has the writer lock, without taking it or changing anything."""


class FolderLock:
    """The `WriterLock` of a local folder. It is lost only if the folder is deleted or moved."""

    def __init__(self, path: Path, lock: Lock) -> None:
        self.lost = False
        self._path, self._lock = path, lock

    @classmethod
    def try_at(cls, path: Path) -> "FolderLock | None":
        deadline = time.monotonic() + _LOOK_S
        while (lock := try_lock(path)) is None and not _has_writer(path) and time.monotonic() < deadline:
            time.sleep(0.005)  # Another process is only looking whether there is a writer.
        return None if lock is None else cls(path, lock)

    def confirm(self) -> None:
        if self._lock.descriptor is not None:
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(self._lock.descriptor), self._path.stat()):
                    return
            self.lost = True

    def fenced(self, folder: Folder) -> Folder:
        """Return the folder itself. Even a frozen process keeps its `flock`, so no other can take over."""
        return folder

    def release(self) -> None:
        self._lock.release()


@dataclass(frozen=True)
class LocalFolder(Folder):
    """A folder on a local or mounted file system."""

    location: Path

    def __truediv__(self, name: str) -> "LocalFolder":
        return LocalFolder(self.location / name)

    @property
    def drafts(self) -> Path:
        """The folder itself if it exists, since it may be a mount point or the only writable place. Else its parent."""
        return self.location if self.location.is_dir() else self.location.parent

    @contextmanager
    def first_contact(self, key: str = "") -> Iterator[None]:
        try:
            yield
        except OSError as error:
            problem = f"{error.filename or self} cannot be used: {error.strerror}. Check the path, its rights and room"
            raise InputError(f"{key}: {problem}" if key else problem) from None

    def open(self, name: str) -> BinaryIO:
        try:
            return (self.location / name).open("rb")
        except NotADirectoryError as error:
            raise FileNotFoundError(error.errno, error.strerror, error.filename) from None

    @contextmanager
    def fetched(self, names: Iterable[str]) -> Iterator[Path]:
        yield self.location

    def names(self) -> list[str]:
        return sorted(entry.name for entry in self.location.iterdir()) if self.location.is_dir() else []

    def sizes(self) -> dict[str, int]:
        sizes = {}
        for parent, _, names in os.walk(self.location, followlinks=True):
            for path in (Path(parent, name) for name in names):
                with suppress(FileNotFoundError):
                    sizes[str(path.relative_to(self.location))] = path.stat().st_size
        return sizes

    def write(self, name: str, data: bytes) -> None:
        path = self.location / name
        atomic.make_folder(path.parent)
        atomic.write_bytes(path, data)

    def take(self, name: str, file: Path) -> None:
        atomic.move(file, self.location / name)

    def move(self, name: str, to: str) -> None:
        atomic.move(self.location / name, self.location / to)

    def delete(self, name: str) -> None:
        if (self.location / name).is_dir():
            return
        with suppress(FileNotFoundError, NotADirectoryError):
            (self.location / name).unlink()
        with suppress(OSError):
            for parent in Path(name).parents[:-1]:
                (self.location / parent).rmdir()

    def delete_tree(self, name: str) -> None:
        path = self.location / name
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

    def try_lock(self, say: Callable[[str], None]) -> WriterLock | None:
        atomic.make_folder(self.location)
        return FolderLock.try_at(self.location)

    def has_writer(self) -> bool:
        return _has_writer(self.location)


def _has_writer(path: Path) -> bool:
    """Try a shared lock, which only a writer's exclusive one rules out."""
    if (lock := try_lock(path, shared=True)) is not None:
        lock.release()
    return lock is None
