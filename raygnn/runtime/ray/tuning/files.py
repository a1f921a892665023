"""The files of a trial on a node that cannot see the driver's disk: the store, and the trial's run folder."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from raygnn.control.calls import Deadline, Future, Handle
from raygnn.graph.format.manifest import MANIFEST, Manifest
from raygnn.graph.format.manifest_file import encode_manifest
from raygnn.graph.format.store_files import blocks_of
from raygnn.runtime.node.readings import local_folder
from raygnn.runtime.ray.tuning.server import BLOCK_BYTES, SearchServer
from raygnn.storage.atomic import DRAFT, draft_in, sweep_drafts
from raygnn.storage.folders import FolderLock, LocalFolder, Location, locking
from raygnn.storage.locks import share_lock

_LAST_ACTORS_S = 10


@contextmanager
def shared_folder(parent: Path, key: str, fill: Callable[[LocalFolder], None]) -> Iterator[Path]:
    """Yield the one folder that this machine's processes share under `key`, once `fill` has had its turn with it.

    The last process to leave removes it. If that one is killed, `remove_leftovers` does.
    """
    parent.mkdir(parents=True, exist_ok=True)
    sweep_drafts(parent)
    root = parent / f"{DRAFT}-{key}"
    lock = _join(root)
    try:
        with locking(folder := LocalFolder(root / "files"), lambda _: None):
            fill(folder)
        yield folder.location
    finally:
        lock.release()
        sweep_drafts(parent)


def remove_leftovers(local_dir: str | None, key: str) -> None:
    """Remove what killed trials have left on this machine. The search's last actors may still be ending."""
    parent, end = local_folder(local_dir), time.monotonic() + _LAST_ACTORS_S
    sweep_drafts(parent)
    while (parent / f"{DRAFT}-{key}").exists() and time.monotonic() < end:
        time.sleep(0.1)
        sweep_drafts(parent)


def _join(root: Path) -> FolderLock:
    """Take a shared lock on the folder. Its last user may be removing it just now."""
    while True:
        root.mkdir(mode=0o700, exist_ok=True)
        try:
            lock = FolderLock(root, share_lock(root))
        except FileNotFoundError:
            continue
        lock.confirm()
        if not lock.lost:
            return lock
        lock.release()


@dataclass(frozen=True)
class DriversDisk:
    """A trial's side of the `SearchServer`'s files."""

    server: Handle[SearchServer]
    deadline: Deadline

    def copy_store(self, store: Location, manifest: Manifest, folder: LocalFolder) -> None:
        """Copy a store from the driver's disk or from a bucket, unless `folder` has it. A job verifies it later."""
        if MANIFEST in folder.names():
            return
        for name, size in manifest.files.items():
            path = manifest.path_of(name)
            blocks = self._blocks(None, path, size) if isinstance(store, Path) else blocks_of(store, manifest, name)
            _write(folder.location / path, blocks)
        folder.write(MANIFEST, encode_manifest(manifest))

    @contextmanager
    def run_folder(self, number: int, parent: Path) -> Iterator[Path]:
        """Yield a local copy of a trial's run folder, and send it back afterwards."""
        earlier = self.server.call(SearchServer.files, number).result("list a trial's files", self.deadline)
        with draft_in(parent) as draft:
            run = LocalFolder(draft / "run")
            for name, size in earlier.items():
                _write(run.location / name, self._blocks(number, name, size))
            yield run.location
            sizes = run.sizes()
            for name, size in sizes.items():
                for block in run.blocks(name, BLOCK_BYTES) if size else [b""]:
                    self.server.call(SearchServer.append, number, name, block).result(f"write {name}", self.deadline)
            gone = [name for name in earlier if name not in sizes]
            self.server.call(SearchServer.commit, number, gone).result("write a trial's files", self.deadline)

    def _blocks(self, number: int | None, name: str, size: int) -> Iterator[bytes]:
        def read(start: int) -> Future[bytes]:
            return self.server.call(SearchServer.read, number, name, start)

        ahead = read(0)
        for start in range(BLOCK_BYTES, size, BLOCK_BYTES):
            current, ahead = ahead, read(start)
            yield current.result(f"send {name}", self.deadline)
        yield ahead.result(f"send {name}", self.deadline)


def _write(path: Path, blocks: Iterable[bytes]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.writelines(blocks)
