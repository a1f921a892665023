"""`Folder` for S3 and GCS buckets. This imports obstore, so it is imported only when a job uses a URI."""

import errno
import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import BinaryIO, cast

from raygnn.spec.errors import InputError
from raygnn.spec.uris import split_uri
from raygnn.storage import atomic, fingerprints
from raygnn.storage.buckets import clients, fencing, objects
from raygnn.storage.buckets.lease import Lease
from raygnn.storage.buckets.objects import Bucket, ObjectInfo, ObjectReader
from raygnn.storage.cache_folder import cache_folder
from raygnn.storage.folders import BLOCK_BYTES, LEASE, Folder, LocalFolder, WriterLock

_PAGE = 1000


@dataclass(frozen=True)
class BucketFolder(Folder):
    """A folder in a bucket. The object contains only the URI: each process finds its own credentials.

    A folder exists while it has a file. Folder markers and released leases, which are empty objects, are not files.
    """

    location: str

    def __post_init__(self) -> None:
        split_uri(self.location)

    def __truediv__(self, name: str) -> "BucketFolder":
        return BucketFolder(f"{self.location}/{name}")

    @property
    def bucket(self) -> Bucket:
        return Bucket(*split_uri(self.location)[:2])

    def key(self, name: str = "") -> str:
        """Return the object key of a file in this folder, or the folder's own prefix."""
        return "/".join(filter(None, (split_uri(self.location)[2], name)))

    @property
    def drafts(self) -> Path:
        return cache_folder() / "drafts"

    @contextmanager
    def first_contact(self, key: str = "") -> Iterator[None]:
        place, bucket = f"{key}: {self}" if key else self, self.bucket
        try:
            if self._lacks_bucket():
                raise InputError(f"{place}: there is no bucket {bucket.name!r}. Create it, or correct the name")
            yield
        except OSError as error:
            remedies = {errno.EACCES: clients.CREDENTIALS[bucket.scheme], errno.EILSEQ: "Rename or remove that file"}
            remedy = remedies.get(error.errno or 0, clients.ENDPOINT[bucket.scheme])
            raise InputError(f"{place} cannot be used: {error.strerror or error}. {remedy}") from None

    @contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        with ObjectReader(self.bucket, self._to_read(name)) as file:
            yield cast(BinaryIO, file)

    def read(self, name: str) -> bytes:
        return self.bucket.get(self.key(name))[0]

    def read_range(self, name: str, start: int, size: int) -> bytes:
        return self.bucket.get_part(self.key(name), start, start + size) if size else b""

    def checksum(self, name: str) -> str:
        """Hash a file through a large buffer, since each read is a request."""
        with io.BufferedReader(ObjectReader(self.bucket, self._to_read(name)), BLOCK_BYTES) as file:
            return fingerprints.of_content(file)

    @contextmanager
    def fetched(self, names: Iterable[str]) -> Iterator[Path]:
        with atomic.draft_in(self.drafts) as copy:
            for name in names:
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                with (copy / name).open("wb") as file:
                    file.writelines(self.blocks(name, BLOCK_BYTES))
            yield copy

    def names(self) -> list[str]:
        files, prefixes = self.bucket.children(self.key())
        folders = [prefix for prefix in prefixes if any(map(_is_file, self.bucket.walk(prefix)))]
        return sorted({self._name(key) for key in (*folders, *(info.key for info in files if _is_file(info)))})

    def sizes(self) -> dict[str, int]:
        return {name: info.size for name, info in self.stamps().items()}

    def stamps(self) -> dict[str, ObjectInfo]:
        """List the files at every depth, with their sizes, times and ETags."""
        return {self._name(info.key): info for info in self.bucket.walk(self.key()) if _is_file(info)}

    def stamp(self, name: str) -> ObjectInfo | None:
        """Return one file's size, time and ETag, or None if it does not exist."""
        info = self.bucket.find(self.key(name))
        if info is not None and self.bucket.scheme == "gs":  # Only its listings give the time's milliseconds.
            with suppress(OSError):
                for listed in islice(self.bucket.walk(self.key(), after=info.key[:-1]), _PAGE):
                    if listed.key >= info.key:
                        return replace(info, changed_ns=listed.changed_ns) if listed.key == info.key else info
        return info

    def write(self, name: str, data: bytes) -> None:
        self.write_blocks(name, [data], len(data))

    def write_blocks(self, name: str, blocks: Iterable[bytes | memoryview], size: int) -> None:
        parts = (bytes(each[at : at + BLOCK_BYTES]) for each in blocks for at in range(0, len(each), BLOCK_BYTES))
        self._upload(name, parts, size)

    def take(self, name: str, file: Path) -> None:
        self._upload(name, LocalFolder(file.parent).blocks(file.name, BLOCK_BYTES), file.stat().st_size)
        file.unlink()

    def move(self, name: str, to: str) -> None:
        source = self.bucket.head(self.key(name))
        if name == to:
            return
        if self.bucket.can_copy(source.size):
            self._before_change([self.key(to)])
            self.bucket.copy(source, self.key(to))
        else:
            self._upload(to, self.blocks(name, BLOCK_BYTES), source.size)
        self._delete([source.key])

    def delete(self, name: str) -> None:
        if self.bucket.find(key := self.key(name)) is not None:
            self._delete([key])

    def delete_tree(self, name: str) -> None:
        if keys := [info.key for info in self.bucket.walk(self.key(name))]:
            self._delete(keys)
        self.delete(name)

    def try_lock(self, say: Callable[[str], None]) -> WriterLock | None:
        return FolderLease.try_at(self, self.bucket, self.key(LEASE), say)

    def has_writer(self) -> bool:
        return Lease(self, self.bucket, self.key(LEASE)).is_held()

    def _to_read(self, name: str) -> ObjectInfo:
        return self.bucket.head(self.key(name))

    def _before_change(self, keys: list[str]) -> None:
        """Called just before objects are replaced or deleted without a condition. A subclass may raise."""

    def _upload(self, name: str, blocks: Iterable[bytes], size: int) -> None:
        key = self.key(name)

        def checked() -> Iterator[bytes]:
            yield from blocks
            self._before_change([key])

        if size <= objects.PART_BYTES:
            self.bucket.put(key, b"".join(checked()))
        else:
            self.bucket.upload(key, checked(), size)

    def _delete(self, keys: list[str]) -> None:
        self._before_change(keys)
        self.bucket.delete(keys)

    def _name(self, key: str) -> str:
        return key.removeprefix(self.key()).removeprefix("/")

    def _lacks_bucket(self) -> bool:
        try:
            self.bucket.impatient.children(self.key(LEASE))  # Nothing is below it, so the answer is short.
        except FileNotFoundError:
            return True
        except PermissionError as error:
            if "no credentials" in str(error):  # Otherwise, rights may cover reading and not listing.
                raise
        return False


@dataclass(frozen=True)
class PinnedFolder(BucketFolder):
    """A view in which one file is read as it was listed. If it has changed since, reading raises `Conflict`."""

    listed: ObjectInfo

    def read(self, name: str) -> bytes:
        return b"".join(self.blocks(name, BLOCK_BYTES))

    def read_range(self, name: str, start: int, size: int) -> bytes:
        return Folder.read_range(self, name, start, size)

    def _to_read(self, name: str) -> ObjectInfo:
        return self.listed if self.key(name) == self.listed.key else super()._to_read(name)


@dataclass(frozen=True)
class FencedFolder(BucketFolder):
    """A lease holder's view of its folder. Every change goes through the fence, which its subfolders' views share."""

    fence: fencing.Fence

    def __truediv__(self, name: str) -> "FencedFolder":
        return replace(self, location=f"{self.location}/{name}")

    def write(self, name: str, data: bytes) -> None:
        if len(data) > fencing.MOST_FENCED_BYTES:
            super().write(name, data)
        else:
            self.fence.write(self.key(name), data)

    def _before_change(self, keys: list[str]) -> None:
        self.fence.before_change(keys)


class FolderLease(Lease):
    """The `WriterLock` of a folder in a bucket."""

    def fenced(self, folder: Folder) -> Folder:
        return FencedFolder(str(folder), fencing.Fence(self._bucket, self))


def _is_file(info: ObjectInfo) -> bool:
    return info.size > 0 or info.key.rpartition("/")[2] != LEASE
