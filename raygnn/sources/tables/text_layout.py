"""How a text file is written, found from its first lines: its encoding, its delimiter, and where its rows begin."""

import codecs
import csv
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO

from raygnn.sources.limits import LONGEST_ROW, MOST_COLUMNS, check_columns, row_too_long
from raygnn.spec.errors import InputError
from raygnn.spec.tables import Files
from raygnn.spec.units import MB

BLANKS, GZIP = "blanks", b"\x1f\x8b"
HEAD_BYTES = 2**20
PADDING = ",;|\t \r\n"
_DELIMITERS = ("\t", ";", ",", "|", BLANKS)
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_RECORDS_SEEN = 50
_NUMBER = re.compile(r"[-+]?[\d.]+([eE][-+]?\d+)?")


@dataclass(frozen=True)
class TextLayout:
    is_gzip: bool
    charset: str
    comment: str
    delimiter: str = ","
    names: tuple[str, ...] = ()
    skipped: int = 0
    """Lines, up to and including the header."""
    titles: int = 0
    """Of those, the ones above the header that hold something."""

    def open(self, path: Path, errors: str = "strict") -> IO[str]:
        """Every kind of line ending becomes one."""
        return io.TextIOWrapper(gzip.open(path) if self.is_gzip else path.open("rb"), self.charset, errors)

    def records(self, lines: Iterable[str]) -> Iterator[tuple[int, int, list[str]]]:
        """Yield those that are not blank or comments, each with its first line and its last."""
        lines = ("" if at < self.skipped or self.is_comment(line) else line for at, line in enumerate(lines))
        if self.delimiter == BLANKS:
            yield from ((at, at, fields) for at, line in enumerate(lines, 1) if (fields := line.split()))
            return
        reader, first = csv.reader(map(self.unescaped, lines), delimiter=self.delimiter, skipinitialspace=True), 1
        with suppress(csv.Error):
            for fields in reader:
                if "".join(fields).strip(PADDING):
                    yield first, reader.line_num, [field.strip() for field in fields]
                first = reader.line_num + 1

    def unescaped(self, text: str) -> str:
        """Spark writes a quote inside quotes with a backslash. It becomes two quotes, as in any other CSV."""
        if self.delimiter == BLANKS or '\\"' not in text:
            return text
        edge = re.escape(self.delimiter)
        value = rf'(?<![^\n{edge}])"(?:[^"\\\n]|\\[^"\n])*+\\"(?:[^"\\\n]|\\.)*+"(?![^\n{edge}])'
        return re.sub(value, lambda found: found[0][:-1].replace('\\"', '""') + '"', text)

    def is_comment(self, line: str) -> bool:
        return bool(self.comment) and line.lstrip(" \t").startswith(self.comment)


def find_layout(head: bytes, is_whole: bool, spec: Files, named: Sequence[str], origin: str) -> TextLayout:
    """The header is the line that has most of the `named` columns."""
    if is_gzip := head.startswith(GZIP):
        try:
            head = (stream := zlib.decompressobj(31)).decompress(head, HEAD_BYTES)
            if is_whole and not (stream.eof or stream.unconsumed_tail):
                raise zlib.error("it is cut off")
            is_whole &= stream.eof
        except zlib.error as error:
            raise InputError(f"{origin}: cannot be read as a table: {error}. Export it again") from None
    charset = spec.charset or next((name for mark, name in _MARKS.items() if head.startswith(mark)), "utf-8")
    layout = TextLayout(is_gzip, "utf-8-sig" if charset == "utf-8" else charset, spec.comment or "")
    text = head.decode(layout.charset, "replace")
    if head.startswith(b"PK\x03\x04") or "\0" in text[:4096]:
        kind = "a workbook or zip archive" if head.startswith(b"PK") else "not text"
        raise InputError(
            f"{origin} is {kind}. Save the table as CSV or Parquet, or say what it is: format: uint32 for pairs of "
            "binary ids, or charset: utf-16-le and the like"
        )
    lines = io.StringIO(text, newline=None).readlines()
    is_cut = len(head) >= HEAD_BYTES and not is_whole and not lines[-1].endswith("\n")
    if is_cut and not any(line.strip(PADDING) and not layout.is_comment(line) for line in lines[:-1]):
        raise InputError(
            f"{origin}, line {len(lines)}: the header or first row does not end within the limit of "
            f"{HEAD_BYTES // MB}MB. Shorten it, or use Parquet. A table may have {MOST_COLUMNS:,} columns"
        )
    lines = lines if is_whole else lines[:-1] or lines
    tried = [
        replace(layout, delimiter=each) for each in (_DELIMITERS if spec.delimiter == "auto" else [spec.delimiter])
    ]
    heads = {each: list(islice(each.records(lines), _RECORDS_SEEN)) for each in tried}
    if not (heads := {each: records for each, records in heads.items() if records}):
        if spec.header is False:
            return layout
        raise InputError(f"{origin} is empty. It needs a line of column names, then the rows")
    layout = _without_header(heads, spec, origin) if spec.header is False else _with_header(heads, named)
    check_columns(len(layout.names), origin)
    return layout


def bounded_lines(text: IO[str], origin: str) -> Iterator[str]:
    """Yield the lines, and refuse one that is too long without reading all of it."""
    for number, line in enumerate(iter(partial(text.readline, LONGEST_ROW + 1), ""), 1):
        if len(line) > LONGEST_ROW:
            raise row_too_long(f"{origin}, line {number}")
        yield line


_Heads = dict[TextLayout, list[tuple[int, int, list[str]]]]


def _with_header(heads: _Heads, named: Sequence[str]) -> TextLayout:
    """Positions are no names here, since a row of numbers would have them."""
    wanted = {end.strip().lower() for name in named for end in name.split("..") if not end.strip().isdecimal()} - {""}

    def worth(layout: TextLayout, at: int) -> tuple[int, ...]:
        fields = heads[layout][at][2]
        matches = len(wanted & {field.lower() for field in fields})
        return matches, -at, layout.delimiter != BLANKS and len(fields) > 1, len(fields)

    layout, at = max(((layout, at) for layout in heads for at in range(len(heads[layout]))), key=lambda c: worth(*c))
    return replace(layout, names=tuple(heads[layout][at][2]), skipped=heads[layout][at][1], titles=at)


def _without_header(heads: _Heads, spec: Files, origin: str) -> TextLayout:
    widths = {layout: {len(fields) for _, _, fields in records} for layout, records in heads.items()}
    even = [layout for layout in heads if len(widths[layout]) == 1 and widths[layout] != {1}]
    layout = next(iter(even), None) or max(heads, key=lambda each: len(heads[each][0][2]))
    for blanks in (each for each in even if each.delimiter == BLANKS and layout.delimiter == "\t"):
        if all(_NUMBER.fullmatch(field) for _, _, fields in heads[blanks] for field in fields[1:]):
            layout = blanks  # A tab after the id, and spaces between numbers.
    line, _, fields = heads[layout][0]
    if spec.comment is None and fields[0].startswith(("#", "%")):
        raise InputError(
            f"{origin}, line {line}: it starts with {fields[0][0]}. If such lines are comments, set comment: "
            f'"{fields[0][0]}", and otherwise comment: ""'
        )
    return replace(layout, names=tuple(map(str, range(len(fields)))))
