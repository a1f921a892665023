"""List the tables of a SQLite file, a DuckDB file or a folder, with the keys that they declare, and read their rows."""

import re
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path

import duckdb
import pyarrow as pa

from raygnn.sources.database.sql import ROWS_AT_ONCE, as_arrow, connect, quoted
from raygnn.spec.errors import InputError, excerpt
from raygnn.storage.folders import Location
from raygnn.storage.inputs.files import InputFile, list_files, one_file
from raygnn.storage.locations import open_folder

KEY = "graph.database"
_TABLE_FILE = re.compile(r"(.+?)\.(csv|tsv|jsonl?|ndjson|parquet|pq|feather|arrow)(\.(gz|bz2|zst|xz|lz4))?", re.I)
_LONGEST_BINARY_KEY = 32


@dataclass(frozen=True)
class DeclaredKey:
    """A foreign key in a database's own schema. Without `parent_columns`, it refers to the primary key."""

    columns: tuple[str, ...]
    parent: str
    parent_columns: tuple[str, ...]


@dataclass(frozen=True)
class StoredTable:
    """A table or a view. Its rows are either in `files`, or come from `read`."""

    files: list[InputFile] = field(default_factory=list)
    read: Callable[[], pa.RecordBatchReader] | None = None
    has_types: bool = False
    """Whether the text that `read` gives is meant as text. SQLite keeps anything in any column."""
    primary_key: tuple[str, ...] = ()
    foreign_keys: tuple[DeclaredKey, ...] = ()
    is_view: bool = False


@dataclass(frozen=True)
class Catalog:
    """The files of a database, as they were when it was listed."""

    place: Location
    files: Mapping[str, list[InputFile]]
    """For a folder, the files of each table. Otherwise, under "", the database's file and any log beside it."""
    others: list[str]
    """What the folder holds beside its tables."""

    @classmethod
    def of(cls, place: Location) -> "Catalog":
        folder = open_folder(place)
        with folder.first_contact(KEY):
            names = [] if isinstance(place, Path) and not place.is_dir() else folder.visible_names()
        if not names and not (isinstance(place, Path) and place.is_dir()):
            file = one_file(place, KEY)
            beside = open_folder(place.parent if isinstance(place, Path) else place.rpartition("/")[0])
            logs = {f"{file.name}-wal", f"{file.name}.wal"}.intersection(beside.names())
            found = [one_file((beside / name).location, KEY) for name in sorted(logs)]
            return cls(place, {"": [file, *(log for log in found if log.size)]}, [])
        files, others = dict[str, list[InputFile]](), []
        for name in names:
            match = _TABLE_FILE.fullmatch(name)
            if name.endswith(".schema.json") or not (own := _table_files((folder / name).location, bool(match))):
                others.append(name)
            elif (table := match[1] if match else name).lower() in map(str.lower, files):
                raise InputError(f"{KEY}: {place} has two tables named {table!r}. Move one out of the folder")
            else:
                files[table] = own
        if not files:
            raise InputError(
                f"{KEY}: {place} has no tables. Give a folder of CSV or Parquet files, or a database's file"
            )
        return cls(place, files, others)

    @contextmanager
    def open(self, scratch: Path) -> Iterator[dict[str, StoredTable]]:
        """Yield the tables by name. A file in a bucket is downloaded first, and no file is changed."""
        if "" not in self.files:
            yield {name: StoredTable(files) for name, files in self.files.items()}
            return
        file, *logs = self.files[""]
        start = file.head(16)
        if start != b"SQLite format 3\0" and start[8:12] != b"DUCK":
            raise InputError(f"{KEY}: {file} is neither a SQLite nor a DuckDB file. Give one, or a folder of tables")
        with ExitStack() as stack:
            path = stack.enter_context(file.local())
            for log in logs if not file.is_local else ():
                stack.enter_context(log.local()).rename(path.with_name(log.name))
            with reading(str(file)):
                if start.startswith(b"SQLite"):
                    tables = _sqlite_tables(stack.enter_context(closing(_open_sqlite(path, has_log=bool(logs)))))
                else:
                    tables = _duckdb_tables(stack.enter_context(connect(scratch, file=path)))
            yield tables


@contextmanager
def reading(origin: str) -> Iterator[None]:
    """Turn the errors of a database's file into an `InputError`."""
    try:
        yield
    except (sqlite3.Error, duckdb.Error, pa.ArrowException, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        problem, remedy = str(error).splitlines()[0], "Close any program that is writing to it, or export it again"
        remedy = "Export that column as text, or as a DOUBLE" if "Conversion Error" in problem else remedy
        raise InputError(f"{KEY}: {origin} cannot be read: {excerpt(problem, 300)}. {remedy}") from None


def _table_files(place: Location, is_named_as_table: bool) -> list[InputFile]:
    """Return the files of one entry of a folder, or none if it is no table. A subfolder may hold a table's parts."""
    if is_named_as_table:
        return list_files(place, KEY)
    is_file = isinstance(place, Path) and not place.is_dir()
    names = [name for name in ({} if is_file else open_folder(place).sizes()) if not re.search(r"(^|/)[._]", name)]
    return list_files(place, KEY) if names and all(map(_TABLE_FILE.fullmatch, names)) else []


def _open_sqlite(path: Path, *, has_log: bool) -> sqlite3.Connection:
    """Open a file for one transaction, so that all tables are read as of one moment.

    To read a file in WAL mode, SQLite would create two files beside it, even if nothing has it open.
    """
    with path.open("rb") as file:
        is_idle = file.read(19)[18:] == b"\2" and not has_log and not Path(f"{path}-shm").exists()
    connection = sqlite3.connect(f"{path.as_uri()}?mode=ro&immutable={int(is_idle)}", uri=True)
    connection.execute("BEGIN")
    return connection


def _sqlite_tables(db: sqlite3.Connection) -> dict[str, StoredTable]:
    listed = db.execute(
        "SELECT name, type FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*' "
        "AND sql NOT LIKE 'CREATE VIRTUAL%' ORDER BY name"
    )
    tables = {}
    for name, kind in listed.fetchall():
        key, declared = list[tuple[str]](), []
        if kind == "table":
            key = db.execute("SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk", [name]).fetchall()
            rows = db.execute(
                'SELECT id, "table", "from", "to" FROM pragma_foreign_key_list(?) ORDER BY 1, seq', [name]
            )
            for (_, parent), parts in groupby(rows.fetchall(), lambda row: row[:2]):
                own, theirs = zip(*(part[2:] for part in parts), strict=True)
                declared.append(DeclaredKey(own, parent, tuple(filter(None, theirs))))
        read = partial(_sqlite_rows, db, quoted(name))
        tables[name] = StoredTable([], read, False, tuple(each for (each,) in key), tuple(declared), kind == "view")
    return tables


def _sqlite_rows(db: sqlite3.Connection, table: str) -> pa.RecordBatchReader:
    """Read a table with a type for each column that holds all its cells. Binary cells are kept only if short."""
    names = [each[0] for each in db.execute(f"SELECT * FROM {table} LIMIT 0").description]
    kinds = ", ".join(f"group_concat(DISTINCT typeof({quoted(name)}))" for name in names)
    cells, types = [], []
    for name, found in zip(map(quoted, names), db.execute(f"SELECT {kinds} FROM {table}").fetchone(), strict=True):
        if "blob" in (found := found or ""):
            name = f"CASE WHEN length({name}) <= {_LONGEST_BINARY_KEY} THEN '0x' || hex({name}) END"
        is_text = "blob" in found or "text" in found
        cells.append(f"CAST({name} AS {'TEXT' if is_text else 'REAL' if 'real' in found else 'INTEGER'})")
        types.append(pa.string() if is_text else pa.float64() if "real" in found else pa.int64())
    schema, cursor = pa.schema(zip(names, types, strict=True)), db.execute(f"SELECT {', '.join(cells)} FROM {table}")

    def batches() -> Iterator[pa.RecordBatch]:
        while rows := cursor.fetchmany(ROWS_AT_ONCE):
            yield pa.record_batch(list(map(pa.array, zip(*rows, strict=True), types)), schema=schema)

    return pa.RecordBatchReader.from_batches(schema, batches())


def _duckdb_tables(db: duckdb.DuckDBPyConnection) -> dict[str, StoredTable]:
    """A table's name begins with that of its schema only if another schema has the same name."""
    listed = db.execute(
        "SELECT table_schema, table_name, table_type = 'VIEW', count(*) OVER (PARTITION BY lower(table_name)) > 1 "
        "FROM information_schema.tables ORDER BY ALL"
    ).fetchall()
    names = {(schema, name): f"{schema}_{name}" if repeats else name for schema, name, _, repeats in listed}
    constraints = db.execute(
        "SELECT schema_name, table_name, constraint_type, constraint_column_names, referenced_table, "
        "referenced_column_names FROM duckdb_constraints()"
    ).fetchall()
    tables = {}
    for schema, name, is_view, _ in listed:
        own = [each[2:] for each in constraints if each[:2] == (schema, name)]
        key = next((tuple(columns) for kind, columns, _, _ in own if kind == "PRIMARY KEY"), ())
        declared = tuple(
            DeclaredKey(tuple(columns), names.get((schema, parent), parent), tuple(theirs))
            for kind, columns, parent, theirs in own
            if kind == "FOREIGN KEY"
        )
        read = partial(as_arrow, db, f"FROM {quoted(schema)}.{quoted(name)}")
        tables[names[schema, name]] = StoredTable([], read, True, key, declared, is_view)
    return tables
