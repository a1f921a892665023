"""Sorts a hashed store's partitions as Ray tasks. They reach a bucket themselves, and the driver's disk by an actor."""

import os
import uuid
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from raygnn.runtime import cluster
from raygnn.runtime.calls import Deadline, answer, finished, guarded
from raygnn.runtime.readings import local_folder
from raygnn.spec.errors import Fault, counted
from raygnn.spec.units import MB
from raygnn.storage.folders import Folder, LocalFolder

if TYPE_CHECKING:
    from raygnn.graph.hashed.dealing import Shelf
    from raygnn.graph.hashed.sorting import SortedPartition, Sorting
    from raygnn.spec.job import Resources

BLOCK_BYTES = 4 * MB


@ray.remote(num_cpus=0)
class Depot:
    """Runs on the driver's node. Any call may be repeated, so Ray may restart it."""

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
            raise Fault(f"the driver's node could not use {self._incoming.parent}: {error}. Make room there") from None


@dataclass(frozen=True)
class _DriversFolder:
    folder: Folder
    depot: Any
    deadline: Deadline

    def read_range(self, name: str, start: int, size: int) -> bytes:
        spans = [(at, min(BLOCK_BYTES, start + size - at)) for at in range(start, start + size, BLOCK_BYTES)]
        return b"".join(self._ask(f"send {name}", self.depot.read.remote(self.folder, name, *span)) for span in spans)

    def take(self, name: str, file: Path) -> None:
        upload = uuid.uuid4().hex
        for index, block in enumerate(LocalFolder(file.parent).blocks(file.name, BLOCK_BYTES)):
            self._ask(f"save {name}", self.depot.write.remote(upload, index * BLOCK_BYTES, block))
        self._ask(f"save {name}", self.depot.finish.remote(upload, self.folder, name))

    def _ask(self, doing: str, call: ray.ObjectRef) -> Any:
        return answer("the driver's node", call, doing, self.deadline)


@ray.remote(num_cpus=1, max_calls=1)  # A worker that stayed would keep its memory from the job's actors.
@guarded
def sort_partition(
    sorting: "Sorting", partition: int, home: str, depot: Any, local_dir: str | None, deadline: Deadline
) -> "SortedPartition":
    away = depot is not None and ray.get_runtime_context().get_node_id() != home
    runs: Shelf = _DriversFolder(sorting.runs, depot, deadline) if away else sorting.runs
    store: Shelf = _DriversFolder(sorting.store, depot, deadline) if away else sorting.store
    beside_store = depot is not None and not away  # Files can then be moved there without a copy.
    drafts = sorting.runs.drafts if beside_store else local_folder(local_dir)
    try:
        return sorting.sort(partition, runs, store, drafts)
    except OSError as error:
        remedy = f"Make room in {drafts}" + ("" if beside_store else ", or set resources.local_dir")
        if "://" in str(error.filename):
            remedy = "Every node needs credentials of its own for the store's bucket"
        raise Fault(f"{os.uname().nodename} could not sort partition {partition}: {error}. {remedy}") from None


def sort_anywhere(
    resources: "Resources", sorting: "Sorting", partitions: Sequence[int], say: Callable[[str], None]
) -> Generator["SortedPartition", None, None]:
    """Use the cluster that there is. Without one, this process does the work."""
    from raygnn.graph.hashed.sorting import sort_here

    if (address := cluster.existing_cluster()) is None:
        yield from sort_here(sorting, partitions, say)
        return
    deadline = Deadline(resources.start_timeout_s, "resources.start_timeout_s")
    with cluster.connected(address, say), ExitStack() as stack:
        say(f"Sorting {counted(len(partitions), 'partition')} as Ray tasks")
        home, depot, retries = ray.get_runtime_context().get_node_id(), None, resources.max_failures
        if isinstance(sorting.runs.location, Path):
            options = {"label_selector": {"ray.io/node-id": home}, "max_restarts": retries, "max_task_retries": retries}
            depot = Depot.options(**options).remote(sorting.runs.location / "incoming")  # type: ignore[attr-defined]
            stack.callback(ray.kill, depot)
        sizes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        most = max((size.get("memory", 0) for size in sizes if size.get("CPU", 0) >= 1), default=sorting.task_bytes)
        task = sort_partition.options(
            memory=int(min(sorting.task_bytes, most)), max_retries=retries, scheduling_strategy="SPREAD"
        )
        shared = ray.put(sorting)
        calls = {task.remote(shared, p, home, depot, resources.local_dir, deadline): p for p in partitions}
        try:
            while calls:
                if not (done := finished(calls, deadline.seconds)):
                    raise deadline.passed(f"a task with a free CPU to sort one of {counted(len(calls), 'partition')}")
                yield answer(f"the task of partition {calls.pop(done[0])}", done[0], "sort its edges", deadline)
        finally:
            for call in calls:
                ray.cancel(call, force=True)
