"""Finds a text file's delimiter and header from its first lines."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from raygnn.sources.limits import check_columns
from raygnn.sources.tables.delimited import BLANKS, PADDING, Block, Delimited
from raygnn.sources.tables.text import Text
from raygnn.spec.errors import InputError, excerpt
from raygnn.spec.tables import Files

_DELIMITERS = ("\t", ";", ",", "|", BLANKS)
_LINES_SEEN = 50
_NUMBER = re.compile(r"[-+]?[\d.]+([eE][-+]?\d+)?")
_NO_NUMBER = re.compile(r"n/?a|nan|null|none|[-+]?inf|\W+", re.IGNORECASE)
_USUAL_NAME = re.compile(
    r"(source|src|from|head|target|dst|dest|to|tail|node|user|item|label|class|id)[ _]?(node)?[ _]?(id)?", re.IGNORECASE
)

_Rows = list[tuple[str | None, ...]]


class Head:
    """The first lines of a file."""

    def __init__(self, text: Text, lines: list[str], spec: Files) -> None:
        self._text, self._lines, self._spec, comment = text, lines, spec, spec.comment or ""
        is_comment = (bool(comment) and line.lstrip(" \t").startswith(comment) for line in lines)
        filled = (at for at, skip in enumerate(is_comment) if not skip and lines[at].strip(PADDING))
        self.starts = list(islice(filled, _LINES_SEEN))
        """The lines that are neither blank nor comments, counted from 0."""
        delimiters = _DELIMITERS if spec.delimiter == "auto" else [spec.delimiter]
        self._tried = [Delimited(text, comment, each) for each in delimiters]

    def layout(self, named: Sequence[str]) -> Delimited:
        layout = self._without_header() if self._spec.header is False else self._with_header(named)
        check_columns(len(layout.names), self._text.origin)
        if not layout.names:
            raise InputError(f"{self._text.place(self.starts[0] + 1)}: a quote is not closed. Mend the line")
        return layout

    def _with_header(self, named: Sequence[str]) -> Delimited:
        """The header is the line that has most of the `named` columns. A row of numbers would have positions."""
        ends = {end.strip().lower() for name in named for end in name.split("..")}
        wanted, best = {end for end in ends if end and not end.isdecimal()}, None
        most = (-1, 0, False, 0)
        for titles, start in enumerate(self.starts):
            if sum(map(self._lines[start].lower().__contains__, wanted)) <= most[0]:
                continue
            for layout in self._at(start):
                matches, width = len(wanted & {name.lower() for name in layout.names}), len(layout.names)
                if (worth := (matches, -titles, layout.delimiter != BLANKS and width > 1, width)) > most:
                    most, best = worth, replace(layout, titles=titles)
        assert best is not None
        check_columns(len(best.names), self._text.origin)
        is_sure = bool(most[0] or self._spec.header or best.names[:1] == ("",)) or self._is_header(best)
        return replace(best, is_header_sure=is_sure, is_even=is_sure or self._rows(best) is not None)

    def _without_header(self) -> Delimited:
        """The delimiter is the first with which all rows are as wide."""
        tried = self._at(self.starts[0])
        check_columns(max(len(each.names) for each in tried), self._text.origin)
        even = {each: rows for each in tried if len(each.names) > 1 and (rows := self._rows(each)) is not None}
        layout = next(iter(even), None) or max(tried, key=lambda each: len(each.names))
        for blanks in (each for each in even if each.delimiter == BLANKS and layout.delimiter == "\t"):
            if all(_NUMBER.fullmatch(cell or "") for row in (blanks.names, *even[blanks]) for cell in row[1:]):
                layout = blanks  # A tab after the id, and spaces between numbers.
        place, mark = self._text.place(self.starts[0] + 1), "".join(layout.names[:1])[:1]
        if self._spec.comment is None and mark in ("#", "%"):
            raise InputError(
                f'{place}: it starts with {mark}. If such lines are comments, set comment: "{mark}", and otherwise '
                'comment: ""'
            )
        if self._is_header(layout):
            raise InputError(
                f"{place}: {excerpt(', '.join(layout.names))!r} is a header, and the job says header: false. Set "
                "header: true, and give the columns by those names"
            )
        return replace(layout, names=tuple(map(str, range(len(layout.names)))), skipped=0)

    def _at(self, start: int) -> list[Delimited]:
        """The row that starts on a line as the header, with each delimiter. A name may take several lines."""
        line = self._lines[start]
        text = "".join(self._lines[start : start + (_LINES_SEEN if line.count('"') % 2 else 1)]).encode()
        tried = [each for each in self._tried if each.delimiter in line or each.delimiter == BLANKS]
        layouts = []
        for layout in dict.fromkeys([self._tried[0], *tried]):
            names = layout.first_row(text)
            height = 1 + sum(name.count("\n") for name in names)
            layouts.append(replace(layout, names=tuple(name.strip() for name in names), skipped=start + height))
        return layouts

    def _rows(self, layout: Delimited) -> _Rows | None:
        """Return the rows below the header, unless they cannot be read with that layout."""
        text = "".join(self._lines[layout.skipped : self.starts[-1] + 1]).encode()
        try:
            return list(zip(*Block(layout, text, 1).rows.to_pydict().values(), strict=True))
        except InputError:
            return None

    def _is_header(self, layout: Delimited) -> bool:
        """Whether the first row is evidently of names: usual ones, or words above numbers or codes."""
        names, placeholders = layout.names, {*getattr(self._spec, "unlabelled", ()), *(self._spec.na_values or ())}
        if len(names) < 2 or not (rows := self._rows(layout)):
            return False
        if names == ("", *map(str, range(len(names) - 1))):  # as pandas writes an array
            return True
        is_value = (_NUMBER.fullmatch(name) or _NO_NUMBER.fullmatch(name) or name in placeholders for name in names)
        if any(is_value) or not all(names[1:]) or {*names} & set().union(*rows):
            return False
        if sum(bool(_USUAL_NAME.fullmatch(name)) for name in names) >= 2:
            return True
        above_numbers = above_codes = 0
        for name, column in zip(names, zip(*rows, strict=True), strict=True):
            if name and len(cells := [cell for cell in column if cell and not _NO_NUMBER.fullmatch(cell)]) > 2:
                above_numbers += all(map(_NUMBER.fullmatch, cells))
                above_codes += not _has_digit(name) and all(map(_has_digit, cells))
        return above_numbers > 1 or above_codes > 1 or (above_numbers == 1 and not any(map(_has_digit, names)))


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))
