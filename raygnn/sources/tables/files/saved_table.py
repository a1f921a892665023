"""`SavedTable`: a table that arrives in blocks and only once, as a Ray Dataset's does, kept in a temporary file.

Its rows and its fingerprint do not depend on where one block ends and the next begins.
"""

import json
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from raygnn.sources.limits import check_columns
from raygnn.sources.tables.files.file import PANDAS_INDEX, read_arrow
from raygnn.sources.tables.parts.cells import is_text, plain_type, reading
from raygnn.spec.errors import GaveUp, InputError, excerpt
from raygnn.spec.units import MB
from raygnn.storage.atomic import draft_in
from raygnn.storage.cache_folder import cache_folder
from raygnn.storage.failures import explain

_GROUP_BYTES, _ROWS_SORTED_AT_ONCE = 16 * MB, 2048
_RAGGED_TENSOR = "ray.data.arrow_variable_shaped_tensor"

Sorter = Callable[[Path, Path, int], Iterator[pa.RecordBatch]]
"""Yields the rows of a Parquet file in the order of their values. It takes the file, a scratch folder and a size."""


class SavedTable:
    """A Parquet file in raygnn's cache folder, which is deleted by `close`, or else with this object."""

    def __init__(self, blocks: Iterable[pa.Table], origin: str, sort: Sorter | None = None) -> None:
        """Save the blocks, one at a time. `origin` names them in errors. Give `sort` if their order is arbitrary."""
        self.is_ordered = sort is None
        closing, drafts = ExitStack(), cache_folder() / "drafts"
        self.close = weakref.finalize(self, closing.close)
        try:
            folder = closing.enter_context(draft_in(drafts))
            self.path = folder / "rows.parquet"
            schemas = [_spool(block, folder / str(at), origin) for at, block in enumerate(filter(len, blocks))]
            schema = _common_schema(schemas if sort is None else sorted(schemas, key=str), origin)
            with reading(origin):
                digest = _write(_unspooled(folder, len(schemas), schema), self.path, schema.metadata)
                if sort is not None:
                    batches = sort(self.path.rename(folder / "unsorted"), folder, _ROWS_SORTED_AT_ONCE)
                    tables = (pa.table(batch.columns, schema.names) for batch in batches)
                    digest = _write(tables, self.path, schema.metadata)
                    (folder / "unsorted").unlink()
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise GaveUp(
                    f"{origin} could not be saved in {drafts}: {explain(error)}. XDG_CACHE_HOME chooses another folder"
                ) from None
            raise
        self.names: list[str] = schema.names
        self.fingerprint = [schema.names, schema.pandas_metadata, digest]


ReadDataset = Callable[[Any, str], SavedTable]
"""Returns the rows of a Ray Dataset. It takes the Dataset, and the key that it was given for."""


def _spool(block: pa.Table, path: Path, origin: str) -> pa.Schema:
    """Write a block as it is, since the types of the whole table are known only after the last. Return its schema."""
    check_columns(block.num_columns, origin)
    names = [name for name in block.column_names if not name.startswith(PANDAS_INDEX)]
    if len(set(names)) < len(names):
        raise InputError(f"{origin} has several columns of one name. Rename all but one")
    columns = [pa.chunked_array([_without_extension(each) for each in block[name].chunks]) for name in names]
    table = pa.table(columns, names)
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table)
    return table.schema


def _without_extension(values: pa.Array) -> pa.Array:
    """Turn a column of tensors, which is how Ray Data holds NumPy's matrices, into one of lists."""
    if not isinstance(values, pa.ExtensionArray):
        return values
    return values.storage.field("data") if values.type.extension_name == _RAGGED_TENSOR else values.storage


def _common_schema(schemas: list[pa.Schema], origin: str) -> pa.Schema:
    """Return the types that hold every block's values. A dictionary column is marked as pandas marks a category."""
    if not schemas:
        raise InputError(f"{origin} has no rows. Check its source and its filters")
    categorical = {field.name for schema in schemas for field in schema if pa.types.is_dictionary(field.type)}
    plain = [pa.schema([(field.name, plain_type(field.type)) for field in schema]) for schema in schemas]
    try:
        schema = pa.unify_schemas(plain, promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(
            f"{origin} has blocks that disagree: {excerpt(error, 200)}. Give each column one type"
        ) from None
    columns = [{"name": name, "pandas_type": "categorical"} for name in sorted(categorical)]
    return schema.with_metadata({"pandas": json.dumps({"columns": columns})})


def _unspooled(folder: Path, count: int, schema: pa.Schema) -> Iterator[pa.Table]:
    """Yield the blocks with the common types, and delete them. A column that a block lacks is empty there."""
    for path in (folder / str(at) for at in range(count)):
        with pa.OSFile(str(path)) as file:
            for batch in read_arrow(file)[1]:
                own = dict(zip(batch.schema.names, batch.columns, strict=True))
                yield pa.table([own.get(name, pa.nulls(len(batch))) for name in schema.names], schema.names).cast(
                    schema
                )
        path.unlink()


def _write(tables: Iterator[pa.Table], path: Path, metadata: dict[bytes, bytes]) -> str:
    """Write tables of one schema as a Parquet file, and return a hash of their values."""
    digests, writer = defaultdict[tuple[int, int], Any](xxhash.xxh3_128), None
    with ExitStack() as stack:
        for group in _regrouped(tables):
            writer = writer or stack.enter_context(pq.ParquetWriter(path, group.schema.with_metadata(metadata)))
            writer.write_table(group)
            for at, column in enumerate(group.columns):
                for chunk in column.chunks:
                    for part, data in enumerate(_contents(chunk)):
                        digests[at, part].update(data)
    types = " ".join(str(pa.string() if is_text(kind) else kind) for kind in group.schema.types)
    return xxhash.xxh3_128_hexdigest(types.encode() + b"".join(digests[key].digest() for key in sorted(digests)))


def _regrouped(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Join small tables and cut large ones, to the size of a row group."""
    group, size = list[pa.Table](), 0
    for table in tables:
        rows = max(1, len(table) * _GROUP_BYTES // max(1, table.nbytes))
        for start in range(0, len(table), rows):
            group.append(table.slice(start, rows))
            if (size := size + group[-1].nbytes) >= _GROUP_BYTES // 2:
                yield pa.concat_tables(group)
                group, size = [], 0
    if group:
        yield pa.concat_tables(group)


def _contents(values: pa.Array) -> Iterator[Any]:
    """Yield an array's content as buffers, each of which continues the same buffer of the array before it.

    Arrow's own buffers would not do: they have offsets, padding, and whatever lies under a null.
    """
    yield values.is_valid().to_numpy(zero_copy_only=False)
    values, kind = values.drop_null(), values.type
    if pa.types.is_map(kind):
        values = values.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
    if pa.types.is_struct(kind):
        for field in values.flatten():
            yield from _contents(field)
    elif pa.types.is_nested(kind):
        yield pc.list_value_length(values).to_numpy().astype(np.int64)
        yield from _contents(values.flatten())
    elif pa.types.is_dictionary(kind):
        yield from _contents(values.dictionary_decode())
    elif is_text(kind) or kind in (pa.binary(), pa.large_binary(), pa.binary_view()):
        values = values.cast(pa.large_binary())
        ends = np.frombuffer(values.buffers()[1], np.int64)[values.offset :][: len(values) + 1] if len(values) else [0]
        yield np.diff(ends)
        yield memoryview(values.buffers()[2] or b"")[ends[0] : ends[-1]]
    elif not pa.types.is_null(kind):
        values = values.cast(pa.uint8()) if pa.types.is_boolean(kind) else values
        width = values.type.byte_width
        yield memoryview(values.buffers()[1] or b"")[values.offset * width :][: len(values) * width]
