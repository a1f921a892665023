"""How tasks reach a folder on the driver's disk: directly if their node has it mounted, and else through an actor."""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import ray

from raygnn.control.calls import Deadline
from raygnn.graph.dataflow.shared import DirectFolder, Span
from raygnn.graph.dataflow.tasks import batches
from raygnn.runtime.ray.calls import UNCOUNTED, Failure, RayFuture
from raygnn.spec.units import MB

_MESSAGE_BYTES = 8 * MB


@dataclass(frozen=True)
class Stamp:
    """A file of the driver's. A node that finds the same file at its path is taken to have that disk mounted."""

    path: Path
    size: int
    changed_ns: int

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        status = path.stat()
        return cls(path, status.st_size, status.st_mtime_ns)


@cache
def is_here(stamp: Stamp) -> bool:
    try:
        return Stamp.of(stamp.path) == stamp
    except OSError:
        return False


@ray.remote(num_cpus=0, **UNCOUNTED)
class FileServer:
    """The actor that reads and writes the driver's disk for other nodes. Ray may repeat any of its calls."""

    def call(self, function: Any, *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except OSError as error:
            return Failure(error)


@dataclass(frozen=True)
class DriverFolder:
    """The `SharedFolder` for a folder on the driver's disk."""

    direct: DirectFolder
    stamp: Stamp
    server: str
    """The name of the `FileServer`."""
    deadline: Deadline

    def read(self, spans: Sequence[Span], out: np.ndarray) -> None:
        if is_here(self.stamp):
            return self.direct.read(spans, out)
        parts = [
            Span(name, start + at, min(_MESSAGE_BYTES, size - at))
            for name, start, size in spans
            for at in range(0, size, _MESSAGE_BYTES)
        ]
        done = 0
        for batch in batches(parts, [part.size for part in parts], _MESSAGE_BYTES):
            data = self._ask(f"send {batch[0].name}", _read, batch)
            out[done : (done := done + len(data))] = data

    def write(self, name: str, blocks: Iterable[bytes | memoryview], size: int, *, sync: bool) -> None:
        if is_here(self.stamp):
            return self.direct.write(name, blocks, size, sync=sync)
        draft, done = uuid.uuid4().hex, 0
        for data in _messages(blocks):
            self._ask(f"save {name}", _write, draft, done, data)
            done += len(data)
        self._ask(f"save {name}", _place, draft, name, sync)

    def size(self, name: str) -> int:
        return (
            self.direct.size(name) if is_here(self.stamp) else int(self._ask(f"find {name}", DirectFolder.size, name))
        )

    def _ask(self, doing: str, function: Any, *arguments: Any) -> Any:
        call = _server(self.server).call.remote(function, self.direct, *arguments)
        return RayFuture[Any]("the driver's node", call).result(doing, self.deadline)


@cache
def _server(name: str) -> Any:
    return ray.get_actor(name)


def _messages(blocks: Iterable[bytes | memoryview]) -> Iterator[np.ndarray]:
    """Cut and join blocks into messages of one size. There is at least one."""
    held = bytearray()
    for block in blocks:
        for start in range(0, len(block), _MESSAGE_BYTES):
            held += block[start : start + _MESSAGE_BYTES]
            if len(held) >= _MESSAGE_BYTES:
                yield np.frombuffer(held, np.uint8)
                held = bytearray()
    yield np.frombuffer(held, np.uint8)


def _read(folder: DirectFolder, spans: Sequence[Span]) -> np.ndarray:
    folder.read(spans, out := np.empty(sum(span.size for span in spans), np.uint8))
    return out


def _write(folder: DirectFolder, draft: str, start: int, data: np.ndarray) -> None:
    with folder.new_draft(draft).open("r+b" if start else "wb") as file:
        file.seek(start)
        file.write(data.data)


def _place(folder: DirectFolder, draft: str, name: str, sync: bool) -> None:
    if (path := folder.new_draft(draft)).exists():
        folder.place(path, name, sync=sync)
