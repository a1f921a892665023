"""`Stream`: writes rows that arrive nearly in order as Parquet, while more are computed."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from raygnn.runs.predictions.spool import CHUNKS_PER_FILE, ToTable, chunk_rows, part_name
from raygnn.storage.atomic import draft_in


class Stream:
    """Has the methods of `Spool`, but holds only the rows of one chunk, and those that came before their turn."""

    def __init__(self, table: ToTable, folder: Path, closing: ExitStack) -> None:
        """Every row number from 0 on must be added."""
        self._table, self._draft = table, closing.enter_context(draft_in(folder))
        self._pending: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._file: pq.ParquetWriter | None = None
        self._written = self._waiting = self._chunks = 0
        closing.callback(self._close_file)

    def add(self, rows: np.ndarray, tags: np.ndarray, values: np.ndarray) -> None:
        """Take some rows, each with an integer tag. A row that comes again, as after a failure, is written once."""
        self._pending.append((rows, tags, values))
        self._waiting += len(rows)
        if self._waiting >= chunk_rows(values):
            self._flush(is_last=False)

    def write(self, folder: Path) -> Iterator[int]:
        """Write the last rows, move the files to `folder`, and yield the number of rows."""
        if self._pending:
            self._flush(is_last=True)
        assert not self._waiting
        self._close_file()
        for file in list(self._draft.glob("*.parquet")):
            file.rename(folder / file.name)
        yield self._written

    def _flush(self, *, is_last: bool) -> None:
        """Write whole chunks, so that the files do not depend on how the rows came."""
        rows, tags, values = map(np.concatenate, zip(*self._pending, strict=True))
        order = np.unique(rows, return_index=True)[1]
        order, step = order[rows[order] >= self._written], chunk_rows(values)
        ready = int(np.count_nonzero(rows[order] == self._written + np.arange(len(order))))
        ready -= 0 if is_last else ready % step
        for start in range(0, ready, step):
            chunk = order[start : min(start + step, ready)]
            table = self._table(tags[chunk], values[chunk])
            if self._file is None or self._chunks % CHUNKS_PER_FILE == 0:
                self._close_file()
                self._file = pq.ParquetWriter(self._draft / part_name(self._chunks // CHUNKS_PER_FILE), table.schema)
            self._file.write_table(table)
            self._chunks += 1
        rest, self._written = order[ready:], self._written + ready
        self._pending, self._waiting = [(rows[rest], tags[rest], values[rest])], len(rest)

    def _close_file(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = None
