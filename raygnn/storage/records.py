"""The JSON files that say what a folder is, and in which version of its format."""

import json
from collections.abc import Mapping
from typing import Any

from raygnn.spec.errors import InputError


def encode(value: Any) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n").encode(errors="backslashreplace")


def decode(data: bytes, format_name: str) -> dict[str, Any] | None:
    """Return None for anything but a record of this format."""
    try:
        values = json.loads(data)
    except ValueError:
        return None
    return values if isinstance(values, dict) and values.get("format") == format_name else None


def check_version(place: object, values: Mapping[str, Any], version: int) -> None:
    if values.get("version") != version:
        raise InputError(
            f"{place} has format version {values.get('version')}, and this raygnn reads version {version}. "
            "Upgrade raygnn"
        )
