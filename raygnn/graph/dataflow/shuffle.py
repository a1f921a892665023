"""A shuffle: each task sorts its rows by bucket into a *run*, and the next read a range of buckets from every run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from raygnn.graph.compiled import bounded_spans, kernel, offsets, read_only
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Piece

Columns: TypeAlias = dict[str, np.ndarray]
"""A table, as arrays with equally many rows."""

MOST_BUCKETS = 4096
"""With no more buckets than this, a run's bounds reach the driver in its footer."""


def joined(tables: Iterable[Columns]) -> Columns:
    """Concatenate one or more tables."""
    first, *others = tables
    return (
        {name: np.concatenate([first[name], *(each[name] for each in others)]) for name in first} if others else first
    )


def sort_by(bucket: np.ndarray, buckets: int, columns: Columns) -> np.ndarray:
    """Replace the arrays in `columns` by ones in the stable order of `bucket`. Return where each bucket starts."""
    bounds, place = np.zeros(buckets + 2, np.int64), np.empty(len(bucket), np.int64)
    _count_and_place(read_only(bucket.astype(np.int32, copy=False)), bounds, place)
    for name, values in columns.items():
        columns[name] = np.empty(values.shape, values.dtype)
        columns[name][place] = values
    return bounds[:-1]


def run_of(bucket: np.ndarray, buckets: int, columns: Columns) -> Columns:
    """Return a task's outputs for a shuffle. `columns` is emptied, so that its arrays can be freed."""
    bounds = sort_by(bucket, buckets, columns)
    return {name: columns.pop(name) for name in list(columns)} | {"bounds": bounds}


@dataclass(frozen=True)
class Selection:
    """The rows of a range of buckets. They come run after run, and bucket after bucket within a run."""

    columns: Mapping[str, StoredArray]
    starts: np.ndarray
    counts: np.ndarray
    """The number of rows from each run."""

    def __len__(self) -> int:
        return int(self.counts.sum())

    @property
    def nbytes(self) -> int:
        return len(self) * sum(each.row_bytes for each in self.columns.values())

    def column(self, name: str) -> StoredArray:
        return self.columns[name].select(self.starts, self.starts + self.counts)

    def read(self) -> Columns:
        return {name: self.column(name).read() for name in self.columns}


class Runs:
    """The runs of one shuffle, on the driver. There is at least one."""

    def __init__(self, pieces: Sequence[Piece], bounds: str = "bounds", names: Iterable[str] | None = None) -> None:
        """`names` are the columns that the output `bounds` delimits. By default they are all the other arrays."""
        if names is None:
            names = [name for name, each in pieces[0].items() if isinstance(each, StoredArray) and name != bounds]
        self.columns = {name: StoredArray.joined([piece[name] for piece in pieces]) for name in names}
        self._bounds = np.stack([piece[bounds].read() for piece in pieces])
        self._firsts = offsets(self._bounds[:, -1])[:-1]

    @cached_property
    def sizes(self) -> np.ndarray:
        """The number of rows in each bucket."""
        return np.diff(self._bounds.sum(axis=0))

    def ranges(self, rows: int, extra: np.ndarray | int = 0) -> list[tuple[int, int]]:
        """Divide the buckets into ranges of up to `rows` rows. Each bucket counts for `extra` more than it has."""
        return [(span.start, span.stop) for span in bounded_spans(offsets(self.sizes + extra), rows)]

    def select(self, first: int, last: int) -> Selection:
        """Return the rows of the buckets from `first` up to `last`."""
        starts = self._bounds[:, first]
        return Selection(self.columns, self._firsts + starts, self._bounds[:, last] - starts)


@kernel
def _count_and_place(bucket: np.ndarray, bounds: np.ndarray, place: np.ndarray) -> None:
    for row in range(len(bucket)):
        bounds[bucket[row] + 2] += 1
    for index in range(2, len(bounds)):
        bounds[index] += bounds[index - 1]
    for row in range(len(bucket)):
        place[row] = bounds[bucket[row] + 1]
        bounds[bucket[row] + 1] += 1
