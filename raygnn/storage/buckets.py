"""A folder in an S3 or GCS bucket. Only what a job at a URI needs imports this, and with it pyarrow."""

import errno
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
from pyarrow import fs

from raygnn.spec.errors import InputError
from raygnn.spec.uris import split_uri
from raygnn.storage import atomic, clients
from raygnn.storage.folders import BLOCK_BYTES, UNFINISHED, Folder, LocalFolder
from raygnn.storage.lease import Lease
from raygnn.storage.locks import Hold
from raygnn.storage.places import cache_folder

_PROBE_S = 12
_REFUSED = re.compile(r"access.?denied|permission.?denied|unauthenticated|forbidden|access.?key|signature|token", re.I)


@dataclass(frozen=True)
class BucketFolder(Folder):
    """It holds only its URI. Each process finds its own credentials."""

    location: str

    def __post_init__(self) -> None:
        split_uri(self.location)

    @property
    def drafts(self) -> Path:
        return cache_folder() / "drafts"

    @contextmanager
    def first_contact(self, key: str = "") -> Iterator[None]:
        scheme, bucket, _ = split_uri(self.location)
        place = f"{key}: {self}" if key else self
        try:
            if self._lacks_bucket():
                raise InputError(f"{place}: there is no bucket {bucket!r}. Create it, or correct the name")
            yield
        except OSError as error:
            cause = str(error.strerror or error).rstrip(".")
            remedy = clients.CREDENTIALS[scheme] if _REFUSED.search(cause) else clients.ENDPOINT[scheme]
            raise InputError(f"{place} cannot be used: {cause}. {remedy}") from None

    @contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        with self._at(name) as (client, path), client.open_input_file(path) as file:
            yield file

    def blocks(self, name: str, block_bytes: int) -> Iterator[bytes]:
        with self._at(name) as (client, path), client.open_input_file(path) as file:
            left = file.size()
            while left:
                block = file.read(min(block_bytes, left))
                if not block:
                    raise OSError("the download ended early")
                left -= len(block)
                yield block

    @contextmanager
    def fetched(self, names: Iterable[str]) -> Iterator[Path]:
        with atomic.draft_in(self.drafts) as copy:
            for name in names:
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                with (copy / name).open("wb") as file:
                    file.writelines(self.blocks(name, BLOCK_BYTES))
            yield copy

    def names(self) -> list[str]:
        # In GCS, pyarrow lists a folder only if an empty object stands for it (apache/arrow#35993).
        found = self._list(recursive=split_uri(self.location)[0] == "gs")
        return sorted({name.partition("/")[0] for name in found})

    def sizes(self) -> dict[str, int]:
        return {name: info.size for name, info in self._list(recursive=True).items() if info.is_file}

    def stamps(self) -> dict[str, tuple[int, int]]:
        """List the files at every depth, with their sizes and their times."""
        return {name: (info.size, info.mtime_ns) for name, info in self._list(recursive=True).items() if info.is_file}

    def stamp(self, name: str) -> tuple[int, int] | None:
        with self._at(name) as (client, path):
            info = client.get_file_info(path)
        return (info.size, info.mtime_ns) if info.is_file else None

    def write(self, name: str, data: bytes) -> None:
        self._upload(name, [data])

    def take(self, name: str, file: Path) -> None:
        self._upload(name, LocalFolder(file.parent).blocks(file.name, BLOCK_BYTES))
        file.unlink()

    def delete(self, name: str) -> None:
        with self._at(name) as (client, path):
            kind = client.get_file_info(path).type
            if kind == fs.FileType.File:
                client.delete_file(path)
        if kind == fs.FileType.Directory:
            for inner in (self / name).sizes():
                self.delete(f"{name}/{inner}")
            with suppress(OSError), self._at(name) as (client, path):
                client.delete_dir(path)  # The empty objects that stand for folders, where there are any.

    def publish(self, draft: Path, last: str | None = None) -> None:
        source = LocalFolder(draft)
        new = source.sizes()
        if last is not None:
            self.write(UNFINISHED, b"")
            self.delete(last)
        for name in self.sizes().keys() - new.keys():
            if not name.startswith("."):
                self.delete(name)
        for name in sorted(new, key=lambda name: name == last):
            self._upload(name, source.blocks(name, BLOCK_BYTES))
        if last is not None:
            self.delete(UNFINISHED)

    def try_hold(self, say: Callable[[str], None]) -> Hold | None:
        return Lease.try_at(self, say)

    def _upload(self, name: str, blocks: Iterable[bytes]) -> None:
        with self._at(name) as (client, path), client.open_output_stream(path, compression=None) as stream:
            for block in blocks:
                stream.write(block)

    def _list(self, *, recursive: bool) -> dict[str, Any]:
        with self._at() as (client, path):
            found = client.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=recursive))
        return {name: info for info in found if (name := info.path[len(path) :].strip("/"))}

    def _lacks_bucket(self) -> bool:
        """Ask from a thread, since GCS's client and the search for credentials take no timeout."""
        answer: Future[bool] = Future()

        def ask() -> None:
            try:
                with self._at(patient=False) as (client, path):
                    answer.set_result(client.get_file_info(path.partition("/")[0]).type == fs.FileType.NotFound)
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=ask, daemon=True).start()
        try:
            return answer.result(_PROBE_S)
        except TimeoutError:
            raise OSError(f"no answer in {_PROBE_S} s") from None
        except OSError as error:
            if _REFUSED.search(error.strerror or ""):  # Rights may cover the prefix alone.
                return False
            raise

    @contextmanager
    def _at(self, name: str = "", *, patient: bool = True) -> Iterator[tuple[Any, str]]:
        """Yield the client and its path for `name`. Whatever it raises becomes an `OSError` with the URI."""
        scheme, bucket, prefix = split_uri(self.location)
        path = "/".join(part for part in (bucket, prefix, name) if part)
        try:
            yield clients.connect(scheme, bucket, patient=patient), path
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "No such file", f"{scheme}://{path}") from None
        except (OSError, pa.ArrowException) as error:
            # Without the "When ... in bucket ...:" that pyarrow puts first.
            cause = re.sub(r"^When .*?: (?=AWS Error)", "", " ".join(str(error).split()))
            raise OSError(errno.EIO, cause, f"{scheme}://{path}") from None
