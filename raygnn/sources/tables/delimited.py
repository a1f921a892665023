"""CSV and the like as columns of text. pyarrow parses them, a block at a time."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from raygnn.sources.limits import LONGEST_ROW
from raygnn.sources.tables.text import Text, lines_of
from raygnn.spec.errors import InputError, counted
from raygnn.spec.units import MB

BLANKS, PADDING = "blanks", ",;|\t \r\n"
_OPEN_QUOTE = (
    f"a value starts with a quote and does not end with it, within a row's limit of {LONGEST_ROW // MB}MB. "
    'Put "..." around it, and "" inside'
)


@dataclass(frozen=True)
class Delimited:
    text: Text
    comment: str
    delimiter: str
    names: tuple[str, ...] = ()
    skipped: int = 0
    """Lines, up to and including the header."""
    titles: int = 0
    """Of those, the ones above the header that hold something."""
    is_header_sure: bool = False
    """Otherwise what was taken for the header may be the first row."""
    is_even: bool = True
    """Whether the first rows are as wide as the header. It is looked into only if the header is not sure."""

    @property
    def separator(self) -> str:
        return "\t" if self.delimiter == BLANKS else self.delimiter

    def tables(self, path: Path) -> Iterator[pa.Table]:
        return (block.rows for block in self._blocks(path))

    def place(self, path: Path, row: int) -> str:
        for block in self._blocks(path):
            if row < len(block.rows):
                break
            row -= len(block.rows)
        return block.place(row)

    def first_row(self, text: bytes) -> list[str]:
        try:
            names = self.read_csv(self.as_csv(text), [], lambda row: "skip").column_names
        except pa.ArrowInvalid:
            return []
        return list(names if self.delimiter == BLANKS else _trimmed(pa.chunked_array([names])).to_pylist())

    def as_csv(self, block: bytes) -> bytes:
        """Return the same lines, without what pyarrow has no option for."""
        if self.comment and self.comment.encode() in block:
            is_comment = pc.starts_with(pc.ascii_ltrim(lines := lines_of(block), " \t"), self.comment)
            kept = pa.ListArray.from_arrays([0, len(lines)], pc.if_else(is_comment, "", lines))
            block = pc.binary_join(kept, "\n")[0].as_buffer().to_pybytes()
        if self.delimiter == BLANKS:
            return _with_single_tabs(block)
        if b'"' not in block:
            return block
        edge = self.delimiter.encode()
        if b"\\" in block and b'\\"' in block and _escapes_with_backslashes(block, re.escape(edge)):
            if re.search(rb'\\""[^\n%s]' % re.escape(edge), block):
                raise InputError(f'{self.text.origin} has both \\" and "" for a quote in a value. Write all as ""')
            block = _replaced(block, b'\\"', b'""', unless=b"\\\\")
        return _replaced(block, edge + b' "', edge + b'"', unless=edge + b' ""') if b' "' in block else block

    def read_csv(self, text: bytes, names: list[str], on_other_width: Any) -> pa.Table:
        return pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(column_names=names, block_size=len(text) + 1, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator,
                quote_char=self.delimiter != BLANKS and '"',
                newlines_in_values=True,
                invalid_row_handler=on_other_width,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )

    def _blocks(self, path: Path) -> Iterator["Block"]:
        rest, line = b"", 0
        for line, text in self.text.blocks(path, self.skipped):
            yield (block := Block(self, rest + text, line - rest.count(b"\n")))
            if rest := block.unfinished:
                line += text.count(b"\n") - rest.count(b"\n")
            if len(rest) > LONGEST_ROW:
                break
        if rest:
            raise InputError(f"{self.text.place(line)}: {_OPEN_QUOTE}")


class Block:
    """Whole lines, parsed. `rows` has the columns `c0`, `c1`, ..., trimmed, with nulls for empty values.

    If the lines end within quotes, the text of the last row is left as `unfinished`.
    """

    def __init__(self, layout: Delimited, text: bytes, first_line: int) -> None:
        self._layout, self._text, self._first_line = layout, layout.as_csv(text), first_line
        names = [f"c{at}" for at in range(len(layout.names))]
        # This ends a row that is too wide, whether it is read within quotes or not, so pyarrow hands that row over.
        self._end = 'é"' + layout.separator * len(names)
        self._passed_over, self.unfinished = list[int](), b""
        self._misfit: tuple[Any, int] | None = None
        self._parsed = layout.read_csv(self._text + self._end.encode(), names, self._on_other_width)
        self._check_quotes()
        self._check_widths()
        columns = self._parsed.columns if layout.delimiter == BLANKS else list(map(_trimmed, self._parsed.columns))
        self._check_header_is_not_repeated(columns)
        if b"\\" in self._text:  # which is how Hive, MySQL, PostgreSQL and Snowflake write NULL
            columns = [pc.if_else(pc.equal(each, "\\N"), "", each) for each in columns]
        self.rows, self._is_filled = pa.table(columns := list(map(empty_as_null, columns)), names), None
        if columns[0].null_count:
            self._is_filled = reduce(pc.or_, map(pc.is_valid, columns))
            self.rows = self.rows.filter(self._is_filled)

    def place(self, row: int) -> str:
        return self._place(row if self._is_filled is None else np.flatnonzero(self._is_filled)[row])

    def _on_other_width(self, row: Any) -> str:
        if row.text.endswith(self._end):
            self.unfinished = row.text.removesuffix(self._end).encode()
        elif row.text.strip(PADDING):
            self._misfit = self._misfit or (row, row.number - 1 - len(self._passed_over))
        elif not self._misfit:
            self._passed_over.append(row.number - 1)
        return "skip"

    def _place(self, row: int) -> str:
        """Name the line of a row as it was parsed. pyarrow counts neither empty lines nor those within values."""
        before = np.delete(np.arange(row + 1 + len(self._passed_over)), self._passed_over)[row]
        for column in self._parsed.columns:
            before += pc.sum(pc.count_substring_regex(column[:row], "\n+"), min_count=0).as_py()
        lines = np.flatnonzero(pc.binary_length(lines_of(self._text)))
        return self._layout.text.place(self._first_line + lines[min(before, len(lines) - 1)])

    def _check_widths(self) -> None:
        if self._misfit is None:
            return
        (row, at), first = self._misfit, "the header" if self._layout.skipped else "the first row"
        remedy = f'Set comment: "{row.text[0]}" if it is one' if row.text[0] in "#%" else "Mend or remove the line"
        remedy += ", and check its quotes" * ('"' in row.text)
        widths = f"{counted(row.actual_columns, 'value')}, where {first} has {row.expected_columns}"
        raise InputError(f"{self._place(at)}: {widths}. {remedy}")

    def _check_quotes(self) -> None:
        """In a file that does not quote, a quote would swallow the rows up to the next, and that one would be lost."""
        for column in (each for each in self._parsed.columns if _has(each, b"\n")) if b'"' in self._text else ():
            rows, start = np.flatnonzero(pc.match_substring(column, "\n")).tolist(), 0
            quoted = pc.replace_substring(pc.ascii_rtrim(column.take(rows), " \t"), '"', '""').cast(pa.binary())
            for row, value in zip(rows, quoted.to_pylist(), strict=True):
                start = self._text.find(b'"' + value, start)
                if start < 0 or (self._layout.delimiter == "\t" and b"\t" in value):
                    raise InputError(f"{self._place(row)}: {_OPEN_QUOTE}")

    def _check_header_is_not_repeated(self, columns: list[pa.ChunkedArray]) -> None:
        names = self._layout.names
        if self._layout.is_header_sure and len(names) > 1 and pc.index(columns[-1], names[-1]).as_py() >= 0:
            if (row := pc.index(reduce(pc.and_, map(pc.equal, columns, names)), True).as_py()) < 0:
                return
            raise InputError(
                f"{self._place(row)}: the header is there again. Remove the line, or give the files that were joined "
                "as a folder"
            )


def _has(column: pa.ChunkedArray, text: bytes) -> bool:
    return any(text in data.to_pybytes() for chunk in column.chunks if (data := chunk.buffers()[2]))


def empty_as_null(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return column if pc.all(is_filled := pc.not_equal(column, "")).as_py() else pc.if_else(is_filled, column, None)


def _trimmed(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """pyarrow keeps the quotes of a value if spaces stand before them."""
    if not (_has(cells, b" ") or _has(cells, b"\t")):
        return cells
    if _has(cells, b'"') and pc.any(is_quoted := pc.match_substring_regex(cells, '^ +"([^"]|"")*" *$')).as_py():
        inner = pc.utf8_slice_codeunits(pc.ascii_trim(cells, " "), 1, -1)
        cells = pc.if_else(is_quoted, pc.replace_substring(inner, '""', '"'), cells)
    return pc.ascii_trim(cells, " \t")


def _escapes_with_backslashes(block: bytes, edge: bytes) -> bool:
    """Whether some quoted value makes sense only as Spark writes them, with a backslash before a quote."""
    return bool(re.search(rb'(?<![^\n%s])"(?:[^"\\\n]|\\[^"\n])*+\\"(?:[^"\\\n]|\\.)*+"[\n%s]' % (edge, edge), block))


def _replaced(block: bytes, old: bytes, new: bytes, unless: bytes) -> bytes:
    return unless.join(part.replace(old, new) for part in block.split(unless))


def _with_single_tabs(block: bytes) -> bytes:
    """A run of blanks becomes a tab between values, and nothing at the ends of a line."""
    text = np.frombuffer(b"\n" + block.replace(b" ", b"\t"), np.uint8)
    follows_gap = (text[:-1] == ord("\t")) | (text[:-1] == ord("\n"))
    return text[1:][~((text[1:] == ord("\t")) & follows_gap)].tobytes().replace(b"\t\n", b"\n")
