"""One file of a table: detect its format, read its column names and types, and locate a row for error messages."""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import IO, Annotated, Any, Literal

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic import BaseModel, Field

from raygnn.sources.limits import LONGEST_ROW, MOST_COLUMNS, check_columns, row_too_long
from raygnn.sources.tables.files.delimited import PADDING, Delimited
from raygnn.sources.tables.files.json_lines import JsonLines, is_json
from raygnn.sources.tables.files.json_object import JsonObject
from raygnn.sources.tables.files.text import Text, unpacked
from raygnn.sources.tables.files.text_layout import find_layout
from raygnn.sources.tables.parts.cells import is_text, plain_type, reading
from raygnn.sources.tables.parts.part import open_parquet
from raygnn.spec.errors import InputError
from raygnn.spec.tables import Files
from raygnn.spec.units import MB
from raygnn.storage.inputs.files import InputFile

PANDAS_INDEX = "__index_level_"
_HEAD_BYTES, _MOST_ROWS_RESCANNED, _ROWS_PER_BATCH = 2**20, 2_000_000, 8192
_Int64 = Annotated[int, Field(gt=-(2**63), lt=2**63)]
_ARROW_FILE, _ARROW_STREAM = b"ARROW1", b"\xff\xff\xff\xff"


@dataclass(frozen=True)
class TableFile:
    """The format and schema of one input file. It holds no rows."""

    file: InputFile
    origin: str
    """The file's name in messages."""
    layout: Delimited | JsonLines | JsonObject | Literal["parquet", "arrow", "uint32"]
    """The parser of a text file, or the name of a binary format."""
    names: tuple[str, ...]
    types: tuple[pa.DataType, ...]
    is_empty: bool = False
    """Whether the file has no rows. Such a file is not used to determine the table's columns."""
    index: tuple[str, ...] = ()
    """The columns that were a DataFrame's index."""
    pandas_types: dict[str, Any] = field(default_factory=dict)
    """Each column's pandas type, in the DataFrame's order, including the columns that became hive folders."""
    added: dict[int, range | pa.Scalar] = field(default_factory=dict)
    """Trailing columns that the file does not store, by position: a `RangeIndex`, or one value for all rows."""

    @classmethod
    def of(cls, file: InputFile, origin: str, spec: Files, named: Sequence[str]) -> "TableFile":
        """Detect the file's format and read its schema. `named` are the job's columns, which help to find a header."""
        if spec.format == "uint32":
            if file.size % 8:
                raise InputError(f"{origin} has {file.size:,} bytes, and a pair of uint32 takes 8. Export it again")
            return cls(file, origin, "uint32", ("0", "1"), (pa.int64(),) * 2)
        start = file.head(8)
        if start.startswith(b"PAR1"):
            with reading(origin), file.open() as opened:
                parquet = open_parquet(opened)
                check_columns(parquet.metadata.num_columns, origin)
                return cls._typed(file, origin, "parquet", parquet.schema_arrow, parquet.metadata.num_rows)
        if start.startswith((_ARROW_FILE, _ARROW_STREAM)):
            with reading(origin), pa.OSFile(str(file)) if file.is_local else file.open() as opened:
                schema, batches = read_arrow(opened)
                check_columns(len(schema), origin)
                has_range = any(isinstance(each, _Range) for each in _Pandas.of(schema).index_columns)
                rows = sum(map(len, batches)) if has_range else int(any(map(len, batches)))
                return cls._typed(file, origin, "arrow", schema, rows)
        return cls._of_text(file, origin, spec, named)

    @classmethod
    def _typed(cls, file: InputFile, origin: str, layout: Any, schema: pa.Schema, rows: int) -> "TableFile":
        """Describe a Parquet or Arrow file. A `RangeIndex` that is named, or is not 0, 1, 2..., becomes a column."""
        metadata = _Pandas.of(schema)
        index = metadata.index_columns
        found = cls(
            file,
            origin,
            layout,
            tuple(name.strip() for name in schema.names),
            tuple(kind if is_text(kind) else plain_type(kind) for kind in schema.types),
            is_empty=rows == 0,
            index=tuple(each.strip() for each in index if isinstance(each, str)),
            pandas_types={str(each.field_name or each.name).strip(): each.pandas_type for each in metadata.columns},
        )
        for each in (each for each in index if isinstance(each, _Range)):
            values, name = range(each.start, each.stop, each.step), str(each.name or f"{PANDAS_INDEX}0__")
            # Each part of a partitioned DataFrame has the range of the whole, which says nothing about its rows.
            if len(values[: rows + 1]) == rows and not found.has(name) and (each.name or values != range(rows)):
                found = replace(found.with_column(name, pa.int64(), values), index=(name,))
        return found

    @classmethod
    def _of_text(cls, file: InputFile, origin: str, spec: Files, named: Sequence[str]) -> "TableFile":
        """Describe a JSON or delimited text file. The first megabyte decides which of the two it is."""
        with file.open() as opened, unpacked(opened, origin) as stream:
            head = stream.read(_HEAD_BYTES)
        text, is_whole = Text.of(origin, head, spec.charset, spec.comment), len(head) < _HEAD_BYTES
        start = head.decode(text.charset, "replace").encode(errors="replace").decode()
        if head.startswith(b"PK\x03\x04") or "\0" in start[:4096]:
            kind = "a workbook or zip archive" if head.startswith(b"PK") else "not text"
            raise InputError(
                f"{origin} is {kind}. Save the table as CSV or Parquet, or say what it is: format: uint32 for pairs of "
                "binary ids, or charset: utf-16-le and the like"
            )
        if spec.delimiter == "auto" and is_json(start, file.name):
            if spec.header is False:
                raise InputError(f"{origin} is JSON, whose keys name the columns. Remove header: false")
            with reading(origin):
                types = (records := JsonLines(text, start.lstrip()[0] == "[")).schema(file)
            return cls(file, origin, records, tuple(types), tuple(types.values()), is_empty=not types)
        lines = text.without_comments(io.StringIO(start + "\n" * is_whole, newline=None).read())
        layout = find_layout(text, lines[: lines.rfind("\n") + 1], spec, named)
        check_columns(len(layout.names), origin)
        if not layout.names and not is_whole:
            place = text.place(lines.count("\n") + 1)
            raise InputError(
                f"{place}: the header or first row does not end within the limit of "
                f"{_HEAD_BYTES // MB}MB. Shorten it, or use Parquet. A table may have {MOST_COLUMNS:,} columns"
            )
        has_rows = lines.split("\n", layout.skipped)[-1].strip(PADDING)
        is_empty = not layout.names or (is_whole and layout.is_header_sure and not has_rows)
        index = tuple(name for name in layout.names[:1] if name in ("", "Unnamed: 0"))
        return cls(file, origin, layout, layout.names, (pa.string(),) * len(layout.names), is_empty, index=index)

    @property
    def is_text(self) -> bool:
        return not isinstance(self.layout, str)

    @property
    def needs_names(self) -> bool:
        """Whether the columns that the job names helped to find its header."""
        return isinstance(self.layout, Delimited)

    @property
    def keys(self) -> list[str]:
        """The names of the hive partition columns that come from the file's path and are not stored in it."""
        return [self.names[at] for at in self.added if self.names[at] in self.file.partition]

    def has(self, name: str) -> bool:
        return name.lower() in map(str.lower, self.names)

    def with_column(self, name: str, kind: pa.DataType, values: range | pa.Scalar) -> "TableFile":
        added = self.added | {len(self.names): values}
        return replace(self, names=(*self.names, name), types=(*self.types, kind), added=added)

    def check_lengths(self, parquet: pq.ParquetFile, columns: Iterable[int]) -> None:
        """Refuse a Parquet file with a text cell over `LONGEST_ROW` bytes. Smaller column chunks are not read."""
        names, first = parquet.schema_arrow.names, 0
        wanted = {names[column] for column in columns if is_text(self.types[column])}
        for index in range(parquet.num_row_groups if wanted else 0):
            group = parquet.metadata.row_group(index)
            for chunk in map(group.column, range(group.num_columns)):
                if chunk.total_uncompressed_size > LONGEST_ROW and chunk.path_in_schema in wanted:
                    self._check_group(parquet, index, chunk.path_in_schema, first)
            first += group.num_rows

    def _check_group(self, parquet: pq.ParquetFile, group: int, name: str, row: int) -> None:
        for batch in parquet.iter_batches(_ROWS_PER_BATCH, [group], [name], use_threads=False):
            self.check_cells(batch.column(0), row)
            row += len(batch)

    def check_cells(self, texts: pa.Array, first_row: int) -> None:
        """Refuse a text cell over `LONGEST_ROW` bytes. `first_row` is the row in the file at which `texts` start."""
        lengths = pc.binary_length(texts.cast(pa.large_string()))
        if (at := pc.index(pc.greater(lengths, LONGEST_ROW), True).as_py()) >= 0:
            raise row_too_long(self.place(first_row + at))

    def place(self, row: int) -> str:
        """Name the file and line of a row, for an error message."""
        if isinstance(self.layout, str) or row >= _MOST_ROWS_RESCANNED:
            return f"{self.origin}, row {row + 1}"
        return self.layout.place(self.file, row)


def read_arrow(file: IO[bytes]) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """Open an Arrow IPC file, which is also what Feather is, or an IPC stream."""
    is_stream = file.read(4) == _ARROW_STREAM
    file.seek(0)
    reader = pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)
    return reader.schema, iter(reader) if is_stream else map(reader.get_batch, range(reader.num_record_batches))


class _Range(BaseModel):
    name: Any = None
    start: _Int64
    stop: _Int64
    step: Annotated[_Int64, Field(gt=0)] | Annotated[_Int64, Field(lt=0)]


class _Column(BaseModel):
    name: Any = None
    field_name: Any = None
    pandas_type: Any = None


class _Pandas(BaseModel):
    """The metadata that pandas writes into a Parquet or Arrow schema."""

    columns: list[_Column] = []
    index_columns: list[str | _Range] = []

    @classmethod
    def of(cls, schema: pa.Schema) -> "_Pandas":
        return cls.model_validate(schema.pandas_metadata or {})
