"""A shuffle of Arrow tables, whose columns may hold text or lists: each task sends some rows to each bucket."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raygnn.graph.compiled import offsets
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import INLINE_BYTES, Piece
from raygnn.graph.dataflow.shuffle import Columns, Selection, sort_by

MOST_BUCKETS = INLINE_BYTES // 12
"""With no more buckets than this, what a task sent reaches the driver in its footer."""


def pack(table: pa.Table) -> np.ndarray:
    """Return a table as bytes, which a task can have among its outputs."""
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as stream:
        stream.write_table(table)
    return np.frombuffer(sink.getvalue(), np.uint8)


def unpack(packed: StoredArray) -> Iterator[pa.Table]:
    """Yield the tables whose bytes follow each other in `packed`."""
    file, options = pa.BufferReader(pa.py_buffer(packed.read())), pa.ipc.IpcReadOptions(use_threads=False)
    while file.tell() < len(packed):
        yield pa.ipc.open_stream(file, options=options).read_all()


def sent(tables: Iterable[tuple[int, pa.Table]]) -> Columns:
    """Return a task's outputs for `Buckets`, from pairs of a bucket and rows for it."""
    packed = [(bucket, len(table), pack(table)) for bucket, table in tables if len(table)]
    return {
        "packed": np.concatenate([np.empty(0, np.uint8), *(data for _, _, data in packed)]),
        "sent": np.array([(bucket, rows, len(data)) for bucket, rows, data in packed], np.uint32).reshape(-1, 3),
    }


def scattered(table: pa.Table, bucket: np.ndarray, buckets: int) -> Columns:
    """Return a task's outputs for `Buckets`, given each row's bucket."""
    order = {"row": np.arange(len(table))}
    bounds = sort_by(bucket, buckets, order)
    table = table.take(order["row"])
    filled = np.flatnonzero(np.diff(bounds)).tolist()
    return sent((at, table.slice(bounds[at], bounds[at + 1] - bounds[at])) for at in filled)


def selection(columns: Mapping[str, StoredArray], starts: np.ndarray, counts: np.ndarray) -> Selection:
    """Return ascending spans of some arrays, without the parts before and after them, so that it is small to send."""
    low, high = (int(starts[0]), int(starts[-1] + counts[-1])) if len(starts) else (0, 0)
    return Selection({name: each.view(low, high) for name, each in columns.items()}, starts - low, counts)


@dataclass(frozen=True)
class Bucket:
    """The rows that were sent to one bucket, in the order of the tasks."""

    packed: Selection
    rows: int

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes

    def tables(self) -> Iterator[pa.Table]:
        return unpack(self.packed.column("packed"))

    def read(self) -> pa.Table:
        return pa.concat_tables(self.tables()).combine_chunks()


class Buckets:
    """The outputs of one shuffle, on the driver. Iterating gives the buckets that have rows, in order."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self._packed = {"packed": StoredArray.joined([piece["packed"] for piece in pieces])}
        bucket, rows, sizes = np.concatenate([piece["sent"].read() for piece in pieces], dtype=np.int64).T
        order = np.argsort(bucket, kind="stable")
        self._bucket, self._rows, self._starts, self._sizes = (x[order] for x in (bucket, rows, offsets(sizes), sizes))

    def __getitem__(self, bucket: int) -> Bucket:
        own = slice(*self._bucket.searchsorted([bucket, bucket + 1]))
        return Bucket(selection(self._packed, self._starts[own], self._sizes[own]), int(self._rows[own].sum()))

    def __iter__(self) -> Iterator[Bucket]:
        return map(self.__getitem__, np.unique(self._bucket))
