"""Requests for the objects of one bucket, by their keys. Every failure is an `OSError` that names the URI."""

import errno
import io
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import TYPE_CHECKING, Any

from obstore.exceptions import BaseError

from raygnn.spec.units import GB, MB
from raygnn.storage.buckets import clients
from raygnn.storage.buckets.errors import Conflict, as_os_error

if TYPE_CHECKING:
    from obstore import ObjectMeta, PutMode, PutResult

PART_BYTES = 8 * MB
MOST_PARTS = 10_000
MOST_COPIED_BYTES = 5 * GB
"""The largest object that S3 copies in one request."""
_PARTS_IN_FLIGHT = 4
_SLOWEST_UPLOAD, _SLOWEST_COPY = MB // 16, 8 * MB  # bytes a second
_LONGEST_RETRY_S = 240  # A request's credentials may have only 5 minutes left.
_EPOCH = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True)
class Version:
    """An object's version, as a conditional write names it. S3 compares the ETag, and GCS the generation."""

    etag: str
    generation: str

    @classmethod
    def of(cls, answer: "ObjectMeta | PutResult") -> "Version":
        return cls(answer["e_tag"] or "", answer["version"] or "")


@dataclass(frozen=True)
class ObjectInfo:
    """An object's key, size, modification time and version."""

    key: str
    size: int
    changed_ns: int
    version: Version
    """A version that comes from a listing has no generation."""

    @classmethod
    def of(cls, meta: "ObjectMeta") -> "ObjectInfo":
        changed_ns = (meta["last_modified"] - _EPOCH) // timedelta(microseconds=1) * 1000
        return cls(meta["path"], meta["size"], changed_ns, Version.of(meta))

    @property
    def etag(self) -> str:
        """The ETag without its quotes, which some servers leave out of listings."""
        return self.version.etag.strip('"')


@dataclass(frozen=True)
class Bucket:
    """One S3 or GCS bucket, with a method for each kind of request."""

    scheme: str
    name: str
    patient: bool = True

    @property
    def impatient(self) -> "Bucket":
        """The same bucket, with requests that give up within seconds."""
        return replace(self, patient=False)

    def uri(self, key: str) -> str:
        return f"{self.scheme}://{self.name}/{key}".rstrip("/")

    def head(self, key: str) -> ObjectInfo:
        with self._client(key) as client:
            return ObjectInfo.of(client.head(key))

    def find(self, key: str) -> ObjectInfo | None:
        with suppress(FileNotFoundError):
            return self.head(key)
        return None

    def get(self, key: str) -> tuple[bytes, Version]:
        with self._client(key) as client:
            answer = client.get(key)
            version = Version.of(answer.meta)
            return answer.bytes().to_bytes(), version

    def get_range(self, info: ObjectInfo, start: int, stop: int) -> bytes:
        """Read a range of bytes. Raise `Conflict` if the object is no longer the one that `info` describes."""
        try:
            with self._client(info.key) as client:
                answer = client.get(info.key, options={"range": (start, stop)})
                if ObjectInfo.of(answer.meta).etag == info.etag:
                    return answer.bytes().to_bytes()
        except OSError as error:
            if error.errno != errno.ERANGE:  # A range beyond the end means that the object has shrunk.
                raise
        raise Conflict.at(self.uri(info.key))

    def get_part(self, key: str, start: int, stop: int) -> bytes:
        """Read a range of whichever version the object has, in one request."""
        with self._client(key) as client:
            data = client.get(key, options={"range": (start, stop)}).bytes().to_bytes()
        if len(data) < stop - start:
            raise OSError(errno.EIO, "The file is cut short", self.uri(key))
        return data

    def put(self, key: str, data: bytes) -> None:
        self._put(key, data, "overwrite")

    def put_if(self, key: str, data: bytes, expected: Version | None) -> Version:
        """Write only over the version `expected`, or with None only where there is no object.

        A `Conflict` may be with this very write, if its answer was lost and the request was repeated.
        """
        try:
            return self._put(
                key, data, {"e_tag": expected.etag, "version": expected.generation} if expected else "create"
            )
        except FileNotFoundError:
            if expected is None:
                raise
            raise Conflict.at(self.uri(key)) from None

    def upload(self, key: str, blocks: Iterator[bytes], size: int) -> None:
        """Write `size` bytes in parts. If `blocks` raises, the object stays as it was."""
        part_bytes, in_flight = plan_parts(size)
        with (
            ThreadPoolExecutor(1) as reader,  # `blocks` may make requests, and obstore's calls do not nest.
            self._client(key, min(size, part_bytes * in_flight) / _SLOWEST_UPLOAD) as client,
        ):
            source = iter(lambda: reader.submit(next, blocks, b"").result(), b"")
            client.put(key, source, use_multipart=True, chunk_size=part_bytes, max_concurrency=in_flight)

    def can_copy(self, size: int) -> bool:
        return self.scheme == "gs" or size <= MOST_COPIED_BYTES

    def copy(self, source: ObjectInfo, key: str) -> None:
        with self._client(source.key, source.size / _SLOWEST_COPY) as client:
            client.copy(source.key, key)

    def delete(self, keys: Sequence[str]) -> None:
        """Delete objects, and ignore those that do not exist."""
        for batch in [keys] if self.scheme == "s3" else [[key] for key in keys]:  # GCS stops at a missing one.
            with suppress(FileNotFoundError), self._client(batch[0]) as client:
                client.delete(list(batch))

    def children(self, prefix: str) -> tuple[list[ObjectInfo], list[str]]:
        """List the objects and the prefixes directly below `prefix`."""
        with self._client(prefix) as client:
            found = client.list_with_delimiter(prefix or None)
        files = [ObjectInfo.of(meta) for meta in found["objects"] if meta["path"] != prefix]
        return files, list(found["common_prefixes"])

    def walk(self, prefix: str, after: str = "") -> Iterator[ObjectInfo]:
        """List the objects at every depth in order, without the empty ones that stand for folders.

        obstore drops the slash from the end of such a key. Only its parent's listing tells it from an empty file.
        """
        empty_files = cache(lambda parent: {info.key for info in self.children(parent)[0] if not info.size})
        with self._client(prefix) as client:
            for page in client.list(prefix or None, offset=after or None):
                for info in map(ObjectInfo.of, page):
                    if info.key != prefix and (info.size or info.key in empty_files(info.key.rpartition("/")[0])):
                        yield info

    def _put(self, key: str, data: bytes, mode: "PutMode") -> Version:
        with self._client(key, len(data) / _SLOWEST_UPLOAD) as client:
            answer = client.put(key, data, mode=mode, use_multipart=False)
        return Version.of(answer)

    @contextmanager
    def _client(self, key: str, busy_s: float = 0) -> Iterator[clients.Client]:
        """Yield a client, and turn its exceptions into `OSError`s that name `key`.

        `busy_s` extends the timeouts by how long the server may be silent while it receives or copies the data.
        """
        timeouts = clients.PATIENT if self.patient else clients.BRIEF
        if extra_s := (1 << int(busy_s).bit_length()) - 1:  # Rounded up, so that a few clients serve all sizes.
            retry_s = min(timeouts.retry_s + extra_s, _LONGEST_RETRY_S)
            timeouts = replace(timeouts, silence_s=timeouts.silence_s + extra_s, retry_s=retry_s)
        try:
            client = clients.connect(self.scheme, self.name, timeouts)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.uri(key)) from None
        except BaseError:
            raise OSError(errno.EINVAL, "a setting in the environment is not valid", self.uri(key)) from None
        try:
            yield client
        except (BaseError, FileNotFoundError, ValueError) as error:
            if isinstance(error, OSError) and error.filename:  # It is from the source of an upload.
                raise
            failure = as_os_error(error, self.uri(key))
            if failure.errno in (errno.EACCES, errno.EINVAL):  # The credentials or the region may be out of date.
                clients.forget()
            raise failure from None


def plan_parts(size: int) -> tuple[int, int]:
    """Return the size of an upload's parts, and how many to send at a time."""
    part_bytes = max(PART_BYTES, -(-size // MOST_PARTS))
    return part_bytes, max(1, _PARTS_IN_FLIGHT * PART_BYTES // part_bytes)


class ObjectReader(io.RawIOBase):
    """One version of an object as a file. Each read is a request, which raises `Conflict` if it has been replaced."""

    def __init__(self, bucket: Bucket, info: ObjectInfo) -> None:
        self._bucket, self._info, self._position = bucket, info, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._info.size}[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "Invalid position", self._bucket.uri(self._info.key))
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        stop = self._info.size if size is None or size < 0 else min(self._info.size, self._position + size)
        data = self._bucket.get_range(self._info, self._position, stop) if stop > self._position else b""
        self._position += len(data)
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)
