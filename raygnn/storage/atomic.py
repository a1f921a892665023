"""Writes that a crash cannot leave half done."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raygnn.storage import records
from raygnn.storage.locks import try_lock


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
    make_folder(path.parent)
    _flush(file)
    file.replace(path)
    _flush(path.parent)


def make_folder(path: Path) -> None:
    """Create `path` and its parents so that they outlast a power cut."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        _flush(path.parent)


@contextmanager
def draft_in(parent: Path) -> Iterator[Path]:
    """Yield a hidden folder, which is removed after the block unless it has been published."""
    parent.mkdir(parents=True, exist_ok=True)
    _sweep_drafts(parent)
    draft = _draft_name(parent)
    draft.mkdir()
    lock = try_lock(draft)
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        if lock is not None:
            lock.release()


def publish(draft: Path, path: Path, *, replace: bool) -> None:
    """Without `replace`, a folder that another process has finished at `path` meanwhile is kept."""
    for entry in (*draft.rglob("*"), draft):
        _flush(entry)
    replaced = _draft_name(path.parent)
    if replace and path.exists():
        path.rename(replaced)
    try:
        draft.rename(path)
    except OSError:
        if replace or not path.is_dir():
            raise
    _flush(path.parent)
    shutil.rmtree(replaced, ignore_errors=True)


def _draft_name(parent: Path) -> Path:
    return parent / f".raygnn-draft-{uuid.uuid4().hex}"


def _sweep_drafts(folder: Path) -> None:
    """Remove the drafts of dead writers. An empty one is spared: its writer may be about to lock it."""
    for draft in folder.glob(".raygnn-draft-*"):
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
