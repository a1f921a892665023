"""`Workspace`: copies of a database's tables as Parquet files, for DuckDB to join.

The copies have the columns `row`, `c0`, `c1` and so on, so that no text of the user's is part of raygnn's own queries.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from raygnn.sources.database.catalog import StoredTable, reading
from raygnn.sources.database.column_types import column_type
from raygnn.sources.database.queries import Query
from raygnn.sources.database.sql import ROWS_AT_ONCE, save, scan_of
from raygnn.sources.tables.files.session import Inputs, NamedFile, TableSession
from raygnn.sources.tables.parts.cells import joined
from raygnn.spec.database import DatabaseTable, table_key
from raygnn.spec.errors import InputError, excerpt, suggest
from raygnn.spec.tables import Files


@dataclass(frozen=True)
class Copy:
    """One table in the workspace."""

    file: Path
    origin: str
    """What messages call it."""
    names: Sequence[str]
    types: Sequence[pa.DataType]
    rows: int
    problems: Mapping[int, str]
    """For a column that looks like numbers or dates: why it is text."""

    @property
    def sql(self) -> str:
        return scan_of(self.file)

    def index(self, name: str) -> int | None:
        """Return a column's index, or None. Letter case matters only where it tells two columns apart."""
        alike = [at for at, each in enumerate(self.names) if each.lower() == name.strip().lower()]
        return min(alike, key=lambda at: self.names[at] != name, default=None)

    def find(self, name: str, key: str) -> int:
        if (column := self.index(name)) is None:
            raise InputError(f"{key}: {self.origin} has no column {excerpt(name)!r}. {suggest(name, self.names)}")
        return column


@dataclass
class Workspace:
    """Copies each table when it is first asked for. `folder` is removed by the caller."""

    db: duckdb.DuckDBPyConnection
    folder: Path
    session: TableSession
    origin: str
    stored: Mapping[str, StoredTable]
    specs: Mapping[str, DatabaseTable]
    timeout_s: float

    def __post_init__(self) -> None:
        self._copies: dict[tuple[str, bool], Copy] = {}
        self._numbers = count()

    def table(self, name: str, asking: Sequence[str] = ()) -> Copy:
        """Return a table, or the result of its query. `asking` are the tables whose queries are waiting for it.

        A query that names its own table reads the stored table of that name.
        """
        spec = self.specs.get(name, DatabaseTable.model_construct())
        is_query = spec.query is not None and name not in asking[-1:]
        if (name, is_query) not in self._copies:
            if name in asking[:-1] or not (is_query or name in self.stored):
                raise InputError(
                    f"{table_key(asking[-1], 'query')}: it reads {name}, which depends on its result. Break the circle"
                )
            if is_query:
                copy = self.result(Query.parse(str(spec.query), table_key(name, "query")), spec, [*asking, name])
            elif (stored := self.stored[name]).read is None:
                copy = self.copy_of(stored.files, spec, table_key(name))
            else:
                file = NamedFile(self.new_file(), f"the table {name} of {self.origin}")
                with reading(file.origin):
                    save(rows := stored.read(), rows.schema, file.path)
                copy = self.copy_of(file, spec, table_key(name), has_types=stored.has_types)
            self._copies[name, is_query] = copy
        return self._copies[name, is_query]

    def result(self, query: Query, spec: Files, asking: Sequence[str] = ()) -> Copy:
        read = {
            name: self.table(name, asking) for name in {**self.stored, **self.specs} if name.lower() in query.tables
        }
        file = NamedFile(self.new_file(), f"the result of {query.key}")
        try:
            query.save({name: (each.file, each.names) for name, each in read.items()}, file.path, self.timeout_s)
        except InputError as error:
            for copy in read.values() if re.search("VARCHAR|string", str(error)) else ():
                for at in (at for at in copy.problems if copy.names[at].lower() in query.text.lower()):
                    raise InputError(f"{error}. {copy.names[at]!r} is text, since {copy.problems[at]}") from None
            raise
        return self.copy_of(file, spec, query.key)

    def copy_of(self, inputs: Inputs, spec: Files, key: str, *, has_types: bool = True) -> Copy:
        """Copy a table, through the reader of tables. A `NamedFile` is used up."""
        spec = Files.model_construct(**{name: getattr(spec, name) for name in Files.model_fields})
        table = self.session.open(spec, inputs, [], key, all_columns=True)
        columns = table.find_all("..", key)
        types = [column_type(table, at, only_dates=has_types and not table.is_text) for at in columns]

        def batches() -> Iterator[pa.Table]:
            for batch in table.rows.read(columns):
                rows = batch["row"].to_numpy()
                cells = (each.convert(joined(batch[f"c{at}"]), rows) for at, each in zip(columns, types, strict=True))
                yield pa.table([rows, *cells], schema=schema)

        schema = pa.schema({"row": pa.int64()} | {f"c{at}": each.kind for at, each in enumerate(types)})
        rows = save(batches(), schema, file := self.new_file())
        if isinstance(inputs, NamedFile):
            inputs.path.unlink()
        problems = {at: each.problem for at, each in enumerate(types) if each.problem}
        return Copy(file, table.origin, [table.names[at] for at in columns], schema.types[1:], rows, problems)

    def new_file(self) -> Path:
        return self.folder / f"{next(self._numbers)}.parquet"

    def saved(self, query: str, names: Sequence[str] | None = None) -> Path:
        """Save the result of one of raygnn's own queries, with these `names` for its columns."""
        rows = self.db.sql(query).to_arrow_reader(ROWS_AT_ONCE)
        schema = pa.schema(zip(names or rows.schema.names, rows.schema.types, strict=True))
        save(rows, schema, file := self.new_file())
        return file

    def arrow(self, query: str) -> pa.Table:
        return self.db.sql(query).to_arrow_table()

    def first(self, query: str) -> tuple[Any, ...]:
        """Return the first row of a small result, or an empty tuple."""
        return next(iter(self.db.sql(query).fetchall()), ())
