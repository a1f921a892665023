"""Run DuckDB with no access to anything but the files that it is given, and save its results."""

import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from raygnn.spec.units import MB

ROWS_AT_ONCE = 2**16
_MEMORY, _MOST_THREADS = 768 * MB, 4
_CONVERSIONS = {  # Types that Parquet lacks, or that the reader of tables has no use for.
    "interval": "epoch({})",
    "hugeint": "{}::BIGINT",
    "timestamp with time zone": "{}::TIMESTAMP",
    **dict.fromkeys(("enum", "uuid", "bit", "union", "variant", "geometry", "time with time zone"), "{}::VARCHAR"),
}


@contextmanager
def connect(
    scratch: Path, *, file: Path | None = None, readable: Sequence[Path] = (), threads: int | None = None
) -> Iterator[duckdb.DuckDBPyConnection]:
    """Yield a connection to a database in memory, or to `file`, which it cannot change. Times are in UTC.

    It may open only the `readable` files and folders, and spills to `scratch`. No statement can undo that.
    """
    config: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,
        "threads": threads or min(_MOST_THREADS, os.cpu_count() or 1),
        "memory_limit": f"{_MEMORY}B",
        "temp_directory": mkdtemp(dir=scratch),
    }
    with duckdb.connect(file or ":memory:", read_only=file is not None, config=config) as db:
        for statement in (
            "SET enable_progress_bar = false",
            "SET TimeZone = 'UTC'",
            f"SET allowed_paths = [{', '.join(literal(str(each)) for each in readable if not each.is_dir())}]",
            f"SET allowed_directories = [{', '.join(literal(f'{each}/') for each in readable if each.is_dir())}]",
            "SET enable_external_access = false",
            "SET lock_configuration = true",
        ):
            db.execute(statement).fetchall()
        yield db


def quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


def literal(text: str) -> str:
    return "'{}'".format(text.replace("'", "''"))


def scan_of(file: Path) -> str:
    return f"(FROM read_parquet({literal(glob.escape(str(file)))}, hive_partitioning = false))"


def as_arrow(db: duckdb.DuckDBPyConnection, query: str, *, sort: bool = False) -> pa.RecordBatchReader:
    """Stream a query's rows in plain types. With `sort` they come in the order of their values."""
    result = db.sql(query)
    cells = (
        f"{_CONVERSIONS.get(kind.id, '{}').format(f'#{at}')} AS {quoted(name)}"
        for at, (name, kind) in enumerate(zip(result.columns, result.types, strict=True), 1)
    )
    plain = result.project(", ".join(cells))
    return (plain.order("ALL") if sort else plain).to_arrow_reader(ROWS_AT_ONCE)


def save(batches: Iterable[pa.RecordBatch | pa.Table], schema: pa.Schema, file: Path) -> int:
    """Write batches as a Parquet file with the names of `schema`, and return the number of rows."""
    rows = 0
    with pq.ParquetWriter(file, schema) as writer:
        for batch in filter(len, batches):
            writer.write_table(pa.table(batch.columns, schema=schema), ROWS_AT_ONCE)
            rows += len(batch)
    return rows
