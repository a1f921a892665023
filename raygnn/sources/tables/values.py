"""What a column's cells are as numbers, as moments, or as lists of items."""

import re
from functools import cached_property
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raygnn.sources.tables.files import is_text
from raygnn.sources.tables.table import Table
from raygnn.spec.errors import InputError, counted, excerpt
from raygnn.spec.fields import seconds
from raygnn.spec.tables import MOST_WIDTH

TRUTH = {"false": "0", "true": "1"}
MISSING = ("na", "n/a", "nan", "null", "none", "\\n", "#n/a", "<na>", "nat")
_COMMA_NUMBER, _THOUSANDS = r"[-+]?\d*,\d+([eE][-+]?\d+)?", r"[-+]?[1-9]\d{0,2},\d{3}"


class Numbers:
    """A column of numbers, or of lists of them. Text may have lists in brackets, or joined by `separator`."""

    def __init__(self, file: Table, index: int, separator: str | None = None, remedy: str = "") -> None:
        self._file, self._index, self._separator, self._remedy = file, index, separator, remedy
        self._name, kind = excerpt(file.names[index]), file.types[index]
        if not (is_text(kind) or pa.types.is_null(kind) or is_number(getattr(kind, "value_type", kind))):
            raise InputError(f"{file.origin}: column {self._name!r} is {kind}. It must hold numbers")

    def width(self, values: pa.Array | pa.ChunkedArray) -> int:
        values = self._as_lists(values)
        width = int(pc.max(pc.list_value_length(values)).as_py() or 1) if pa.types.is_nested(values.type) else 1
        if width > MOST_WIDTH:
            raise InputError(
                f"{self._file.origin}: column {self._name!r} has a list of {width:,} values, and the limit is "
                f"{MOST_WIDTH:,}. Shorten it, or leave the column out"
            )
        return width

    def read(self, values: pa.Array, rows: np.ndarray, width: int | None = None) -> np.ndarray:
        """Return the numbers in float32. `rows` are the values' rows in the table. What is missing becomes NaN."""
        return self.read_float64(values, rows, width).astype(np.float32)

    def read_float64(self, values: pa.Array, rows: np.ndarray, width: int | None = None) -> np.ndarray:
        """A number that is too large for float32 becomes infinite here too."""
        width, values = width or self.width(values), self._as_lists(values)
        is_there = np.asarray(values.is_valid())
        if pa.types.is_nested(values.type):
            lengths = np.asarray(pc.list_value_length(values).fill_null(width))
            for at in np.flatnonzero(lengths != width)[:1]:
                self._refuse(
                    rows[at], f"has {counted(lengths[at], 'value')}, where others have {width}. Give every row as many"
                )
            values, rows = values.flatten(), np.repeat(rows[is_there], width)
        else:
            is_there = np.ones(len(values), bool)
        values = self._parse(values, rows) if is_text(values.type) else values.cast(pa.float64(), safe=False)
        numbers = np.full((len(is_there), width), np.nan)
        numbers[is_there] = values.to_numpy(zero_copy_only=False).reshape(
            np.count_nonzero(is_there), -1 if len(values) else 1
        )
        with np.errstate(over="ignore"):
            numbers[np.isinf(numbers.astype(np.float32))] *= np.inf
        return numbers

    @cached_property
    def has_decimal_commas(self) -> bool:
        """A comma is taken for a decimal point unless it could separate thousands, and semicolons settle that."""
        file, cell = self._file, f"c{self._index}"
        if file.spec.decimal != "auto" or self._separator or not file.may_have_commas(self._index):
            return file.spec.decimal == ","
        commas, thousands = (f"count_if(regexp_full_match({cell}, '{each}'))" for each in (_COMMA_NUMBER, _THOUSANDS))
        query = f"SELECT {commas}, {thousands}, count_if(contains({cell}, '.')) FROM {file.rows([self._index])}"
        ((count, doubtful, points),) = file.execute(query)
        is_clear = bool(count) and not points and (count > doubtful or file.delimiter == ";")
        if is_clear and (note := f"In {file.origin}, commas in numbers were read as decimal points.") not in file.notes:
            file.notes.append(note)
        return is_clear

    def _as_lists(self, values: pa.Array) -> pa.Array:
        if not is_text(values.type):
            return values
        if self._separator is not None:
            return pc.split_pattern(_without_missing(values), self._separator)
        first = values.drop_null()[:1].to_pylist()
        if first and first[0].lower() in MISSING:
            first = _without_missing(values).drop_null()[:1].to_pylist()
        if first and first[0].startswith(("[", "{")):
            return pc.split_pattern_regex(pc.utf8_trim(_without_missing(values), "[]{} \n"), r"\s*[,;]\s*|\s+")
        return values

    def _parse(self, values: pa.Array, rows: np.ndarray) -> pa.Array:
        given = values
        if self.has_decimal_commas:
            values = pc.replace_substring(_ungrouped(values, "."), ",", ".")
        elif self._file.spec.decimal == ".":
            values = _ungrouped(values, ",")
        try:
            return values.cast(pa.float64())
        except pa.ArrowInvalid:
            words = pc.utf8_lower(pc.utf8_trim_whitespace(values))
        encoded, numbers = words.dictionary_encode(), []
        for code, text in enumerate(encoded.dictionary.to_pylist()):
            try:
                numbers.append(np.nan if text in ("", *MISSING) else float(TRUTH.get(text, text.replace("_", "!"))))
            except ValueError:
                at = pc.index(encoded.indices, code).as_py()
                remedy = (
                    'Say what its comma is, with decimal: "," or decimal: "."'
                    if "," in text
                    else "Write numbers like 1234.5"
                )
                self._refuse(rows[at], f"is {given[at].as_py()[:60]!r}, which is not a number. {remedy}{self._remedy}")
        return pa.array(numbers, pa.float64()).take(encoded.indices)

    def _refuse(self, row: int, problem: str) -> NoReturn:
        raise InputError(f"{self._file.place(int(row))}: {self._name} {problem}") from None


def _without_missing(texts: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_in(pc.utf8_lower(texts), pa.array(MISSING)), None, texts)


def _ungrouped(texts: pa.Array, mark: str) -> pa.Array:
    """Remove the marks between thousands. The one in `0.125` is not such a mark."""
    is_grouped = pc.match_substring_regex(texts, rf"^\s*[-+]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+([^\d{mark}][^{mark}]*)?$")
    return pc.if_else(is_grouped, pc.replace_substring(texts, mark, ""), texts)


def as_seconds(values: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Dates as Unix seconds. Anything else, and what is missing, becomes NaN."""
    try:
        moments = values.cast(pa.timestamp("us", getattr(values.type, "tz", None)), safe=False)
        return np.asarray(moments.cast(pa.int64()).cast(pa.float64(), safe=False)) / 1e6
    except pa.ArrowInvalid:  # as for text with time zones
        return np.array([_seconds_or_nan(text) for text in values.to_pylist()], np.float64)


def _seconds_or_nan(text: str | None) -> float:
    try:
        return seconds(text) if text and looks_like_a_date(text) else np.nan
    except ValueError:
        return np.nan


def looks_like_a_date(text: str) -> bool:
    return re.match(r"\d{4}-\d\d-\d\d", text) is not None


def items_of(values: pa.Array, separator: str | None) -> tuple[np.ndarray, pa.Array]:
    """Return the row and the text of each value, or of each item of the lists that the values are."""
    if not pa.types.is_nested(values.type):
        values = values.cast(pa.string())
        if separator is None:
            return np.arange(len(values)), values
        values = pc.split_pattern(values, separator)
    lengths = np.asarray(pc.list_value_length(values).fill_null(0))
    return np.repeat(np.arange(len(values)), lengths), pc.utf8_trim_whitespace(values.flatten().cast(pa.string()))


def is_number(kind: pa.DataType) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    return any(check(kind) for check in checks)


def is_date(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))
