"""Read one JSON object of lists of numbers, `{id: [1, 2]}`, as a table of two columns. It is parsed as a stream."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import ijson
import pyarrow as pa

from raygnn.sources.limits import LONGEST_ROW, row_too_long
from raygnn.sources.tables.files.text import unpacked
from raygnn.spec.errors import InputError, excerpt
from raygnn.spec.units import MB
from raygnn.storage.inputs.files import InputFile

SCHEMA = pa.schema({"key": pa.string(), "numbers": pa.list_(pa.float64())})
_ENTRIES_PER_BATCH = 2048
_BUFFER_BYTES = 2 * MB  # Large, because the parser rescans an unfinished string with each new buffer.


@dataclass(frozen=True)
class JsonObject:
    """The parser for such a file."""

    origin: str

    def tables(self, file: InputFile) -> Iterator[pa.Table]:
        try:
            with file.open() as packed, unpacked(packed, self.origin) as stream:
                entries = iter(_Entries(stream, self.origin))
                while batch := list(itertools.islice(entries, _ENTRIES_PER_BATCH)):
                    yield _to_table(batch, self.origin)
        except (ijson.JSONError, UnicodeError) as error:
            cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
            raise InputError(
                f"{self.origin} is not one JSON object in UTF-8: {' '.join(cause.split('(right here)')[0].split())}. "
                'It should look like {"id": [1, 2]}, with no NaN'
            ) from None

    def place(self, file: InputFile, row: int) -> str:
        return f"{self.origin}, entry {row + 1}"


class _Entries:
    """Iterates over the file's (id, list) pairs. The parser calls `read`, which refuses an entry that is too long."""

    def __init__(self, file: IO[bytes], path: str) -> None:
        self._file, self._path, self._done, self._pending = file, path, 0, 0

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        for entry in ijson.kvitems(self, "", use_float=True, buf_size=_BUFFER_BYTES):
            self._done, self._pending = self._done + 1, 0
            yield entry

    def read(self, size: int) -> bytes:
        if self._pending > LONGEST_ROW:
            raise row_too_long(f"{self._path}, near entry {self._done + 1}")
        block = self._file.read(size)
        block = block if self._done or self._pending else block.removeprefix(b"\xef\xbb\xbf")
        self._pending += len(block)
        return block


def _to_table(batch: list[tuple[str, Any]], path: str) -> pa.Table:
    for key, numbers in batch:
        if not isinstance(numbers, list) or not set(map(type, numbers)) <= {int, float, type(None)}:
            raise InputError(f"{path}, id {excerpt(key)!r}: expected a list of numbers, not {excerpt(numbers)}")
    rows = [{"key": key.strip(), "numbers": numbers} for key, numbers in batch]
    try:
        return pa.Table.from_pylist(rows, SCHEMA)
    except (pa.ArrowInvalid, OverflowError) as error:
        raise InputError(f"{path}: a number is too large to be a feature ({error}). Scale it down") from None
