"""Encode raw rows, given as dicts, as a store's build did for a trained model."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from raygnn.graph.build.scaling import applied
from raygnn.graph.format.chunks import FeatureChunk, as_dense
from raygnn.graph.format.schema import FeatureGroup, TimeKind
from raygnn.graph.format.times import are_dates, convert
from raygnn.sources.database.expansion import CONSTANT
from raygnn.sources.tables.columns.categories import categories_of
from raygnn.sources.tables.columns.features import FeatureColumn, trained_column
from raygnn.sources.tables.columns.splits import snake_case
from raygnn.sources.tables.columns.times import read_times
from raygnn.sources.tables.columns.values import items_of
from raygnn.sources.tables.features import side_by_side
from raygnn.sources.tables.parts.cells import as_cells, cell_type, is_text, trimmed
from raygnn.sources.tables.parts.header import Header
from raygnn.sources.trained import is_json_file
from raygnn.spec.errors import InputError, excerpt
from raygnn.spec.tables import Feature, Files


@dataclass(frozen=True)
class Rows:
    """Rows that a caller has given, with their keys in lower case. `fields` name them in messages, as `nodes[0]`."""

    values: Sequence[Mapping[str, Any]]
    fields: Sequence[str]

    @classmethod
    def of(cls, given: Any, field: str, order: Sequence[str] = ()) -> "Rows":
        """Read a list of dicts, or a DataFrame. With `order`, a row may also be a tuple of the values of those keys."""
        given, values = given.to_dict("records") if hasattr(given, "to_dict") else given, []
        for at, row in enumerate(listed(given, field)):
            row = row.tolist() if hasattr(row, "tolist") else row
            if isinstance(row, list | tuple) and 2 <= len(row) <= len(order):
                row = dict(zip(order, row, strict=False))
            if not isinstance(row, Mapping):
                form = f", or ({', '.join(order)})" * bool(order)
                raise InputError(f"{field}[{at}]: expected a row's columns and values{form}, not {excerpt(repr(row))}")
            values.append(
                {str(key).strip().lower(): None if _is_missing(value) else value for key, value in row.items()}
            )
        return cls(values, [f"{field}[{at}]" for at in range(len(values))])

    def __len__(self) -> int:
        return len(self.values)

    def select(self, places: Sequence[int]) -> "Rows":
        return Rows([self.values[at] for at in places], [self.fields[at] for at in places])

    def having(self, *names: str | None) -> list[int]:
        """Return the rows that have a value under one of the names."""
        keys = [name.lower() for name in names if name]
        return [at for at, row in enumerate(self.values) if any(row.get(key) is not None for key in keys)]

    def named_like(self, pattern: str) -> str | None:
        """Return the first key that matches a pattern of names, as the reader of tables finds a column unnamed."""
        return next((key for row in self.values[:1] for key in row if re.fullmatch(pattern, snake_case(key))), None)

    def column(self, *names: str | None) -> list[Any]:
        """Return each row's value under the first of the names that it has. A row must have one, if only as None."""
        given, cells = [name for name in names if name], []
        for row, field in zip(self.values, self.fields, strict=True):
            if (key := next((name.lower() for name in given if name.lower() in row), None)) is None:
                raise InputError(f"{field}.{given[0]}: is missing. Add it")
            cells.append(row[key].tolist() if hasattr(row[key], "tolist") else row[key])
        return cells


def _is_missing(value: Any) -> bool:
    """Whether a cell is NaN, or one of pandas' other marks of an empty cell."""
    return type(value).__name__ in ("NAType", "NaTType") or (isinstance(value, float | np.floating) and value != value)


def listed(given: Any, field: str) -> list[Any]:
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str | bytes | Mapping) or not hasattr(given, "__iter__"):
        raise InputError(f"{field}: expected a list, not {excerpt(repr(given))}")
    return list(given)


class _Column(Header):
    """One column of some rows, as a table of its own. There is no whole table to settle an ambiguous cell."""

    def __init__(self, rows: Rows, names: Sequence[str | None], spec: Files) -> None:
        name = next(filter(None, names))
        self._fields = [f"{field}.{name}".removeprefix(".") for field in rows.fields]
        self.cells = _as_arrow(rows.column(*names), self._fields[0])
        super().__init__(spec, self._fields[0], [name], [self.cells.type], is_text=True)
        self.batch = pa.table({"row": np.arange(len(rows)), "c0": self.cells})

    def place(self, row: int) -> str:
        return self._fields[row]

    def answer(self, question: tuple[Any, ...]) -> Any:
        if question[0] == "_order" and self.spec.date_order != "auto":
            return self.spec.date_order
        texts = self.cells.cast(pa.string()).to_pylist()
        at = next((at for at, text in enumerate(texts) if "," in (text or "")), None)
        if question[0] == "_notation" and (self.spec.decimal != "auto" or at is None):
            return self.spec.decimal.replace("auto", "."), ""
        raise InputError(f"{self.place(at or 0)}: write numbers like 1234.5, and dates like 2024-01-31")


def encode_features(rows: Rows, groups: Sequence[FeatureGroup], spec: Files) -> FeatureChunk:
    """Return the rows' features in float32, scaled as in training. `spec` is the section of their table."""
    items = {item.column.strip().lower(): item for item in getattr(spec, "features", None) or () if item.column}
    parts = [_encoded(rows, group, items.get(group.name.lower()), spec) for group in groups]
    x = applied(groups, side_by_side(parts)) if groups else np.empty((len(rows), 0), np.float32)
    if not np.isfinite(x.data if isinstance(x, csr_array) else x).all():
        row, column = np.argwhere(~np.isfinite(as_dense(x)))[0]
        group = groups[np.searchsorted(np.cumsum([each.width for each in groups]), column, "right")]
        raise InputError(f"{rows.fields[row]}.{group.name}: is empty or too large. The model needs a number there")
    return x


def encode_times(rows: Rows, names: Sequence[str | None], kind: TimeKind, spec: Files) -> np.ndarray:
    """Return a column of times in the form that a store of this `kind` keeps."""
    if not len(rows):
        return np.empty(0)
    column = _Column(rows, names, spec)
    if pa.types.is_nested(column.cells.type):
        raise InputError(f"{column.origin}: expected a time")
    if are_dates(kind):
        return convert(read_times(column, column.batch, 0, "date"), "date", kind)
    own: TimeKind = "int64" if kind == "int64" and pa.types.is_integer(column.cells.type) else "number"
    return convert(read_times(column, column.batch, 0, own), own, kind)


def encode_weights(rows: Rows, names: Sequence[str | None], spec: Files) -> np.ndarray:
    column = _Column(rows, names, spec)
    weights = FeatureColumn(0, FeatureGroup("", 1), has_numbers=True).encode(column, column.batch)[:, 0]
    for at in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0))).tolist():
        raise InputError(f"{column.place(at)}: expected a number from 0 up")
    return np.asarray(weights, np.float32)


def _encoded(rows: Rows, group: FeatureGroup, item: Feature | None, spec: Files) -> FeatureChunk:
    if group.name == CONSTANT:
        return np.ones((len(rows), 1))
    column, separator = _Column(rows, [group.name], spec), item.separator if item else None
    is_list = pa.types.is_list(column.cells.type)
    if is_list and (group.dates or pa.types.is_nested(column.cells.type.value_type)):
        raise InputError(f"{column.origin}: expected {'a date' if group.dates else 'a flat list'}")
    if (
        is_json_file(group.name)
        and is_list
        and any(len(each or ()) != group.width for each in column.cells.to_pylist())
    ):
        return _ones_at(column, group.width)
    if group.categories is not None:
        counts = Counter(items_of(column.cells, separator)[1].fill_null("").to_pylist())
        encoder = trained_column(0, group, separator, categories_of(counts, spec, column.origin, group.categories))
    else:
        encoder = FeatureColumn(0, group, separator, has_numbers=not group.dates)
    if (
        encoder.has_numbers
        and group.encoder is None
        and group.width > 1
        and not (is_list or is_text(column.cells.type))
    ):
        raise InputError(f"{column.origin}: expected a list of {group.width:,} numbers")
    return encoder.encode(column, column.batch)


def _ones_at(column: _Column, width: int) -> csr_array:
    """Encode lists of the indices of ones, as a JSON file of features has them."""
    lists = [each or [] for each in column.cells.to_pylist()]
    for at, indices in enumerate(lists):
        if not all(isinstance(index, int) and 0 <= index < width for index in indices):
            raise InputError(f"{column.place(at)}: expected indices from 0 to {width - 1:,}, or {width:,} numbers")
    distinct = [sorted(set(each)) for each in lists]
    indptr, indices = np.cumsum([0, *map(len, distinct)]), np.array([x for each in distinct for x in each], np.int64)
    return csr_array((np.ones(len(indices), np.float32), indices, indptr), (len(lists), width))


def _as_arrow(values: list[Any], field: str) -> pa.Array:
    """Return cells as the reader of tables sees them. Values of several types become text."""
    try:
        try:
            cells = pa.array(values, from_pandas=True)
        except (pa.ArrowException, OverflowError):
            if any(isinstance(each, list | dict) for each in values):
                raise
            cells = pa.array([None if each is None else str(each) for each in values], pa.string())
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise InputError(f"{field}: cannot be read: {excerpt(ascii(str(error)), 200)}") from None
    if pa.types.is_struct(cells.type):
        raise InputError(f"{field}: expected a number, a text or a list")
    cells = as_cells(cells, cell_type(cells.type))
    return trimmed(cells) if is_text(cells.type) else cells
