"""Convert ids to the text by which they are matched. `2.0` matches the id 2, but `007` does not match 7."""

from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raygnn.sources.tables.parts.cells import as_cells, cell_type, is_text, joined, may_contain
from raygnn.sources.tables.parts.sql import query
from raygnn.spec.errors import InputError, excerpt

_SCIENTIFIC = r"-?\d([.,]\d+)?[eE]\+\d+"
WHOLE = rf"-?\d+(\.0+)?|{_SCIENTIFIC}"
FRACTION = r"-?\d+\.\d*[1-9]\d*"
ROUNDED = rf"~-?(\d{{8,}}|inf)|-?[1-9]\d{{15,}}\.0|{_SCIENTIFIC}"
"""Matches a result of `without_zeros` that is a whole number whose last digits may have been rounded away."""

_SHOWN_IN_FULL = 10**11  # A spreadsheet writes larger numbers with an exponent and few digits.


def id_text(cells: pa.Array | pa.ChunkedArray, *, as_written: bool) -> pa.Array:
    """Return cells as the text of the ids that they refer to."""
    texts = cell_text(cells)
    return texts if as_written or pa.types.is_integer(cells.type) else without_zeros(texts)


def cell_text(cells: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return cells as strings. A float that is too large to be exact begins with `~`."""
    cells, kind = joined(cells), cells.type
    if is_text(kind) or pa.types.is_integer(kind) or pa.types.is_null(kind):
        return cells.cast(pa.string())
    if not pa.types.is_floating(kind):
        return _computed(as_cells(cells, cell_type(kind)), "cell::VARCHAR")
    exact = 2 ** (53 if pa.types.is_float64(kind) else 24)
    return _computed(
        cells,
        f"CASE WHEN isnan(cell) THEN NULL WHEN abs(cell) >= {exact} THEN printf('~%.0f', cell) "
        "WHEN cell = trunc(cell) THEN cell::BIGINT::VARCHAR ELSE cell::VARCHAR END",
    )


def without_zeros(texts: pa.Array) -> pa.Array:
    """Write `2.0` and `1e+05` as integers, unless they may have been rounded."""
    if not may_contain(texts, b".+"):
        return texts
    return _rewritten(
        texts, pc.or_(pc.match_substring(texts, ".0"), pc.match_substring(texts, "+")), _zeros_sql("cell")
    )


def in_nfc(texts: pa.Array) -> pa.Array:
    """Return the texts in Unicode's composed form."""
    return _rewritten(texts, pc.invert(pc.string_is_ascii(texts)), "nfc_normalize(cell)")


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    """Return whether each whole text matches a regular expression. Null does not."""
    return np.asarray(pc.match_substring_regex(texts, f"^(?:{pattern})$").fill_null(False))


def differ(texts: pa.Array, others: pa.Array) -> np.ndarray:
    return np.zeros(len(texts), bool) if texts is others else np.asarray(pc.not_equal(texts, others).fill_null(False))


def are_integers(texts: pa.Array) -> bool:
    """Return whether every text is an integer that would be written back the same (`007` would not)."""
    try:
        texts[:1].cast(pa.int64())  # Arrow goes on after a failure, which is slow.
        return bool(texts.cast(pa.int64()).cast(texts.type).equals(texts))
    except pa.ArrowInvalid:
        return False


def _computed(cells: pa.Array, sql: str) -> pa.Array:
    return joined(query(pa.table({"cell": cells}), f"SELECT {sql} FROM part").column(0)).cast(pa.string())


def _rewritten(texts: pa.Array, where: pa.Array, sql: str) -> pa.Array:
    if not pc.any(where := where.fill_null(False)).as_py():
        return texts
    return pc.replace_with_mask(texts, where, _computed(texts.filter(where), sql))


def _zeros_sql(text: str) -> str:
    number = f"try_cast({text} AS DOUBLE)"
    digits = f"length(regexp_extract({text}, '[.](\\d+)', 1))"
    is_exact = f"abs({number}) < least({2**53}, greatest({_SHOWN_IN_FULL}, pow(10, {digits} + 1)))"
    return (
        f"CASE WHEN contains({text}, '+') AND regexp_full_match({text}, '{_SCIENTIFIC}') AND {is_exact} "
        f"AND {number} = trunc({number}) THEN {number}::BIGINT::VARCHAR "
        f"WHEN contains({text}, '.0') AND (ends_with({text}, '00') OR abs({number}) < {2**53}) "
        f"THEN regexp_replace({text}, '^(0|-?[1-9]\\d*)[.]0+$', '\\1') ELSE {text} END"
    )


def refuse_rounded(place: str, text: str) -> NoReturn:
    raise InputError(
        f"{place}: the id {excerpt(text.lstrip('~'))} was kept as a float or by a spreadsheet, which may have "
        "rounded it. Export the ids again as integers or text"
    )
