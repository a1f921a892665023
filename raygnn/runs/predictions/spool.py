"""`Spool`: puts rows that arrive in any order into the order of the input, on disk."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raygnn.planning.memory.footprint import LEAST_ORDERED_ROWS, MOST_ORDERING_PASSES
from raygnn.spec.units import MB
from raygnn.storage.npy import in_blocks, take_in_windows

_CHUNK_BYTES, CHUNKS_PER_FILE = 8 * MB, 64
ToTable = Callable[[np.ndarray, np.ndarray], pa.Table]
"""Converts some tags and their values to a table."""


def chunk_rows(values: np.ndarray) -> int:
    """Return how many rows like these are converted and written at once."""
    return int(max(1, _CHUNK_BYTES // (64 + values.itemsize * values.shape[1])))


def part_name(number: int) -> str:
    return f"part-{number:05}.parquet"


class Spool:
    """Appends rows to temporary files. To write them in order, it takes about half a byte of memory for each."""

    def __init__(self, count: int, table: ToTable, folder: Path, closing: ExitStack) -> None:
        """The rows' numbers are below `count`."""
        self._files = [closing.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(3)]  # noqa: SIM115
        self._count, self._table, self._filled, self._none = count, table, 0, np.empty((0, 0))

    def add(self, rows: np.ndarray, tags: np.ndarray, values: np.ndarray) -> None:
        """Store some rows, each with an integer tag. If a row is added again, as after a failure, the last counts."""
        for file, array in zip(self._files, (rows.astype(np.int64), tags.astype(np.int64), values), strict=True):
            file.write(np.ascontiguousarray(array).data)
        self._filled, self._none = self._filled + len(rows), values[:0].copy()

    def write(self, folder: Path) -> Iterator[int]:
        """Write the rows in order as Parquet files, and yield the number of rows of each chunk that is written."""
        if not self._filled:
            return
        for file in self._files:
            file.flush()
        folder.mkdir(parents=True, exist_ok=True)
        rows, tags = (np.memmap(file, np.int64, "r") for file in self._files[:2])
        values = np.memmap(self._files[2], self._none.dtype, "r", shape=(self._filled, self._none.shape[1]))
        step, table = chunk_rows(self._none), self._table
        chunks, schema = self._chunks(rows, step), table(np.empty(0, np.int64), self._none).schema
        for number in range(-(-self._count // (step * CHUNKS_PER_FILE))):
            with pq.ParquetWriter(folder / part_name(number), schema) as writer:
                for _, places in zip(range(CHUNKS_PER_FILE), chunks, strict=False):
                    if len(places):
                        writer.write_table(table(take_in_windows(tags, places), take_in_windows(values, places)))
                        yield len(places)

    def _chunks(self, rows: np.ndarray, step: int) -> Iterator[np.ndarray]:
        """Yield, for each `step` row numbers in turn, where those that were added lie in the files."""
        size = step * -(-max(LEAST_ORDERED_ROWS, self._count // MOST_ORDERING_PASSES + 1) // step)
        for first in range(0, self._count, size):
            places, done = np.full(min(size, self._count - first), -1, np.int64), 0
            for block in in_blocks(rows, LEAST_ORDERED_ROWS // 4):
                inside = np.flatnonzero((block >= first) & (block < first + size))
                places[block[inside] - first] = done + inside
                done += len(block)
            for start in range(0, len(places), step):
                yield places[start : start + step][places[start : start + step] >= 0]
