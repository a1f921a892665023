"""Settle each table's primary key and foreign keys: as the job gives them, as declared, or by names and values."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from raygnn.sources.database.catalog import StoredTable
from raygnn.sources.database.sql import scan_of
from raygnn.sources.database.tables import SAMPLE, Tables, stem
from raygnn.sources.tables.parts.cells import is_text
from raygnn.spec.database import NONE, table_key
from raygnn.spec.errors import InputError, counted, excerpt, listing, suggest

ID_NAME = re.compile(r"(\w+_)?(id|key|uuid|guid|pk|sk|fk)")
_FEW, _NEARLY_ALL, _LEAST_VALUES = 0.5, 0.95, 3
_OF_THE_SAME_TABLE = re.compile(r"(parent|manager|boss|supervisor|report_to|reply_to|referred_by|referrer)(_id)?")

Keys = Mapping[str, int | None]
"""Each table's key column, or None if its rows are identified by their numbers."""


@dataclass(frozen=True)
class ForeignKey:
    table: str
    columns: tuple[int, ...]
    parent: str
    parent_columns: tuple[int, ...]
    matches: Path
    """A file with each `row` of the table that has a `parent` row."""

    @property
    def sql(self) -> str:
        return scan_of(self.matches)

    def spelled(self, tables: Tables, keys: Keys) -> tuple[str, str]:
        """Return the entry of `foreign_keys` that gives this."""
        own, theirs = tables.copies[self.table].names, tables.copies[self.parent].names
        columns = (
            "" if self.parent_columns == (keys[self.parent],) else ",".join(theirs[at] for at in self.parent_columns)
        )
        return ",".join(own[at] for at in self.columns), self.parent + f".{columns}" * bool(columns)


def primary_keys(tables: Tables, *, lenient: bool = False) -> Keys:
    """With `lenient`, a column that is named like a key and is none is only noted, as `raygnn init` needs."""
    keys, guessed = dict[str, int | None](), []
    for name, copy in tables.copies.items():
        given, declared = tables.specs[name].id, tables.work.stored.get(name, StoredTable()).primary_key
        if given is not None:
            key = None if given == NONE else copy.find(given, table_key(name, "id"))
        elif declared and all(copy.index(each) is not None for each in declared):
            key = copy.index(declared[0]) if len(declared) == 1 else None
        elif (key := _guessed_key(tables, name)) is not None:
            guessed.append(tables.shown(name, key))
        if key is not None and (problem := _why_no_key(tables, name, [key])):
            if not lenient:
                raise InputError(
                    f"{table_key(name, 'id')}: {problem}, so it is no key. Name another column, or set id: false to "
                    "number the rows"
                )
            tables.notes.append(f"Warning: {name} has no key, so nothing can refer to it: {problem}.")
            guessed, key = [each for each in guessed if each != tables.shown(name, key)], None
        keys[name] = key
    tables.notes.extend([f"Taken for keys, by their names: {listing(guessed, 50)}."] * bool(guessed))
    return keys


def foreign_keys(tables: Tables, keys: Keys, *, lenient: bool = False) -> list[ForeignKey]:
    """Return all foreign keys. A table whose `foreign_keys` the job gives has only those.

    With `lenient`, one that matches few rows is only noted.
    """
    found, guessed = list[ForeignKey](), []
    for name, copy in tables.copies.items():
        key, given = table_key(name, "foreign_keys"), tables.specs[name].foreign_keys
        free = tables.free_columns(name)
        entries = dict(_declared(tables, name, free) if given is None else given.items())
        own = [_resolved(tables, keys, name, *entry) for entry in entries.items()]
        for columns, _, _ in own:
            if labels := {*columns} & {*map(copy.index, tables.specs[name].label)}:
                raise InputError(f"{key}: the label {copy.names[min(labels)]!r} cannot also be an edge. Remove it")
        taken = {at for columns, _, _ in own for at in columns}
        for column in (at for at in free if at not in taken and given is None):
            if (parent := _guessed_parent(tables, keys, name, column)) is not None:
                own.append(((column,), parent, (int(keys[parent] or 0),)))
                guessed.append(f"{tables.shown(name, column)} to {parent}")
        found += filter(None, (_matched(tables, name, *each, lenient) for each in sorted(own)))
    tables.notes.extend([f"Taken for foreign keys, by names and values: {listing(guessed, 50)}."] * bool(guessed))
    return found


def _guessed_key(tables: Tables, table: str) -> int | None:
    """Return the column `id` or `TABLE_id`. Or else the first, if it is unique and named like an id or a code."""
    names = {at: stem(tables.copies[table].names[at]) for at in tables.free_columns(table)}
    for pattern in ("id", rf"{re.escape(stem(table))}_?(id|key|uuid|guid|pk|sk)"):
        for at in (at for at, name in names.items() if re.fullmatch(pattern, name)):
            return at
    is_named = re.fullmatch(rf"{ID_NAME.pattern}|(\w+_)?(code|sku|no|isbn|asin)", names.get(0, ""))
    return 0 if is_named and not _why_no_key(tables, table, [0]) else None


def _why_no_key(tables: Tables, table: str, columns: Sequence[int], *, may_be_empty: bool = False) -> str | None:
    copy, cells = tables.copies[table], ", ".join(f"c{at}" for at in columns)
    shown = f"in {copy.origin}, {' with '.join(repr(excerpt(copy.names[at])) for at in columns)}"
    if any(pa.types.is_nested(copy.types[at]) for at in columns):
        return f"{shown} holds lists"
    is_empty = " OR ".join(f"c{at} IS NULL" for at in columns)
    empty, row = tables.work.first(f"SELECT count(*), min(row) FROM {copy.sql} WHERE {is_empty}")
    if empty and not may_be_empty:
        return f"{shown} is empty in {counted(empty, 'row')}, such as row {row + 1:,}"
    repeated = tables.work.first(
        f"SELECT min(row), max(row), concat_ws(', ', {cells}) FROM {copy.sql} WHERE NOT ({is_empty}) "
        f"GROUP BY {cells} HAVING count(*) > 1 ORDER BY 1 LIMIT 1"
    )
    if repeated:
        return f"{shown} is not unique: rows {repeated[0] + 1:,} and {repeated[1] + 1:,} have {excerpt(repeated[2])!r}"
    return None


def _declared(tables: Tables, table: str, free: Sequence[int]) -> Iterator[tuple[str, str]]:
    """Yield the declared foreign keys whose columns and tables are in use, as entries of `foreign_keys`."""
    for each in tables.work.stored.get(table, StoredTable()).foreign_keys:
        if (parent := tables.named(each.parent)) and all(tables.copies[table].index(x) in free for x in each.columns):
            theirs = ",".join(each.parent_columns or tables.work.stored[parent].primary_key)
            yield ",".join(each.columns), parent + f".{theirs}" * bool(theirs)


def _resolved(
    tables: Tables, keys: Keys, table: str, own: str, theirs: str
) -> tuple[tuple[int, ...], str, tuple[int, ...]]:
    """Look up an entry of `foreign_keys`: `COLUMN: TABLE`, or `A,B: TABLE.X,Y`."""

    def found(name: str, columns: str) -> tuple[int, ...]:
        copy = tables.copies[name]
        return tuple(
            copy.find(each, key) for each in (columns.split(",") if copy.index(columns) is None else [columns])
        )

    key = table_key(table, "foreign_keys")
    name, _, columns = (theirs, "", "") if tables.named(theirs) else theirs.partition(".")
    if (parent := tables.named(name)) is None:
        raise InputError(f"{key}: no table {excerpt(name)!r} is in use. {suggest(name, tables.copies)}")
    if not columns and keys[parent] is None:
        raise InputError(f"{key}: {parent} has no key. Write {parent}.COLUMN, or set {table_key(parent, 'id')}")
    parent_columns = found(parent, columns) if columns else (int(keys[parent] or 0),)
    if len(own_columns := found(table, own)) != len(parent_columns):
        raise InputError(f"{key}: {own!r} and {theirs!r} are not equally many columns. Write them as in a,b: table.x,y")
    if parent_columns != (keys[parent],) and (
        problem := _why_no_key(tables, parent, parent_columns, may_be_empty=True)
    ):
        raise InputError(f"{key}: {problem}, so {own!r} cannot refer to it. Name a unique column")
    return own_columns, parent, parent_columns


def _guessed_parent(tables: Tables, keys: Keys, table: str, column: int) -> str | None:
    """Return the table that a column refers to, or None.

    A name such as `customer_id` is enough. A name such as `customer`, or any name of an id or of a column of text,
    counts if the keys of exactly one table have nearly all its values.
    """
    copy = tables.copies[table]
    name, kind = stem(copy.names[column]), copy.types[column]
    if name == "id" or not (is_text(kind) or pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        return None
    parents = {each: key for each, key in keys.items() if key is not None and (each, key) != (table, column)}
    own_key = column == keys[table]
    named = [
        each for each in parents if re.fullmatch(rf"(\w+_)?{re.escape(stem(each))}_?(id|key|uuid|guid|fk|sk)", name)
    ]
    if own_key and name.startswith(stem(table)):  # In `customer_notes`, `customer_note_id` is not of `notes`.
        return None
    if named:
        return max(named, key=len)
    alike = [each for each, key in parents.items() if name in (stem(each), stem(tables.copies[each].names[key]))]
    if _OF_THE_SAME_TABLE.fullmatch(name) and table in parents:
        alike = [table]
    by_values = not alike and not own_key and (is_text(kind) or bool(ID_NAME.fullmatch(name)))
    if by_values:
        alike = [each for each, key in parents.items() if is_text(tables.copies[each].types[key]) == is_text(kind)]
    least = _LEAST_VALUES if by_values else 1
    holding = [each for each in alike if _has_values(tables, table, column, each, parents[each], least)]
    if (
        by_values
        and holding
        and not is_text(kind)
        and (len(holding) > 1 or not _spans(tables, table, column, holding[0]))
    ):
        tables.notes.append(
            f"By its values, {tables.shown(table, column)} may refer to {' or '.join(holding)}. It gives no edges "
            f"unless {table_key(table, 'foreign_keys')} says so."
        )
        return None
    return holding[0] if len(holding) == 1 else None


def _spans(tables: Tables, table: str, column: int, parent: str) -> bool:
    """Whether a column has over half as many values as `parent` has rows. Any few small numbers would be its keys."""
    (values,) = tables.work.first(f"SELECT count(DISTINCT c{column}) FROM {tables.copies[table].sql}")
    return bool(values > _FEW * tables.copies[parent].rows)


def _has_values(tables: Tables, table: str, column: int, parent: str, key: int, least: int) -> bool:
    own, theirs = tables.copies[table], tables.copies[parent]
    some = f"SELECT DISTINCT c{column} FROM (FROM {own.sql} WHERE c{column} IS NOT NULL LIMIT {SAMPLE})"
    equal = _equal(own.types[column], column, theirs.types[key], key)
    values, matched = tables.work.first(
        f"SELECT count(*), count(p.row) FROM ({some}) AS t LEFT JOIN {theirs.sql} AS p ON {equal}"
    )
    return bool(matched >= max(least, _NEARLY_ALL * values))


def _equal(kind: pa.DataType, column: int, parent_kind: pa.DataType, parent_column: int) -> str:
    """Return SQL that compares a cell of `t` with one of `p`. Cells of different types are compared as text."""
    cells = f"t.c{column}", f"p.c{parent_column}"
    if kind == parent_kind or (pa.types.is_integer(kind) and pa.types.is_integer(parent_kind)):
        return " = ".join(cells)
    return " = ".join(rf"regexp_replace({cell}::VARCHAR, '^(-?\d+)[.]0+$', '\1')" for cell in cells)


def _matched(
    tables: Tables, table: str, columns: tuple[int, ...], parent: str, theirs: tuple[int, ...], lenient: bool
) -> ForeignKey | None:
    """Join a foreign key. An empty one gives no edge. Nor does one that matches no row, as long as most do."""
    own, other, work = tables.copies[table], tables.copies[parent], tables.work
    equal = " AND ".join(_equal(own.types[a], a, other.types[b], b) for a, b in zip(columns, theirs, strict=True))
    matches = work.saved(f"SELECT t.row, p.row AS parent FROM {own.sql} AS t JOIN {other.sql} AS p ON {equal}")
    is_filled, cells = " AND ".join(f"c{at} IS NOT NULL" for at in columns), ", ".join(f"c{at}" for at in columns)
    (filled,), (matched,) = (
        work.first(f"SELECT count(*) FROM {each}") for each in (f"{own.sql} WHERE {is_filled}", scan_of(matches))
    )
    if matched < filled:
        row, value = work.first(
            f"SELECT min(row), arg_min(concat_ws(', ', {cells}), row) FROM {own.sql} ANTI JOIN {scan_of(matches)} "
            f"USING (row) WHERE {is_filled}"
        )
        name = ",".join(own.names[at] for at in columns)
        example = f"Row {row + 1:,} of {own.origin} has {excerpt(value)!r}, which {parent} lacks"
        if matched < _FEW * filled and lenient:
            tables.notes.append(
                f"Warning: {table}.{name} matches few rows of {parent}, so it gives no edges. {example}."
            )
            return None
        if matched < _FEW * filled:
            raise InputError(
                f"{table_key(table, 'foreign_keys')}: {name!r} matches a row of {parent} in only {matched:,} of "
                f"{counted(filled, 'row')}. {example}. Write the keys alike in both, or list the table's true foreign "
                f"keys here, or list {table}.{name} under graph.database.exclude"
            )
        tables.notes.append(f"Warning: {table}.{name} gives no edge in {counted(filled - matched, 'row')}. {example}.")
    return ForeignKey(table, columns, parent, theirs, matches)
