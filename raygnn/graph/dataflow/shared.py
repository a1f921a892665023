"""`SharedFolder`: a folder that tasks can read and write wherever they run."""

import errno
import uuid
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from raygnn.storage.folders import Folder

_REQUESTS_AT_ONCE = 16


class Span(NamedTuple):
    """A range of a file's bytes."""

    name: str
    start: int
    size: int


class SharedFolder(Protocol):
    """It can be sent to tasks. A missing file raises `FileNotFoundError`, and any other failure another `OSError`."""

    def read(self, spans: Sequence[Span], out: np.ndarray) -> None:
        """Fill the bytes `out` with the spans, one after another."""

    def write(self, name: str, blocks: Iterable[bytes | memoryview], size: int, *, sync: bool) -> None:
        """Write a file of about `size` bytes atomically. With `sync`, it also outlasts a power cut."""

    def size(self, name: str) -> int: ...


@dataclass(frozen=True)
class DirectFolder:
    """The `SharedFolder` for a bucket, or for a disk that this machine has mounted."""

    folder: Folder
    drafts: Path | None
    """For a disk, the folder in which files are written before they get their names. Its owner removes it."""

    def read(self, spans: Sequence[Span], out: np.ndarray) -> None:
        parts = np.split(out, np.cumsum([span.size for span in spans])[:-1])
        if isinstance(self.folder.location, Path):
            for span, part in zip(spans, parts, strict=True):
                self._read_file(span, part)
            return
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            for part, data in zip(parts, pool.map(lambda span: self.folder.read_range(*span), spans), strict=True):
                part[:] = np.frombuffer(data, np.uint8)

    def write(self, name: str, blocks: Iterable[bytes | memoryview], size: int, *, sync: bool) -> None:
        if self.drafts is None:
            return self.folder.write_blocks(name, blocks, size)
        draft = self.new_draft(uuid.uuid4().hex)
        try:
            with draft.open("wb") as file:
                file.writelines(blocks)
            self.place(draft, name, sync=sync)
        except BaseException as error:
            draft.unlink(missing_ok=True)
            if isinstance(error, OSError) and error.filename is None:
                error.filename = str(self.folder / name)
            raise

    def size(self, name: str) -> int:
        with self.folder.open(name) as file:
            return file.seek(0, 2)

    def new_draft(self, name: str) -> Path:
        assert self.drafts is not None
        self.drafts.mkdir(exist_ok=True)
        return self.drafts / name

    def place(self, draft: Path, name: str, *, sync: bool) -> None:
        """Give a finished draft its name."""
        if sync:
            return self.folder.take(name, draft)
        path = Path(self.folder.location, name)
        path.parent.mkdir(exist_ok=True)
        draft.replace(path)

    def _read_file(self, span: Span, out: np.ndarray) -> None:
        with self.folder.open(span.name) as file:
            file.seek(span.start)
            if file.readinto(out.data) != span.size:  # type: ignore[attr-defined]
                raise OSError(errno.EIO, "The file is cut short", str(self.folder / span.name))
