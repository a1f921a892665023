"""One table file, as SQL.

Columns are renamed `c0`, `c1`, ... and paths are parameters, so no text of the user's is ever part of a query.
"""

import csv
import gzip
import itertools
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from raygnn.spec.errors import InputError, suggest

OFFLINE: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
"""DuckDB's settings, without which it would download extensions."""
_SEPARATORS = ",\t;|"
_MOST_ROWS_RESCANNED = 2_000_000


def is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


class TableFile:
    def __init__(self, path: Path, db: duckdb.DuckDBPyConnection) -> None:
        self.path, self._db = path, db
        with path.open("rb") as file:
            magic = file.read(4)
        self._gzip = magic[:2] == b"\x1f\x8b"
        self.is_text = magic != b"PAR1"
        self._parameters: dict[str, Any] = {"path": re.sub(r"([*?\[])", r"[\1]", str(path))}
        if magic[:2] in (b"\xff\xfe", b"\xfe\xff") or magic == b"PK\x03\x04":
            kind = "a workbook or zip archive" if magic[:2] == b"PK" else "UTF-16 text"
            raise InputError(f"{path} is {kind}. Save the table as CSV in UTF-8, or as Parquet")
        with self.reading():
            self.types: list[pa.DataType]
            self.names, self._scan = self._open_text() if self.is_text else self._open_parquet()

    def find(self, name: str, key: str) -> int:
        """Return a column's index. Letter case counts only where it tells two columns apart."""
        matches = [index for index, found in enumerate(self.names) if found == name] or [
            index for index, found in enumerate(self.names) if found.lower() == name.strip().lower()
        ]
        if len(matches) > 1:
            raise InputError(f"{key}: {self.path} has {len(matches)} columns named {name!r}. Rename all but one")
        if not matches:
            header = " Its first line must name the columns." if self.is_text else ""
            raise InputError(f"{key}: {self.path} has no column {name!r}.{header} {suggest(name, self.names)}")
        return matches[0]

    def find_ids(self, name: str, key: str) -> int:
        column = self.find(name, key)
        kind = self.types[column]
        if pa.types.is_floating(kind) or pa.types.is_nested(kind):
            raise InputError(f"{key}: {self.path}: column {name!r} is {kind}. Store ids as integers or text")
        return column

    def rows(self, columns: Sequence[int]) -> str:
        """Return a subquery with `row`, counted from 0, and `columns`. Only this class can run it."""
        cell = "nullif(trim(c{0}, ' ' || chr(9)), '') AS c{0}"
        cells = ", ".join(
            cell.format(column) if is_text(self.types[column]) else f"c{column}" for column in dict.fromkeys(columns)
        )
        every = ", ".join(f"c{column}" for column in range(len(self.names)))
        filled = f"WHERE trim(concat({every})) <> ''" if self.is_text else ""
        if self.is_text and self._separator == "\t":
            # Many TSV files do not quote, and there a stray quote would swallow the rows up to the next one.
            swallowed = f"contains(concat({every}), chr(10)) AND contains(concat({every}), chr(9))"
            filled += f" AND CASE WHEN {swallowed} THEN error('unterminated quote') ELSE true END"
        return f"(SELECT row_number() OVER () - 1 AS row, {cells} FROM {self._scan} AS t({every}) {filled})"

    def execute(self, query: str) -> list[tuple[Any, ...]]:
        with self.reading():
            return self._db.execute(query, self._parameters).fetchall()

    def load(self, query: str) -> pa.Table:
        with self.reading():
            return self._db.sql(query, params=self._parameters).to_arrow_table()

    def stream(self, query: str, rows: int) -> Iterator[pa.RecordBatch]:
        with self.reading(), self._db.cursor() as cursor:
            yield from cursor.sql(query, params=self._parameters).to_arrow_reader(rows)

    def place(self, row: int) -> str:
        """Name the file and line of a row, for an error message."""
        if self.is_text and row < _MOST_ROWS_RESCANNED:
            with suppress(csv.Error):
                for line, _ in itertools.islice(self._records(self._separator), row + 1, None):
                    return f"{self.path}, line {line}"
        return f"{self.path}, row {row + 1}"

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (duckdb.Error, pa.ArrowException, csv.Error, zlib.error, EOFError, OSError) as error:
            text = str(error)
            if re.search("Out of Memory|No space left", text):
                raise OSError(text.splitlines()[0]) from None
            line = re.search(r"CSV Error on Line: (\d+)", text)
            place = f"{self.path}, line {line[1]}" if line else str(self.path)
            if widths := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", text):
                problem = f"{widths[2]} values, where the header has {widths[1]}. Mend or remove the line"
            elif re.search("unicode|utf-8", text, re.IGNORECASE):
                problem = "not UTF-8 text. Save the file as UTF-8"
            elif "unterminated quote" in text:
                problem = 'a value starts with a quote and does not end with it. Put "..." around it, and "" inside'
            elif "state machine" in text:
                problem = "its lines do not all end the same way. Save it with one kind of line ending"
            else:
                problem = f"cannot be read as a table: {text.splitlines()[0]}. Export it again"
            raise InputError(f"{place}: {problem}") from None

    def _open_parquet(self) -> tuple[list[str], str]:
        schema = pq.read_schema(self.path)
        self.types = schema.types
        return [name.strip() for name in schema.names], "read_parquet($path, hive_partitioning = false)"

    def _open_text(self) -> tuple[list[str], str]:
        headers = {separator: next(self._records(separator), (0, [])) for separator in _SEPARATORS}
        self._separator = max(headers, key=lambda separator: len(headers[separator][1]))
        line, names = headers[self._separator]
        if not names:
            raise InputError(f"{self.path} is empty. It needs a line of column names, then the rows")
        self.types = [pa.string()] * len(names)
        self._parameters |= {"separator": self._separator}
        columns = ", ".join(f"c{column}: 'VARCHAR'" for column in range(len(names)))
        scan = (
            f"read_csv($path, delim = $separator, skip = {line - 1}, header = true, auto_detect = false, "
            f"quote = '\"', escape = '\"', hive_partitioning = false, columns = {{{columns}}}, "
            f"compression = '{'gzip' if self._gzip else 'none'}', buffer_size = 4194304)"
        )
        return [name.strip() for name in names], scan

    def _records(self, separator: str) -> Iterator[tuple[int, list[str]]]:
        """Yield the records that are not blank, the header first, each with its first line."""
        file: IO[str]
        opener: Any = gzip.open if self._gzip else open
        with opener(self.path, "rt", encoding="utf-8-sig", errors="replace", newline="") as file:
            reader, line = csv.reader(file, delimiter=separator, skipinitialspace=True), 1
            for record in reader:
                if "".join(record).strip(_SEPARATORS + " "):
                    yield line, record
                line = reader.line_num + 1
