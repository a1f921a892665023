"""Wait until it is a job's turn, and the cluster has enough free resources to start it."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import TypeVar

from raygnn.control.calls import Deadlines
from raygnn.control.executor import Executor
from raygnn.control.membership.demand import Demand, MissingWorker
from raygnn.control.membership.monitor import ClusterMonitor
from raygnn.control.membership.reservations import when_possible
from raygnn.control.sharing.holdings import Holdings
from raygnn.control.sharing.queue import JobQueue
from raygnn.control.sharing.waiting import Wait
from raygnn.planning.nodes import Held, Node, ResourcesUnavailable
from raygnn.planning.placement.trainer_limits import lacking_trainers
from raygnn.spec.errors import GaveUp, InputError, listing
from raygnn.spec.job import JobSpec
from raygnn.telemetry.events import EventLog

_Plan = TypeVar("_Plan")
_Result = TypeVar("_Result")
_SURVEY_PERIOD_S = 5  # while no reservation and no node changes
_KEEPS_WORKERS_S = 3


class Capacity:
    """A job's view of the cluster's nodes, its place in the queue, and its requests to the autoscaler."""

    def __init__(
        self, executor: Executor, name: str, spec: JobSpec, events: EventLog, *, needs_cores: bool = True
    ) -> None:
        """The job counts as having arrived now. One that does not train or predict never `needs_cores`."""
        self.executor, self._spec, self._events, self._deadlines = executor, spec, events, Deadlines.of(spec.resources)
        self.can_grow = executor.can_grow()
        self.queue = JobQueue(executor, name)
        self.holdings = Holdings(executor, name, needs_cores=needs_cores)
        local_dir, say = spec.resources.local_dir, cache(events.say)
        self.monitor = ClusterMonitor(executor, local_dir, self._deadlines.starting, say, self.holdings)
        self.demand = Demand(executor, name, spec.resources.placement)
        self._needs_cores = needs_cores

    def when_enough(self, attempt: Callable[[list[Node]], _Result]) -> _Result:
        """Repeat `attempt`, which reserves nothing, on a snapshot of the nodes while it raises `ResourcesUnavailable`.

        Meanwhile an autoscaler is told what the job lacks. With one, a cluster that is too small is no error.
        """

        def asking() -> _Result:
            nodes = self.monitor.survey()
            try:
                return self._planned(attempt, nodes)
            except ResourcesUnavailable:
                self._ask_for_nodes(nodes)
                raise

        return when_possible(asking, self.executor.clock, self._deadlines.waiting, self._events.say)

    def in_turn(self, plan: Callable[[list[Node]], _Plan], reserve: Callable[[_Plan], _Result]) -> _Result:
        """Return `reserve(plan(nodes))`, once no earlier job waits and neither raises `ResourcesUnavailable`.

        The job is planned at once, so one that can never fit is refused without waiting. A job in a session soon
        ends the idle workers if it has to wait, since the jobs ahead may be waiting for what those hold.
        """
        clock, nodes = self.executor.clock, self.monitor.survey()
        try:
            with suppress(ResourcesUnavailable):
                planned = self._planned(plan, nodes)
                if not self._needs_cores or not self._ahead():
                    return reserve(planned)
            wait = Wait(self.queue, self._spec.resources, clock, self._events)
            seen, surveyed_at, began = object(), -math.inf, clock.now()
            while True:
                if self.executor.kept is not None and clock.now() - began > _KEEPS_WORKERS_S:
                    self.executor.kept.drop()
                self.monitor.look()
                timeout = None
                if ahead := self._ahead():
                    timeout, surveyed_at = wait.behind(ahead), -math.inf
                elif (now := self._reservations()) != seen or clock.now() - surveyed_at > _SURVEY_PERIOD_S:
                    seen, nodes = now, self.monitor.survey()
                    try:
                        planned = self._planned(plan, nodes)
                        if not self._ahead():
                            return reserve(planned)
                    except ResourcesUnavailable as need:
                        timeout, surveyed_at = self._note(wait, str(need), plan, nodes), clock.now()
                if timeout is not None:
                    raise timeout
                if self.can_grow or not ahead:
                    self._ask_for_nodes(nodes, has_tried=not ahead)
                clock.sleep_between(0.25, 1)
        finally:
            self.queue.leave()

    def close(self) -> None:
        self.holdings.close()
        self.queue.leave()
        self.demand.withdraw()

    def _ahead(self) -> list[str]:
        """A job inside another does not queue, since the jobs ahead may be waiting for the outer one."""
        return [] if self.holdings.outer_jobs else self.queue.ahead()

    def _reservations(self) -> object:
        return list(self.monitor.alive), self.executor.unreserved()

    def _planned(self, plan: Callable[[list[Node]], _Plan], nodes: list[Node]) -> _Plan:
        try:
            return plan(nodes)
        except InputError as error:
            if not self.can_grow:
                raise
            raise ResourcesUnavailable(f"more nodes ({error})") from None

    def _note(self, wait: Wait, need: str, plan: Callable[[list[Node]], object], nodes: list[Node]) -> GaveUp | None:
        """Tell `wait` whether the job waits only for other jobs. Refuse one that waits for its caller or outer job."""

        def fits(nodes: list[Node]) -> bool:
            with suppress(ResourcesUnavailable, InputError):
                plan(nodes)
                return True
            return False

        def of_caller(node: Node) -> Held:
            amounts = self.holdings.of_caller.get(node.id, {})
            return Held(0, math.ceil(amounts.get("GPU", 0)), int(amounts.get("memory", 0)))

        # A job inside another keeps that one from ending, and so must not count on the end of those that wait.
        waiting = [entry.job for entry in self.queue.others()] if self.holdings.outer_jobs else []
        alone = [self.holdings.added_to(node, waiting).without_other_jobs() for node in nodes]
        if alone != nodes and fits(alone):
            return wait.for_jobs(need, self.holdings.other_jobs())
        freed = [node.freeing(of_caller(node)) for node in alone]
        if wait.can_be_passed and freed != alone and fits(freed):
            raise InputError(
                f"The job needs {need}, which the Ray task, actor or Tune trial that called it has reserved. Reserve "
                "only CPUs for that caller, since raygnn reserves its own GPUs and memory, or set resources.executor "
                "to local to train in the caller's process"
            )
        freed = [node.freeing(self.holdings.of_outer_jobs(node.id)) for node in alone]
        if wait.can_be_passed and not self.can_grow and freed != alone and fits(freed):
            raise InputError(
                f"The job needs {need}, which {listing(self.holdings.outer_jobs)} cannot free while this call waits. "
                "Make the call after that run has ended or that loader is closed, or set resources.executor to local"
            )
        return wait.for_cluster(need)

    def _ask_for_nodes(self, nodes: list[Node], *, has_tried: bool = True) -> None:
        """Unless the job `has_tried` the new nodes, it cannot tell that they are of no use to it."""
        (trainers, gpus), alive = lacking_trainers(self._spec, nodes), self.monitor.alive.keys()
        in_use = alive if trainers or not has_tried else ()
        self.demand.ask([MissingWorker("trainer", gpus)] * max(1, trainers), alive, in_use)
