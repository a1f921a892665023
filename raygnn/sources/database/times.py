"""Settle each table's time: one of its own columns, or the time of a row that it refers to."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from raygnn.sources.database.keys import ForeignKey
from raygnn.sources.database.tables import Tables, stem
from raygnn.sources.tables.columns.implied import EVENT_TIME
from raygnn.sources.tables.columns.splits import snake_case
from raygnn.sources.tables.columns.values import is_date, is_number
from raygnn.spec.database import NONE, table_key
from raygnn.spec.errors import InputError, counted, excerpt, listing, suggest

_UNIX_SECONDS, _UNIX_MILLISECONDS = 3e8, 3e11  # in 1979
NEARLY_ALL = 0.95
_PERHAPS_UNIX = re.compile(r"\w+_(at|on|time|date|ts)")
_NOT_OF_THE_ROW = re.compile(r"dob|\w*(birth|born|due|expir|updat|modif|last)\w*")


@dataclass(frozen=True)
class Time:
    """Where a table's time comes from."""

    name: str
    """As the key `time` gives it."""
    sql: str
    """A subquery with the `row` and `time` of the table's rows that have one."""
    kind: pa.DataType
    column: int | None = None
    """Its column, if it is the table's own."""
    lacking: int = 0
    """How many rows have no time. They are left out, since nothing says which seeds may see them."""

    @property
    def number(self) -> str:
        """SQL for `time` as a number, with dates as Unix seconds."""
        return "epoch(time)" if is_date(self.kind) else "time"


def event_times(tables: Tables, table: str) -> list[int]:
    """Return the columns whose names and values say that they are when each row happened."""
    copy, found = tables.copies[table], []
    for at in tables.free_columns(table):
        name, kind = snake_case(copy.names[at]), copy.types[at]
        if not (
            re.fullmatch(EVENT_TIME, name) or re.fullmatch(rf"{re.escape(stem(table))}(ed|d)?_?(date|time|at)", name)
        ):
            continue
        if "date" in copy.problems.get(at, ""):
            raise InputError(f"{table_key(table)}: {copy.problems[at]}")
        found += [at] * (is_date(kind) or _least(tables, f"c{at}", copy.sql, kind) >= _UNIX_SECONDS)
    return found


def _least(tables: Tables, cell: str, rows: str, kind: pa.DataType) -> float:
    """Return a column's least number, or 0. A small number named `time` may be a duration, and is no Unix time."""
    has_numbers = is_number(kind) and not pa.types.is_boolean(kind)
    return float(has_numbers and (tables.work.first(f"SELECT min({cell}) FROM {rows}")[0] or 0))


def possible_times(tables: Tables, table: str, keys: Sequence[ForeignKey]) -> list[int]:
    """Return the `event_times`. A table that has none, and refers to another, may use any full column of times.

    If no such column is full, one that is nearly so will do.
    """
    if (named := event_times(tables, table)) or not any(each.table == table for each in keys):
        return named
    copy, filled = tables.copies[table], dict[int, int]()
    for at in tables.free_columns(table):
        name, kind = snake_case(copy.names[at]), copy.types[at]
        is_unix = _PERHAPS_UNIX.fullmatch(name) and _least(tables, f"c{at}", copy.sql, kind) >= _UNIX_SECONDS
        if (is_date(kind) or is_unix) and not _NOT_OF_THE_ROW.fullmatch(name):
            filled[at] = tables.work.first(f"SELECT count(c{at}) FROM {copy.sql}")[0]
    least = copy.rows if copy.rows in filled.values() else NEARLY_ALL * copy.rows
    return [at for at, count in filled.items() if count >= least]


def inferred_times(tables: Tables, keys: Sequence[ForeignKey]) -> dict[str, str]:
    """Return the `time` of each table for which the job sets none, and that has one. Refuse a choice of several."""
    found = dict[str, str]()
    for name in (name for name, spec in tables.specs.items() if spec.time is None):
        columns = [tables.copies[name].names[at] for at in possible_times(tables, name, keys)]
        if len(columns) > 1:
            raise InputError(
                f"{table_key(name, 'time')}: {listing(map(repr, columns), 5)} may each say when a row happened. "
                "Without the right one, a seed can see the future. Name it here"
            )
        found |= {name: columns[0]} if columns else {}
    if found:
        tables.notes.append(f"Taken for the rows' times: {listing((f'{x}.{y}' for x, y in found.items()), 50)}.")
    return found


def look_up_times(tables: Tables, keys: Sequence[ForeignKey], names: Mapping[str, str]) -> dict[str, Time]:
    """Look up each table's `time`. Beside dates, Unix times become dates too."""
    times = {table: _time(tables, keys, names, table, name, ()) for table, name in names.items() if name != NONE}
    has_dates = any(is_date(each.kind) for each in times.values())
    for table, time in times.items():
        if pa.types.is_null(time.kind):  # The table is empty.
            name, kind = ("TIMESTAMP", pa.timestamp("us")) if has_dates else ("BIGINT", pa.int64())
            times[table] = replace(time, sql=f"(SELECT row, NULL::{name} AS time FROM {time.sql})", kind=kind)
        least = _least(tables, "time", time.sql, time.kind) if has_dates else 0
        if _UNIX_SECONDS <= least < 1000 * _UNIX_MILLISECONDS:
            microseconds = f"(time::DOUBLE * {1e6 if least < _UNIX_MILLISECONDS else 1e3})::BIGINT"
            sql = f"(SELECT row, make_timestamp({microseconds}) AS time FROM {time.sql})"
            times[table] = replace(time, sql=sql, kind=pa.timestamp("us"))
    return times


def resolve_times(tables: Tables, keys: Sequence[ForeignKey], names: Mapping[str, str]) -> dict[str, Time]:
    """Look up each table's `time`, and count the rows that have none. Most rows must have one."""
    times = look_up_times(tables, keys, names)
    for table, time in sorted(times.items(), key=lambda each: each[1].column is None):
        copy, key = tables.copies[table], table_key(table, "time")
        lacking, row = tables.work.first(f"SELECT count(*), min(row) FROM {copy.sql} ANTI JOIN {time.sql} USING (row)")
        if not lacking:
            continue
        problem = (
            f"{key}: {excerpt(time.name)!r} gives no time for {counted(lacking, 'row')} of {copy.origin}, such as "
            f"row {row + 1:,}"
        )
        if 2 * lacking > copy.rows:
            raise InputError(f"{problem}. Name another time, or leave those rows out with {table_key(table, 'query')}")
        tables.notes.append(f"Warning: {problem}. Such rows are left out, since any seed might be earlier.")
        times[table] = replace(time, lacking=lacking)
    return times


def _time(
    tables: Tables, keys: Sequence[ForeignKey], names: Mapping[str, str], table: str, name: str, asking: Sequence[str]
) -> Time:
    """`name` is a column, or else a foreign key or its table, which may be followed by a dot and a column of that."""
    copy, key = tables.copies[table], table_key([*asking, table][0], "time")
    own = [each for each in keys if each.table == table]
    column = copy.index(name)
    if column is not None and not any(each.columns == (column,) for each in own):
        if not (is_date(kind := copy.types[column]) or is_number(kind) or pa.types.is_null(kind)):
            problem = f"{excerpt(name)!r} of {copy.origin} has neither dates nor numbers. Name another column"
            raise InputError(f"{key}: {copy.problems.get(column, problem)}")
        rows = f"(SELECT row, c{column} AS time FROM {copy.sql} WHERE c{column} IS NOT NULL)"
        return Time(copy.names[column], rows, kind, column)
    is_whole = column is not None or tables.named(name) or "." not in name
    way, _, theirs = (name, "", "") if is_whole else name.rpartition(".")
    ways = [each for each in own if each.columns == (copy.index(way),)]
    ways = ways or [each for each in own if each.parent == tables.named(way)]
    if not ways:
        choices = [*copy.names, *(each.parent for each in own)]
        raise InputError(
            f"{key}: {table} has no column {excerpt(name)!r}, and no foreign key to such a table. "
            + suggest(way, choices)
        )
    if len(ways) > 1:
        first = copy.names[ways[0].columns[0]]
        raise InputError(
            f"{key}: {table} has several foreign keys to {way}. Name one, as in {first}.{theirs or 'date'}"
        )
    parent = ways[0].parent
    if parent in (*asking, table) or not (theirs := theirs or names.get(parent, NONE)):
        raise InputError(f"{key}: {parent} has no time to give. Name one of its columns, as in {way}.date")
    time = _time(tables, keys, names, parent, theirs, [*asking, table])
    return Time(name, f"(SELECT k.row, time FROM {ways[0].sql} AS k JOIN {time.sql} AS p ON parent = p.row)", time.kind)
