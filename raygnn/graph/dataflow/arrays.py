"""`StoredArray`: an array whose rows stay in a build's files until a task reads them."""

import math
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from raygnn.graph.dataflow.shared import SharedFolder, Span
from raygnn.spec.errors import Fault

_whole: dict[str, np.ndarray] = {}
_whole_lock = threading.RLock()


class PieceLost(Fault):
    """A file that an earlier step of the build wrote is gone."""


@dataclass(frozen=True, slots=True)
class FileRows:
    """Consecutive rows in a file, from the byte `offset` on."""

    folder: SharedFolder
    name: str
    offset: int
    rows: int
    row_bytes: int

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, rows: slice) -> "FileRows":
        offset = self.offset + rows.start * self.row_bytes
        return FileRows(self.folder, self.name, offset, rows.stop - rows.start, self.row_bytes)


@dataclass(frozen=True, slots=True)
class _MappedRows:
    source: "StoredArray"
    function: Callable[[np.ndarray], np.ndarray]

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, rows: slice) -> "_MappedRows":
        return replace(self, source=self.source.view(rows.start, rows.stop))


_Part: TypeAlias = np.ndarray | range | FileRows | _MappedRows


class StoredArray:
    """A read-only array made of parts, each in a file or in memory. It is cheap to slice, join and send to a task.

    `array.view(start, stop)` reads nothing, and `array.read()` returns all its rows.
    """

    def __init__(self, parts: Iterable[_Part], dtype: DTypeLike, row_shape: Sequence[int] = ()) -> None:
        self._parts, self.dtype, self.row_shape = [each for each in parts if len(each)], np.dtype(dtype), (*row_shape,)
        self._starts = np.cumsum([0, *map(len, self._parts)])
        self._key: str | None = None

    @classmethod
    def of(cls, array: "np.ndarray | StoredArray") -> "StoredArray":
        return array if isinstance(array, StoredArray) else cls([array], array.dtype, array.shape[1:])

    @classmethod
    def joined(cls, arrays: Sequence["StoredArray"]) -> "StoredArray":
        """Concatenate one or more arrays of the same dtype."""
        assert len({(each.dtype, each.row_shape) for each in arrays}) == 1
        return cls((part for each in arrays for part in each._parts), arrays[0].dtype, arrays[0].row_shape)

    @classmethod
    def full(cls, rows: int, value: Any, dtype: DTypeLike) -> "StoredArray":
        """Return `rows` times one value, which takes no room."""
        return cls([np.empty((rows, 0), np.uint8)], np.uint8, (0,)).map(lambda x: np.full(len(x), value, dtype), dtype)

    @classmethod
    def arange(cls, rows: int, dtype: DTypeLike = np.int64) -> "StoredArray":
        """Return the numbers from 0 up to `rows`, which take no room."""
        return cls([range(rows)], dtype)

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.row_shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.row_shape)

    @property
    def nbytes(self) -> int:
        return len(self) * self.row_bytes

    def view(self, start: int, stop: int) -> "StoredArray":
        return self.select([start], [stop])

    def select(self, starts: Iterable[int], stops: Iterable[int]) -> "StoredArray":
        """Return the rows from each start up to its stop, joined."""
        parts = []
        for start, stop in zip(map(int, starts), map(int, stops), strict=True):
            at, stop = int(self._starts.searchsorted(start, "right")) - 1, min(stop, len(self))
            while start < stop:
                first, end = int(self._starts[at]), min(stop, int(self._starts[at + 1]))
                parts.append(self._parts[at][start - first : end - first])
                start, at = end, at + 1
        return StoredArray(parts, self.dtype, self.row_shape)

    def map(
        self, function: Callable[[np.ndarray], np.ndarray], dtype: DTypeLike, row_shape: Sequence[int] = ()
    ) -> "StoredArray":
        """Return the array of `function`'s results. It is applied as rows are read, so it must treat each by itself."""
        return StoredArray([_MappedRows(self, function)], dtype, row_shape)

    def astype(self, dtype: DTypeLike) -> "StoredArray":
        return self if self.dtype == dtype else self.map(np.asarray, dtype, self.row_shape)

    def read(self) -> np.ndarray:
        """Return all rows, in a new array."""
        out, done = np.empty(self.shape, self.dtype), 0
        for _, group in groupby(self._parts, lambda part: isinstance(part, FileRows) and id(part.folder)):
            parts = list(group)
            if files := [part for part in parts if isinstance(part, FileRows)]:
                _read_files(files, out[done : (done := done + sum(map(len, files)))])
                continue
            for part in parts:
                rows = part.function(part.source.read()) if isinstance(part, _MappedRows) else part
                rows = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
                out[done : (done := done + len(part))] = rows
        return out

    def chunks(self, rows: int) -> Iterator[np.ndarray]:
        return (self.view(start, start + rows).read() for start in range(0, len(self), rows))

    def whole(self) -> np.ndarray:
        """Return all rows, read-only. A process reads them once for all its tasks of a step.

        This is for tables with a few bytes for each node. Count `nbytes` in the memory of a task that calls it.
        """
        with _whole_lock:
            if (key := self._identity()) not in _whole:
                _whole[key] = self.read()
                _whole[key].flags.writeable = False
            return _whole[key]

    def __getstate__(self) -> dict[str, Any]:
        self._identity()  # Copies in other processes share it.
        return self.__dict__

    def _identity(self) -> str:
        self._key = self._key or uuid.uuid4().hex
        return self._key


def forget_whole_arrays() -> None:
    """Free what `StoredArray.whole` has read in this process."""
    with _whole_lock:
        _whole.clear()


def _read_files(parts: Sequence[FileRows], out: np.ndarray) -> None:
    spans = [Span(part.name, part.offset, part.rows * part.row_bytes) for part in parts]
    try:
        if out.nbytes:
            parts[0].folder.read(spans, out.reshape(-1).view(np.uint8))
    except FileNotFoundError as error:
        raise PieceLost(f"{error.filename} is gone") from None
