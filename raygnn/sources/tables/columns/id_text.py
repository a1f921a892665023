"""SQL that converts ids to the text by which they are matched. `2.0` matches the id 2, but `007` does not match 7."""

from typing import NoReturn

import pyarrow as pa

from raygnn.sources.tables.files.table import Table
from raygnn.spec.errors import InputError, excerpt

_SCIENTIFIC = r"-?\d([.,]\d+)?[eE]\+\d+"
WHOLE = rf"-?\d+(\.0+)?|{_SCIENTIFIC}"
FRACTION = r"-?\d+\.\d*[1-9]\d*"
ROUNDED = rf"~-?(\d{{8,}}|inf)|-?[1-9]\d{{15,}}\.0|{_SCIENTIFIC}"
"""Matches a result of `without_zeros` that is a whole number whose last digits may have been rounded away."""

_SHOWN_IN_FULL = 10**11  # A spreadsheet writes larger numbers with an exponent and few digits.


def id_text(file: Table, column: int) -> str:
    """Return SQL for a column's cells as ids."""
    text = cell_text(file, column)
    is_plain = file.spec.match_case or pa.types.is_integer(file.types[column])
    return text if is_plain else without_zeros(text)


def cell_text(file: Table, column: int) -> str:
    """Return SQL for a column's cells as text. A float that is too large to be exact begins with `~`."""
    cell, kind = f"c{column}", file.types[column]
    if not pa.types.is_floating(kind):
        return f"{cell}::VARCHAR"
    exact = 2 ** (53 if pa.types.is_float64(kind) else 24)
    return (
        f"CASE WHEN isnan({cell}) THEN NULL WHEN abs({cell}) >= {exact} THEN printf('~%.0f', {cell}) "
        f"WHEN {cell} = trunc({cell}) THEN {cell}::BIGINT::VARCHAR ELSE {cell}::VARCHAR END"
    )


def without_zeros(text: str) -> str:
    """Return SQL that writes `2.0` and `1e+05` as integers, unless they may have been rounded."""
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
