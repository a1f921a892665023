"""Turns an input file into a local Parquet file of the columns that are wanted, a block at a time.

All later queries read that, so text is parsed once and a bucket is read once. A staging can run on any node.
"""

import re
import shutil
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import IO, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from raygnn.sources.limits import LONGEST_ROW, row_too_long
from raygnn.sources.tables.text_layout import BLANKS, PADDING, TextLayout, bounded_lines
from raygnn.spec.errors import InputError
from raygnn.spec.units import MB
from raygnn.storage.input_files import InputFile

BLOCK_BYTES = 8 * MB
_THREADS = 2
_OPEN_QUOTE = (
    f"a value starts with a quote and does not end with it, within a row's limit of {LONGEST_ROW // MB}MB. "
    'Put "..." around it, and "" inside'
)


@dataclass(frozen=True)
class Staging:
    file: InputFile
    layout: TextLayout | str
    """Or `parquet`, or `uint32`."""
    columns: list[int]

    def run(self, target: Path) -> set[int]:
        """Return the columns in which some value has a comma."""
        with self.file.local() as path:
            if self.layout == "parquet":
                shutil.copyfile(path, target)
                return set()
            kind, commas = pa.int64() if self.layout == "uint32" else pa.string(), set()
            schema = pa.schema({f"c{column}": kind for column in self.columns})
            with pq.ParquetWriter(target, schema, use_dictionary=False, write_statistics=False) as writer:
                for table in _Text(self, path).tables() if isinstance(self.layout, TextLayout) else _pairs(path):
                    writer.write_table(table := table.select(schema.names))
                    if kind == pa.string():
                        commas |= {at for at, each in zip(self.columns, table.columns, strict=True) if _has(each, b",")}
            return commas


Stager = Callable[[Sequence[Staging], Sequence[Path]], list[set[int]]]
"""Runs stagings, each to its path on this node."""


def stage_here(stagings: Sequence[Staging], targets: Sequence[Path]) -> list[set[int]]:
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(Staging.run, stagings, targets))


def _has(column: pa.ChunkedArray, text: bytes) -> bool:
    return any(text in data.to_pybytes() for chunk in column.chunks if (data := chunk.buffers()[2]))


def _pairs(path: Path) -> Iterator[pa.Table]:
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            ends = np.frombuffer(block, "<u4").astype(np.int64)
            yield pa.table({"c0": ends[::2], "c1": ends[1::2]})


class _Text:
    def __init__(self, staging: Staging, path: Path) -> None:
        assert isinstance(staging.layout, TextLayout)
        self._layout, self._path, self._origin = staging.layout, path, str(staging.file)
        self._are_blanks = self._layout.delimiter == BLANKS
        self._delimiter = "\t" if self._are_blanks else self._layout.delimiter
        edge = re.escape(self._delimiter.encode())
        self._quoted = re.compile(rb'(?<![^\n%s])"[^"]*(?:""[^"]*)*("|\Z)' % edge)
        self._spaces_before_quotes = re.compile(rb'(?<![^\n%s]) *("[^"]*(?:""[^"]*)*")' % edge)

    def tables(self) -> Iterator[pa.Table]:
        try:
            with self._layout.open(self._path) as text:
                yield from map(self._parse, filter(bytes.strip, self._blocks(text)))
        except UnicodeError:
            line = next((at for at, each in enumerate(self._lines(), 1) if "\ufffd" in each), 1)
            raise InputError(
                f"{self._origin}, line {line}: not {self._layout.charset.removesuffix('-sig').upper()} text. Name the "
                "file's encoding, as in charset: cp1252, or save it as UTF-8"
            ) from None
        except (zlib.error, EOFError, OSError) as error:
            if isinstance(error, OSError) and error.errno:
                raise
            raise InputError(f"{self._origin}: cannot be read as a table: {error}. Export it again") from None

    def _lines(self) -> Iterator[str]:
        """Read the file again, to find the line that a message should name."""
        with self._layout.open(self._path, "replace") as text:
            yield from bounded_lines(text, self._origin)

    def _read_lines(self, text: IO[str]) -> str:
        """Return about a block of whole lines."""
        start = text.read(BLOCK_BYTES)
        room = LONGEST_ROW - (len(start) - start.rfind("\n") - 1)
        if len(rest := text.readline(room + 1)) > room:
            deque(self._lines(), 0)  # which refuses that line by its number
            raise row_too_long(self._origin)
        return start + rest

    def _blocks(self, text: IO[str]) -> Iterator[bytes]:
        """Each ends between two rows."""
        for _ in islice(text, self._layout.skipped):
            pass
        comment, block = self._layout.comment.encode(), b""
        while more := self._layout.unescaped(self._read_lines(text)).encode():
            block += (
                re.sub(rb"(?m)^[ \t]*%s.*" % re.escape(comment), b"", more) if comment and comment in more else more
            )
            if self._are_blanks or b'"' not in block:
                yield _with_single_tabs(block) if self._are_blanks else block
                block = b""
            elif block.count(b'"') % 2 == 0 or all(found[1] for found in self._quoted.finditer(block)):
                yield self._spaces_before_quotes.sub(rb"\1", block) if b' "' in block else block
                block = b""
            elif len(block) > LONGEST_ROW:
                break
        if block:
            self._refuse(_OPEN_QUOTE)

    def _parse(self, block: bytes) -> pa.Table:
        names = [f"c{at}" for at in range(len(self._layout.names))]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(block),
                pyarrow.csv.ReadOptions(column_names=names, block_size=len(block) + 1, use_threads=False),
                pyarrow.csv.ParseOptions(
                    delimiter=self._delimiter,
                    quote_char=not self._are_blanks and '"',
                    newlines_in_values=True,
                    invalid_row_handler=lambda row: "error" if row.text.strip(PADDING) else "skip",
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
            )
        except pa.ArrowInvalid as error:
            self._refuse(f"cannot be read as a table: {str(error)[:200]}. Export it again")
        if self._has_stray_quote(block, table):
            self._refuse(_OPEN_QUOTE)
        columns = (
            [pc.utf8_trim(each, " \t") for each in table.columns] if b" " in block or b"\t" in block else table.columns
        )
        self._check_header_is_not_repeated(columns)
        if b"\\N" in block:  # which is how Hive, MySQL, PostgreSQL and Snowflake write NULL
            columns = [pc.if_else(pc.equal(each, "\\N"), "", each) for each in columns]
        filled = [pc.not_equal(each, "") for each in columns]
        columns = [
            each if pc.all(mask).as_py() else pc.if_else(mask, each, None)
            for each, mask in zip(columns, filled, strict=True)
        ]
        table = pa.table(columns, names)
        return table.filter(reduce(pc.or_, filled)) if columns[0].null_count else table

    def _has_stray_quote(self, block: bytes, table: pa.Table) -> bool:
        """In a file that does not quote, one would swallow the rows up to the next."""
        if b'"' not in block or not (of_lines := [each for each in table.columns if _has(each, b"\n")]):
            return False
        if self._delimiter == "\t" and any(_has(each, b"\t") for each in of_lines):
            return True
        after = (block[found.end() : found.end() + 1] for found in self._quoted.finditer(block) if b"\n" in found[0])
        return any(each not in b" \t\n" + self._delimiter.encode() for each in after)

    def _check_header_is_not_repeated(self, columns: list[pa.ChunkedArray]) -> None:
        names = self._layout.names
        found = (pc.index(each, name).as_py() >= 0 for each, name in zip(columns, names, strict=True))
        if self._layout.skipped and len(names) > 1 and all(found):
            for line in (line for line, _, fields in self._layout.records(self._lines()) if tuple(fields) == names):
                raise InputError(
                    f"{self._origin}, line {line}: the header is there again. Remove the line, or give the files "
                    "that were joined as a folder"
                )

    def _refuse(self, otherwise: str) -> NoReturn:
        """Look for the line that is to blame."""
        width, place, problem = len(self._layout.names), self._origin, otherwise
        for line, last, fields in self._layout.records(self._lines()):
            if otherwise == _OPEN_QUOTE and last > line:
                place = f"{self._origin}, line {line}"
                break
            if otherwise != _OPEN_QUOTE and len(fields) != width:
                first = "the header" if self._layout.skipped else "the first row"
                remedy = (
                    f'Set comment: "{fields[0][0]}"' if fields[0].startswith(("#", "%")) else "Mend or remove the line"
                )
                place, problem = (
                    f"{self._origin}, line {line}",
                    f"{len(fields)} values, where {first} has {width}. {remedy}",
                )
                break
        raise InputError(f"{place}: {problem}") from None


def _with_single_tabs(block: bytes) -> bytes:
    """A run of blanks becomes a tab between values, and nothing at the ends of a line."""
    text = np.frombuffer(b"\n" + block.replace(b" ", b"\t") + b"\n", np.uint8)
    follows_gap = (text[:-1] == ord("\t")) | (text[:-1] == ord("\n"))
    return text[1:][~((text[1:] == ord("\t")) & follows_gap)].tobytes().replace(b"\t\n", b"\n")
