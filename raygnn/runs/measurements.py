"""A cache of the memory that trainers were measured to use, for planning later runs of a similar job."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

from pydantic import TypeAdapter

from raygnn.storage.atomic import write_json

_VERSION = 2
_Record = TypeVar("_Record")


class Measurements(Generic[_Record]):
    """A cache of dataclasses of one `kind` on disk. A file that cannot be read or written only costs a slower start."""

    def __init__(self, folder: Path, kind: type[_Record]) -> None:
        self._folder, self._kind = folder, kind
        self._latest: dict[str, _Record] = {}

    def get(self, key: str) -> _Record | None:
        if key not in self._latest:
            with suppress(OSError, ValueError):
                stored = json.loads(self._file(key).read_bytes())
                self._latest[key] = TypeAdapter(self._kind).validate_python(stored)
        return self._latest.get(key)

    def put(self, key: str, record: _Record) -> None:
        self._latest[key] = record
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            write_json(self._file(key), asdict(cast(Any, record)))

    def _file(self, key: str) -> Path:
        return self._folder / f"v{_VERSION}-{key}.json"
