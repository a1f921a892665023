"""Read the ids of a table that has one row for each: a node table, a table of features, or one of splits."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raygnn.sources.tables.columns.id_text import (
    ROUNDED,
    WHOLE,
    are_integers,
    cell_text,
    differ,
    matches,
    refuse_rounded,
    without_zeros,
)
from raygnn.sources.tables.columns.values import MISSING
from raygnn.sources.tables.files.table import Table
from raygnn.sources.tables.ids.node_ids import FEW, NodeIds
from raygnn.sources.tables.ids.repeats import Repeats
from raygnn.sources.tables.parts.cells import cell_type, is_text, joined
from raygnn.sources.tables.parts.header import Header
from raygnn.spec.errors import InputError, counted, excerpt


@dataclass(frozen=True)
class IdColumn:
    """How a column's cells become ids."""

    column: int
    is_text: bool = False
    """Whether the ids are the cells' text, and not the cells themselves."""
    drops_zeros: bool = False
    are_integers: bool = False

    def ids(self, file: Header, batch: pa.Table) -> pa.Array:
        cells = joined(batch[f"c{self.column}"])
        cells = cell_text(cells) if self.is_text else cells
        cells = without_zeros(cells) if self.drops_zeros else cells
        return cells.cast(pa.int64()) if self.are_integers else cells

    def keys(self, file: Header, batch: pa.Table) -> pa.Array:
        return cell_text(self.ids(file, batch))


def listed_ids(file: Table, column: int, keep: str, key: str) -> tuple[NodeIds, IdColumn]:
    """Return a table's ids, and how to read them.

    Rows that repeat an id are dropped from `file` if they agree in every column in use, or if `keep` is `first` or
    `last`. Other repeats raise `InputError`.
    """
    form, as_written = _form(file, column)
    ids = NodeIds(file.steps, file.rows.blocks([column], form.ids), file.origin, as_written)
    if not ids.index.may_repeat or not (repeats := Repeats.find(file, ids.index, form.keys, column, keep)).ids:
        return ids, form
    rows, distinct = len(ids), len(ids) - repeats.rows
    if repeats.conflicts and keep == "error":
        first, last = repeats.first_conflict
        raise InputError(
            f"{file.place(last)}: the id {excerpt(ids.key_of(first))!r} is there already with other values, at "
            f"{file.place(first)} ({counted(repeats.conflicts, 'such id')} in all). "
            + _one_row_each(key, rows, distinct)
        )
    differing = f" For {counted(repeats.conflicts, 'id')} they differ, and the {keep} was kept."
    file.notes.append(
        f"Warning: merged {counted(repeats.rows, 'repeated row')} of {file.origin}, such as those of "
        f"{excerpt(ids.key_of(repeats.first))!r}.{differing * bool(repeats.conflicts)}"
    )
    file.keep_only(repeats.kept(file))
    return listed_ids(file, column, keep, key)


@dataclass(frozen=True)
class _Survey:
    """What one part's ids look like. A row is the first that is so."""

    empty: int | None
    markers: dict[str, int]
    """The row of each word that may mean a missing value."""
    rounded: tuple[int, str] | None = None
    are_whole: bool = True
    has_zeros: bool = False
    are_integers: tuple[bool, bool] = (True, True)
    """As they are written, and without zeros."""


def _form(file: Table, column: int) -> tuple[IdColumn, bool]:
    """Check the ids. Return their form, and whether some are left like `2.0`, which is 2 if all are whole numbers."""
    parts, kind = list(file.rows.map([column], _survey, column, row_bytes=48)), cell_type(file.types[column])
    _refuse_missing_markers(file, column, {word: row for each in parts[::-1] for word, row in each.markers.items()})
    for row, text in (each.rounded for each in parts if each.rounded and not file.spec.match_case):
        refuse_rounded(file.place(row), text)
    for row in (each.empty for each in parts if each.empty is not None):
        raise InputError(f"{file.place(row)}: {file.names[column]} is empty. Give every node an id")
    has_zeros = any(each.has_zeros for each in parts)
    drops_zeros = has_zeros and not file.spec.match_case and all(each.are_whole for each in parts)
    as_text = drops_zeros or pa.types.is_floating(kind)
    may_be_integers = as_text or (is_text(kind) and (file.is_text or not is_text(file.types[column])))
    as_integers = may_be_integers and all(each.are_integers[drops_zeros] for each in parts)
    return IdColumn(column, as_text, drops_zeros, as_integers), has_zeros and not drops_zeros


def _survey(file: Header, batch: pa.Table, column: int) -> _Survey:
    cells, rows, words = batch[f"c{column}"], batch["row"].to_numpy(), file.spec.na_values
    keys = joined(cells) if pa.types.is_integer(cells.type) else cell_text(cells)
    empty = int(rows[np.argmax(keys.is_null())]) if keys.null_count else None
    if pa.types.is_integer(cells.type) or ((integers := are_integers(keys)) and not words):
        return _Survey(empty, {})
    is_marker = _is_missing(keys) if words is None else pc.is_in(keys, pa.array(words, pa.string()))
    markers = {word: int(rows[pc.index(keys, word).as_py()]) for word in keys.filter(is_marker).unique().to_pylist()}
    tidy = without_zeros(keys)
    rounded = next(((int(rows[at]), keys[at].as_py()) for at in np.flatnonzero(matches(tidy, ROUNDED))), None)
    are_whole = int(matches(keys, WHOLE).sum()) + keys.null_count == len(keys)
    has_zeros = bool(differ(keys, tidy).any())
    return _Survey(empty, markers, rounded, are_whole, has_zeros, (integers, are_integers(tidy)))


def _is_missing(keys: pa.Array) -> pa.Array:
    return pc.is_in(pc.ascii_lower(keys), pa.array(MISSING))


def _others_have_digits(file: Header, batch: pa.Table, column: int) -> bool | None:
    """Return whether the ids that are no markers are all like 7 or u7, or None if there are none."""
    others = (keys := cell_text(batch[f"c{column}"])).filter(pc.invert(_is_missing(keys))).drop_null()
    return bool(matches(others, rf"{WHOLE}|[\w:-]*\d[\w:-]*").all()) if len(others) else None


def _refuse_missing_markers(file: Table, column: int, markers: dict[str, int]) -> None:
    """Refuse an id that marks a missing value. `NA` and `null` are valid ids among names, but not beside 7 or u7."""
    is_open = markers and file.spec.na_values is None
    if is_open and set(file.rows.map([column], _others_have_digits, column, row_bytes=48)) - {None} != {True}:
        markers = {word: row for word, row in markers.items() if not word.isalpha() or word in ("NULL", "NaN")}
    for word in sorted(markers, key=markers.__getitem__):
        raise InputError(
            f"{file.place(markers[word])}: the id is {excerpt(word)!r}, which means that there is none. Give every "
            "node an id, or give this table na_values: [] if that is one"
        )


def _one_row_each(key: str, rows: int, distinct: int) -> str:
    """Return advice for repeated ids. It suggests dropping rows only if most rows would remain."""
    if rows - distinct >= FEW * rows:
        return (
            f"Its {rows:,} rows have only {counted(distinct, 'id')}. Name the column that tells them apart with id, or "
            "combine each node's rows into one"
        )
    return "Keep one row for each node" + f", or set {key}.duplicates to first or last" * bool(key)
