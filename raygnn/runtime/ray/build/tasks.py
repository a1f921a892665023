"""Support for the Ray tasks that build a store: access to the driver's disk, and waiting for their results."""

import time
import uuid
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from raygnn.control.calls import Deadline
from raygnn.control.sharing.holdings import job_of
from raygnn.runtime.ray import gcs, internals
from raygnn.runtime.ray.calls import UNCOUNTED, RayFuture, finished, guarded, on_node
from raygnn.runtime.ray.registry import RayRegistry
from raygnn.spec.errors import Fault, counted
from raygnn.spec.units import MB
from raygnn.storage.failures import explain
from raygnn.storage.folders import Folder, LocalFolder

BLOCK_BYTES = 4 * MB
_HEAD_PERIOD_S = 1


@ray.remote(num_cpus=0, **UNCOUNTED)
class FileServer:
    """The actor that reads and writes the driver's disk for other nodes.

    Calls are idempotent, so Ray may retry them.
    """

    def __init__(self, incoming: Path) -> None:
        self._incoming = incoming

    @guarded
    def read(self, folder: Folder, name: str, start: int, size: int) -> bytes:
        with self._on_disk():
            return folder.read_range(name, start, size)

    @guarded
    def write(self, upload: str, start: int, block: bytes) -> None:
        with self._on_disk():
            self._incoming.mkdir(exist_ok=True)
            (self._incoming / upload).touch()
            with (self._incoming / upload).open("r+b") as file:
                file.seek(start)
                file.write(block)

    @guarded
    def finish(self, upload: str, folder: Folder, name: str) -> None:
        with self._on_disk():
            if (self._incoming / upload).exists():
                folder.take(name, self._incoming / upload)

    @contextmanager
    def _on_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Fault(f"the driver's node could not use {self._incoming.parent}: {explain(error)}") from None


@dataclass(frozen=True)
class DriverFolder:
    """A folder on the driver's disk, as a task on another node reaches it through the `FileServer`."""

    folder: Folder
    file_server: Any
    deadline: Deadline

    def read_range(self, name: str, start: int, size: int) -> bytes:
        spans = [(at, min(BLOCK_BYTES, start + size - at)) for at in range(start, start + size, BLOCK_BYTES)]
        return b"".join(
            self._ask(f"send {name}", self.file_server.read.remote(self.folder, name, *span)) for span in spans
        )

    def take(self, name: str, file: Path) -> None:
        upload = uuid.uuid4().hex
        for index, block in enumerate(LocalFolder(file.parent).blocks(file.name, BLOCK_BYTES)):
            self._ask(f"save {name}", self.file_server.write.remote(upload, index * BLOCK_BYTES, block))
        self._ask(f"save {name}", self.file_server.finish.remote(upload, self.folder, name))

    def _ask(self, doing: str, call: ray.ObjectRef) -> Any:
        return RayFuture[Any]("the driver's node", call).result(doing, self.deadline)


def on_this_node() -> dict[str, Any]:
    return on_node(ray.get_runtime_context().get_node_id())


def cpu_is_free(node_id: str | None = None) -> bool:
    """Tell whether a task could start now, on this node or on any. Trainers and Tune trials may hold every CPU."""
    free = gcs.ask(internals.unreserved_resources)
    return any(amounts.get("CPU", 0) >= 1 for each, amounts in free.items() if node_id in (None, each))


@contextmanager
def file_server_here(incoming: Path, retries: int) -> Iterator[Any]:
    name = f"raygnn-{uuid.uuid4().hex[:6]} store builder"
    file_server = FileServer.options(  # type: ignore[attr-defined]
        **on_this_node(), name=name, max_restarts=retries, max_task_retries=retries
    ).remote(incoming)
    try:
        yield file_server
    finally:
        ray.kill(file_server)


def as_finished(
    calls: Mapping[ray.ObjectRef, str], verb: str, noun: str, deadline: Deadline
) -> Generator[tuple[ray.ObjectRef, Any], None, None]:
    """Yield each task's reference and result as it finishes. Closing the iterator cancels the rest.

    `calls` names what each task works on. Those names, `verb` and `noun` are for error messages. The deadline starts
    again if raygnn's jobs have taken the CPUs meanwhile.
    """
    left = [RayFuture[Any](f"the task of {name}", call) for call, name in calls.items()]
    try:
        while left:
            end = time.monotonic() + deadline.seconds
            while not (done := finished(left, min(_HEAD_PERIOD_S, deadline.seconds))):
                gcs.check()
                if time.monotonic() >= end and _jobs_hold_the_cpus():
                    end = time.monotonic() + deadline.seconds
                elif time.monotonic() >= end:
                    raise deadline.passed(f"a task with a free CPU to {verb} one of {counted(len(left), noun)}")
            left.remove(done[0])
            yield done[0].ref, done[0].result(f"{verb} it", deadline)
    finally:
        for call in left:
            ray.cancel(call.ref, force=True)


def _jobs_hold_the_cpus() -> bool:
    return not cpu_is_free() and any(job_of(each.name) and each.amounts.get("CPU") for each in RayRegistry().reserved())
