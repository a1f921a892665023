"""Columns that a table's files do not store: hive partition keys (`year=2024/`), and those of a Delta schema."""

import re
from collections.abc import Callable

import pyarrow as pa

from raygnn.sources.tables.files.file import TableFile

_KEY_TYPES = {  # `007` stays text.
    r"0|-?[1-9]\d{0,17}": pa.int64(),
    r"-?(0|[1-9]\d{0,14})(\.\d+(e[-+]?\d+)?)?": pa.float64(),
    r"true|false": pa.bool_(),
}


def with_partition_columns(files: list[TableFile]) -> list[TableFile]:
    """Add the partition columns to each file. A column that the file already stores is left unchanged."""
    values = dict[str, set[str]]()
    for file in (file for file in files if not file.file.delta):
        for name, value in file.file.partition.items():
            values.setdefault(name, set()).update([value] if value else [])
    types = {name: _type_of(texts) for name, texts in values.items()}
    return [_completed(file, types) for file in files]


def column_order(file: TableFile, is_left_out: Callable[[str], bool]) -> list[int]:
    """Return the positions of a file's columns, in the table's order.

    A partition column goes back to where pandas or Delta had it. It stays at the end if that is unknown, or if
    `is_left_out` is true of its name.
    """
    saved = file.file.delta[1].names if file.file.delta else list(file.pandas_types)
    keys = [at for at in file.added if (name := file.names[at]) in saved and not is_left_out(name)]
    order = [at for at in range(len(file.names)) if at not in keys]
    for at in sorted(keys, key=lambda at: saved.index(file.names[at])):
        earlier = set(saved[: saved.index(file.names[at])])
        order.insert(max((place + 1 for place, own in enumerate(order) if file.names[own] in earlier), default=0), at)
    return order


def _type_of(texts: set[str]) -> pa.DataType:
    """Return the narrowest type that fits all the values of a hive key."""
    fitting = (kind for form, kind in _KEY_TYPES.items() if all(re.fullmatch(form, x, re.I | re.A) for x in texts))
    return next(fitting, pa.string())


def _completed(file: TableFile, key_types: dict[str, pa.DataType]) -> TableFile:
    partition, have = file.file.partition, {name.lower() for name in file.names}
    if file.file.delta:  # A column that was added later is null in the older files.
        types = {field.name: field.type for field in file.file.delta[1]}
    else:
        texts = {name for name in partition if file.is_text or file.pandas_types.get(name) in ("unicode", "object")}
        types = {name: pa.string() if name in texts else key_types[name] for name in partition}
    for name, kind in types.items():
        if file.names and name.strip().lower() not in have:
            value = pa.scalar(partition.get(name), kind if file.file.delta else pa.string()).cast(kind)
            file = file.with_column(name.strip(), kind, value)
    return file
