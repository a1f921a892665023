"""The text in a file: unpacked, decoded, and read in blocks of whole lines."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc

from raygnn.sources.limits import LONGEST_ROW, row_too_long
from raygnn.spec.errors import InputError, excerpt
from raygnn.spec.units import MB

BLOCK_BYTES = 8 * MB
_UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {  # by a pattern for the file's first bytes
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": partial(pa.input_stream, compression="zstd"),
    rb"\x04\x22\x4d\x18": partial(pa.input_stream, compression="lz4"),
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Bytes that cannot be decoded become a lone surrogate, which has no UTF-8 and so shows where they were.
codecs.register_error("raygnn.mark", lambda error: ("\udc80", getattr(error, "end", 0)))


@contextmanager
def unpacked(file: IO[bytes], origin: str) -> Iterator[IO[bytes]]:
    """Brotli is told by the name `.br`, and the other compressions by their content."""
    file = io.BufferedReader(file, MB)  # type: ignore[type-var]
    start = file.read(16)
    file.seek(0)
    unpack = next((each for magic, each in _UNPACKERS.items() if re.match(magic, start)), None)
    try:
        yield pa.input_stream(file, "brotli") if origin.endswith(".br") else unpack(file) if unpack else file
    except (zlib.error, lzma.LZMAError, EOFError, OSError, pa.ArrowInvalid) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise InputError(f"{origin}: cannot be read as a table: {excerpt(error, 200)}. Export it again") from None


@dataclass(frozen=True)
class Text:
    origin: str
    charset: str

    @classmethod
    def of(cls, origin: str, head: bytes, charset: str | None) -> "Text":
        charset = charset or next((name for mark, name in _MARKS.items() if head.startswith(mark)), "utf-8")
        return cls(origin, "utf-8-sig" if charset == "utf-8" else charset)

    def blocks(self, path: Path, skipped: int = 0) -> Iterator[tuple[int, bytes]]:
        """Yield UTF-8 in which every line ends with a line feed, and the number of its first line."""
        with path.open("rb") as file, unpacked(file, self.origin) as stream:
            text, line = io.TextIOWrapper(stream, self.charset, "raygnn.mark"), skipped + 1
            try:
                for _ in range(skipped):
                    text.readline()
                while block := text.read(BLOCK_BYTES):
                    room = LONGEST_ROW - (len(block) - block.rfind("\n") - 1)
                    if len(rest := text.readline(room + 1)) > room:
                        raise row_too_long(self.place(line + block.count("\n")))
                    block += rest
                    yield line, (block if block.endswith("\n") else f"{block}\n").encode()
                    line += block.count("\n")
            except UnicodeError as error:
                line += block.count("\n", 0, error.start) if isinstance(error, UnicodeEncodeError) else 0
                raise InputError(
                    f"{self.place(line)}: not {self.charset.removesuffix('-sig').upper()} text. Name the file's "
                    "encoding, as in charset: cp1252, or save it as UTF-8"
                ) from None

    def place(self, line: int) -> str:
        return f"{self.origin}, line {line}"


def lines_of(block: bytes) -> pa.Array:
    return pc.split_pattern(pa.array([block], pa.string()), "\n").flatten()
