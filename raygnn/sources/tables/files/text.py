"""Decompress and decode a text file, and read it in blocks of whole lines."""

import gzip
import io
import re
import zlib
from codecs import BOM_UTF16_BE, BOM_UTF16_LE, BOM_UTF32_BE, BOM_UTF32_LE
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import pyarrow as pa

from raygnn.sources.limits import LONGEST_ROW, row_too_long
from raygnn.spec.errors import InputError, excerpt
from raygnn.spec.units import MB
from raygnn.storage.inputs.files import InputFile

BLOCK_BYTES = _REQUEST_BYTES = 8 * MB
_MARKS = {BOM_UTF32_LE: "utf-32", BOM_UTF32_BE: "utf-32", BOM_UTF16_LE: "utf-16", BOM_UTF16_BE: "utf-16"}
_CODECS = {".zst": "zstd", ".bz2": "bz2", ".lz4": "lz4", ".br": "brotli"}


@contextmanager
def unpacked(file: IO[bytes], origin: str, buffer_bytes: int = MB) -> Iterator[IO[bytes]]:
    """Yield a decompressed stream. gzip and zstd are detected by content, and other codecs by the file's extension."""
    start = (buffered := io.BufferedReader(file, buffer_bytes)).peek()  # type: ignore[type-var]
    codec = "zstd" if start.startswith(b"\x28\xb5\x2f\xfd") else _CODECS.get(Path(origin).suffix.lower())
    if start.startswith(b"\xfd7zXZ"):
        raise InputError(f"{origin} is compressed with xz. Unpack it, or use gzip or zstd")
    try:
        if start.startswith(b"\x1f\x8b"):
            yield gzip.GzipFile(fileobj=buffered)  # type: ignore[misc]
        else:
            yield pa.input_stream(buffered, codec) if codec else buffered
    except (zlib.error, EOFError, OSError, pa.ArrowInvalid) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise InputError(f"{origin}: cannot be read as a table: {excerpt(error, 200)}. Export it again") from None


@dataclass(frozen=True)
class Text:
    """A reader for one text file, which knows the file's name in messages, its encoding and its comment prefix."""

    origin: str
    charset: str
    comment: str | None

    @classmethod
    def of(cls, origin: str, head: bytes, charset: str | None, comment: str | None) -> "Text":
        """Use `charset` if it is given, or else the byte order mark at the start of `head`, or else UTF-8."""
        charset = charset or next((name for mark, name in _MARKS.items() if head.startswith(mark)), "utf-8")
        return cls(origin, "utf-8-sig" if charset == "utf-8" else charset, comment)

    def blocks(self, file: InputFile, skipped: int = 0) -> Iterator[tuple[int, bytes]]:
        """Yield each block's first line number and its text as UTF-8, after the first `skipped` lines.

        Every line ends with a line feed.
        """
        with file.open() as opened, unpacked(opened, self.origin, _REQUEST_BYTES) as stream:
            text, line = io.TextIOWrapper(stream, self.charset, "surrogateescape"), skipped + 1
            try:
                for _ in range(skipped):
                    text.readline()
                while block := text.read(BLOCK_BYTES):
                    room = LONGEST_ROW - (len(block) - block.rfind("\n") - 1)
                    if len(rest := text.readline(room + 1)) > room:
                        raise row_too_long(self.place(line + block.count("\n")))
                    block += rest if (rest or block).endswith("\n") else f"{rest}\n"
                    yield line, self.without_comments(block).encode()
                    line += block.count("\n")
            except UnicodeError as error:
                line += error.object.count("\n", 0, error.start) if isinstance(error, UnicodeEncodeError) else 0
                raise InputError(
                    f"{self.place(line)}: not {self.charset.removesuffix('-sig').upper()} text. Name the file's "
                    "encoding, as in charset: cp1252, or save it as UTF-8"
                ) from None

    def without_comments(self, lines: str) -> str:
        """Replace comments with empty lines, so that the other lines keep their numbers."""
        if not self.comment or self.comment not in lines:
            return lines
        return re.sub(rf"(?m)^[ \t]*{re.escape(self.comment)}.*", "", lines)

    def place(self, line: int) -> str:
        return f"{self.origin}, line {line}"
