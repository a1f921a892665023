"""A run's checkpoints: each appears whole or not at all, and is checked before it is used."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import xxhash

from raygnn.spec.errors import Fault, InputError
from raygnn.storage import records
from raygnn.storage.atomic import draft_in
from raygnn.storage.folders import BLOCK_BYTES, Folder, LocalFolder
from raygnn.storage.npy import NpyAppender, map_array

CHECKPOINT_FORMAT, CHECKPOINT_VERSION = "raygnn-checkpoint", 1
RECORD, STATE = "checkpoint.json", "trainer.safetensors"
_NAME = re.compile(r"(\d+)-step-\d+")


@dataclass(frozen=True)
class Checkpoint:
    step: int
    history: dict[str, Any]
    """JSON values. Floats come back exactly, NaN and the infinities too."""
    state: bytes
    name: str = field(default="", compare=False)
    """Of its folder, once it has one."""


Tables = Mapping[str, Callable[[], Iterator[np.ndarray]]]
"""Arrays that are too large to hold, by their files' names. Each comes in blocks of rows."""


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

    def write(self, checkpoint: Checkpoint, tables: Tables | None = None) -> str:
        """Return the new checkpoint's name. After an `OSError` the earlier ones are as they were."""
        earlier = self._newest_first()
        name = f"{earlier[0][0] + 1 if earlier else 1:06}-step-{checkpoint.step}"
        try:
            hashes = {file: self._write_table(f"{name}/{file}", blocks()) for file, blocks in (tables or {}).items()}
            values = {
                "format": CHECKPOINT_FORMAT,
                "version": CHECKPOINT_VERSION,
                "step": checkpoint.step,
                "history": checkpoint.history,
                "files": {STATE: xxhash.xxh3_128_hexdigest(checkpoint.state), **hashes},
            }
            record = json.dumps({**values, "checksum": _checksum(values)}).encode() + b"\n"
            for file, data in ((STATE, checkpoint.state), (RECORD, record)):
                self._confirm()
                self._folder.write(f"{name}/{file}", data)
        except (OSError, Fault):
            with suppress(OSError):
                self._delete(name)
            raise
        try:
            self._prune([name for _, name in earlier])
        except OSError as error:
            self._say(f"Warning: could not remove old checkpoints from {self._folder}: {error}")
        return name

    @contextmanager
    def table(self, name: str, file: str) -> Iterator[Callable[[], np.ndarray]]:
        """Yield the function that maps one of a checkpoint's tables."""
        with (self._folder / name).fetched([file]) as folder:
            yield partial(map_array, folder / file)

    def _write_table(self, name: str, blocks: Iterator[np.ndarray]) -> str:
        with draft_in(self._folder.drafts) as draft:
            first = next(blocks)
            table = NpyAppender(draft / "table", first.dtype, first.shape[1:])
            for block in chain([first], blocks):
                table.append(block)
            digest = _digest(LocalFolder(draft), "table")
            self._confirm()
            self._folder.take(name, table.path)
        return digest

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
        file = STATE
        try:
            state = folder.read(STATE)
            for file, expected in values["files"].items():
                if (xxhash.xxh3_128_hexdigest(state) if file == STATE else _digest(folder, file)) != expected:
                    raise _Damaged(f"{file} does not match its checksum")
        except FileNotFoundError:
            raise _Damaged(f"{file} is missing") from None
        return Checkpoint(values["step"], values["history"], state, name)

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


def _digest(folder: Folder, file: str) -> str:
    digest = xxhash.xxh3_128()
    for block in folder.blocks(file, BLOCK_BYTES):
        digest.update(block)
    return digest.hexdigest()
