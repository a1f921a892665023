"""What a column's values mean as features."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from raygnn.graph.chunks import FeatureChunk
from raygnn.graph.schema import FeatureGroup
from raygnn.sources.tables.files import is_text
from raygnn.sources.tables.table import Table
from raygnn.spec.errors import InputError, counted
from raygnn.spec.tables import Feature

MOST_CATEGORIES = 10_000
_ROWS_PER_BATCH = 100_000
TRUTH = {"false": "0", "true": "1"}
_NUMBER_LIKE = re.compile(r"[-+$€£]?[.,]?\d[\d.,/:\s'TZeE+-]*[%€]?|true|false|[-+]?inf|nan|\[.*\]", re.IGNORECASE)


@dataclass(frozen=True)
class FeatureColumn:
    file: Table
    index: int
    group: FeatureGroup
    separator: str | None = None
    is_feature: bool = True

    def encode(self, values: pa.Array, rows: np.ndarray) -> FeatureChunk:
        """`rows` are the values' rows in the file. A missing number becomes NaN, which the builder refuses."""
        if self.group.categories is not None:
            row, texts = items_of(values, self.separator)
            found = pc.index_in(texts, pa.array(self.group.categories))
            places = row[np.asarray(found.is_valid())], found.drop_null().to_numpy()
            ones = csr_array((np.ones(len(places[0]), np.float32), places), shape=(len(values), self.group.width))
            return ones.minimum(1)
        if pa.types.is_nested(values.type):
            lengths = np.asarray(pc.list_value_length(values).fill_null(0))
            if (odd := np.flatnonzero(lengths != self.group.width)).size:
                problem = f"has {counted(lengths[odd[0]], 'value')}, where others have {self.group.width}"
                self._refuse(rows[odd[0]], f"{problem}. Give every row as many")
            values = values.flatten()
        elif is_text(values.type):
            values = self._parse(values, rows)
        with np.errstate(over="ignore"):
            numbers = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False).astype(np.float32)
        return numbers.reshape(len(rows), self.group.width)

    def _parse(self, values: pa.Array, rows: np.ndarray) -> pa.Array:
        try:
            return values.cast(pa.float64())
        except pa.ArrowInvalid:
            numbers = []
        for row, text in zip(rows, values.to_pylist(), strict=True):
            try:
                numbers.append(None if text is None else float(TRUTH.get(text.lower(), text)))
            except ValueError:
                self._refuse(
                    row,
                    (
                        f"is {text[:60]!r}, which is not a number. Write numbers like 1234.5"
                        + f", or give the feature as {{column: {self.group.name}, encoding: category}}"
                        * self.is_feature
                    ),
                )
        return pa.array(numbers, pa.float64())

    def _refuse(self, row: int, problem: str) -> NoReturn:
        raise InputError(f"{self.file.place(int(row))}: {self.group.name} {problem}") from None


def feature_columns(file: Table, items: Sequence[tuple[int, Feature]], notes: list[str]) -> list[FeatureColumn]:
    """Tell numbers, lists of numbers and categories apart, from the first rows where that is enough."""
    head, columns = file.load(f"FROM {file.rows([index for index, _ in items])} LIMIT 256"), []
    for index, item in items:
        inner = getattr(file.types[index], "value_type", pa.null()) if pa.types.is_nested(file.types[index]) else None
        if item.separator or (inner is not None and (is_text(inner) or item.encoding == "category")):
            group = _several_categories(file, index, item.separator, notes)
        else:
            group = _group(file, index, item.encoding, head[f"c{index}"], notes)
        columns.append(FeatureColumn(file, index, group, item.separator))
    return columns


def as_floats(file: Table, index: int, values: pa.Array, rows: np.ndarray) -> np.ndarray:
    """Read a column that is no feature, and must hold numbers or lists of them."""
    name, kind = file.names[index], values.type
    if not (is_text(kind) or _is_number(getattr(kind, "value_type", kind))):
        raise InputError(f"{file.origin}: column {name!r} is {kind}. It must hold numbers")
    width = int(pc.max(pc.list_value_length(values)).as_py() or 1) if pa.types.is_nested(kind) else 1
    return np.asarray(FeatureColumn(file, index, FeatureGroup(name, width), is_feature=False).encode(values, rows))


def items_of(values: pa.Array, separator: str | None) -> tuple[np.ndarray, pa.Array]:
    """Return the row and the text of each value, or of each item of the lists that the values are."""
    if not pa.types.is_nested(values.type):
        values = values.cast(pa.string())
        if separator is None:
            return np.arange(len(values)), values
        values = pc.split_pattern(values, separator)
    lengths = np.asarray(pc.list_value_length(values).fill_null(0))
    return np.repeat(np.arange(len(values)), lengths), pc.utf8_trim_whitespace(values.flatten().cast(pa.string()))


def _several_categories(file: Table, index: int, separator: str | None, notes: list[str]) -> FeatureGroup:
    name, found = file.names[index], set[str]()
    for batch in file.stream(f"FROM {file.rows([index])}", _ROWS_PER_BATCH):
        found |= set(items_of(batch[f"c{index}"], separator)[1].unique().to_pylist()) - {None, ""}
        if len(found) > MOST_CATEGORIES:
            break
    if not 0 < len(found) <= MOST_CATEGORIES:
        problem = f"over {MOST_CATEGORIES:,} different items" if found else "no items"
        raise InputError(f"{file.origin}: column {name!r} has {problem}. Leave it out of the features")
    notes.append(f"The column {name!r} became {counted(len(found), 'feature')}, one for each of its items.")
    return FeatureGroup(name, len(found), sorted(found))


def _group(file: Table, index: int, encoding: str, head: pa.ChunkedArray, notes: list[str]) -> FeatureGroup:
    """Parquet's types are trusted. In a text file, one value that looks like a number makes a column of numbers."""
    name, kind = file.names[index], head.type
    guessing = encoding == "auto" and file.is_text
    if encoding == "auto" and (_is_number(kind) or (guessing and any(map(_looks_numeric, head.to_pylist())))):
        return FeatureGroup(name, 1)
    if _is_number(getattr(kind, "value_type", pa.null())):
        return FeatureGroup(name, int(pc.max(pc.list_value_length(head)).as_py() or 1))
    if not is_text(kind) and not _is_number(kind):
        raise InputError(
            f"{file.origin}: column {name!r} is {kind}. A feature is a number, a list of numbers or a category"
        )
    if encoding == "number":
        return FeatureGroup(name, 1)
    query = f"SELECT c{index}, count(*) FROM {file.rows([index])} GROUP BY 1 LIMIT {MOST_CATEGORIES + 2}"
    found = file.load(query)
    counts = dict(zip(found.column(0).cast(pa.string()).to_pylist(), found.column(1).to_pylist(), strict=True))
    empty = counts.pop(None, 0)
    if not counts or (guessing and any(map(_looks_numeric, counts))):
        return FeatureGroup(name, 1)
    nearly_unique = encoding == "auto" and len(counts) > max(100, 0.9 * sum(counts.values()))
    if len(counts) > MOST_CATEGORIES or nearly_unique:
        raise InputError(
            f"{file.origin}: column {name!r} has too many different values for a category (nearly one for each row, "
            f"or over {MOST_CATEGORIES:,}). Leave it out of the features, or give it encoding: number"
        )
    if len({unicodedata.normalize("NFC", text).casefold() for text in counts}) < len(counts):
        notes.append(f"Some values of {name!r} differ only in letter case or Unicode form. They stay apart.")
    blank = f", and all zeros in the {counted(empty, 'row')} where it is empty" if empty else ""
    notes.append(f"The column {name!r} became {counted(len(counts), 'one-hot feature')}{blank}.")
    return FeatureGroup(name, len(counts), sorted(counts))


def _looks_numeric(text: str | None) -> bool:
    return text is not None and _NUMBER_LIKE.fullmatch(text) is not None


def _is_number(kind: pa.DataType) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    return any(check(kind) for check in checks)
