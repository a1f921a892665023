"""Fingerprints: 128-bit xxHash digests of values and files, which change when an input does."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from raygnn.spec.units import MB

MOST_HASHED_BYTES = 256 * MB


def of_value(value: Any, describe: Callable[[Any], str] = str) -> str:
    """Hash a value as JSON. `describe` converts the objects that JSON has no type for."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=describe).encode())


def of_content(file: BinaryIO) -> str:
    return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[call-overload]


def of_file(path: Path) -> str:
    """Identify a small file by its content, so that copies match, and a large one by its metadata."""
    status = path.stat()
    if status.st_size > MOST_HASHED_BYTES:
        return of_value([path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    with path.open("rb") as file:
        return of_content(file)
