"""The Arrow types in which tasks see a table's cells, whatever the file's format, and the errors of reading them."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from raygnn.sources.tables.parts.sql import query
from raygnn.spec.errors import InputError, excerpt

_MOST_DIGITS = 38  # of a decimal that DuckDB keeps exact


def plain_type(kind: pa.DataType) -> pa.DataType:
    """Return the value type of a dictionary-encoded Arrow type, and any other type unchanged."""
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def is_text(kind: pa.DataType) -> bool:
    kind = plain_type(kind)
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind))


def cell_type(kind: pa.DataType) -> pa.DataType:
    """Return the type in which a column is read. There is one for all kinds of text, one for all lists, and so on."""
    kind, types = plain_type(kind), pa.types
    if isinstance(kind, pa.BaseExtensionType):
        return pa.string() if kind == pa.uuid() else cell_type(kind.storage_type)
    if is_text(kind):
        return pa.string()
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return pa.list_(pa.field("l", cell_type(kind.value_type)))
    if types.is_timestamp(kind) and kind.unit != "ns":
        return pa.timestamp("us", kind.tz)
    if types.is_decimal(kind):
        return pa.float64() if kind.precision > _MOST_DIGITS else pa.decimal128(kind.precision, kind.scale)
    if types.is_large_binary(kind) or types.is_fixed_size_binary(kind) or types.is_binary_view(kind):
        return pa.binary()
    if types.is_time32(kind):
        return pa.time64("us")
    if types.is_duration(kind):
        return pa.int64()
    return pa.float32() if types.is_float16(kind) else pa.date32() if types.is_date(kind) else kind


def as_cells(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """Convert a file's column to `kind`, which is a `cell_type`."""
    if values.type == pa.uuid():
        values = query(pa.table({"c": values}), "SELECT c::VARCHAR FROM part").column(0).combine_chunks()
    values = values.storage if isinstance(values, pa.ExtensionArray) else values
    values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
    values = values.cast(kind, safe=not pa.types.is_floating(getattr(kind, "value_type", kind)))
    if is_text(getattr(kind, "value_type", kind)):
        values.validate(full=True)  # Parquet's reader does not check that text is UTF-8.
    return values


def trimmed(texts: pa.Array) -> pa.Array:
    """Trim spaces and tabs, and turn empty text into null."""
    if may_contain(texts, b" \t"):
        texts = pc.ascii_trim(texts, " \t")
    lengths = pc.binary_length(texts)
    return pc.if_else(pc.equal(lengths, 0), None, texts) if pc.min(lengths).as_py() == 0 else texts


def may_contain(texts: pa.Array, characters: bytes) -> bool:
    """Return False if no text has one of the characters. This is far quicker than a search of each text."""
    data = b"" if (buffer := texts.buffers()[2]) is None else buffer.to_pybytes()
    return any(character in data for character in characters)


def joined(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return a column as one array, without a copy if it is one already."""
    if not isinstance(values, pa.ChunkedArray):
        return values
    return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()


@contextmanager
def reading(origin: str) -> Iterator[None]:
    """Turn a reader's errors into an `InputError` that names `origin`.

    Lack of memory or disk becomes `OSError`, and a failed request to a bucket stays one.
    """
    try:
        yield
    except InputError:
        raise
    except (duckdb.Error, pa.ArrowException, OSError, ValueError) as error:
        if isinstance(error, OSError) and "://" in str(error.filename):
            raise
        cause = (str(error).splitlines() or [""])[0]
        if re.search("Out of Memory|No space left", str(error)):
            raise OSError(errno.ENOSPC if "No space" in str(error) else errno.ENOMEM, cause) from None
        raise InputError(f"{origin}: cannot be read as a table: {excerpt(cause, 300)}. Export it again") from None
