"""Parse CSV, TSV and other delimited text into columns of strings.

pyarrow parses the text a block at a time. It is fast, but it does not count lines or skip spaces, and it accepts a
stray quote. So Python's `csv` module parses any block that has padding, blank rows or a mistake, and finds line numbers
for error messages.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from raygnn.sources.limits import LONGEST_ROW
from raygnn.sources.tables.files.text import Text
from raygnn.spec.errors import InputError, counted
from raygnn.spec.units import MB
from raygnn.storage.inputs.files import InputFile

BLANKS, PADDING = "blanks", ",;|\t \r\n"
OPEN_QUOTE = (
    f"a value starts with a quote and does not end with it, within a row's limit of {LONGEST_ROW // MB}MB. "
    'Put "..." around it, and "" inside'
)
_NULLS = {"", "\\N"}  # The second is how Hive, MySQL, PostgreSQL and Snowflake write NULL.
csv.field_size_limit(2**31 - 1)  # `LONGEST_ROW` limits the rows instead.


class Row(NamedTuple):
    """A parsed row with its first and last line numbers, which differ if a quoted value spans lines."""

    line: int
    last_line: int
    cells: tuple[str, ...]
    is_whole: bool
    """False if a quote in the row is never closed, or has swallowed the following rows."""


@dataclass(frozen=True)
class Delimited:
    """The layout of one delimited text file (its delimiter and header), and the parser for it."""

    text: Text
    delimiter: str
    names: tuple[str, ...] = ()
    skipped: int = 0
    """The number of lines before the first data row, including the header."""
    titles: int = 0
    """The number of non-blank rows above the header, such as a report's title."""
    is_header_sure: bool = False
    """False if the line that was taken for the header may really be the first data row."""
    is_even: bool = True
    """Whether the first rows have as many cells as the header."""

    def blocks(self, file: InputFile) -> Iterator[tuple[list[pa.Array], Iterable[Row]]]:
        """Yield each block's columns, and its `Row`s, which give the line numbers.

        A row whose quoted value continues past the end of a block is parsed with the next block.
        """
        rest, rows = b"", list[Row]()
        for line, text in self.text.blocks(file, self.skipped):
            block, line = rest + self.as_csv(text), line - rest.count(b"\n")
            if rest and b'"' not in text:
                rest = block
            elif columns := self._plain_columns(block):
                rest = b""
                yield columns, self.rows(block, line)
            else:
                rows = list(self.rows(block, line))
                rest = block.split(b"\n", rows[-1].line - line)[-1] if rows and not rows[-1].is_whole else b""
                if kept := list(filter(self._is_row, rows[:-1] if rest else rows)):
                    yield [tidy(pa.array(cells)) for cells in zip(*(row.cells for row in kept), strict=True)], kept
            if len(rest) > LONGEST_ROW:
                break
        if rest:
            raise InputError(f"{self.text.place(rows[-1].line)}: {OPEN_QUOTE}")

    def place(self, file: InputFile, row: int) -> str:
        """Name the file and line of a row, for an error message. This parses the file again up to that row."""
        for columns, rows in self.blocks(file):
            if row < len(columns[0]):
                return self.text.place(next(islice(rows, row, None)).line)
            row -= len(columns[0])
        return self.text.origin

    def as_csv(self, block: bytes) -> bytes:
        """Rewrite a block into a form that both pyarrow and `csv` can parse.

        Neither can split at runs of blanks, so each run becomes one tab. Neither can treat a backslash as an escape
        only before a quote, as Spark writes it, so such a quote becomes a doubled quote.
        """
        if self.delimiter == BLANKS:
            text = np.frombuffer(b"\n" + block.replace(b" ", b"\t"), np.uint8)
            follows_gap = (text[:-1] == ord("\t")) | (text[:-1] == ord("\n"))
            return text[1:][~((text[1:] == ord("\t")) & follows_gap)].tobytes().replace(b"\t\n", b"\n")
        if b"\\" not in block or b'\\"' not in block:  # One byte is found much faster than two.
            return block
        edge = re.escape(self.delimiter.encode())
        escaped = rb'(?<![^\n%s]) *+"(?:[^"\\\n]|\\[^"\n])*+\\"(?:[^"\\\n]|\\.)*+"(?![^\n%s])' % (edge, edge)
        return re.sub(escaped, lambda value: value[0][:-1].replace(b'\\"', b'""') + b'"', block)

    def rows(self, block: bytes, line: int) -> Iterator[Row]:
        """Parse a block with `csv`, and yield the rows that are not blank. The block starts at line number `line`."""
        lines, start, first = io.BytesIO(block), 0, line
        for cells in (reader := self._reader(lines)):
            if not _NULLS.issuperset(trimmed := tuple([cell.strip(" \t") for cell in cells])):
                is_whole = "\n" not in "".join(cells) or self._is_whole(block[start : lines.tell()])
                yield Row(first, line + reader.line_num - 1, trimmed, is_whole)
            start, first = lines.tell(), line + reader.line_num

    def _reader(self, lines: Iterable[bytes], strict: bool = False) -> Any:
        return csv.reader(map(bytes.decode, lines), skipinitialspace=True, strict=strict, **self._dialect)

    @property
    def _dialect(self) -> dict[str, Any]:
        return {"delimiter": "\t", "quotechar": None} if self.delimiter == BLANKS else {"delimiter": self.delimiter}

    def _is_whole(self, rows: bytes) -> bool:
        """Return whether the quotes in `rows` are well formed, by parsing them strictly.

        Only values that span lines need this check, because there a stray quote would hide other rows.
        """
        is_tsv, reader = self.delimiter == "\t", self._reader(io.BytesIO(rows.replace(b" ", b"")), strict=True)
        try:
            return not any("\n" in cell and "\t" in cell for cells in reader if is_tsv for cell in cells)
        except csv.Error:
            return False

    def _is_row(self, row: Row) -> bool:
        """Return True for a data row and False for a line of padding. Raise `InputError` for anything else."""
        if not row.is_whole:
            problem = OPEN_QUOTE
        elif self.is_header_sure and row.cells == self.names and len(self.names) > 1:
            problem = "the header is there again. Remove the line, or give the files that were joined as a folder"
        elif len(row.cells) != len(self.names) and (text := "".join(row.cells).strip(PADDING)):
            remedy = f'Set comment: "{text[0]}" if it is one' if text[0] in "#%" else "Mend or remove the line"
            first = "the header" if self.skipped else "the first row"
            problem = f"{counted(len(row.cells), 'value')}, where {first} has {len(self.names)}. {remedy}"
        else:
            return len(row.cells) == len(self.names)
        raise InputError(f"{self.text.place(row.line)}: {problem}")

    def _plain_columns(self, block: bytes) -> list[pa.Array]:
        """Parse a block with pyarrow, the fast path. Return [] unless `csv` would certainly give the same rows."""
        types, quote = dict.fromkeys(map(str, range(len(self.names))), pa.string()), self.delimiter != BLANKS and '"'
        try:
            columns = read_csv(
                pa.BufferReader(block),
                ReadOptions(column_names=types, block_size=len(block) + 1, use_threads=False),
                ParseOptions(delimiter=self._dialect["delimiter"], quote_char=quote, newlines_in_values=True),
                ConvertOptions(column_types=types, null_values=_NULLS, strings_can_be_null=True),
            ).columns
        except pa.ArrowInvalid:
            return []
        if b'"' in block and (
            any(_has(each, b'"') and pc.any(pc.starts_with(each, " ")).as_py() for each in columns)
            or (any(_has(each, b"\n") for each in columns) and not self._is_whole(block))
        ):
            return []
        blanks = [blank for blank in (b" ", b"\t") if blank in block]
        columns = [tidy(each) if any(_has(each, blank) for blank in blanks) else each for each in columns]
        has_names = (pc.index(each, name).as_py() >= 0 for each, name in zip(columns, self.names, strict=True) if name)
        may_repeat_header = self.is_header_sure and all(has_names)
        return [] if may_repeat_header or all(each.null_count for each in columns) else columns


def tidy(cells: pa.Array) -> pa.Array:
    """Trim spaces and tabs, and turn empty cells and null markers into nulls."""
    cells = pc.ascii_trim(cells, " \t")
    return pc.if_else(pc.is_in(cells, pa.array(_NULLS)), None, cells)


def _has(column: pa.ChunkedArray, text: bytes) -> bool:
    return any(text in data.to_pybytes() for chunk in column.chunks if (data := chunk.buffers()[2]))
