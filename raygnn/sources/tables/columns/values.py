"""Parse a column's cells as numbers or lists, allowing for decimal commas, thousands separators and currency signs."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raygnn.sources.tables.files.table import Table
from raygnn.sources.tables.parts.cells import is_text
from raygnn.sources.tables.parts.header import Header, once_per_table
from raygnn.spec.errors import InputError, counted, excerpt
from raygnn.spec.tables import MOST_WIDTH, Files

TRUTH = {"false": "0", "true": "1"}
MISSING = ("na", "n/a", "nan", "-nan", "null", "(null)", "none", "\\n", "#n/a", "#na", "#null!", "<na>", "nat", "n.a.")
MOST_CODES = 20
"""The most distinct values that a column can have and still be taken for category codes, such as 1, 2 and 3+."""

_GAP, _UNIT = "[ '\u2019\u00a0\u202f]", "[$€£¥%]"
_EXPONENT, _ENDS = r"([eE][-+]?\d+)?", f"([-+\u2212()$€£¥%]|{_GAP})*"
_PLAIN = rf"[-+]?((\d+\.?\d*|\.\d+){_EXPONENT}|inf|infinity)"
NUMBER = rf"{_ENDS}([.,]?\d+|[1-9]\d{{0,2}}(([.,]|{_GAP})\d{{2,3}})*([.,]|{_GAP})\d{{3}})([.,]\d*)?{_EXPONENT}{_ENDS}"
NUMBER += r"|true|false|[-+]?inf(inity)?"
"""Matches a number in any locale's notation, in lower-case text."""


class Numbers:
    """The parser for a column of numbers or lists of numbers. In text, a list is in brackets or joined by `separator`.

    Pass a `remedy`, which may be "", for a column whose cells may be missing. It is added to the error message when the
    cells look more like category codes than like numbers with a mistake among them.
    """

    def __init__(self, file: Header, index: int, separator: str | None = None, remedy: str | None = None) -> None:
        self._file, self._index, self._separator, self._remedy = file, index, separator, remedy
        self._name, kind = excerpt(file.names[index]), file.types[index]
        if not (is_text(kind) or pa.types.is_null(kind) or is_number(getattr(kind, "value_type", kind))):
            raise InputError(f"{file.origin}: column {self._name!r} is {kind}. It must hold numbers")

    def width(self, values: pa.Array | pa.ChunkedArray) -> int:
        """Return the length of the longest list in `values`, or 1 if they are not lists."""
        values = self._as_lists(values)
        width = int(pc.max(pc.list_value_length(values)).as_py() or 1) if pa.types.is_nested(values.type) else 1
        if width > MOST_WIDTH:
            raise InputError(
                f"{self._file.origin}: column {self._name!r} has a list of {width:,} values, and the limit is "
                f"{MOST_WIDTH:,}. Shorten it, or leave the column out"
            )
        return width

    def read(self, values: pa.Array, rows: np.ndarray, width: int | None = None) -> np.ndarray:
        """Return a float32 matrix, with NaN for missing values. `rows` are the table's row numbers, for errors."""
        return self.read_float64(values, rows, width).astype(np.float32)

    def read_float64(self, values: pa.Array, rows: np.ndarray, width: int | None = None) -> np.ndarray:
        """Do as `read`, but in float64. A number that is too large for float32 still becomes infinite."""
        width, values = width or self.width(values), self._as_lists(values)
        is_there = np.asarray(values.is_valid())
        if is_list := pa.types.is_nested(values.type):
            lengths = np.asarray(pc.list_value_length(values).fill_null(width))
            for at in np.flatnonzero(lengths != width)[:1]:
                self._refuse(
                    rows[at], f"has {counted(lengths[at], 'value')}, where others have {width}. Give every row as many"
                )
            values, rows = values.flatten(), np.repeat(rows[is_there], width)
        else:
            is_there = np.ones(len(values), bool)
        values = self._parse(values, rows, is_list) if is_text(values.type) else values.cast(pa.float64(), safe=False)
        numbers = np.full((len(is_there), width), np.nan)
        numbers[is_there] = values.to_numpy(zero_copy_only=False).reshape(
            np.count_nonzero(is_there), -1 if len(values) else 1
        )
        for word in self._file.spec.na_values or ():
            numbers[numbers == (float(word) if re.fullmatch(_PLAIN, word) else np.nan)] = np.nan
        with np.errstate(over="ignore"):
            numbers[np.isinf(numbers.astype(np.float32))] *= np.inf
        return numbers

    def _as_lists(self, values: pa.Array) -> pa.Array:
        if not is_text(values.type):
            return values
        spec = self._file.spec
        if self._separator is not None:
            return pc.split_pattern(without_missing(values, spec), self._separator)
        first = without_missing(values.drop_null()[:1], spec).to_pylist()
        if first == [None]:
            first = without_missing(values, spec).drop_null()[:1].to_pylist()
        if first and first[0].startswith(("[", "{")):
            return pc.split_pattern_regex(pc.utf8_trim(without_missing(values, spec), "[]{} \n"), r"\s*[,;]\s*|\s+")
        return values

    def _parse(self, given: pa.Array, rows: np.ndarray, is_list: bool) -> pa.Array:
        file = self._file
        if (numbers := self._as_plain(given)) is not None:
            return numbers
        texts = pc.utf8_lower(without_missing(pc.utf8_trim_whitespace(given), file.spec))
        for word, digit in TRUTH.items():
            texts = pc.if_else(pc.equal(texts, word), digit, texts)
        if (numbers := self._as_plain(texts)) is not None:
            return numbers
        decimal, unit = (file.spec.decimal, "") if is_list else _notation(file, self._index)
        if unit:
            texts = pc.replace_substring_regex(texts, f"{_GAP}?[{unit}]{_GAP}?", "", max_replacements=1)
        texts = pc.replace_substring_regex(texts, "^(?:\u2212(.*)|[(](.*)[)]|(.*)-)$", r"-\1\2\3")  # (5) and 5- are -5
        texts = _ungrouped(texts, _GAP)
        if decimal == ",":
            texts = pc.replace_substring(_ungrouped(texts, "[.]"), ",", ".")
        elif decimal == ".":
            texts = _ungrouped(texts, "[,]")
        is_bad = ~np.asarray(pc.match_substring_regex(texts, f"^({_PLAIN})$").fill_null(True))
        for at in np.flatnonzero(is_bad)[:1].tolist():
            text = given[at].as_py()
            if self._remedy is not None and (text.startswith("#") or not re.search(r"\d", text)):
                remedy = f"If it means that there is none, give this table na_values: [{text[:60]!r}]. Or else mend it"
            elif re.fullmatch(NUMBER, text, re.ASCII) and re.search("[.,]", text):
                remedy = "Write the whole column with one decimal mark and in one unit, like 1234.5"
            else:
                remedy = "Write numbers like 1234.5"
            if is_bad.sum() > 1 and len(given.unique()) <= min(MOST_CODES, len(given) / 2):
                remedy += self._remedy or ""
            self._refuse(rows[at], f"is {text[:60]!r}, which is not a number. {remedy}")
        return pc.divide(texts.cast(pa.float64()), 100.0 if unit == "%" else 1.0)

    def _as_plain(self, texts: pa.Array) -> pa.Array | None:
        """Parse Python-style numbers, the fast path. Return None if that fails, or if a dot may separate thousands."""
        if self._file.spec.decimal != ",":
            with suppress(pa.ArrowInvalid):
                numbers = texts.cast(pa.float64())
                if self._file.spec.decimal == ".":
                    return numbers
                dotted = texts.filter(pc.match_substring(texts, "."))[:64]
                if not pc.all(pc.match_substring_regex(dotted, f"^{_thousands('.')}$")).as_py():
                    return numbers
        return None

    def _refuse(self, row: int, problem: str) -> NoReturn:
        raise InputError(f"{self._file.place(int(row))}: {self._name} {problem}") from None


@once_per_table
def _notation(file: Table, column: int) -> tuple[str, str]:
    """Return a column's decimal mark (`auto` if it has both), and its currency or percent sign if it has just one.

    If the column has only ambiguous numbers such as 1.500, the table's other columns decide.
    """
    cell = f"c{column}::VARCHAR"
    tests = [
        *(f"{_has_decimal(cell, mark)} OR {_matches(cell, _thousands(other, '{2,}'))}" for mark, other in (".,", ",.")),
        *(_matches(cell, _thousands(mark)) for mark in ".,"),
        _matches(cell, r"-?\d+"),
        _matches(cell, r".*\.\d\d0"),
    ]
    examples = ", ".join(f"min({cell}) FILTER ({test})" for test in tests)
    units = f"list(DISTINCT regexp_extract({cell}, '{_UNIT}')) FILTER (regexp_matches({cell}, '[1-9]'))"
    *examples_by_part, units_by_part = zip(
        *file.rows.query([column], f"SELECT {examples}, {units} FROM part"), strict=True
    )
    point, comma, dots, commas, bare, padded = (min(filter(None, each), default=None) for each in examples_by_part)
    found = {sign for each in units_by_part for sign in each or ()}
    signs = found if "%" in found else found - {""}
    unit, decimal = signs.pop() if len(signs) == 1 else "", str(file.spec.decimal)
    if decimal != "auto":
        return decimal, unit
    if (dots or commas) and not (point or comma):
        point, comma = _decimal_marks(file)
        if not (point or comma or (dots and commas)):
            point, comma = dots and file.delimiter != ";" and not (bare and padded), commas and file.delimiter == ";"
        if bool(point) == bool(comma):
            raise InputError(
                f"{file.origin}: in the column {excerpt(file.names[column])!r}, the mark in {dots or commas} may be a "
                'decimal mark or stand between thousands. Give this table decimal: "," or decimal: "."'
            )
    if comma and not point:
        note = f"In {file.origin}, commas in numbers were read as decimal points."
        file.notes.extend([note] * (note not in file.notes))
    return "auto" if bool(point) == bool(comma) else "." if point else ",", unit


@once_per_table
def _decimal_marks(file: Table) -> tuple[bool, bool]:
    """Return whether any column in use plainly has a decimal point, and whether any has a decimal comma."""
    spec = file.spec
    lists = [item.column for item in getattr(spec, "features", ()) if item.separator or item.encoding == "category"]
    lists += getattr(spec, "label_columns", []) if getattr(spec, "label_separator", None) else []
    others = file.find_any(filter(None, lists))
    columns = [column for column in file.used if is_text(file.types[column]) and column not in others]
    return _has_marks(file, columns) if columns else (False, False)


def _has_marks(file: Table, columns: Sequence[int]) -> tuple[bool, bool]:
    cells = f"SELECT unnest([{', '.join(f'c{column}::VARCHAR' for column in columns)}]) AS cell"
    point, comma = (
        any(file.rows.query(columns, f"SELECT 1 FROM ({cells} FROM part) WHERE {_has_decimal('cell', mark)} LIMIT 1"))
        for mark in ".,"
    )
    return point, comma


def _has_decimal(cell: str, mark: str) -> str:
    """Return SQL that tests for a number in which `mark` must be a decimal mark, not a thousands separator."""
    other = "," if mark == "." else "."
    number = rf"{_ENDS}(\d*|\d{{1,3}}(([{other}]|{_GAP})\d{{2,3}})+)[{mark}]\d+{_EXPONENT}{_ENDS}"
    return f"(contains({cell}, '{mark}') AND {_matches(cell, number)} AND NOT {_matches(cell, _thousands(mark))})"


def _thousands(mark: str, times: str = "") -> str:
    return rf"{_ENDS}[1-9]\d{{0,2}}([{mark}]\d{{3}}){times}{_ENDS}"


def _matches(cell: str, pattern: str) -> str:
    quoted = pattern.replace("'", "''")
    return f"regexp_full_match({cell}, '{quoted}')"


def _ungrouped(texts: pa.Array, mark: str) -> pa.Array:
    """Remove `mark` where it is a thousands separator. The dot in `0.125` is not one."""
    grouped = rf"^[-+]?[1-9]\d{{0,2}}({mark}\d{{2,3}})*{mark}\d{{3}}([^\d{mark[1:-1]}][^{mark[1:-1]}]*)?$"
    return pc.if_else(pc.match_substring_regex(texts, grouped), pc.replace_substring_regex(texts, mark, ""), texts)


def missing_words(spec: Files) -> list[str]:
    """Return the lower-case texts that mark a missing number or date."""
    return ["", "?", *MISSING, *(word.lower() for word in spec.na_values or ())]


def without_missing(texts: pa.Array, spec: Files) -> pa.Array:
    return pc.if_else(pc.is_in(pc.utf8_lower(texts), pa.array(missing_words(spec))), None, texts)


def items_of(values: pa.Array, separator: str | None) -> tuple[np.ndarray, pa.Array]:
    """Flatten a column that may hold lists. Return each item's position in `values`, and its text."""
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
