"""One file of a table: its columns, and where a row stands in it."""

import errno
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raygnn.sources.limits import LONGEST_ROW, check_columns, row_too_long
from raygnn.sources.tables.text_layout import HEAD_BYTES, TextLayout, bounded_lines, find_layout
from raygnn.spec.errors import InputError, excerpt
from raygnn.spec.tables import Files
from raygnn.storage.input_files import InputFile

_MOST_ROWS_RESCANNED, _ROWS_PER_BATCH = 2_000_000, 8192


def is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind))


@dataclass(frozen=True)
class TableFile:
    file: InputFile
    origin: str
    layout: TextLayout | str
    names: tuple[str, ...]
    types: tuple[pa.DataType, ...]
    is_empty: bool = False
    """Said of Parquet without rows, whose types mean nothing."""
    categorical: tuple[str, ...] = ()
    """The columns that pandas held as categories. Parquet's types say so only of text."""

    @classmethod
    def of(cls, file: InputFile, origin: str, spec: Files, named: Sequence[str]) -> "TableFile":
        if spec.format == "uint32":
            if file.size % 8:
                raise InputError(f"{origin} has {file.size:,} bytes, and a pair of uint32 takes 8. Export it again")
            return cls(file, origin, "uint32", ("0", "1"), (pa.int64(),) * 2)
        head = file.head(HEAD_BYTES)
        if head.startswith(b"PAR1"):
            with reading(origin), file.folder.open(file.name) as opened:
                parquet = pq.ParquetFile(opened)
                check_columns(parquet.metadata.num_columns, origin)
                schema, is_empty = parquet.schema_arrow, parquet.metadata.num_rows == 0
            held = (schema.pandas_metadata or {}).get("columns", [])
            categorical = tuple(str(each["name"]).strip() for each in held if each["pandas_type"] == "categorical")
            names = tuple(name.strip() for name in schema.names)
            return cls(file, origin, "parquet", names, tuple(schema.types), is_empty, categorical)
        layout = find_layout(head, file.size <= HEAD_BYTES, spec, named, origin)
        return cls(file, origin, layout, layout.names, (pa.string(),) * len(layout.names))

    def check_lengths(self, path: Path, columns: Iterable[int]) -> None:
        """Refuse Parquet with text that is too long. Only a row group that is large enough to hold such is read."""
        if not (texts := [column for column in columns if is_text(self.types[column])]):
            return
        with reading(self.origin), pq.ParquetFile(path) as parquet:
            names, first = parquet.schema_arrow.names, 0
            wanted = {names[column] for column in texts}
            for index in range(parquet.num_row_groups):
                group = parquet.metadata.row_group(index)
                for chunk in map(group.column, range(group.num_columns)):
                    if chunk.total_uncompressed_size > LONGEST_ROW and chunk.path_in_schema in wanted:
                        self._check_group(parquet, index, chunk.path_in_schema, first)
                first += group.num_rows

    def _check_group(self, parquet: pq.ParquetFile, group: int, name: str, row: int) -> None:
        for batch in parquet.iter_batches(_ROWS_PER_BATCH, [group], [name]):
            lengths = pc.binary_length(batch.column(0).cast(pa.large_string()))
            if (at := pc.index(pc.greater(lengths, LONGEST_ROW), True).as_py()) >= 0:
                raise row_too_long(self.place(row + at))
            row += len(batch)

    def place(self, row: int) -> str:
        """Name the file and line of a row, for an error message."""
        if isinstance(self.layout, TextLayout) and row < _MOST_ROWS_RESCANNED:
            with self.file.local() as path, self.layout.open(path, "replace") as text:
                for line, _, _ in islice(self.layout.records(bounded_lines(text, self.origin)), row, None):
                    return f"{self.origin}, line {line}"
        return f"{self.origin}, row {row + 1}"


@contextmanager
def reading(origin: str) -> Iterator[None]:
    try:
        yield
    except (duckdb.Error, pa.ArrowException, OSError) as error:
        cause = (str(error).splitlines() or [""])[0]
        if re.search("Out of Memory|No space left", str(error)):
            raise OSError(errno.ENOSPC if "No space" in str(error) else errno.ENOMEM, cause) from None
        raise InputError(f"{origin}: cannot be read as a table: {excerpt(cause, 300)}. Export it again") from None
