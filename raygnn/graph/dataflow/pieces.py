"""A *piece* is the file that holds one task's outputs: its large arrays, a JSON footer, and the footer's length.

The footer has the other outputs, small arrays included, and goes back to the driver. Pieces are not synced to the disk,
since most are deleted within minutes. A resumed build checks them against their checksums instead.
"""

import base64
import json
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import xxhash
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from raygnn.graph.dataflow.arrays import FileRows, StoredArray
from raygnn.graph.dataflow.shared import SharedFolder, Span
from raygnn.spec.units import KB
from raygnn.storage.folders import BLOCK_BYTES

Outputs: TypeAlias = Mapping[str, Any]
"""What a task returns: NumPy arrays and JSON values, by name."""
Piece: TypeAlias = dict[str, Any]
"""A task's `Outputs` as the driver has them, with a `StoredArray` for each array."""
Footer: TypeAlias = dict[str, Any]

INLINE_BYTES = 40 * KB
"""An array up to this size is part of the footer, so the driver has it without reading, even after `Steps.drop`."""
_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 16


def write_piece(folder: SharedFolder, name: str, outputs: Outputs) -> Footer:
    footer: Footer = {"values": {}, "arrays": {}}
    blocks, size, digest = list[bytes | memoryview](), 0, xxhash.xxh3_128()
    for key, value in outputs.items():
        if not isinstance(value, np.ndarray):
            footer["values"][key] = value
            continue
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
        entry = footer["arrays"][key] = {"dtype": dtype_to_descr(value.dtype), "shape": value.shape}
        if len(data) <= INLINE_BYTES:
            entry["data"] = base64.b64encode(data).decode()
        else:
            entry["offset"], size = size, size + len(data)
            blocks.append(data)
    text = json.dumps(footer).encode()
    blocks += [text, len(text).to_bytes(_LENGTH_BYTES, "little")]
    for block in blocks:
        digest.update(block)
    folder.write(name, [*blocks, digest.digest()], size + len(text), sync=False)
    return dict(json.loads(text))


def read_footer(folder: SharedFolder, name: str) -> Footer | None:
    """Return the footer of a piece that is whole, and otherwise None. This reads all of it."""

    def read(start: int, size: int) -> bytes:
        folder.read([Span(name, start, size)], out := np.empty(size, np.uint8))
        return out.tobytes()

    end, digest = folder.size(name) - _CHECKSUM_BYTES, xxhash.xxh3_128()
    for start in range(0, end, BLOCK_BYTES):
        digest.update(read(start, min(BLOCK_BYTES, end - start)))
    if end < _LENGTH_BYTES or read(end, _CHECKSUM_BYTES) != digest.digest():
        return None
    length = int.from_bytes(read(end - _LENGTH_BYTES, _LENGTH_BYTES), "little")
    return dict(json.loads(read(end - _LENGTH_BYTES - length, length)))


def open_piece(folder: SharedFolder, name: str, footer: Footer) -> Piece:
    piece = dict(footer["values"])
    for key, entry in footer["arrays"].items():
        dtype, (rows, *row_shape) = _dtype(entry["dtype"]), entry["shape"]
        if "data" in entry:
            piece[key] = StoredArray.of(np.frombuffer(base64.b64decode(entry["data"]), dtype).reshape(entry["shape"]))
        else:
            part = FileRows(folder, name, entry["offset"], rows, dtype.itemsize * int(np.prod(row_shape)))
            piece[key] = StoredArray([part], dtype, row_shape)
    return piece


def _dtype(described: Any) -> np.dtype:
    """Read a dtype from JSON, which has turned a structured one's tuples into lists."""
    fields: Any = described if isinstance(described, str) else [(*f[:2], *map(tuple, f[2:])) for f in described]
    dtype = np.dtype(descr_to_dtype(fields))
    assert not dtype.hasobject
    return dtype
