"""The launcher behind `raygnn.launch`."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from raygnn.control.calls import Deadline, WorkerLost
from raygnn.control.executor import StartReport, gather, stop_and_wait
from raygnn.control.membership.launcher import AgentsLost, Launcher, NodeRequest
from raygnn.control.membership.reservations import when_possible
from raygnn.control.node_agent import NodeAgent
from raygnn.runtime.ray.actors import ActorFactory
from raygnn.runtime.ray.calls import RayFuture, RayHandle
from raygnn.runtime.ray.executor import RayExecutor
from raygnn.spec.errors import RunError

MOST_STARTS = 4  # of an actor that keeps being killed while it starts


class StaggeredStart(Launcher):
    """Starts a fixed set of the user's actors as the node agents admit them, while the caller waits."""

    def __init__(self, executor: RayExecutor, name: str, starting: Deadline, say: Callable[[str], None]) -> None:
        super().__init__(executor, name, starting, say)
        self._factories: dict[str, ActorFactory] = {}

    def actor(self, name: str) -> Any:
        """Return Ray's own handle of an actor."""
        worker = self.workers[name]
        assert isinstance(worker, RayHandle)
        return worker.actor

    def start_all(self, factories: Mapping[str, ActorFactory]) -> None:
        """Start the actors, and wait until all are ready. One that is killed while it starts is tried again."""
        self._factories |= factories
        for name, factory in factories.items():
            self.start(name, factory)
        starts = Counter(factories.keys())
        while self.starting:
            for event in self.poll(1):
                if isinstance(event, AgentsLost):
                    raise next(iter(event.errors.values()))
                if not isinstance(event.result, StartReport):
                    self._try_again(event.name, event.result, starts[event.name])
                    starts[event.name] += 1

    def call_all(self, method: str, deadline: Deadline) -> None:
        """Call a method that the user has named on all actors at once, and wait for it."""
        calls = [RayFuture[object](name, getattr(self.actor(name), method).remote()) for name in self.workers]
        gather(self._executor, calls, f"return from {method}", deadline)

    def replace(self, name: str) -> None:
        """End an actor, if it is alive, and start another in its slot, through the same agent."""
        slot = self.slots[name]
        footprint, link = slot.start.footprint, self.links[slot.node_id]
        self._end_for_good(name)
        headroom = {slot.node_id: NodeRequest(link.settings, footprint.peak - footprint.steady)}
        when_possible(lambda: self.reserve([], headroom), self._executor.clock, link.settings.waiting, self._say)
        try:
            self.start_all({name: self._factories[name]})
        except BaseException:
            self._end_for_good(name)
            link.agent.call(NodeAgent.forget, name)
            self.free_headroom(slot.node_id)
            raise

    def _try_again(self, name: str, error: Exception, starts: int) -> None:
        if not (isinstance(error, WorkerLost) and error.name == name and error.killed):
            raise error
        if starts == MOST_STARTS:
            raise RunError(
                f"{name} was killed each of the {MOST_STARTS} times that it started, probably for memory. Give "
                f"it a node with more. Ray said: {error.cause}"
            )
        self._say(f"{name} was killed while it started, probably for memory. Trying again with fewer at once.")
        self._end_for_good(name)
        self.start(name, self._factories[name], after_kill=True)

    def _end_for_good(self, name: str) -> None:
        """Kill an actor, and wait until Ray knows that it is dead.

        Until then, a name that the user gave it is taken.
        """
        worker = self.workers[name]
        self.end(name, forget=False)
        self.workers[name] = worker
        stop_and_wait(self._executor, [worker])
