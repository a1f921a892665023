"""A run's checkpoints: each appears whole or not at all, and is checked before it is used."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import xxhash

from raygnn.spec.errors import InputError
from raygnn.storage import records
from raygnn.storage.folders import Folder

CHECKPOINT_FORMAT, CHECKPOINT_VERSION = "raygnn-checkpoint", 1
RECORD, STATE = "checkpoint.json", "trainer.safetensors"
_NAME = re.compile(r"(\d+)-step-\d+")


@dataclass(frozen=True)
class Checkpoint:
    step: int
    history: dict[str, Any]
    """JSON values. Floats come back exactly, NaN and the infinities too."""
    state: bytes


class _Damaged(Exception):
    pass


class Checkpoints:
    def __init__(
        self, folder: Folder, keep: int, say: Callable[[str], None], confirm: Callable[[], None] = lambda: None
    ) -> None:
        """`confirm` is called before each change to the folder, and raises to forbid it."""
        assert keep >= 1
        self._folder, self._keep, self._say, self._confirm = folder, keep, say, confirm

    def latest(self) -> Checkpoint | None:
        """Return the newest one that is whole."""
        damaged = False
        for _, name in self._newest_first():
            try:
                if (checkpoint := self._read(name)) is not None:
                    return checkpoint
            except _Damaged as problem:
                self._say(f"Warning: skipping the damaged checkpoint {self._folder / name}: {problem}")
                damaged = True
        if damaged:
            self._say(f"Warning: no checkpoint in {self._folder} is whole")
        return None

    def write(self, checkpoint: Checkpoint) -> str:
        """Return the new checkpoint's name. After an `OSError` the earlier ones are as they were."""
        earlier = self._newest_first()
        name = f"{earlier[0][0] + 1 if earlier else 1:06}-step-{checkpoint.step}"
        values = {
            "format": CHECKPOINT_FORMAT,
            "version": CHECKPOINT_VERSION,
            "step": checkpoint.step,
            "history": checkpoint.history,
            "files": {STATE: xxhash.xxh3_128_hexdigest(checkpoint.state)},
        }
        record = json.dumps({**values, "checksum": _checksum(values)}).encode() + b"\n"
        try:
            for file, data in ((STATE, checkpoint.state), (RECORD, record)):
                self._confirm()
                self._folder.write(f"{name}/{file}", data)
        except OSError:
            with suppress(OSError):
                self._delete(name)
            raise
        try:
            self._prune([name for _, name in earlier])
        except OSError as error:
            self._say(f"Warning: could not remove old checkpoints from {self._folder}: {error}")
        return name

    def _newest_first(self) -> list[tuple[int, str]]:
        matches = filter(None, map(_NAME.fullmatch, self._folder.names()))
        return sorted(((int(match[1]), match[0]) for match in matches), reverse=True)

    def _read(self, name: str) -> Checkpoint | None:
        """Return None for a write that never finished."""
        folder = self._folder / name
        try:
            values = records.decode(folder.read(RECORD), CHECKPOINT_FORMAT) or {}
        except FileNotFoundError:
            return None
        checksum, version = values.pop("checksum", None), values.get("version")
        # A record that differs from one of ours in the version alone has had that digit changed.
        ours = checksum == _checksum(values | {"version": CHECKPOINT_VERSION})
        if not ours and isinstance(version, int) and version > CHECKPOINT_VERSION:
            records.check_version(folder, values, CHECKPOINT_VERSION)
        if not ours or version != CHECKPOINT_VERSION:
            raise _Damaged(f"{RECORD} does not match its checksum")
        files = {}
        for file, expected in values["files"].items():
            try:
                files[file] = folder.read(file)
            except FileNotFoundError:
                raise _Damaged(f"{file} is missing") from None
            if xxhash.xxh3_128_hexdigest(files[file]) != expected:
                raise _Damaged(f"{file} does not match its checksum")
        return Checkpoint(values["step"], values["history"], files[STATE])

    def _prune(self, earlier: list[str]) -> None:
        kept = 1
        for name in earlier:
            if kept < self._keep and self._is_whole(name):
                kept += 1
            else:
                self._delete(name)

    def _is_whole(self, name: str) -> bool:
        try:
            return self._read(name) is not None
        except (_Damaged, InputError):
            return False

    def _delete(self, name: str) -> None:
        self._confirm()
        self._folder.delete(f"{name}/{RECORD}")  # First, so that a kill leaves it unfinished and not damaged.
        self._folder.delete(name)


def _checksum(values: Mapping[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values).encode())
