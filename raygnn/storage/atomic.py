"""Atomic writes on a local disk. A file is written under a temporary name, a draft, and then renamed."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raygnn.storage import records
from raygnn.storage.locks import try_lock

DRAFT = ".raygnn-draft"


def write_bytes(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{path.name}.draft")
    try:
        draft.write_bytes(data)
        _flush(draft)
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None
    _flush(path.parent)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, records.encode(value))


def move(file: Path, path: Path) -> None:
    """Move `file` to `path` atomically, even from another file system."""
    make_folder(path.parent)
    _flush(file)
    try:
        file.replace(path)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        move(Path(shutil.copyfile(file, path.with_name(f".{path.name}.draft"))), path)
        file.unlink()
    _flush(path.parent)


def make_folder(path: Path) -> None:
    """Create `path` and its parents, and sync them so that they survive a power cut."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        _flush(path.parent)


@contextmanager
def draft_in(parent: Path) -> Iterator[Path]:
    """Yield a new hidden folder in `parent`, which is locked during the block and removed after it."""
    parent.mkdir(parents=True, exist_ok=True)
    sweep_drafts(parent)
    draft = parent / f"{DRAFT}-{uuid.uuid4().hex}"
    draft.mkdir()
    lock = try_lock(draft)
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        if lock is not None:
            lock.release()


def sweep_drafts(folder: Path) -> None:
    """Remove the draft folders of dead processes. An empty one stays: its writer may be about to lock it."""
    for draft in folder.glob(f"{DRAFT}-*"):
        try:
            if any(draft.iterdir()) and (lock := try_lock(draft)) is not None:
                if lock.descriptor is not None:  # Without real locks, a live writer looks dead.
                    shutil.rmtree(draft, ignore_errors=True)
                lock.release()
        except OSError:
            continue


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
