"""One table file, as a scan in SQL.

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

from raygnn.spec.errors import InputError

OFFLINE: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
"""DuckDB's settings, without which it would download extensions."""
_SEPARATORS = ",\t;|"
_MOST_ROWS_RESCANNED = 2_000_000


def is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


class TableFile:
    def __init__(self, path: Path, number: int) -> None:
        """`number` tells its parameters from those of other files in the same query."""
        self.path, self._number = path, number
        with path.open("rb") as file:
            magic = file.read(4)
        self._gzip = magic[:2] == b"\x1f\x8b"
        self.is_text = magic != b"PAR1"
        self.parameters: dict[str, Any] = {f"path{number}": re.sub(r"([*?\[])", r"[\1]", str(path))}
        if magic[:2] in (b"\xff\xfe", b"\xfe\xff") or magic == b"PK\x03\x04":
            kind = "a workbook or zip archive" if magic[:2] == b"PK" else "UTF-16 text"
            raise InputError(f"{path} is {kind}. Save the table as CSV in UTF-8, or as Parquet")
        with reading([path]):
            self.types: list[pa.DataType]
            self.names, self._scan = self._open_text() if self.is_text else self._open_parquet()

    def select(self, columns: dict[int, int | None]) -> str:
        """Return a query for the rows that are not blank. `columns` has this file's column, if any, for each result."""
        cells = []
        for name, column in columns.items():
            cell = "NULL" if column is None else f"t.c{column}"
            is_trimmed = column is not None and is_text(self.types[column])
            cells.append(f"nullif(trim({cell}, ' ' || chr(9)), '') AS c{name}" if is_trimmed else f"{cell} AS c{name}")
        names = [f"c{column}" for column in range(len(self.names))]
        every = ", ".join(f"t.{name}" for name in names)
        filled = f"WHERE trim(concat({every})) <> ''" if self.is_text else ""
        if self.is_text and self._separator == "\t":
            # Many TSV files do not quote, and there a stray quote would swallow the rows up to the next one.
            swallowed = f"contains(concat({every}), chr(10)) AND contains(concat({every}), chr(9))"
            filled += f" AND CASE WHEN {swallowed} THEN error('unterminated quote') ELSE true END"
        return f"SELECT {', '.join(cells)} FROM {self._scan} AS t({', '.join(names)}) {filled}"

    def place(self, row: int) -> str:
        """Name the file and line of a row, for an error message."""
        if self.is_text and row < _MOST_ROWS_RESCANNED:
            with suppress(csv.Error):
                for line, _ in itertools.islice(self._records(self._separator), row + 1, None):
                    return f"{self.path}, line {line}"
        return f"{self.path}, row {row + 1}"

    def _open_parquet(self) -> tuple[list[str], str]:
        schema = pq.read_schema(self.path)
        self.types = schema.types
        return [name.strip() for name in schema.names], f"read_parquet($path{self._number}, hive_partitioning = false)"

    def _open_text(self) -> tuple[list[str], str]:
        headers = {separator: next(self._records(separator), (0, [])) for separator in _SEPARATORS}
        self._separator = max(headers, key=lambda separator: len(headers[separator][1]))
        line, names = headers[self._separator]
        if not names:
            raise InputError(f"{self.path} is empty. It needs a line of column names, then the rows")
        self.types = [pa.string()] * len(names)
        self.parameters |= {f"separator{self._number}": self._separator}
        columns = ", ".join(f"c{column}: 'VARCHAR'" for column in range(len(names)))
        scan = (
            f"read_csv($path{self._number}, delim = $separator{self._number}, skip = {line - 1}, "
            "header = true, auto_detect = false, "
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


@contextmanager
def reading(paths: Sequence[Path]) -> Iterator[None]:
    try:
        yield
    except (duckdb.Error, pa.ArrowException, csv.Error, zlib.error, EOFError, OSError) as error:
        text = str(error)
        if re.search("Out of Memory|No space left", text):
            raise OSError(text.splitlines()[0]) from None
        line = re.search(r"CSV Error on Line: (\d+)", text)
        path = max((each for each in paths if str(each) in text), key=lambda each: len(str(each)), default=paths[0])
        place = f"{path}, line {line[1]}" if line else str(path)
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
