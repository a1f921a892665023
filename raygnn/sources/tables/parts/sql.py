"""Run SQL on Arrow data with DuckDB. No text of the user's is ever part of a query."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from raygnn.spec.units import MB

SPILL_BYTES = 512 * MB
_OFFLINE: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}


@cache
def _database() -> duckdb.DuckDBPyConnection:
    """This process's database, which holds no data and starts no threads. Opening one takes ten times a small query."""
    return duckdb.connect(config=_OFFLINE | {"threads": 1, "temp_directory": ""})


def cursor() -> duckdb.DuckDBPyConnection:
    """Return a connection whose queries run in memory, on the calling thread. It draws no progress bar."""
    return _database().cursor()


@contextmanager
def spilling(scratch: Path, threads: int, memory: int = SPILL_BYTES) -> Iterator[duckdb.DuckDBPyConnection]:
    """Yield a connection that spills to `scratch` beyond `memory` bytes, for a query on a whole table."""
    limits: dict[str, Any] = {
        "threads": threads,
        "memory_limit": f"{memory}B",
        "temp_directory": str(scratch / "duckdb"),
    }
    with duckdb.connect(config=_OFFLINE | limits) as database, database.cursor() as connection:
        yield connection


def query(table: pa.Table, sql: str) -> pa.Table:
    """Run a query that reads `table` once, by the name `part`."""
    with cursor() as connection:
        connection.register("part", table.__arrow_c_stream__())  # A `Table` would be scanned on Arrow's threads.
        return connection.sql(sql).to_arrow_table()


def tuples(table: pa.Table) -> list[tuple[Any, ...]]:
    return list(zip(*(column.to_pylist() for column in table.columns), strict=True))
