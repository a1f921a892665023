"""A node type's ids, as a table in the database that other tables' ids are looked up in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import duckdb
import numpy as np
import pyarrow as pa

from raygnn.sources.tables.table import Table
from raygnn.spec.errors import InputError, counted

_Use = tuple[Table, list[int]]


@dataclass(frozen=True)
class NodeIds:
    table: str
    """Of each `row`, and its id as text, `key`."""
    ids: pa.ChunkedArray
    origin: str

    @classmethod
    def listed(cls, db: duckdb.DuckDBPyConnection, name: str, file: Table, column: int) -> "NodeIds":
        table = file.load(f"FROM {file.rows([column])}")
        ids = table[f"c{column}"]
        if len(table) == 0:
            raise InputError(f"{file.origin} has no rows. A graph needs nodes")
        if ids.null_count:
            row = int(np.argmax(np.asarray(ids.is_null())))
            raise InputError(f"{file.place(row)}: {file.names[column]} is empty. Give every node an id")
        db.from_arrow(table).query("given", f"CREATE TABLE {name} AS SELECT row, c{column}::VARCHAR AS key FROM given")
        repeats = db.execute(
            f"SELECT count(*) OVER (), key, max(row) FROM {name} GROUP BY key HAVING count(*) > 1 ORDER BY 3 LIMIT 1"
        )
        for count, key, row in repeats.fetchall():
            raise InputError(
                f"{file.place(row)}: the id {key!r} is there already ({counted(count, 'repeated id')} in all). "
                "Keep one row for each node"
            )
        return cls(name, _as_integers(ids) if file.is_text else ids, file.origin)

    @classmethod
    def mentioned(
        cls,
        db: duckdb.DuckDBPyConnection,
        name: str,
        edges: Sequence[_Use],
        labels: Sequence[_Use],
        key: str,
        notes: list[str],
    ) -> "NodeIds":
        """The ids in some columns of other tables, in the order in which they first appear."""
        uses = [*edges, *labels]
        db.execute(f"CREATE TABLE {name}_seen (key VARCHAR, use INTEGER, first BIGINT)")
        for use, (file, columns) in enumerate(uses):
            keys = ", ".join(f"c{column}::VARCHAR" for column in columns)
            places = f"unnest([{keys}]) AS key, 2 * row + unnest({list(range(len(columns)))}) AS place"
            file.execute(
                f"INSERT INTO {name}_seen SELECT key, {use}, min(place) FROM (SELECT {places} FROM "
                f"{file.rows(columns)}) WHERE key IS NOT NULL GROUP BY key"
            )
        twins = f"FROM {name}_seen WHERE regexp_full_match(key, '-?[0-9]+[.]0')"
        twins += f" AND key[:-3] IN (SELECT key FROM {name}_seen)"
        for twin, use, place in db.execute(f"{twins} ORDER BY use, first LIMIT 1").fetchall():
            raise InputError(
                f"{uses[use][0].place(place // 2)}: the id {twin!r} is written {twin[:-2]!r} elsewhere, so it would be "
                "another node. Write whole numbers without .0"
            )
        unlinked = f"SELECT count(*) FROM (SELECT key FROM {name}_seen GROUP BY key HAVING min(use) >= {len(edges)})"
        if count := db.execute(unlinked).fetchall()[0][0]:
            notes.append(f"No edge names {counted(count, 'id')} of task.labels. Those are nodes without neighbours.")
        db.execute(
            f"CREATE TABLE {name} AS SELECT row_number() OVER (ORDER BY min((use, first))) - 1 AS row, key "
            f"FROM {name}_seen GROUP BY key; DROP TABLE {name}_seen"
        )
        ids = db.sql(f"SELECT key FROM {name} ORDER BY row").to_arrow_table()["key"]
        if len(ids) == 0:
            raise InputError(f"{key} has no table, and no edge names a node of it. Give it one or the other")
        are_text = any(not (file.is_text or pa.types.is_integer(file.types[c])) for file, each in uses for c in each)
        return cls(name, ids if are_text else _as_integers(ids), "the edges")


class Lookup:
    """A table's rows as `e`, and for each of its columns of ids the nodes' rows, as `n0`, `n1`, ..."""

    def __init__(self, file: Table, ends: Sequence[tuple[int, NodeIds]], noun: str) -> None:
        self._file, self._ends, self._noun = file, ends, noun

    def query(self, columns: Sequence[int] = ()) -> str:
        found = ", ".join(f"t{at}.row AS n{at}" for at in range(len(self._ends)))
        cells = "".join(f", e.c{column}" for column in dict.fromkeys(columns))
        return f"SELECT e.row, {found}{cells} {self._joined(columns)}"

    def nodes(self, batch: pa.RecordBatch | pa.Table) -> list[np.ndarray]:
        found = [batch[f"n{at}"] for at in range(len(self._ends))]
        if any(each.null_count for each in found):
            self._refuse()
        return [each.to_numpy() for each in found]

    def _joined(self, columns: Sequence[int]) -> str:
        joins = (
            f"LEFT JOIN {nodes.table} AS t{at} ON e.c{column}::VARCHAR = t{at}.key"
            for at, (column, nodes) in enumerate(self._ends)
        )
        return f"FROM {self._file.rows([*(column for column, _ in self._ends), *columns])} AS e {' '.join(joins)}"

    def _refuse(self) -> NoReturn:
        lacking = [f"t{at}.row IS NULL" for at in range(len(self._ends))]
        cases = " ".join(f"WHEN {lacking[at]} THEN ({at}, e.c{end[0]}::VARCHAR)" for at, end in enumerate(self._ends))
        ((count, row, (at, example)),) = self._file.execute(
            f"SELECT count(*), min(e.row), arg_min(CASE {cases} END, e.row) {self._joined(())} "
            f"WHERE {' OR '.join(lacking)}"
        )
        problem = "an id is empty" if example is None else f"{example!r} is not an id in {self._ends[at][1].origin}"
        problem += ", and whole numbers must be written without .0" if str(example).endswith(".0") else ""
        raise InputError(
            f"{self._file.place(row)}: {problem} ({counted(count, f'such {self._noun}')} in all). Add the missing "
            f"nodes, or remove these {self._noun}s"
        )


def _as_integers(ids: pa.ChunkedArray) -> pa.ChunkedArray:
    """Text ids become integers only if every one would be written back the same."""
    try:
        numbers = ids.cast(pa.int64())
    except pa.ArrowInvalid:
        return ids
    return numbers if numbers.cast(ids.type).equals(ids) else ids
