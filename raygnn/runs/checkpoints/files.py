"""A run's checkpoint files. A checkpoint is written atomically, and its checksums are verified before it is used."""

import json
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import xxhash

from raygnn.graph.format.manifest import Manifest
from raygnn.planning.memory.footprint import LARGE_STATE
from raygnn.runs.checkpoints.states import SavedState, StateFile
from raygnn.spec.errors import Fault, InputError
from raygnn.storage import records
from raygnn.storage.atomic import draft_in
from raygnn.storage.folders import Folder, LocalFolder
from raygnn.storage.npy import NpyAppender, map_array, read_header

CHECKPOINT_FORMAT, CHECKPOINT_VERSION = "raygnn-checkpoint", 2
RECORD, STATE = "checkpoint.json", "trainer.safetensors"
_NAME = re.compile(r"(\d+)-step-\d+")
_OWN_FILE = re.compile(r"\.?(checkpoint\.json|trainer\.safetensors|learned-\d+-\d+(\.[0-9a-f]{32})?\.npy)(\.draft)?")
_TOKEN = re.compile(r"\.[0-9a-f]{32}")


@dataclass(frozen=True)
class Checkpoint:
    """A trainer's serialised `state` and the run's history, after `step` optimiser updates."""

    step: int
    history: dict[str, Any]
    """`History.to_dict()`. Its floats survive JSON exactly, including NaN and the infinities."""
    state: SavedState
    name: str = field(default="", compare=False)
    """The name of its folder, once it has been written."""
    assignment: str | None = field(default=None, compare=False)
    """The hash of the store's partition assignment, from `Manifest.assignment`. Version 1 has none."""
    table_rows: Mapping[str, int] = field(default_factory=dict, compare=False)
    """The number of rows in each file of learned embeddings."""

    def fits(self, manifest: Manifest) -> bool:
        """Return whether the learned embeddings, which are saved by partition and row, match this store's nodes."""
        sizes = {
            table_file(partition, index): each.offsets[partition + 1] - each.offsets[partition]
            for index, each in enumerate(manifest.node_types)
            for partition in range(manifest.partitions)
        }
        is_same = self.assignment in (None, manifest.assignment) and self.table_rows.items() <= sizes.items()
        return is_same or not self.table_rows


def table_file(partition: int, node_type: int) -> str:
    return f"learned-{partition}-{node_type}.npy"


class Tables(Protocol):
    """A snapshot of the learned embeddings, which stays with the partitions. Each table can be taken once."""

    @property
    def files(self) -> list[str]:
        """The `table_file` of each table."""

    def upload(self, uris: Mapping[str, str], on_progress: Callable[[], None], /) -> dict[str, str]:
        """Have the partitions write each file to its URI. Return the checksums of those that they could write."""

    def blocks(self, file: str, /) -> Iterator[np.ndarray]:
        """Yield a table's rows in blocks."""


class _Damaged(Exception):
    pass


class Checkpoints:
    """A run's `checkpoints/` folder, which keeps the newest `keep` valid checkpoints."""

    def __init__(
        self,
        folder: Folder,
        keep: int,
        say: Callable[[str], None],
        confirm: Callable[[], None] = lambda: None,
        assignment: str | None = None,
    ) -> None:
        """`confirm` is called before each change to the folder, and raises to forbid it."""
        assert keep >= 1
        self._folder, self._keep, self._say, self._confirm = folder, keep, say, confirm
        self._assignment = assignment

    @property
    def drafts(self) -> Path:
        """The local folder in which to prepare a checkpoint's files."""
        return self._folder.drafts

    def latest(self) -> Checkpoint | None:
        """Return the newest valid checkpoint, and warn about any damaged one that is newer."""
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

    def write(
        self, checkpoint: Checkpoint, tables: Tables | None = None, on_progress: Callable[[], None] = lambda: None
    ) -> str:
        """Write a checkpoint, prune old ones, and return its name. After an `OSError` the old ones are unchanged."""
        earlier = self._newest_first()
        name = f"{earlier[0][0] + 1 if earlier else 1:06}-step-{checkpoint.step}"
        try:
            hashes = {} if tables is None else self._write_tables(name, tables, on_progress)
            values = {
                "format": CHECKPOINT_FORMAT,
                "version": CHECKPOINT_VERSION,
                "step": checkpoint.step,
                "history": checkpoint.history,
                "assignment": self._assignment,
                "files": {STATE: self._write_state(f"{name}/{STATE}", checkpoint.state), **hashes},
            }
            record = json.dumps({**values, "checksum": _checksum(values)}).encode() + b"\n"
            self._confirm()
            self._folder.write(f"{name}/{RECORD}", record)
        except (OSError, Fault):
            with suppress(OSError):
                self._delete(name)
            raise
        try:
            self._prune([name for _, name in earlier])
        except OSError as error:
            self._say(f"Warning: could not remove old checkpoints from {self._folder}: {error}")
        return name

    def clear(self) -> None:
        for _, name in reversed(self._newest_first()):
            self._delete(name)

    @contextmanager
    def table(self, name: str, file: str) -> Iterator[Callable[[], np.ndarray]]:
        """Yield a function that memory-maps one of a checkpoint's tables. From a bucket, it is downloaded first."""
        stored = self._stored_names(name)[file]
        with (self._folder / name).fetched([stored]) as folder:
            yield partial(map_array, folder / stored)

    def table_uris(self, name: str) -> dict[str, str]:
        """Return the URI of each of a checkpoint's tables, by `table_file`. A checkpoint on a disk has none."""
        if isinstance(self._folder.location, Path):
            return {}
        return {file: str(self._folder / name / stored) for file, stored in self._stored_names(name).items()}

    def _stored_names(self, name: str) -> dict[str, str]:
        values = records.decode((self._folder / name).read(RECORD), CHECKPOINT_FORMAT) or {}
        return {_TOKEN.sub("", stored): stored for stored in values.get("files", ()) if stored != STATE}

    def _write_tables(self, name: str, tables: Tables, on_progress: Callable[[], None]) -> dict[str, str]:
        """Return the tables' checksums by their stored names. Those that no partition has uploaded pass through here.

        A partition holds no lease, and its upload may end long after this run has lost its own. So in a bucket each
        name has a random token. A late upload then overwrites nothing, and counts only if a fenced record names it.
        """
        stored, uploaded = {file: file for file in tables.files}, dict[str, str]()
        if not isinstance(self._folder.location, Path):
            token = uuid.uuid4().hex
            stored = {file: file.replace(".npy", f".{token}.npy") for file in stored}
            self._confirm()
            uploaded = tables.upload({file: str(self._folder / name / stored[file]) for file in stored}, on_progress)
        return {
            each: uploaded.get(file) or self._write_table(f"{name}/{each}", tables.blocks(file), on_progress)
            for file, each in stored.items()
        }

    def _write_state(self, name: str, state: SavedState) -> str:
        if isinstance(state, StateFile):
            return self._write_file(name, state.copy_to)
        self._confirm()
        self._folder.write(name, state)
        return xxhash.xxh3_128_hexdigest(state)

    def _write_table(self, name: str, blocks: Iterator[np.ndarray], on_progress: Callable[[], None]) -> str:
        def fill(path: Path) -> None:
            first = next(blocks)
            table = NpyAppender(path, first.dtype, first.shape[1:])
            for block in chain([first], blocks):
                table.append(block)
                on_progress()

        return self._write_file(name, fill)

    def _write_file(self, name: str, fill: Callable[[Path], None]) -> str:
        """Have `fill` write a local file, move that into the folder, and return its checksum."""
        with draft_in(self._folder.drafts) as draft:
            fill(draft / "file")
            digest = LocalFolder(draft).checksum("file")
            self._confirm()
            self._folder.take(name, draft / "file")
        return digest

    def _newest_first(self) -> list[tuple[int, str]]:
        matches = filter(None, map(_NAME.fullmatch, self._folder.names()))
        return sorted(((int(match[1]), match[0]) for match in matches), reverse=True)

    def _read(self, name: str, *, hashes_tables: bool = True) -> Checkpoint | None:
        """Read and verify a checkpoint. Return None if its write never finished, and raise if it is damaged."""
        folder = self._folder / name
        try:
            values = records.decode(folder.read(RECORD), CHECKPOINT_FORMAT) or {}
        except FileNotFoundError:
            return None
        checksum, version = values.pop("checksum", None), values.get("version")
        # If the checksum fits another version that we know, then `version` is corrupted, and not from a newer raygnn.
        versions = [
            each for each in range(1, CHECKPOINT_VERSION + 1) if checksum == _checksum(values | {"version": each})
        ]
        if not versions and isinstance(version, int) and version > CHECKPOINT_VERSION:
            records.check_version(folder, values, CHECKPOINT_VERSION)
        if version not in versions:
            raise _Damaged(f"{RECORD} does not match its checksum")
        file = STATE
        try:
            sizes = folder.sizes()
            state = StateFile(folder, STATE) if sizes.get(STATE, 0) > LARGE_STATE else folder.read(STATE)
            for file, expected in values["files"].items():
                if file != STATE and file in sizes and not hashes_tables:
                    continue
                held = state if file == STATE and isinstance(state, bytes) else None
                if (folder.checksum(file) if held is None else xxhash.xxh3_128_hexdigest(held)) != expected:
                    raise _Damaged(f"{file} does not match its checksum")
            rows = {_TOKEN.sub("", each): _count_rows(folder, each) for each in values["files"] if each != STATE}
        except ValueError:
            raise _Damaged("a table's header is damaged") from None
        except FileNotFoundError:
            raise _Damaged(f"{file} is missing") from None
        return Checkpoint(values["step"], values["history"], state, name, values.get("assignment"), rows)

    def _prune(self, earlier: list[str]) -> None:
        kept = 1
        for name in earlier:
            if kept < self._keep and self._is_whole(name):
                kept += 1
            else:
                self._delete(name)

    def _is_whole(self, name: str) -> bool:
        """Tell whether a checkpoint is worth keeping. Its tables are not downloaded for that."""
        try:
            return self._read(name, hashes_tables=isinstance(self._folder.location, Path)) is not None
        except (_Damaged, InputError):
            return False

    def _delete(self, name: str) -> None:
        self._confirm()
        self._folder.delete(f"{name}/{RECORD}")  # First, so that a kill leaves it unfinished and not damaged.
        for file in filter(_OWN_FILE.fullmatch, (self._folder / name).names()):
            self._folder.delete(f"{name}/{file}")


def _count_rows(folder: Folder, file: str) -> int:
    with folder.open(file) as opened:
        return read_header(opened)[0][0]


def _checksum(values: Mapping[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values).encode())
