"""Staging: make each input file readable in bounded parts, by a task for each large file or for several small ones.

Parquet is read where it is, by ranges of row groups. Anything else, and a row group that is too large, is converted a
block at a time to Parquet files in the work folder, with the columns that the job uses. So text is parsed once.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raygnn.graph.dataflow.arrays import FileRows, StoredArray
from raygnn.graph.dataflow.pieces import Outputs
from raygnn.graph.dataflow.shared import SharedFolder
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.dataflow.tasks import Needs, Task, batches
from raygnn.graph.format import chunks
from raygnn.sources.tables.files.delimited import Delimited
from raygnn.sources.tables.files.file import TableFile, read_arrow
from raygnn.sources.tables.files.json_lines import JsonLines
from raygnn.sources.tables.files.json_object import JsonObject
from raygnn.sources.tables.files.text import BLOCK_BYTES
from raygnn.sources.tables.parts.cells import is_text, reading
from raygnn.sources.tables.parts.part import Part, Segment, leaves_of, needs_of, open_parquet
from raygnn.spec.errors import InputError
from raygnn.spec.units import MB

FILES_PER_TASK = 16
_CELLS_PER_BATCH, _LEAST_ROWS, _TEXT_BYTES = 1_000_000, 256, 24
_LARGEST_GROUP = 4  # in parts. A larger row group is staged.
_WHOLE = 1_000_000


@dataclass(frozen=True)
class Staging:
    """One input file, and what its table wants of it."""

    file: TableFile
    types: dict[int, pa.DataType]
    """The type of each wanted column, by its position in the file. The first is always one that the file stores."""
    columns: Sequence[int]
    """For each column of the file, its index in the table."""

    @property
    def stored(self) -> list[int]:
        return [at for at in self.types if at not in self.file.added]


@dataclass(frozen=True)
class _PartSize:
    rows: int
    nbytes: int

    def most_rows(self, rows: int, nbytes: int) -> int:
        """Return how many rows a part may have, if `rows` rows take `nbytes`."""
        return min(self.rows, max(_LEAST_ROWS, rows * self.nbytes // max(nbytes, 1)))

    def share(self, rows: int, nbytes: int) -> int:
        """Return how much of a part these rows fill, where `_WHOLE` is all of it."""
        return _WHOLE * rows // self.most_rows(rows, nbytes)


def stage(steps: Steps, stagings: Sequence[Staging]) -> tuple[list[Part], list[int]]:
    """Return a table's parts, and the number of rows in each of its files."""
    size, key = _PartSize(chunks.nodes_per_task(), 2 * chunks.CHUNK_BYTES), steps.new_key("staged")
    sizes = [max(each.file.file.size, size.nbytes // (2 * FILES_PER_TASK)) for each in stagings]
    groups, tasks = batches(stagings, sizes, size.nbytes // 2), []
    for at, group in enumerate(groups):
        needs = sum((needs_of(each.file.file, 12 * each.file.file.size) for each in group), Needs())
        needs = Needs(min(needs.memory, 4 * size.nbytes + 12 * BLOCK_BYTES), needs.files)
        tasks.append(Task(partial(_stage_files, group, size, steps.folder, f"{key}/{at}"), needs))
    segments, counts = [], []
    for group, piece in zip(groups, steps.run("reading the tables", tasks), strict=True):
        for staging, described in zip(group, piece["files"], strict=True):
            segments += [_segment(staging, each, piece["held"], steps.folder) for each in described]
            counts.append(sum(each["rows"] for each in described))
    parts, first = [], 0
    for own in batches(segments, [size.share(each.rows, each.nbytes) for each in segments], _WHOLE) or [[]]:
        parts.append(Part(own, first, range(sum(each.rows for each in own))))
        first += len(parts[-1])
    return parts, counts


def _segment(staging: Staging, described: dict[str, Any], held: StoredArray, folder: SharedFolder) -> Segment:
    file, sizes = staging.file, (described["rows"], described["nbytes"], described["widest"])
    if "groups" in described:
        fields = {staging.columns[at]: at for at in staging.types}
        return Segment(file.file, file.origin, range(*described["groups"]), fields, *sizes, is_tidy=False)
    if "name" in described:
        source = StoredArray([FileRows(folder, described["name"], 0, described["size"], 1)], np.uint8)
    else:
        source = held.view(described["start"], described["start"] + described["size"])
    fields = {staging.columns[own]: at for at, own in enumerate(staging.types)}
    return Segment(source, file.origin, [0], fields, *sizes, is_tidy=file.is_text)


def _stage_files(stagings: Sequence[Staging], size: _PartSize, folder: SharedFolder, name: str) -> Outputs:
    saved = _SavedFiles(folder, name, size.nbytes)
    files = [[each if isinstance(each, dict) else saved.add(each) for each in _cut(own, size)] for own in stagings]
    return {"files": files, "held": np.frombuffer(saved.held, np.uint8)}


@dataclass
class _SavedFiles:
    """The Parquet files that one task writes. The first `room` bytes go into its piece, and the others beside it."""

    folder: SharedFolder
    name: str
    room: int
    held: bytearray = field(default_factory=bytearray)
    count: int = 0

    def add(self, table: pa.Table) -> dict[str, Any]:
        sink = pa.BufferOutputStream()
        pq.write_table(table, sink, len(table), use_dictionary=False, write_statistics=False)
        data, sizes = memoryview(sink.getvalue()), [column.nbytes for column in table.columns]
        described = {"rows": len(table), "nbytes": sum(sizes), "widest": max(sizes), "size": len(data)}
        if (start := len(self.held)) + len(data) <= self.room:
            self.held += data
            return described | {"start": start}
        name, self.count = f"{self.name}-{self.count}", self.count + 1
        self.folder.write(name, [data], len(data), sync=True)  # Unlike a piece, it is not checked on resuming.
        return described | {"name": name}


def _cut(staging: Staging, size: _PartSize) -> Iterator[pa.Table | dict[str, Any]]:
    """Yield a file's rows in order, as tables to be saved, or as descriptions of row groups that stay in place."""
    file = staging.file
    with reading(file.origin):
        if file.layout != "parquet":
            yield from _regrouped(_tables(staging, _blocks(staging), 0), size)
            return
        with _opened(file) as source, open_parquet(source, MB) as parquet:
            file.check_lengths(parquet, staging.stored)
            yield from _cut_parquet(staging, parquet, size)


def _cut_parquet(staging: Staging, parquet: pq.ParquetFile, size: _PartSize) -> Iterator[pa.Table | dict[str, Any]]:
    stored, first = sorted(staging.stored), 0
    leaves, is_whole = leaves_of(parquet, stored), len(stored) == len(staging.types)
    groups = [_described(parquet.metadata.row_group(at), at, leaves) for at in range(parquet.num_row_groups)]
    if not is_whole and len({staging.file.names[at] for at in stored}) < len(stored):
        raise InputError(f"{staging.file.origin} has several columns of one name. Rename all but one")
    for own in batches(groups, [size.share(each["rows"], each["nbytes"]) for each in groups], _WHOLE):
        total = {key: sum(each[key] for each in own) for key in ("rows", "nbytes", "widest")}
        span = own[0]["at"], own[-1]["at"] + 1
        if is_whole and size.share(total["rows"], total["nbytes"]) <= _LARGEST_GROUP * _WHOLE:
            yield total | {"groups": span}
        else:
            rows = min(_CELLS_PER_BATCH // 16, size.most_rows(total["rows"], total["nbytes"]))
            read = parquet.reader.iter_batches(rows, range(*span), leaves, use_threads=False)
            order = [stored.index(at) for at in staging.stored]
            yield from _regrouped(_tables(staging, (batch.select(order).columns for batch in read), first), size)
        first += total["rows"]


def _described(group: pq.RowGroupMetaData, at: int, leaves: Sequence[int]) -> dict[str, int]:
    """Estimate a row group's memory. A column with a dictionary is much larger there than in the file."""
    least = {"BYTE_ARRAY": _TEXT_BYTES, "INT64": 8, "DOUBLE": 8}
    sizes = [
        max(chunk.total_uncompressed_size, chunk.num_values * least.get(chunk.physical_type, 4))
        for chunk in map(group.column, leaves)
    ]
    return {"at": at, "rows": group.num_rows, "nbytes": sum(sizes), "widest": max(sizes)}


def _opened(file: TableFile) -> AbstractContextManager[Any]:
    return nullcontext(Path(str(file.file))) if file.file.is_local else file.file.open()


def _blocks(staging: Staging) -> Iterator[list[pa.Array]]:
    """Yield the stored columns of a file that is not Parquet, a block at a time."""
    table, columns = staging.file, staging.stored
    file, layout = table.file, table.layout
    if isinstance(layout, Delimited):
        yield from ([cells[at] for at in columns] for cells, _ in layout.blocks(file))
    elif isinstance(layout, JsonLines):
        yield from layout.tables(file, [table.names[at] for at in columns], [*map(staging.types.get, columns)])
    elif isinstance(layout, JsonObject):
        yield from (batch.select(columns).columns for batch in layout.tables(file))
    elif layout == "arrow":
        with pa.OSFile(str(file)) if file.is_local else file.open() as opened:
            yield from _checked(table, (batch.select(columns) for batch in read_arrow(opened)[1]))
    else:
        with file.open() as opened:
            while block := opened.read(BLOCK_BYTES):
                yield [pa.array(np.frombuffer(block, "<u4")[at::2]) for at in columns]


def _checked(file: TableFile, read: Iterator[pa.RecordBatch]) -> Iterator[list[pa.Array]]:
    """Validate each batch and yield its columns. pyarrow trusts a file's buffers, and would crash on damage."""
    row = 0
    for batch in read:
        batch.validate(full=True)
        for column in (each for each in batch.columns if is_text(each.type)):
            file.check_cells(column, row)
        row += len(batch)
        yield batch.columns


def _tables(staging: Staging, blocks: Iterable[list[pa.Array]], row: int) -> Iterator[pa.Table]:
    """Give each block the columns that the file does not store, and the wanted types. The first starts at `row`."""
    schema, added = pa.schema({f"c{at}": kind for at, kind in staging.types.items()}), staging.file.added
    for cells in blocks:
        rows = slice(row, row := row + len(cells[0]))
        cells += [_repeated(added[at], rows) for at in staging.types if at in added]
        yield pa.table(cells, schema.names).cast(schema)


def _regrouped(tables: Iterable[pa.Table], size: _PartSize) -> Iterator[pa.Table]:
    """Join small tables and cut large ones, to the size of a part."""
    group, filled = list[pa.Table](), 0
    for table in filter(len, tables):
        nbytes = table.nbytes
        most = size.most_rows(len(table), nbytes)
        for start in range(0, len(table), most):
            rows = table.slice(start, most)
            if group and filled + _WHOLE * len(rows) // most > _WHOLE:
                yield pa.concat_tables(group)
                group, filled = [], 0
            group.append(rows)
            filled += _WHOLE * len(rows) // most
    if group:
        yield pa.concat_tables(group)


def _repeated(values: range | pa.Scalar, rows: slice) -> pa.Array:
    """Return the cells in `rows` of a column that the file does not store. See `TableFile.added`."""
    if isinstance(values, range):
        return pa.array(values.start + values.step * np.arange(rows.start, rows.stop))
    return pa.repeat(values, rows.stop - rows.start)
