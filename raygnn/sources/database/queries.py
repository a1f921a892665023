"""Check and run a user's SQL query. It can read only the tables that it names, and gives the same rows every time."""

import json
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from raygnn.sources.database.sql import as_arrow, connect, quoted, save, scan_of
from raygnn.sources.tables.parts.sql import cursor
from raygnn.spec.errors import InputError, excerpt

_TABLE_FUNCTIONS = {"range", "generate_series", "unnest", "json_each", "json_tree"}
_OF_THE_CLOCK = re.compile(r"current_(date|time|timestamp)|localtime(stamp)?|current_localtime(stamp)?")


@dataclass(frozen=True)
class Query:
    """One `SELECT` statement. `key` is its place in the job, for messages."""

    text: str
    key: str
    tables: frozenset[str]
    """The names that it reads from, in lower case. They include its own common table expressions."""

    @classmethod
    def parse(cls, text: str, key: str) -> "Query":
        with cursor() as db:
            tree = json.loads(db.execute("SELECT json_serialize_sql(?)", [text]).fetchall()[0][0])
        if tree.get("error_type") == "parser":
            raise InputError(f"{key}: {excerpt(tree['error_message'], 300)}. Write it in DuckDB's SQL")
        if tree["error"] or len(tree["statements"]) != 1:
            raise InputError(f"{key}: a query can only read. Write one SELECT statement")
        nodes = list(_nodes(tree))
        for node in nodes:
            name = (node.get("function_name") or "".join(node.get("column_names") or ())).lower()
            if _OF_THE_CLOCK.fullmatch(name) or (name in _volatile() and "function_name" in node):
                raise InputError(f"{key}: {name} differs from run to run. Write a date, or hash a column, in its place")
            if name == "age" and len(node.get("arguments", ())) == 1:
                raise InputError(f"{key}: age counts from today. Give it two dates")
            if (node.get("sample") or {}).get("seed", 0) < 0:
                raise InputError(f"{key}: a sample differs from run to run. Give it a seed, with REPEATABLE (1)")
            if (
                node.get("type") == "TABLE_FUNCTION"
                and (name := node["function"]["function_name"]) not in _TABLE_FUNCTIONS
            ):
                raise InputError(
                    f"{key}: a query reads only the database's tables, and cannot call {name}. Remove that"
                )
        return cls(
            _as_subquery(text),
            key,
            frozenset(node["table_name"].lower() for node in nodes if node.get("type") == "BASE_TABLE"),
        )

    def save(self, tables: Mapping[str, tuple[Path, Sequence[str]]], file: Path, timeout_s: float) -> None:
        """Write the result as Parquet. `tables` has the file of each table that it may read, and its columns' names.

        It runs on one thread, since several would add up floats in any order.
        """
        with connect(file.parent, readable=[path for path, _ in tables.values()], threads=1) as db:
            for name, (path, columns) in tables.items():
                cells = ", ".join(f"c{at} AS {quoted(column)}" for at, column in enumerate(columns))
                db.execute(f"CREATE VIEW {quoted(name)} AS SELECT {cells} FROM {scan_of(path)}").fetchall()
            deadline = threading.Timer(timeout_s, db.interrupt)
            deadline.start()
            try:
                rows = as_arrow(db, self.text, sort=True)
                save(rows, rows.schema, file)
            except (duckdb.Error, pa.ArrowException, OSError) as error:
                if deadline.finished.is_set():
                    raise InputError(
                        f"{self.key}: it has not ended after {timeout_s:g} s. Mend it, or raise "
                        "graph.database.query_timeout_s"
                    ) from None
                if isinstance(error, OSError) and error.errno:
                    raise
                cause = " ".join(str(error).split("\n\n")[0].split())
                raise InputError(f"{self.key}: it failed: {excerpt(cause, 400).rstrip('.')}. Mend the query") from None
            finally:
                deadline.cancel()


def _as_subquery(text: str) -> str:
    """Return one statement without its semicolons, and with a line break after any last comment."""
    data = bytearray(text.encode())
    for start in (start for start, _ in duckdb.tokenize(text) if data[start : start + 1] == b";"):
        data[start] = ord(" ")
    return f"{data.decode()}\n"


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    """Yield every object in a statement's syntax tree."""
    left = [tree]
    while left:
        if isinstance(node := left.pop(), dict):
            yield node
        left += node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()


@cache
def _volatile() -> set[str]:
    """Return the functions whose results do not follow from their arguments."""
    with cursor() as db:
        found = db.execute(
            "SELECT function_name FROM duckdb_functions() GROUP BY ALL HAVING bool_and(stability <> 'CONSISTENT')"
        ).fetchall()
    return {name for (name,) in found} - {"error"}
