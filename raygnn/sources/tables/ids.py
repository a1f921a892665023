"""A node type's ids, as a table in the database that other tables' ids are looked up in."""

from collections.abc import Sequence
from dataclasses import dataclass

import duckdb
import numpy as np
import pyarrow as pa

from raygnn.sources.tables.table import Table
from raygnn.spec.errors import InputError, counted, excerpt

_Use = tuple[Table, list[int]]


@dataclass(frozen=True)
class NodeIds:
    table: str
    """Of each `row`, and its id as text, `key`."""
    ids: pa.ChunkedArray
    origin: str

    @classmethod
    def listed(cls, name: str, file: Table, column: int, keep: str, key: str) -> "NodeIds":
        ids = make_keys(name, file, column, keep, key)
        if len(ids) == 0:
            raise InputError(f"{file.origin} has no rows. A graph needs nodes")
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
                f"{uses[use][0].place(place // 2)}: the id {excerpt(twin)!r} is written {excerpt(twin[:-2])!r} "
                "elsewhere, so it would be another node. Write whole numbers without .0"
            )
        for (marker,) in db.execute(
            f"SELECT key FROM {name}_seen WHERE key IN ('NULL', 'null', 'nan', 'NaN', 'None') LIMIT 1"
        ).fetchall():
            notes.append(f"Warning: {marker!r} counts as the id of a node. If it means none, export it as empty.")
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


def make_keys(name: str, file: Table, column: int, keep: str, key: str) -> pa.ChunkedArray:
    """Make the table `name`, of each `row` and its id as text, `key`, and return the ids.

    Rows that repeat an id are dropped from `file` if the columns in use are the same, or if `keep` says which stays.
    """
    keys = f"SELECT row, c{column}::VARCHAR AS key FROM {file.rows([column])}"
    file.execute(f"CREATE OR REPLACE TABLE {name} AS {keys}")
    ((rows, distinct, empty),) = file.execute(
        f"SELECT count(*), count(DISTINCT key), min(row) FILTER (key IS NULL) FROM {name}"
    )
    if empty is not None:
        raise InputError(f"{file.place(empty)}: {file.names[column]} is empty. Give every node an id")
    if distinct == rows:
        return file.load(f"SELECT c{column} FROM {file.rows([column])}").column(0)
    cells = ", ".join(f"c{each}" for each in file.used)
    repeats = file.load(
        f"SELECT c{column}::VARCHAR AS key, list(row ORDER BY row) AS rows, count(DISTINCT hash({cells})) > 1 "
        f"AS differ FROM {file.rows(file.used)} GROUP BY 1 HAVING count(*) > 1 ORDER BY min(row)"
    )
    conflicts = repeats.filter(repeats["differ"])
    if len(conflicts) and keep == "error":
        first, *_, last = conflicts["rows"][0].as_py()
        raise InputError(
            f"{file.place(last)}: the id {excerpt(conflicts['key'][0])!r} is there already with other values, at "
            f"{file.place(first)} ({counted(len(conflicts), 'such id')} in all). Keep one row for each node"
            + f", or set {key}.duplicates to first or last"
            * bool(key)
        )
    lists, is_kept = repeats["rows"].combine_chunks(), np.ones(rows, bool)
    members, starts = lists.flatten().to_numpy(), lists.offsets.to_numpy()
    is_kept[members] = False
    is_kept[members[starts[1:] - 1 if keep == "last" else starts[:-1]]] = True
    differing = f" For {counted(len(conflicts), 'id')} they differ, and the {keep} was kept." if len(conflicts) else ""
    file.notes.append(
        f"Warning: merged {counted(rows - distinct, 'repeated row')} of {file.origin}, such as those of "
        f"{excerpt(repeats['key'][0])!r}.{differing}"
    )
    file.keep_only(is_kept)
    return make_keys(name, file, column, keep, key)


class Lookup:
    """A table's rows as `e`, and for each of its columns of ids the nodes' rows, as `n0`, `n1`, ..."""

    def __init__(self, file: Table, ends: Sequence[tuple[int, NodeIds]], noun: str, key: str) -> None:
        self._file, self._ends, self._noun, self._key = file, ends, noun, key
        self.drops = getattr(file.spec, "unknown_ids", None) == "drop"
        if self.drops and (unknown := self._unknown()):
            file.notes.append(
                f"Warning: dropped {counted(unknown[0], noun)} with unknown ids. The first is at {unknown[1]}."
            )

    def query(self, columns: Sequence[int] = ()) -> str:
        found = ", ".join(f"t{at}.row AS n{at}" for at in range(len(self._ends)))
        cells = "".join(f", e.c{column}" for column in dict.fromkeys(columns))
        known = " AND ".join(f"t{at}.row IS NOT NULL" for at in range(len(self._ends))) if self.drops else "true"
        return f"SELECT e.row, {found}{cells} {self._joined(columns)} WHERE {known}"

    def nodes(self, batch: pa.RecordBatch | pa.Table) -> list[np.ndarray]:
        found = [batch[f"n{at}"] for at in range(len(self._ends))]
        if any(each.null_count for each in found) and (unknown := self._unknown()):
            raise InputError(
                f"{unknown[1]} ({counted(unknown[0], f'such {self._noun}')} in all). Add the missing nodes, or drop "
                f"these {self._noun}s with {self._key}.unknown_ids: drop"
            )
        return [each.to_numpy() for each in found]

    def _joined(self, columns: Sequence[int]) -> str:
        joins = (
            f"LEFT JOIN {nodes.table} AS t{at} ON e.c{column}::VARCHAR = t{at}.key"
            for at, (column, nodes) in enumerate(self._ends)
        )
        return f"FROM {self._file.rows([*(column for column, _ in self._ends), *columns])} AS e {' '.join(joins)}"

    def _unknown(self) -> tuple[int, str] | None:
        """Return how many rows name an unknown id, and what is wrong with the first."""
        lacking = [f"t{at}.row IS NULL" for at in range(len(self._ends))]
        cases = " ".join(f"WHEN {lacking[at]} THEN ({at}, e.c{end[0]}::VARCHAR)" for at, end in enumerate(self._ends))
        ((count, row, first),) = self._file.execute(
            f"SELECT count(*), min(e.row), arg_min(CASE {cases} END, e.row) {self._joined(())} "
            f"WHERE {' OR '.join(lacking)}"
        )
        if not count:
            return None
        at, example = first
        origin = self._ends[at][1].origin
        problem = "an id is empty" if example is None else f"{excerpt(example)!r} is not an id in {origin}"
        problem += ", and whole numbers must be written without .0" if str(example).endswith(".0") else ""
        return count, f"{self._file.place(row)}: {problem}"


def _as_integers(ids: pa.ChunkedArray) -> pa.ChunkedArray:
    """Text ids become integers only if every one would be written back the same."""
    try:
        numbers = ids.cast(pa.int64())
    except pa.ArrowInvalid:
        return ids
    return numbers if numbers.cast(ids.type).equals(ids) else ids
