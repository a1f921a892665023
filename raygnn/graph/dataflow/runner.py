"""`Runner`, which executes a step's tasks, and the one that uses this process's threads."""

from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from raygnn.graph.dataflow.arrays import forget_whole_arrays
from raygnn.graph.dataflow.shared import DirectFolder, SharedFolder
from raygnn.graph.dataflow.tasks import Task
from raygnn.spec.errors import InputError
from raygnn.spec.units import MB, format_size, round_up
from raygnn.storage.folders import Folder

_Result = TypeVar("_Result")

SMALL_STEP_BYTES = 32 * MB
"""A step whose tasks need less than this in all is quicker to do in the driver than to hand out."""
LIBRARY_BYTES = 250 * MB
"""What a process takes before it runs a task."""


class TaskTooLarge(InputError):
    """No node has the memory for a task. The input is not at fault, so the build can be resumed with more."""


class Runner(Protocol):
    def run(self, step: str, tasks: Sequence[Task[_Result]]) -> Generator[_Result, None, None]:
        """Yield the tasks' results in order, and raise the error of the first that fails. Closing stops the rest."""

    def share(self, folder: Folder, drafts: Path | None) -> SharedFolder:
        """Return `folder` in a form that tasks can use. `drafts` is as for `DirectFolder`, or None to only read."""


@dataclass(frozen=True)
class ThreadRunner:
    """Runs tasks in this process, as many at once as its cores and its memory allow."""

    threads: int = 1
    memory: int | None = None
    """The bytes that the process may use, if they are bounded."""

    def run(self, step: str, tasks: Sequence[Task[_Result]]) -> Generator[_Result, None, None]:
        largest = max((each.needs.memory for each in tasks), default=0)
        if not self.has_room(largest):
            raise too_large(step, largest, self.memory or 0)
        room = len(tasks) if self.memory is None else (self.memory - LIBRARY_BYTES) // max(largest, 1)
        try:
            if is_small(tasks) or (threads := min(self.threads, room, len(tasks))) < 2:
                yield from (each.call() for each in tasks)
            else:
                yield from _on_threads(tasks, threads)
        finally:
            forget_whole_arrays()

    def share(self, folder: Folder, drafts: Path | None) -> SharedFolder:
        return DirectFolder(folder, drafts)

    def has_room(self, memory: int) -> bool:
        return self.memory is None or memory <= max(SMALL_STEP_BYTES, self.memory - LIBRARY_BYTES)


def is_small(tasks: Sequence[Task[object]]) -> bool:
    return sum(each.needs.memory for each in tasks) < SMALL_STEP_BYTES


def tasks_at_once(budget: int, cores: int, memory: int) -> int:
    """Return how many tasks of `memory` bytes a node can run at a time, each in a process of its own."""
    return max(0, min(cores, budget // (LIBRARY_BYTES + memory)))


def too_large(step: str, memory: int, room: int) -> TaskTooLarge:
    """Return the error for a task of `memory` bytes, when no node has more than `room` for the job."""
    return TaskTooLarge(
        f"The build's step {step!r} needs {format_size(memory + LIBRARY_BYTES)} on one node, and the job may use "
        f"{format_size(room)} at most. Give it {round_up(memory + LIBRARY_BYTES)}: raise resources.memory_per_node, "
        "free some memory, or add a larger node"
    )


def _on_threads(tasks: Sequence[Task[_Result]], threads: int) -> Generator[_Result, None, None]:
    pool = ThreadPoolExecutor(threads, "raygnn-build")
    try:
        calls = deque[Future[_Result]](pool.submit(each.call) for each in tasks)
        while calls:
            yield calls.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
