"""Detect a text file's delimiter and header from its first lines."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from raygnn.sources.tables.files.delimited import BLANKS, OPEN_QUOTE, PADDING, Delimited, Row
from raygnn.sources.tables.files.text import Text
from raygnn.spec.errors import InputError, excerpt
from raygnn.spec.tables import Files

_DELIMITERS = ("\t", ";", ",", "|", BLANKS)
_ROWS_SEEN = 50
_NUMBER = re.compile(r"[-+]?[\d.]+([eE][-+]?\d+)?")
_NO_NUMBER = re.compile(r"|\\N|n/?a|nan|null|none|[-+]?inf|\W+", re.IGNORECASE)
_USUAL_NAME = re.compile(
    r"(source|src|from|head|target|dst|dest|to|tail|node|user|item|label|class|id)[ _]?(node)?[ _]?(id)?", re.IGNORECASE
)

_Heads = dict[Delimited, list[Row]]
"""The file's first rows, parsed once with each candidate delimiter."""


def find_layout(text: Text, head: str, spec: Files, named: Sequence[str]) -> Delimited:
    """Return the delimiter and header that best fit `head`, the file's first whole lines without comments.

    `named` are the columns that the job names. If every line is blank, the layout has no column names.
    """
    heads: _Heads = {}
    for layout in (Delimited(text, each) for each in (_DELIMITERS if spec.delimiter == "auto" else [spec.delimiter])):
        filled = (row for row in layout.rows(layout.as_csv(head.encode()), 1) if "".join(row.cells).strip(PADDING))
        if rows := list(islice(filled, _ROWS_SEEN)):
            heads[layout] = rows
    if not heads:
        return Delimited(text, ",")
    return _without_header(heads, spec) if spec.header is False else _with_header(heads, spec, named)


def _with_header(heads: _Heads, spec: Files, named: Sequence[str]) -> Delimited:
    """Choose the delimiter and header line that match the most `named` columns. Ties go to the earliest line.

    Columns that are named by position do not count, since a data row of numbers would match them.
    """
    wanted = {end.strip().lower() for name in named for end in name.split("..") if not end.strip().isdecimal()} - {""}

    def score(layout: Delimited, at: int) -> tuple[int, ...]:
        cells = heads[layout][at].cells
        matches = len(wanted.intersection(map(str.lower, map(str.strip, cells))))
        return matches, -at, layout.delimiter != BLANKS and len(cells) > 1, len(cells)

    layout, at = max(((layout, at) for layout in heads for at in range(len(heads[layout]))), key=lambda c: score(*c))
    if not (rows := heads[layout][at:])[0].is_whole:
        raise InputError(f"{layout.text.place(rows[0].line)}: {OPEN_QUOTE}")
    names = tuple(map(str.strip, rows[0].cells))
    is_sure = bool(score(layout, at)[0] or spec.header or not names[0]) or _is_header(rows, spec)
    return Delimited(layout.text, layout.delimiter, names, rows[0].last_line, at, is_sure, _is_even(rows))


def _without_header(heads: _Heads, spec: Files) -> Delimited:
    """Choose the first delimiter that gives all rows the same width, and name the columns 0, 1, 2 and so on.

    Raise `InputError` if the first line looks like a comment or a header.
    """
    even = [each for each, rows in heads.items() if len(rows[0].cells) > 1 and _is_even(rows)]
    layout = next(iter(even), None) or max(heads, key=lambda each: len(heads[each][0].cells))
    for blanks in (each for each in even if each.delimiter == BLANKS and layout.delimiter == "\t"):
        if all(_NUMBER.fullmatch(cell) for row in heads[blanks] for cell in row.cells[1:]):
            layout = blanks  # A tab after the id, and spaces between numbers.
    place, cells = layout.text.place(heads[layout][0].line), heads[layout][0].cells
    if spec.comment is None and (mark := cells[0][:1]) in ("#", "%"):
        raise InputError(
            f'{place}: it starts with {mark}. If such lines are comments, set comment: "{mark}", and otherwise '
            'comment: ""'
        )
    if _is_header(heads[layout], spec):
        raise InputError(
            f"{place}: {excerpt(', '.join(cells))!r} is a header, and the job says header: false. Set header: true, "
            "and give the columns by those names"
        )
    return replace(layout, names=tuple(map(str, range(len(cells)))))


def _is_even(rows: list[Row]) -> bool:
    return all(len(row.cells) == len(rows[0].cells) for row in rows if row.is_whole)


def _is_header(rows: list[Row], spec: Files) -> bool:
    """Return whether the first row is clearly a header: common column names, or words above numbers or codes."""
    names, below = rows[0].cells, [row.cells for row in rows[1:] if row.is_whole]
    if len(names) < 2 or not below or not _is_even(rows):
        return False
    if names == ("", *map(str, range(len(names) - 1))):  # as pandas writes an array
        return True
    values = {*getattr(spec, "unlabelled", ()), *(spec.na_values or ())}.union(*below)
    is_value = (_NUMBER.fullmatch(name) or _NO_NUMBER.fullmatch(name) or name in values for name in names if name)
    if not all(names[1:]) or any(is_value):
        return False
    above_numbers = above_codes = 0
    for name, *column in zip(names, *below, strict=True):
        if name and len(cells := [cell for cell in column if not _NO_NUMBER.fullmatch(cell)]) > 2:
            above_numbers += all(map(_NUMBER.fullmatch, cells))
            above_codes += not _has_digit(name) and all(map(_has_digit, cells))
    usual = sum(bool(_USUAL_NAME.fullmatch(name)) for name in names)
    return max(usual, above_numbers, above_codes) > 1 or (above_numbers == 1 and not any(map(_has_digit, names)))


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))
