"""Read and write the JSON records, such as a manifest, that name a folder's format and its version."""

import json
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from functools import cache
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from raygnn.spec.errors import InputError

_Loaded = TypeVar("_Loaded")


class Schema:
    """The keys under which dataclasses are stored, so that a change to a class does not change a format.

    A class's keys are written as one string. `key=field` stores a field under another name than its own. `key?`
    is left out while its value is empty, so that the records and fingerprints from before that key stay the same.
    """

    def __init__(self, keys: Mapping[type, str], base: "Schema | None" = None) -> None:
        self.fields: dict[type, dict[str, str]] = dict(base.fields) if base else {}
        """For each class, the field that each key holds."""
        self.optional: set[tuple[type, str]] = set(base.optional) if base else set()
        for kind, text in keys.items():
            self.optional |= {(kind, each[:-1]) for each in text.split() if each.endswith("?")}
            words = text.replace("?", "").split()
            self.fields[kind] = {each.partition("=")[0]: each.rpartition("=")[2] for each in words}

    def dump(self, value: Any) -> Any:
        if isinstance(value, str | int | float):
            return value
        if is_dataclass(value):
            values = {key: self.dump(getattr(value, name)) for key, name in self.fields[type(value)].items()}
            return {key: item for key, item in values.items() if item or (type(value), key) not in self.optional}
        if isinstance(value, dict):
            return {key: self.dump(item) for key, item in value.items()}
        return [self.dump(item) for item in value] if isinstance(value, list | tuple) else value

    def load(self, kind: type[_Loaded], values: Any) -> _Loaded:
        """Build a dataclass from its stored values. Raise `ValueError` if they do not fit its types."""
        loaded: _Loaded = _validator(kind)(self._by_field(kind, values))  # type: ignore[arg-type]
        return loaded

    def _by_field(self, kind: Any, value: Any) -> Any:
        origin, inner = get_origin(kind), get_args(kind)
        if kind in self.fields and isinstance(value, dict):
            types, stored = get_type_hints(kind), self.fields[kind].items()
            return {name: self._by_field(types[name], value[key]) for key, name in stored if key in value}
        if origin is dict and isinstance(value, dict):
            return {key: self._by_field(inner[1], item) for key, item in value.items()}
        if origin is list and isinstance(value, list) and inner[0] not in (int, float, str):
            return [self._by_field(inner[0], item) for item in value]
        if origin is tuple and isinstance(value, list) and len(value) == len(inner):
            return list(map(self._by_field, inner, value))
        optional = [each for each in inner if type(None) in inner and is_dataclass(each)]
        return self._by_field(optional[0], value) if optional else value


@cache
def _validator(kind: type) -> Callable[[Any], Any]:
    from pydantic import TypeAdapter  # Actors get their records from the driver, and skip this import.

    return TypeAdapter(kind).validate_python


def encode(value: Any) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n").encode(errors="backslashreplace")


def decode(data: bytes, format_name: str) -> dict[str, Any] | None:
    """Parse a JSON record. Return None if it is not valid, or not of this format."""
    try:
        values = json.loads(data)
    except ValueError:
        return None
    return values if isinstance(values, dict) and values.get("format") == format_name else None


def check_version(place: object, values: Mapping[str, Any], latest: int) -> None:
    """Raise `InputError` unless the record's format version is between 1 and `latest`."""
    version = values.get("version")
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{place} is damaged: its format version is {str(version)[:20]}. Restore it")
    if version > latest:
        raise InputError(
            f"{place} has format version {version}, and this raygnn reads up to version {latest}. Upgrade raygnn"
        )
