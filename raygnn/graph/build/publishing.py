"""Atomically publish a finished store in its folder, and remove the files of the store that it replaces.

Writing the manifest is the commit: the one step that changes which store a folder holds. The new arrays are in place by
then: in the folder itself, or in a subfolder if another store's are in the way. Nothing else in the folder is touched.
"""

import re
import uuid
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from raygnn.graph.format.manifest import ARRAY_FILE, BUILDER, MANIFEST, Manifest
from raygnn.graph.format.manifest_file import encode_manifest, load_manifest
from raygnn.graph.format.store_files import LOCK_FILE, OpenStore, open_store
from raygnn.spec.errors import Fault, InputError
from raygnn.storage.atomic import sweep_drafts
from raygnn.storage.failures import explain
from raygnn.storage.folders import UNFINISHED, Folder, locking
from raygnn.storage.locks import try_lock

_SUBFOLDER = r"arrays-[0-9a-f]{8}"
_OWN_FILE = re.compile(rf"(?:({_SUBFOLDER})/)?(?:{ARRAY_FILE})")


@dataclass(frozen=True)
class StorePublisher:
    """Publishes one store in the folder `place`, under that folder's lock."""

    place: Folder
    fingerprint: str
    partitions: int
    find: Callable[[], OpenStore | None]
    """Returns the store if it is already in `place`. Raises if `place` has something that must not be replaced."""
    say: Callable[[str], None]
    conventions: dict[str, Any] = field(default_factory=dict)
    """The job's part of `Manifest.conventions`."""

    def publish(self, fill: Callable[[Folder], Manifest]) -> OpenStore:
        """Write the store, unless another process already has, and open it.

        `fill` writes the arrays in the folder that it is given, and returns their manifest.
        """
        place = self.place
        with locking(place, self.say) as lock:
            if (found := self.find()) is not None:
                return found
            subfolder = self._begin()
            manifest = fill(place / subfolder if subfolder else place)
            manifest = replace(manifest, folder=subfolder, conventions=manifest.conventions | self.conventions)
            assert all(map(_OWN_FILE.fullmatch, manifest.files)), "ARRAY_FILE must match every file of a store"
            lock.confirm()
            if lock.lost:
                raise Fault(f"Another process has taken over the build of {place}")
            lock.fenced(place).write(MANIFEST, encode_manifest(manifest))
            _tidy(place, self.say)
            return open_store(place.location)

    def finish(self) -> None:
        """Clean up around a store that is already published: remove leftovers of its build or of an earlier store."""
        place = self.place
        mark = place.read(UNFINISHED) if UNFINISHED in place.names() else None
        if len(own_files(place)) > 1 if mark is None else mark.startswith(f"{self._key} ".encode()):
            with suppress(OSError):
                if (lock := place.try_lock(self.say)) is not None:
                    try:
                        _tidy(place, self.say)
                    finally:
                        lock.release()

    @property
    def _key(self) -> str:
        """The identity of this build. An unfinished build is resumed only by one with the same key."""
        return f"{self.fingerprint}-{BUILDER}-{self.partitions}"

    def _begin(self) -> str:
        """Mark the build as unfinished, and return the subfolder for its arrays, or "" for the folder itself."""
        place, current = self.place, _current(self.place)
        with suppress(FileNotFoundError):
            key, _, subfolder = place.read(UNFINISHED).decode(errors="replace").partition(" ")
            is_free = current is None or current.folder != subfolder
            if key == self._key and is_free and re.fullmatch(f"({_SUBFOLDER})?", subfolder):
                return subfolder
        if current is not None or MANIFEST not in place.names():
            remove_arrays(place, keep=current)
        is_taken = MANIFEST in place.names() and (current is None or not current.folder)
        subfolder = f"arrays-{uuid.uuid4().hex[:8]}" if is_taken or "" in own_files(place) else ""
        place.write(UNFINISHED, f"{self._key} {subfolder}".encode())
        return subfolder


def _tidy(place: Folder, say: Callable[[str], None]) -> None:
    """Remove what earlier stores and builds have left beside the current store. The caller holds the folder's lock."""
    try:
        if (current := _current(place)) is not None:
            if not remove_arrays(place, keep=current):
                say(f"A job still reads the earlier store in {place}. This command removes it once that job has ended.")
            place.delete(UNFINISHED)
            for folder in (place.location, place.location.parent) if isinstance(place.location, Path) else ():
                sweep_drafts(folder)
    except OSError as error:
        say(f"Warning: the earlier store's files could not all be removed: {explain(error)}")


def own_files(place: Folder) -> dict[str, list[str]]:
    """Return the files in a folder that belong to any store, complete or not, grouped by subfolder."""
    found = defaultdict(list)
    for match in filter(None, map(_OWN_FILE.fullmatch, place.sizes())):
        found[match[1] or ""].append(match[0])
    return dict(found)


def remove_arrays(place: Folder, keep: Manifest | None) -> bool:
    """Remove the arrays of every store but `keep`. Return False if some had to stay because a job is reading them."""
    kept, removed_all = set(map(keep.path_of, keep.files)) if keep else set(), True
    for subfolder, names in own_files(place).items():
        with ExitStack() as stack:
            lock_file = f"{subfolder}/{LOCK_FILE}".lstrip("/")
            if isinstance(place.location, Path) and lock_file in names and lock_file not in kept:
                if (lock := try_lock(place.location / lock_file)) is None:
                    removed_all = False
                    continue
                stack.callback(lock.release)
            for name in filter(place.contains, sorted(set(names) - kept)):  # Symlinks may lead to another store.
                place.delete(name)
    return removed_all


def _current(place: Folder) -> Manifest | None:
    with suppress(InputError):
        return load_manifest(place)
    return None
