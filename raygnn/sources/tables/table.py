"""A table in one file or in several, whose rows follow each other and whose columns go by their names."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from raygnn.sources.tables.files import TableFile, reading
from raygnn.spec.errors import InputError, counted, suggest


class Table:
    """A column that a file lacks is empty in its rows."""

    def __init__(self, paths: Sequence[Path], db: duckdb.DuckDBPyConnection) -> None:
        self._paths, self._db = paths, db
        self._files = [TableFile(path, number) for number, path in enumerate(paths)]
        self.origin = str(paths[0]) + (f" (and {counted(len(paths) - 1, 'more file')})" if paths[1:] else "")
        self.is_text = self._files[0].is_text
        self.names, self.types = list(self._files[0].names), list(self._files[0].types)
        self._places = [dict(enumerate(range(len(self.names))))]
        for file in self._files[1:]:
            if file.is_text != self.is_text:
                raise InputError(
                    f"{file.path} and {paths[0]} are one table, and only one is Parquet. Convert the other"
                )
            self._places.append({self._column_for(file, at): at for at in range(len(file.names))})

    def find(self, name: str, key: str) -> int:
        """Return a column's index. Letter case counts only where it tells two columns apart."""
        matches = self._matches(name)
        if len(matches) > 1:
            raise InputError(f"{key}: {self.origin} has {len(matches)} columns named {name!r}. Rename all but one")
        if not matches:
            header = " Its first line must name the columns." if self.is_text else ""
            raise InputError(f"{key}: {self.origin} has no column {name!r}.{header} {suggest(name, self.names)}")
        return matches[0]

    def find_ids(self, name: str, key: str) -> int:
        column = self.find(name, key)
        kind = self.types[column]
        if pa.types.is_floating(kind) or pa.types.is_nested(kind):
            raise InputError(f"{key}: {self.origin}: column {name!r} is {kind}. Store ids as integers or text")
        return column

    def rows(self, columns: Sequence[int]) -> str:
        """Return a subquery with `row`, counted from 0, and `columns`. Only this class can run it."""
        files = zip(self._files, self._places, strict=True)
        scans = " UNION ALL ".join(file.select({each: places.get(each) for each in columns}) for file, places in files)
        return f"(SELECT row_number() OVER () - 1 AS row, * FROM ({scans}))"

    def execute(self, query: str) -> list[tuple[Any, ...]]:
        with reading(self._paths):
            return self._db.execute(query, self._parameters(query)).fetchall()

    def load(self, query: str) -> pa.Table:
        with reading(self._paths):
            return self._db.sql(query, params=self._parameters(query)).to_arrow_table()

    def stream(self, query: str, rows: int) -> Iterator[pa.RecordBatch]:
        with reading(self._paths), self._db.cursor() as cursor:
            yield from cursor.sql(query, params=self._parameters(query)).to_arrow_reader(rows)

    def place(self, row: int) -> str:
        """Name the file and line of a row, for an error message."""
        for file in self._files[:-1]:
            ((count,),) = self.execute(f"SELECT count(*) FROM ({file.select({0: 0})})")
            if row < count:
                return file.place(row)
            row -= count
        return self._files[-1].place(row)

    def _matches(self, name: str) -> list[int]:
        return [index for index, found in enumerate(self.names) if found == name] or [
            index for index, found in enumerate(self.names) if found.lower() == name.strip().lower()
        ]

    def _column_for(self, file: TableFile, at: int) -> int:
        name, kind = file.names[at], file.types[at]
        if not (matches := self._matches(name)):
            self.names.append(name)
            self.types.append(kind)
            return len(self.names) - 1
        try:
            both = [pa.schema({"value": _plain(each)}) for each in (self.types[matches[0]], kind)]
            self.types[matches[0]] = pa.unify_schemas(both, promote_options="permissive").types[0]
        except pa.ArrowException:
            raise InputError(
                f"{file.path}: column {name!r} is {kind}, and {self.types[matches[0]]} in the files before it. Export "
                "them with the same types"
            ) from None
        return matches[0]

    def _parameters(self, query: str) -> dict[str, Any]:
        used = set(re.findall(r"\$(\w+)", query))
        return {name: value for file in self._files for name, value in file.parameters.items() if name in used}


def _plain(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind
