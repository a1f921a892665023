"""`RayRunner`: runs a build's tasks on the builders of a Ray cluster, and runs them again if a builder is lost."""

import time
import uuid
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Generic, TypeVar

import ray

from raygnn.control.calls import Deadlines, WorkerLost
from raygnn.graph.dataflow.arrays import forget_whole_arrays
from raygnn.graph.dataflow.runner import ThreadRunner, is_small
from raygnn.graph.dataflow.shared import DirectFolder, SharedFolder
from raygnn.graph.dataflow.tasks import Task
from raygnn.runtime.ray import cluster, gcs
from raygnn.runtime.ray.build.driver_disk import DriverFolder, FileServer, Stamp
from raygnn.runtime.ray.build.pool import LOOK_PERIOD_S, START_PATIENCE_S, BuilderPool, Slot
from raygnn.runtime.ray.calls import RayFuture, finished, on_node
from raygnn.spec.errors import Fault, InputError, RunError, TimedOut, counted
from raygnn.spec.job import Resources
from raygnn.spec.units import MB
from raygnn.storage.folders import Folder

_Result = TypeVar("_Result")

WORTH_STARTING_BYTES = 256 * MB
"""A step whose tasks need less than this in all takes about as long as builders take to start."""


class RayRunner:
    """The `Runner` for a cluster. It connects only once a step is large enough, and leaves small ones to `here`."""

    def __init__(self, address: str, resources: Resources, here: ThreadRunner, say: Callable[[str], None]) -> None:
        self._address, self.resources, self._here, self.say = address, resources, here, say
        self._name, self._stack = f"raygnn-{uuid.uuid4().hex[:6]}", ExitStack()
        self.deadline, self.stamps = Deadlines.of(resources).starting, list[Stamp]()
        self._spares_driver = bool(resources.placement.partitions)
        self._pool: BuilderPool | None = None
        self._server: Any = None

    def close(self) -> None:
        self._stack.close()

    def share(self, folder: Folder, drafts: Path | None) -> SharedFolder:
        direct = DirectFolder(folder, drafts)
        if not isinstance(folder.location, Path):
            self._spares_driver = True
            return direct
        if drafts is None:  # It is only read.
            stamp = Stamp.of(folder.location / min(folder.sizes()))
        else:
            (mark := direct.new_draft(uuid.uuid4().hex)).touch()
            stamp = Stamp.of(mark)
        self.stamps.append(stamp)
        return DriverFolder(direct, stamp, f"{self._name} file server", self.deadline)

    def run(self, step: str, tasks: Sequence[Task[_Result]]) -> Generator[_Result, None, None]:
        portable = [each for each in tasks if not each.needs.driver]
        if is_small(portable) or (pool := self._pool_for(portable)) is None:
            yield from self._here.run(step, tasks)
            return
        with (
            closing(self._here.run(step, [each for each in tasks if each.needs.driver])) as here,
            closing(_Step(self, pool, step, portable).results()) as there,
        ):
            yield from (next(here if each.needs.driver else there) for each in tasks)

    def serve_files(self, home: str) -> None:
        """Start the `FileServer`, since a builder's node does not have the driver's disk."""
        if self._server is None:
            retries = self.resources.max_failures
            options = {"name": f"{self._name} file server", "max_restarts": retries, "max_task_retries": retries}
            self._server = gcs.ask(FileServer.options(**on_node(home), **options, max_concurrency=8).remote)  # type: ignore[attr-defined]
            self._stack.callback(lambda: gcs.is_lost() or ray.kill(self._server))

    def may_run_here(self, pool: BuilderPool, memory: int) -> bool:
        """Tell whether the placement and the memory allow the driver to do a task in place of a builder."""
        return any(node.id == pool.home for node in pool.nodes) and self._here.has_room(memory)

    def _pool_for(self, tasks: Sequence[Task[Any]]) -> BuilderPool | None:
        """Return the pool, or None if the driver should do these tasks.

        It should while no builder can start, as when other jobs hold every CPU, if the placement allows its node.
        """
        if self._pool is None:
            if not self._spares_driver and sum(each.needs.memory for each in tasks) < WORTH_STARTING_BYTES:
                return None
            self._stack.enter_context(cluster.connected(self._address, self.say))
            self._pool = self._stack.enter_context(closing(BuilderPool(self._name, self.resources, self.say)))
        pool, memory = self._pool, max(each.needs.memory for each in tasks)
        if pool.has_started:
            return pool
        if pool.working(memory, len(tasks)):
            nodes = counted(sum(node.cpus >= 1 for node in pool.nodes), "node")
            self.say(f"Building the store with tasks on {nodes}, as {self._name}")
        elif self.may_run_here(pool, memory):
            return None
        return pool


class _Step(Generic[_Result]):
    """Hands out one step's tasks, in order, and collects what they return."""

    def __init__(self, runner: RayRunner, pool: BuilderPool, name: str, tasks: Sequence[Task[_Result]]) -> None:
        self._runner, self._pool, self._name, self._tasks = runner, pool, name, tasks
        self._memory, self._waiting = max(each.needs.memory for each in tasks), list(range(len(tasks)))
        self._stamps = {path: Stamp.of(path) for path in frozenset().union(*(each.needs.files for each in tasks))}
        self._outcomes: dict[int, _Result | InputError | RunError] = {}
        self._failures, self._begun, self._active_at = Counter[int](), set[Slot](), time.monotonic()
        self._had_builder_at = self._active_at
        selector = " that resources.placement.partitions selects" * bool(runner.resources.placement.partitions)
        self._wanted, self._has_waited = f"a node{selector} with a free CPU and the memory for {name}", False

    def results(self) -> Generator[_Result, None, None]:
        self._pool.check_room(self._name, self._memory)
        self._active_at = self._had_builder_at = time.monotonic()  # The driver may have done its own tasks first.
        try:
            for index in range(len(self._tasks)):
                while index not in self._outcomes:
                    self._hand_out()
                    self._collect(0 if index in self._outcomes else LOOK_PERIOD_S)
                if isinstance(outcome := self._outcomes.pop(index), InputError | RunError):
                    raise outcome
                yield outcome
        finally:
            forget_whole_arrays()
            for slot in (slot for slot in list(self._pool.slots) if slot.task is not None and not gcs.is_lost()):
                self._pool.remove(slot)

    def _hand_out(self) -> None:
        busy = sum(slot.task is not None for slot in self._pool.slots)
        working = self._pool.working(self._memory, len(self._waiting) + busy)
        if not working and not self._has_waited:
            self._has_waited = True
            self._runner.say(f"Waiting for {self._wanted}")
        for slot in (slot for slot in self._pool.slots if slot not in self._begun):
            self._begun.add(slot)
            slot.files, slot.since = None, time.monotonic()
            slot.call = RayFuture(
                slot.name, slot.actor.begin_step.remote([*self._runner.stamps, *self._stamps.values()])
            )
        for slot in (slot for slot in working if slot.call is None):
            if (index := next((at for at in self._waiting if self._can_run(slot, at)), None)) is not None:
                self._waiting.remove(index)
                run = slot.actor.run.options(name=self._name, enable_task_events=True)
                slot.call, slot.task = RayFuture(slot.name, run.remote(self._tasks[index].call)), index
                slot.since = time.monotonic()
        if self._waiting and self._falls_to_driver(working):
            index = self._waiting.pop(0)
            self._outcomes[index], self._active_at = self._tasks[index].call(), time.monotonic()

    def _falls_to_driver(self, working: Sequence[Slot]) -> bool:
        """Tell whether no builder will take the next task.

        Either it reads a file that no builder's node has, or no builder has been able to start for a while.
        """
        if any(slot.files is not None for slot in working):
            self._had_builder_at = time.monotonic()
            return all(slot.call is None for slot in working)
        is_stalled = time.monotonic() - self._had_builder_at > START_PATIENCE_S
        return is_stalled and self._runner.may_run_here(self._pool, self._memory)

    def _can_run(self, slot: Slot, index: int) -> bool:
        return all(self._stamps[path] in (slot.files or ()) for path in self._tasks[index].needs.files)

    def _collect(self, wait_s: float) -> None:
        calls, deadline = {slot.call: slot for slot in self._pool.slots if slot.call}, self._runner.deadline
        if not calls:
            time.sleep(wait_s / 10)
        if any(slot.task is not None for slot in self._pool.slots):
            self._active_at = time.monotonic()
        elif time.monotonic() - self._active_at > deadline.seconds:
            if not self._pool.is_held_by_jobs():
                raise deadline.passed(self._wanted)
            self._active_at = time.monotonic()
        for call in finished(calls, wait_s):
            self._receive(calls.pop(call), call)
        for slot in (slot for slot in calls.values() if time.monotonic() - slot.since > deadline.seconds):
            self._lose(slot, deadline.passed(f"{slot.name} to {'start' if slot.task is None else 'finish a task'}"))

    def _receive(self, slot: Slot, call: RayFuture[Any]) -> None:
        try:
            outcome = call.result("run a task", self._runner.deadline)
        except (WorkerLost, TimedOut) as error:
            return self._lose(slot, error)
        except (InputError, RunError) as error:
            if slot.task is None:
                raise
            outcome, self._waiting = error, [index for index in self._waiting if index < slot.task]
        if slot.task is None:
            slot.files = outcome
            if not outcome.issuperset(self._runner.stamps):
                self._runner.serve_files(self._pool.home)
        else:
            self._outcomes[slot.task] = outcome
        slot.call = slot.task = None

    def _lose(self, slot: Slot, error: Fault) -> None:
        """Replace a builder, and let another do its task."""
        self._pool.remove(slot, failed=True)
        if (index := slot.task) is not None:
            self._failures[index] += 1
            if self._failures[index] > self._runner.resources.max_failures:
                raise Fault(f"a task of {self._name} failed more than resources.max_failures times. {error}")
            self._runner.say(f"Lost {slot.name} while it was {self._name}. Its task runs again.")
            self._waiting = sorted([*self._waiting, index])
