"""The cache of built stores: how its folders are named, listed and removed."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from raygnn.graph.build.publishing import own_files
from raygnn.graph.format.manifest import MANIFEST
from raygnn.graph.format.manifest_file import find_manifest
from raygnn.graph.format.store import describe
from raygnn.graph.format.store_files import LOCK_FILE
from raygnn.storage.atomic import DRAFT
from raygnn.storage.cache_folder import cache_folder
from raygnn.storage.folders import UNFINISHED, LocalFolder, Location
from raygnn.storage.locks import try_lock

PIECES = ".raygnn-pieces"
_STORE = re.compile(r"v\d+-[0-9a-f]{32}-\d+")
_SCRATCH = re.compile(rf"{PIECES}-v\d+-[0-9a-f]{{32}}|{DRAFT}-[0-9a-f]{{32}}")


def default_cache() -> Path:
    return cache_folder() / "stores"


def cached_name(builder: int, fingerprint: str) -> str:
    """Return the start of a cached store's folder name. `-` and the number of partitions follow it."""
    return f"v{builder}-{fingerprint}"


def is_cached(store: Location) -> bool:
    return _STORE.fullmatch(Path(store).name) is not None


def mark_as_used(store: Location) -> None:
    """Record that a cached store was just used, in its folder's modification time."""
    if isinstance(store, Path) and is_cached(store):
        with suppress(OSError):
            os.utime(store)


@dataclass(frozen=True)
class CacheEntry:
    """A store, or the files of a build that has not finished."""

    path: Path
    size: int
    last_used: float
    content: str
    in_use: bool

    def remove(self) -> bool:
        """Delete the entry, except for files that raygnn did not write. If it is in use, only return False."""
        folder = LocalFolder(self.path)
        with _locked(self.path) as is_free:
            if not is_free:
                return False
            if _SCRATCH.fullmatch(self.path.name):
                LocalFolder(self.path.parent).delete_tree(self.path.name)
                return True
            for name in (MANIFEST, UNFINISHED):
                folder.delete(name)
            for names in own_files(folder).values():
                for name in filter(folder.contains, names):
                    folder.delete(name)
            with suppress(OSError):
                self.path.rmdir()
        return True


def list_cache(cache: Path) -> list[CacheEntry]:
    """Return the cache's entries, the most recently used first."""
    entries = []
    for path in (cache / name for name in LocalFolder(cache).names()):
        if (_STORE.fullmatch(path.name) or _SCRATCH.fullmatch(path.name)) and path.is_dir() and not path.is_symlink():
            with suppress(FileNotFoundError):
                entries += [entry] if (entry := _entry(path)).size else []
    return sorted(entries, key=lambda entry: -entry.last_used)


def _entry(path: Path) -> CacheEntry:
    folder = LocalFolder(path)
    sizes, manifest = folder.sizes(), find_manifest(folder)
    if _STORE.fullmatch(path.name):
        own = {MANIFEST, UNFINISHED, *(name for names in own_files(folder).values() for name in names)}
        sizes = {name: size for name, size in sizes.items() if name in own}
    content = describe(manifest) if manifest else "damaged" if MANIFEST in sizes else "unfinished"
    with _locked(path) as is_free:
        return CacheEntry(path, sum(sizes.values()), path.stat().st_mtime, content, not is_free)


@contextmanager
def _locked(path: Path) -> Iterator[bool]:
    """Try to lock an entry against builders and readers for the `with` block, and yield whether that succeeded."""
    with ExitStack() as stack:
        for file in (path, *(path / subfolder / LOCK_FILE for subfolder in own_files(LocalFolder(path)))):
            with suppress(FileNotFoundError):
                if (lock := try_lock(file)) is None:
                    break
                stack.callback(lock.release)
        else:
            yield True
            return
    yield False
