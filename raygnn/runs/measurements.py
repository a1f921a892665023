"""What trainers were measured to take, kept so that later runs of a like job are planned with it."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from pydantic import TypeAdapter

from raygnn.planning.memory.estimates import Measured
from raygnn.storage.atomic import write_json

_VERSION = 1


class Measurements:
    """A cache: a file that cannot be read or written only costs a start that is more careful."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._latest: dict[str, Measured] = {}

    def get(self, key: str) -> Measured | None:
        if key not in self._latest:
            with suppress(OSError, ValueError):
                self._latest[key] = TypeAdapter(Measured).validate_python(json.loads(self._file(key).read_bytes()))
        return self._latest.get(key)

    def put(self, key: str, measured: Measured) -> None:
        self._latest[key] = measured
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            write_json(self._file(key), asdict(measured))

    def _file(self, key: str) -> Path:
        return self._folder / f"v{_VERSION}-{key}.json"
