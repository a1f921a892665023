"""Read a store's files, and verify them against the checksums in its manifest.

A store on a disk is verified in full when a job opens it. After that, a file is verified again only if its inode, size
or modification time has changed. A file in a bucket is verified as it is downloaded.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, NoReturn

import xxhash

from raygnn.graph.format.manifest import Manifest, Stamp, global_id_file
from raygnn.graph.format.manifest_file import REWRITE, load_manifest, read_manifest
from raygnn.spec.errors import DamagedStore, InputError, StoreChanged
from raygnn.storage import fingerprints
from raygnn.storage.atomic import draft_in
from raygnn.storage.folders import BLOCK_BYTES, Folder, Location
from raygnn.storage.local_copy import LocalArrays
from raygnn.storage.locations import open_folder
from raygnn.storage.locks import Lock, share_lock

LOCK_FILE = global_id_file(0)
"""Every store has this file. Jobs that read the store hold a shared lock on it."""
_THREADS = 8
_checked_again: set[tuple[Stamp, str]] = set()  # Files whose stamp changed, but whose content was found unchanged.


@dataclass(frozen=True)
class OpenStore:
    """A store that is in use. On a disk, raygnn removes none of its files until `close`."""

    location: Location
    manifest: Manifest
    lock: Lock

    def close(self) -> None:
        self.lock.release()


@dataclass(frozen=True)
class _StoredArrays(LocalArrays):
    """Arrays read directly from the store's folder. They may be replaced at any time, so each open checks them."""

    store: Path
    expected: Mapping[str, tuple[Stamp | None, str | None]]

    @contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        path, (stamp, checksum) = self.places[name][0], self.expected[name]
        try:
            file = path.open("rb")
        except FileNotFoundError:
            _changed(self.store, path)
        with file:
            if checksum and (now := _stamp(file)) != stamp and (now, checksum) not in _checked_again:
                if fingerprints.of_content(file) != checksum:
                    _changed(self.store, path)
                _checked_again.add((now, checksum))
            file.seek(0)
            yield file


def open_store(location: Location, *, download: bool = False) -> OpenStore:
    """Verify a store and, if it is on a disk, lock it against removal.

    The content of a store in a bucket is verified only with `download`.
    """
    folder, manifest, lock = open_folder(location), read_manifest(location), Lock(None)
    numbering = [global_id_file(index) for index in range(len(manifest.node_types))]
    try:
        with folder.first_contact():
            if isinstance(location, Path):
                lock = share_lock(location / manifest.path_of(LOCK_FILE))
                manifest = _verified(location, manifest)
            for name in manifest.files if download and isinstance(location, str) else ():
                for _ in blocks_of(location, manifest, name):
                    pass
            lacking = [name for name in numbering if name not in manifest.checksums]
            added = {name: folder.checksum(manifest.path_of(name)) for name in lacking}
    except BaseException:
        lock.release()
        raise
    return OpenStore(location, replace(manifest, checksums=manifest.checksums | added), lock)


def in_place(store: Path, manifest: Manifest, names: Iterable[str] | None = None) -> LocalArrays:
    """Return the files `names`, or all files, of a store on this machine's disk, without copying them."""
    places = {name: (store / manifest.path_of(name), 0) for name in (manifest.files if names is None else names)}
    return _StoredArrays(
        places, store, {name: (manifest.stamps.get(name), manifest.checksums.get(name)) for name in places}
    )


@contextmanager
def fetched(store: Location, manifest: Manifest, names: Iterable[str]) -> Iterator[LocalArrays]:
    """Yield these files as local arrays. Files in a bucket are downloaded, and deleted when the `with` block ends."""
    if isinstance(store, Path):
        yield in_place(store, manifest, names)
        return
    with draft_in(open_folder(store).drafts) as copy:
        places = {name: (copy / str(number), 0) for number, name in enumerate(names)}
        for name, (path, _) in places.items():
            with path.open("wb") as file:
                file.writelines(blocks_of(store, manifest, name))
        yield LocalArrays(places)


def blocks_of(store: Location, manifest: Manifest, name: str, block_bytes: int = BLOCK_BYTES) -> Iterator[bytes]:
    """Read a file, and raise after its last block if it is not the one that the manifest describes."""
    folder, digest, is_there = open_folder(store), xxhash.xxh3_128(), True
    try:
        for block in folder.blocks(manifest.path_of(name), block_bytes):
            digest.update(block)
            yield block
    except FileNotFoundError:
        is_there = False
    checksum, file = manifest.checksums.get(name), folder / manifest.path_of(name)
    if is_there and checksum == digest.hexdigest():
        return
    if not _is_current(folder, manifest):
        _changed(store, file)
    if not is_there or checksum is not None:
        raise DamagedStore(f"{file} is missing or does not match its checksum, so the store is damaged", REWRITE)


def confirm_unchanged(store: Location, manifest: Manifest) -> None:
    """Raise `StoreChanged` if a file of a store on a disk has changed since the store was opened.

    A file that is overwritten in place also changes for the processes that have it memory-mapped.
    """
    if isinstance(store, Path):
        files = in_place(store, manifest)
        for name in manifest.stamps:
            with files.open(name):
                pass


def _verified(store: Path, manifest: Manifest) -> Manifest:
    """Return the manifest with each file's stamp, and with a checksum for any file that had none."""

    def read(name: str) -> tuple[Stamp, str]:
        path = store / manifest.path_of(name)
        with path.open("rb") as file:
            stamp, checksum = _stamp(file), fingerprints.of_content(file)
        if manifest.checksums.get(name, checksum) != checksum:
            raise DamagedStore(f"{path} does not match its checksum, so the store is damaged", REWRITE)
        return stamp, checksum

    stamps, checksums = {}, {}
    with ThreadPoolExecutor(_THREADS) as pool:
        for name, (stamp, checksum) in zip(manifest.files, pool.map(read, manifest.files), strict=True):
            stamps[name], checksums[name] = stamp, checksum
    return replace(manifest, stamps=stamps, checksums=checksums)


def _stamp(file: BinaryIO) -> Stamp:
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns


def _is_current(store: Folder, manifest: Manifest) -> bool:
    with suppress(InputError):
        now = load_manifest(store)
        return (now.fingerprint, now.builder, now.folder, now.files) == (
            manifest.fingerprint,
            manifest.builder,
            manifest.folder,
            manifest.files,
        )
    return False


def _changed(store: Location, file: object) -> NoReturn:
    raise StoreChanged(
        f"The store at {store} was replaced or deleted while this job was using it: {file} is no longer the file that "
        "the job opened. To resume, write the same store again. Give a new graph a folder of its own"
    ) from None
