"""Map the user's node ids to row numbers. Each node type's ids form a DuckDB table that other tables are joined to."""

from collections.abc import Sequence
from dataclasses import dataclass

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raygnn.sources.tables.columns.categories import missing_markers
from raygnn.sources.tables.columns.id_text import (
    FRACTION,
    ROUNDED,
    WHOLE,
    cell_text,
    id_text,
    refuse_rounded,
    without_zeros,
)
from raygnn.sources.tables.columns.values import MISSING, is_number
from raygnn.sources.tables.files.file import is_text
from raygnn.sources.tables.files.table import Table
from raygnn.spec.errors import InputError, counted, excerpt

_Use = tuple[Table, list[int]]
"""A table, and its columns that hold node ids."""
_EDGES, _KEYS_SEEN = "the edges", 1000
# Fractions of a table's rows. Errors advise dropping rows only up to `_FEW`. Beyond `_NEARLY_ALL`, hardly any remain.
_FEW, _NEARLY_ALL = 0.5, 0.95


@dataclass(frozen=True)
class NodeIds:
    """The ids of one node type, in row order, both as an Arrow array and as a DuckDB table."""

    table: str
    """The name of the DuckDB table. Its columns are `row` and `key`, the id as text."""
    ids: pa.ChunkedArray
    origin: str
    as_written: bool = False
    """Whether some ids look like `2.0`. Ids in other tables then keep such zeros when they are matched."""

    @classmethod
    def from_node_table(cls, name: str, file: Table, column: int, keep: str, key: str) -> "NodeIds":
        """Read the ids from a column of the node table into the DuckDB table `name`. See `make_keys`."""
        ids = make_keys(name, file, column, keep, key)
        if len(ids) == 0:
            raise InputError(f"{file.origin} has no rows. A graph needs nodes")
        ((as_written,),) = file.execute(f"SELECT bool_or({without_zeros('key')} <> key) FROM {name}")
        are_numbers = file.is_text or not is_text(file.types[column])
        return cls(name, _as_integers(ids) if are_numbers and is_text(ids.type) else ids, file.origin, as_written)

    @classmethod
    def from_references(
        cls,
        db: duckdb.DuckDBPyConnection,
        name: str,
        edges: Sequence[_Use],
        labels: Sequence[_Use],
        key: str,
        notes: list[str],
    ) -> "NodeIds":
        """Collect the ids of a node type that has no table from its edges and labels, in order of first appearance."""
        uses = [*edges, *labels]
        db.execute(f"CREATE TABLE {name}_seen (key VARCHAR, use INTEGER, first BIGINT)")
        for use, (file, columns) in enumerate(uses):
            keys = ", ".join(cell_text(file, column) for column in columns)
            places = f"unnest([{keys}]) AS key, 2 * row + unnest({list(range(len(columns)))}) AS place"
            file.execute(
                f"INSERT INTO {name}_seen SELECT key, {use}, min(place) FROM (SELECT {places} FROM "
                f"{file.rows(columns)}) WHERE key IS NOT NULL GROUP BY key"
            )
        as_written = _normalise_referenced(db, f"{name}_seen", uses)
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
        are_text = any(not (file.is_text or is_number(file.types[c])) for file, each in uses for c in each)
        return cls(name, ids if are_text else _as_integers(ids), _EDGES, as_written)


def _normalise_referenced(db: duckdb.DuckDBPyConnection, seen: str, uses: Sequence[_Use]) -> bool:
    """Normalise the ids in the DuckDB table `seen`: `2.0` becomes `2`, and markers such as `NULL` are removed.

    Return whether ids such as `2.0` were kept as written instead, which they are with `match_case` or beside ids such
    as `2.5`.
    """

    def first(test: str) -> list[tuple[str, int, int]]:
        return db.execute(f"FROM {seen} WHERE {test} ORDER BY use, first LIMIT 1").fetchall()

    tidy = without_zeros("key")
    as_written = all(file.spec.match_case for file, _ in uses) or bool(first(f"regexp_full_match(key, '{FRACTION}')"))
    if not all(file.spec.match_case for file, _ in uses):
        for key, use, place in first(f"nfc_normalize(key) <> key AND nfc_normalize(key) IN (SELECT key FROM {seen})"):
            raise InputError(
                f"{uses[use][0].place(place // 2)}: the id {excerpt(key)!r} is in another Unicode form elsewhere, so "
                "it would be two nodes. Normalise the ids to NFC, or give the tables match_case: true if they differ"
            )
    for key, use, place in first(f"{tidy} <> key AND {tidy} IN (SELECT key FROM {seen})") if as_written else ():
        raise InputError(
            f"{uses[use][0].place(place // 2)}: the id {excerpt(key)!r} is written as a whole number elsewhere, so it "
            "would be another node. Write each id in one way"
        )
    if not as_written:
        db.execute(f"UPDATE {seen} SET key = {tidy} WHERE {tidy} <> key")
        for key, use, place in first(f"regexp_full_match(key, '{ROUNDED}')"):
            refuse_rounded(uses[use][0].place(place // 2), key)
    for use, (file, _) in enumerate(uses):
        words = [*MISSING, *(word.lower() for word in file.spec.na_values or ())]
        some = f"SELECT key FROM {seen} ORDER BY use, first LIMIT {_KEYS_SEEN}"
        found = db.execute(f"SELECT key FROM {seen} WHERE lower(key) IN ? UNION ALL ({some})", [words]).fetchall()
        empty, doubtful = missing_markers({key for (key,) in found}, file.spec)
        if empty := empty | (doubtful & {"None"}):
            db.execute(f"DELETE FROM {seen} WHERE use = {use} AND key IN ?", [list(empty)])
    return as_written and bool(first(f"{tidy} <> key"))


def make_keys(name: str, file: Table, column: int, keep: str, key: str) -> pa.ChunkedArray:
    """Create the DuckDB table `name`, with each `row` and its id as text, `key`, and return the ids.

    Rows that repeat an id are dropped from `file` if they agree in every column in use, or if `keep` is `first` or
    `last`. Other repeats raise `InputError`.
    """
    keys = f"SELECT row, {cell_text(file, column)} AS key FROM {file.rows([column])}"
    file.execute(f"CREATE OR REPLACE TABLE {name} AS {keys}")
    is_tidied = not pa.types.is_integer(file.types[column]) and _normalise_listed(name, file)
    ((rows, distinct, empty),) = file.execute(
        f"SELECT count(*), count(DISTINCT key), min(row) FILTER (key IS NULL) FROM {name}"
    )
    if empty is not None:
        raise InputError(f"{file.place(empty)}: {file.names[column]} is empty. Give every node an id")
    if distinct == rows and (is_tidied or pa.types.is_floating(file.types[column])):
        return _as_integers(file.load(f"SELECT key FROM {name} ORDER BY row").column(0))
    if distinct == rows:
        return file.load(f"SELECT c{column} FROM {file.rows([column])}").column(0)
    cells = ", ".join("key" if each == column else f"c{each}" for each in file.used)
    repeats = file.load(
        f"SELECT key, list(row ORDER BY row) AS rows, count(DISTINCT hash({cells})) > 1 AS differ "
        f"FROM {file.rows(file.used)} JOIN {name} USING (row) GROUP BY 1 HAVING count(*) > 1 ORDER BY min(row)"
    )
    conflicts = repeats.filter(repeats["differ"])
    if len(conflicts) and keep == "error":
        first, *_, last = conflicts["rows"][0].as_py()
        raise InputError(
            f"{file.place(last)}: the id {excerpt(conflicts['key'][0])!r} is there already with other values, at "
            f"{file.place(first)} ({counted(len(conflicts), 'such id')} in all). {_one_row_each(key, rows, distinct)}"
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


def _normalise_listed(name: str, file: Table) -> bool:
    """Rewrite ids such as `2.0` as `2` in the table `name`, if all are whole numbers. Return whether any changed."""
    odd = f"FROM {name} WHERE NOT regexp_full_match(key, '-?[0-9]+')"
    if not file.execute(f"{odd} LIMIT 1") and not file.spec.na_values:
        return False
    _refuse_missing_markers(name, file)
    if file.spec.match_case:
        return False
    tidy = without_zeros("key")
    for row, key in file.execute(f"{odd} AND regexp_full_match({tidy}, '{ROUNDED}') ORDER BY row LIMIT 1"):
        refuse_rounded(file.place(row), key)
    are_numbers = not file.execute(f"{odd} AND NOT regexp_full_match(key, '{WHOLE}') LIMIT 1")
    return are_numbers and file.execute(f"UPDATE {name} SET key = {tidy} WHERE {tidy} <> key") != [(0,)]


def _refuse_missing_markers(name: str, file: Table) -> None:
    """Refuse an id that marks a missing value. `NA` and `null` are valid ids among names, but not beside 7 or u7."""
    keys, words = file.load(f"SELECT key FROM {name} ORDER BY row")["key"], file.spec.na_values
    if words is None:
        is_missing = pc.is_in(pc.utf8_lower(keys), pa.array(MISSING))
        words = keys.filter(is_missing).unique().to_pylist()
        others = keys.filter(pc.invert(is_missing)) if words else keys[:0]
        if not pc.all(pc.match_substring_regex(others, rf"^({WHOLE}|[\w:-]*\d[\w:-]*)$")).as_py():
            words = [word for word in words if not word.isalpha() or word in ("NULL", "NaN")]
    if (row := pc.index(pc.is_in(keys, pa.array(words, keys.type)), True).as_py()) >= 0:
        raise InputError(
            f"{file.place(row)}: the id is {excerpt(keys[row])!r}, which means that there is none. Give every node an "
            "id, or give this table na_values: [] if that is one"
        )


def _one_row_each(key: str, rows: int, distinct: int) -> str:
    """Return advice for repeated ids. It suggests dropping rows only if most rows would remain."""
    if rows - distinct >= _FEW * rows:
        return (
            f"Its {rows:,} rows have only {counted(distinct, 'id')}. Name the column that tells them apart with id, or "
            "combine each node's rows into one"
        )
    return "Keep one row for each node" + f", or set {key}.duplicates to first or last" * bool(key)


class IdLookup:
    """A join that replaces the ids in a table's columns with the nodes' row numbers, and handles unknown ids.

    `ends` pairs each column of ids with the nodes that it refers to. `noun` is what messages call a row, such as
    "edge".
    """

    def __init__(self, file: Table, ends: Sequence[tuple[int, NodeIds]], noun: str, key: str) -> None:
        self._file, self._ends, self._noun, self._key = file, ends, noun, key
        self._texts = [(cell_text if nodes.as_written else id_text)(file, column) for column, nodes in ends]
        self.drops = getattr(file.spec, "unknown_ids", None) == "drop"
        if self.drops and (unknown := self._unknown()):
            self._check_some_are_left(unknown)
            file.notes.append(
                f"Warning: dropped {counted(unknown.count, noun)} with unknown ids. The first is at {unknown.first}."
            )

    def query(self, columns: Sequence[int] = ()) -> str:
        """Return SQL that selects `row`, the nodes' rows as `n0`, `n1`, ..., and `columns`. The table is `e` in it."""
        found = ", ".join(f"t{at}.row AS n{at}" for at in range(len(self._ends)))
        cells = "".join(f", e.c{column}" for column in dict.fromkeys(columns))
        known = " AND ".join(f"t{at}.row IS NOT NULL" for at in range(len(self._ends))) if self.drops else "true"
        return f"SELECT e.row, {found}{cells} {self._joined(columns)} WHERE {known}"

    def nodes(self, batch: pa.RecordBatch | pa.Table) -> list[np.ndarray]:
        """Return the nodes' rows for each column of ids in a result of `query`. Raise `InputError` for unknown ids."""
        found = [batch[f"n{at}"] for at in range(len(self._ends))]
        if any(each.null_count for each in found) and (unknown := self._unknown()):
            remedy = _remedy(similar := self._similar_ids(unknown.end))
            if not similar and unknown.count <= _FEW * unknown.rows:
                remedy = f"Add the missing nodes, or drop these {self._noun}s with {self._key}.unknown_ids: drop"
            raise InputError(f"{unknown.first} ({counted(unknown.count, f'such {self._noun}')} in all). {remedy}")
        return [each.to_numpy() for each in found]

    def _check_some_are_left(self, unknown: "_Unknown") -> None:
        """Refuse `unknown_ids: drop` where it would hide a mistake: ids written differently, or nearly all dropped.

        Dropping nearly all rows is allowed if many remain for the number of nodes, as when a small node table selects a
        subgraph from a large edge table.
        """
        share, nodes = unknown.count / unknown.rows, min(len(each.ids) for _, each in self._ends)
        similar = self._similar_ids(unknown.end) if share > _FEW else None
        if similar or (share > _NEARLY_ALL and unknown.rows - unknown.count < _FEW * nodes):
            raise InputError(
                f"{self._key}.unknown_ids: drop would drop {unknown.count:,} of {counted(unknown.rows, self._noun)}. "
                f"The first is at {unknown.first}. {_remedy(similar)}"
            )

    def _joined(self, columns: Sequence[int]) -> str:
        joins = (
            f"LEFT JOIN {nodes.table} AS t{at} ON {self._texts[at]} = t{at}.key"
            for at, (_, nodes) in enumerate(self._ends)
        )
        return f"FROM {self._file.rows([*(column for column, _ in self._ends), *columns])} AS e {' '.join(joins)}"

    def _unknown(self) -> "_Unknown | None":
        """Count the rows that have an unknown id and describe the first, or return None if there are none."""
        file, lacking = self._file, [f"t{at}.row IS NULL" for at in range(len(self._ends))]
        cases = " ".join(f"WHEN {lacking[at]} THEN (e.row, {at}, {text})" for at, text in enumerate(self._texts))
        ((rows, count, first, rounded),) = file.execute(
            f"SELECT count(*), count(bad), min(bad), min(bad) FILTER (regexp_full_match(bad[3], '{ROUNDED}')) "
            f"FROM (SELECT CASE {cases} END AS bad {self._joined(())})"
        )
        if not count:
            return None
        if rounded:
            refuse_rounded(file.place(rounded[0]), rounded[2])
        row, at, text = first
        problem = "an id is empty" if text is None else f"{excerpt(text)!r} is not an id in {self._ends[at][1].origin}"
        if text is not None and text.lower() in MISSING:
            problem = f"an id is {text!r}, which counts as empty"
            problem += " unless this table has na_values: []" * (self._ends[at][1].origin == _EDGES)
        return _Unknown(rows, count, f"{file.place(row)}: {problem}", at)

    def _similar_ids(self, end: int) -> tuple[str, str] | None:
        """Return an unknown id and the node id that it resembles, as an example for an error message.

        Return None unless at least half of the unknown ids differ from a node's only by case, leading zeros or a
        prefix.
        """
        text, nodes = self._texts[end], self._ends[end][1].table
        unknown = (
            f"SELECT DISTINCT {text} AS id {self._joined(())} WHERE t{end}.row IS NULL AND id <> '-1' "
            f"ORDER BY id LIMIT {_KEYS_SEEN}"
        )
        stem, padded = r"regexp_replace({}, '^(.*[:_/#.-]|\D*)0*(\d+$)|^.*[:_/#]', '\2')", "ltrim(lower({}), '0')"
        ours, theirs = (padded.format(each) for each in ("id", "key"))
        alike = f"SELECT id, key FROM {nodes} JOIN unknown ON {stem.format(ours)} = {stem.format(theirs)}"
        ((count, found, similar),) = self._file.execute(
            f"WITH unknown AS ({unknown}) SELECT (SELECT count(*) FROM unknown), count(DISTINCT id), min((id, key)) "
            f"FROM ({alike}) WHERE ends_with({ours}, {theirs}) OR ends_with({theirs}, {ours})"
        )
        return similar if found >= _FEW * count else None


@dataclass(frozen=True)
class _Unknown:
    """A summary of the unknown ids in a table: `count` of its `rows` name a node that does not exist."""

    rows: int
    count: int
    first: str
    """The location of the first such row, and what is wrong with it."""
    end: int
    """Which of the columns of ids is wrong in that row."""


def _remedy(similar: tuple[str, str] | None) -> str:
    if similar is None:
        return "Check that the right columns and node types are named, or add the missing nodes"
    unknown, known = map(excerpt, similar)
    return f"This table has {unknown!r} where the nodes have {known!r}. Write the ids alike in both"


def _as_integers(ids: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert text ids to integers, but only if every one would be written back the same (`007` would not)."""
    try:
        numbers = ids.cast(pa.int64())
    except pa.ArrowInvalid:
        return ids
    return numbers if numbers.cast(ids.type).equals(ids) else ids
