"""Staging: convert an input file, a block at a time, to a local Parquet file with the columns that the job uses.

All later queries read the staged file, so text is parsed once and a bucket is read once. A file can be staged on any
node of the cluster.
"""

import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raygnn.sources.tables.files.delimited import Delimited
from raygnn.sources.tables.files.file import TableFile, is_text, read_arrow, reading
from raygnn.sources.tables.files.json_lines import JsonLines
from raygnn.sources.tables.files.text import BLOCK_BYTES
from raygnn.spec.errors import InputError
from raygnn.storage.inputs.files import InputFile

_THREADS, _CELLS_PER_BATCH = 2, 1_000_000


@dataclass(frozen=True)
class Staging:
    """The task of converting one input file, `part`, to Parquet."""

    part: TableFile
    columns: dict[int, pa.DataType]
    """The type of each wanted column, by its position in the file. The first is always one that the file stores."""

    @property
    def file(self) -> InputFile:
        return self.part.file

    @property
    def is_copy(self) -> bool:
        """Whether the file needs no conversion: it is Parquet, and stores every wanted column."""
        return self.part.layout == "parquet" and not self.columns.keys() & self.part.added.keys()

    def run(self, target: Path) -> None:
        """Write the staged Parquet file to `target`."""
        stored = [at for at in self.columns if at not in self.part.added]
        with self.file.local() as path:
            if self.part.layout == "parquet":
                self.part.check_lengths(path, stored)
            if self.is_copy:
                shutil.copyfile(path, target)
                return
            schema, row = pa.schema({f"c{at}": kind for at, kind in self.columns.items()}), 0
            with (
                reading(self.part.origin),
                pq.ParquetWriter(target, schema, use_dictionary=False, write_statistics=False) as writer,
            ):
                for cells in self._blocks(path, stored):
                    rows = slice(row, row := row + len(cells[0]))
                    cells += [_repeated(self.part.added[at], rows) for at in self.columns if at in self.part.added]
                    writer.write_table(pa.table(cells, schema.names).cast(schema))

    def _blocks(self, path: Path, columns: list[int]) -> Iterator[list[pa.Array]]:
        layout = self.part.layout
        if isinstance(layout, Delimited):
            yield from ([cells[at] for at in columns] for cells, _ in layout.blocks(path))
        elif isinstance(layout, JsonLines):
            yield from layout.tables(path, [self.part.names[at] for at in columns], [*map(self.columns.get, columns)])
        elif layout == "parquet":
            with pq.ParquetFile(path) as parquet:
                names = list(map(parquet.schema_arrow.names.__getitem__, columns))
                if min(map(parquet.schema_arrow.get_field_index, names)) < 0:
                    raise InputError(f"{self.part.origin} has several columns of one name. Rename all but one")
                for batch in parquet.iter_batches(_CELLS_PER_BATCH // max(16, len(names)), columns=names):
                    yield batch.select(names).columns
        elif layout == "arrow":
            with pa.OSFile(str(path)) as file:
                yield from self._checked(batch.select(columns) for batch in read_arrow(file)[1])
        else:
            with path.open("rb") as file:
                while block := file.read(BLOCK_BYTES):
                    yield [pa.array(np.frombuffer(block, "<u4")[at::2]) for at in columns]

    def _checked(self, batches: Iterator[pa.RecordBatch]) -> Iterator[list[pa.Array]]:
        """Validate each batch and yield its columns. pyarrow trusts a file's buffers, and would crash on damage."""
        row = 0
        for batch in batches:
            batch.validate(full=True)
            for column in (each for each in batch.columns if is_text(each.type)):
                self.part.check_cells(column, row)
            row += len(batch)
            yield batch.columns


Stager = Callable[[Sequence[Staging], Sequence[Path]], None]
"""A function that runs each `Staging`, anywhere, and leaves its result at the matching path on this node."""


def stage_here(stagings: Sequence[Staging], targets: Sequence[Path]) -> None:
    """Stage the files on threads of this process. This is the default `Stager`."""
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(Staging.run, stagings, targets))


def _repeated(values: range | pa.Scalar, rows: slice) -> pa.Array:
    """Return the cells in `rows` of a column that the file does not store. See `TableFile.added`."""
    if isinstance(values, range):
        return pa.array(values.start + values.step * np.arange(rows.start, rows.stop))
    return pa.repeat(values, rows.stop - rows.start)
