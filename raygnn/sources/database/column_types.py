"""Give a type to each column of text that holds only numbers, dates or booleans, so that SQL can compute with it.

The cells are read as in any other table of a job, with its `decimal`, `date_order` and `na_values`.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raygnn.sources.tables.columns.categories import missing_markers
from raygnn.sources.tables.columns.dates import read_dates
from raygnn.sources.tables.columns.id_text import are_integers, matches
from raygnn.sources.tables.columns.values import NUMBER, Numbers, missing_words, without_missing
from raygnn.sources.tables.files.table import Table
from raygnn.sources.tables.parts.cells import cell_type, is_text, joined
from raygnn.spec.dates import begins_with_a_date
from raygnn.spec.errors import InputError

_ROWS_SEEN, _DAY_S = 256, 86_400
_CODE = r"0\d+|\d{16,}"  # A number would lose the zeros, or the last digits.

Convert = Callable[[pa.Array, np.ndarray], pa.Array]
"""Converts cells, given their rows' numbers. It raises `ValueError` if they do not all have its type."""


@dataclass(frozen=True)
class ColumnType:
    kind: pa.DataType
    convert: Convert
    problem: str | None = None
    """Why a column that looks like numbers or dates has stayed text."""


def column_type(file: Table, column: int, *, only_dates: bool) -> ColumnType:
    """Choose a column's type. `only_dates` is for a format that would have had numbers as numbers."""
    if not is_text(file.types[column]):
        return ColumnType(cell_type(file.types[column]), lambda values, rows: values)
    words, seen = pa.array(missing_words(file.spec)), set[str]()
    for values, _ in _parts(file, column):
        seen.update(values.filter(pc.is_in(pc.utf8_lower(values), words)).unique().to_pylist())
        seen.update(
            without_missing(values, file.spec).drop_null()[: _ROWS_SEEN - min(_ROWS_SEEN, len(seen))].to_pylist()
        )
    texts, problem = [text for text in seen if text.lower() not in words.to_pylist()], None
    for kind, convert in _candidates(texts, only_dates):
        try:
            for part in _parts(file, column):
                convert(file, column, *part)
            return ColumnType(kind, partial(convert, file, column))
        except ValueError as error:
            problem = str(error) if isinstance(error, InputError) else problem
    empty = pa.array(missing_markers(seen, file.spec)[0], pa.string())
    return ColumnType(pa.string(), lambda values, rows: pc.if_else(pc.is_in(values, empty), None, values), problem)


def _parts(file: Table, column: int) -> Iterator[tuple[pa.Array, np.ndarray]]:
    return ((joined(batch[f"c{column}"]), batch["row"].to_numpy()) for batch in file.rows.read([column]))


def _candidates(texts: list[str], only_dates: bool) -> list[tuple[pa.DataType, Callable[..., pa.Array]]]:
    """Return the types to try in turn, going by what most of a column's first values look like."""
    if not texts:  # An empty column can be compared with anything.
        return [(pa.null(), lambda file, column, values, rows: pa.nulls(len(values)))]
    if 2 * sum(bool(re.fullmatch(NUMBER, text.lower())) for text in texts) > len(texts):
        return [] if only_dates else [(pa.bool_(), _booleans), (pa.int64(), _integers), (pa.float64(), _numbers)]
    if 2 * sum(begins_with_a_date(text) or begins_with_a_date(text.replace("-", "/")) for text in texts) > len(texts):
        return [(pa.date32(), _days), (pa.timestamp("us"), _timestamps)]
    return []


def _booleans(file: Table, column: int, values: pa.Array, rows: np.ndarray) -> pa.Array:
    texts = without_missing(values, file.spec)
    if not matches(texts.drop_null()[:_ROWS_SEEN], "(?i)true|false").all():
        raise ValueError
    return texts.cast(pa.bool_())


def _integers(file: Table, column: int, values: pa.Array, rows: np.ndarray) -> pa.Array:
    if not are_integers(texts := without_missing(values, file.spec)):
        raise ValueError
    return texts.cast(pa.int64())


def _numbers(file: Table, column: int, values: pa.Array, rows: np.ndarray) -> pa.Array:
    if matches(values, _CODE).any():
        raise ValueError
    return pa.array(Numbers(file, column, remedy="").read_float64(values, rows, 1)[:, 0], from_pandas=True)


def _days(file: Table, column: int, values: pa.Array, rows: np.ndarray) -> pa.Array:
    days = read_dates(file, column, values, rows) / _DAY_S
    if (days % 1 > 0).any():
        raise ValueError
    return pa.array(days, from_pandas=True).cast(pa.int32()).cast(pa.date32())


def _timestamps(file: Table, column: int, values: pa.Array, rows: np.ndarray) -> pa.Array:
    microseconds = np.rint(read_dates(file, column, values, rows) * 1e6)
    return pa.array(microseconds, from_pandas=True).cast(pa.int64(), safe=False).cast(pa.timestamp("us"))
