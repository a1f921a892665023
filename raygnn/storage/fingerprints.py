"""Short strings that change when an input does."""

import json
from pathlib import Path
from typing import Any

import xxhash

from raygnn.spec.units import MB

MOST_HASHED_BYTES = 256 * MB


def of_value(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def of_file(path: Path) -> str:
    """Identify a small file by its content, so that copies match, and a large one by its metadata."""
    status = path.stat()
    if status.st_size > MOST_HASHED_BYTES:
        return of_value([path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(4 * MB):
            digest.update(block)
    return digest.hexdigest()
