"""`Part`: a bounded range of a table's rows, which a task can read wherever it runs."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.tasks import Needs
from raygnn.sources.tables.parts.cells import as_cells, is_text, reading, trimmed
from raygnn.spec.units import MB
from raygnn.storage.inputs.files import InputFile

_LARGEST_GAP = MB // 4  # Reading this much in vain is quicker than a second request.
_ROWS_PER_BATCH = 2**16  # Larger ones make Arrow copy its buffers as they grow.
_COPIES = 2  # of the cells, at the peak of reading them


@dataclass(frozen=True)
class Segment:
    """Consecutive row groups of a Parquet file: one of the user's, or the bytes of one that staging wrote."""

    source: InputFile | StoredArray
    origin: str
    groups: Sequence[int]
    fields: Mapping[int, int]
    """The position in the file of each of the table's columns. A column that the file lacks is read as null."""
    rows: int
    nbytes: int
    """About how much memory all the columns in use take."""
    widest: int
    """The same for the largest of them."""
    is_tidy: bool
    """Whether text is trimmed already, and empty text is null."""

    def read(self, types: Mapping[int, pa.DataType], rows: int) -> pa.Table:
        """Return the first `rows` rows of the columns that `types` has."""
        stored, schema = sorted({self.fields[at] for at in types if at in self.fields}), _schema(types)
        with reading(self.origin):
            batches = [
                pa.record_batch([self._cells(each, at, kind) for at, kind in types.items()], schema=schema)
                for each in self._batches(stored, rows)
            ]
        if not stored:
            return pa.table([pa.nulls(rows, kind) for kind in types.values()], schema=schema)
        return pa.Table.from_batches(batches, schema)

    def _cells(self, batch: Mapping[int, pa.Array], column: int, kind: pa.DataType) -> pa.Array:
        if column not in self.fields:
            return pa.nulls(len(next(iter(batch.values()))), kind)
        cells = as_cells(batch[self.fields[column]], kind)
        return trimmed(cells) if is_text(kind) and not self.is_tidy else cells

    def _batches(self, fields: list[int], rows: int) -> Iterator[dict[int, pa.Array]]:
        if not (fields and rows):
            return
        with self._opened() as source, open_parquet(source) as parquet:
            leaves = leaves_of(parquet, fields)
            if isinstance(source, _RemoteFile):
                groups = map(parquet.metadata.row_group, self.groups)
                source.prefetch([_byte_range(group.column(leaf)) for group in groups for leaf in leaves])
            for batch in parquet.reader.iter_batches(
                min(rows, _ROWS_PER_BATCH), self.groups, leaves, use_threads=False
            ):
                yield dict(zip(fields, batch.slice(0, rows).columns, strict=True))
                if (rows := rows - len(batch)) <= 0:
                    return
        raise ValueError("it has fewer rows than its footer says")

    @contextmanager
    def _opened(self) -> Iterator["Path | _RemoteFile"]:
        source = self.source
        if isinstance(source, StoredArray):
            yield _RemoteFile(lambda start, stop: source.view(start, stop).read().data, len(source))
        elif source.is_local:
            yield Path(str(source))
        else:
            with source.open() as file:
                yield _RemoteFile(lambda start, stop: (file.seek(start), file.read(stop - start))[1], source.size)


@dataclass(frozen=True)
class Part:
    """The rows of some segments. In the table they are numbered from `first`."""

    segments: Sequence[Segment]
    first: int
    taken: range | StoredArray
    """Which of its rows are read, counted from 0, and in what order."""
    kept: StoredArray | None = None
    """The rows of the segments that the table still has, if some were dropped. The others have no number."""
    attached: Mapping[str, StoredArray] = field(default_factory=dict)
    """Further columns that earlier tasks computed, with a value for each row of `taken`."""

    def __len__(self) -> int:
        return len(self.taken)

    def needs(self, columns: int) -> Needs:
        """Return what it takes to read so many columns."""
        memory = _COPIES * sum(min(each.nbytes, columns * each.widest) for each in self.segments)
        sources = [each.source for each in self.segments if columns]
        files = sum((needs_of(source) for source in sources if isinstance(source, InputFile)), Needs())
        return Needs(memory + 8 * len(self) * (1 + len(self.attached)), files.files)

    def read(self, types: Mapping[int, pa.DataType]) -> pa.Table:
        """Return `row`, the attached columns, and the columns in `types` as `c0`, `c1` and so on."""
        taken = self.taken
        rows = np.arange(taken.start, taken.stop) if isinstance(taken, range) else taken.read().astype(np.int64)
        columns = {"row": self.first + rows} | {name: each.read() for name, each in self.attached.items()}
        if not types:
            return pa.table(columns)
        places = rows if self.kept is None else self.kept.read()[rows]
        left, tables = int(places.max(initial=-1)) + 1, [_schema(types).empty_table()]
        for segment in self.segments:
            if count := min(left, segment.rows):
                tables.append(segment.read(types, count))
                left -= count
        table = pa.concat_tables(tables[1:] or tables)
        table = table.slice(taken.start) if isinstance(taken, range) and self.kept is None else table.take(places)
        return pa.table(columns | dict(zip(table.column_names, table.columns, strict=True)))

    def view(self, start: int, stop: int) -> "Part":
        taken = self.taken[start:stop] if isinstance(self.taken, range) else self.taken.view(start, stop)
        return replace(self, taken=taken, attached={key: each.view(start, stop) for key, each in self.attached.items()})

    def select(self, starts: np.ndarray, stops: np.ndarray) -> "Part":
        """Return the rows from each start up to its stop, of a part that a task has reordered."""
        assert isinstance(self.taken, StoredArray)
        attached = {name: each.select(starts, stops) for name, each in self.attached.items()}
        return replace(self, taken=self.taken.select(starts, stops), attached=attached)


def needs_of(file: InputFile, memory: int = 0) -> Needs:
    """Return the needs of a task that opens an input file."""
    return Needs(memory, frozenset([Path(str(file))] if file.is_local else ()))


def open_parquet(source: Path | IO[bytes] | io.RawIOBase, buffer_bytes: int = 0) -> pq.ParquetFile:
    """Open a Parquet file to be read on this thread. Spark's timestamps may lie beyond the range of nanoseconds."""
    return pq.ParquetFile(source, pre_buffer=False, buffer_size=buffer_bytes, coerce_int96_timestamp_unit="us")


def leaves_of(parquet: pq.ParquetFile, fields: Sequence[int]) -> list[int]:
    """Return Parquet's own columns for the fields at these positions. A nested field may have several."""
    types = parquet.schema_arrow.types
    if len(types) == parquet.metadata.num_columns:
        return list(fields)
    starts = list(accumulate(map(_leaves, types), initial=0))
    return [leaf for at in fields for leaf in range(starts[at], starts[at + 1])]


def _leaves(kind: pa.DataType) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_leaves(kind.field(at).type) for at in range(kind.num_fields)) or 1


def _schema(types: Mapping[int, pa.DataType]) -> pa.Schema:
    return pa.schema({f"c{at}": kind for at, kind in types.items()})


def _byte_range(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    return start, start + chunk.total_compressed_size


class _RemoteFile(io.RawIOBase):
    """A file in which each read may be a request. `prefetch` fetches ranges that lie close together with one."""

    def __init__(self, fetch: Callable[[int, int], Any], size: int) -> None:
        self._fetch, self._size, self._position = fetch, size, 0
        self._held: list[tuple[int, memoryview]] = []

    def prefetch(self, ranges: Sequence[tuple[int, int]]) -> None:
        merged: list[list[int]] = []
        for start, stop in sorted(ranges):
            if not merged or start > merged[-1][1] + _LARGEST_GAP:
                merged.append([start, stop])
            merged[-1][1] = max(merged[-1][1], stop)
        self._held = [(start, memoryview(self._fetch(start, stop))) for start, stop in merged]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        self._position = stop = self._size if size < 0 else min(self._size, start + size)
        for first, data in self._held:
            if first <= start and stop <= first + len(data):
                return bytes(data[start - first : stop - first])
        return bytes(self._fetch(start, stop))
