"""A session's actors between two runs, and the reservations that cover them."""

from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import ray

from raygnn.control.calls import Deadline, Future
from raygnn.control.executor import NODE_ID, Executor, Reservation, stop_and_wait
from raygnn.runtime.ray.calls import RayHandle
from raygnn.runtime.workers.host import IdleUse
from raygnn.spec.errors import Fault

AGENT = "node agent"
ANSWER = Deadline(15, None)
_GRANT_TIMEOUT_S = 3


@dataclass(frozen=True, eq=False)
class Actor:
    """One of a session's actors."""

    handle: RayHandle[Any]
    node_id: str
    slot: str
    """The name of its worker within a run, such as `trainer 0`, or `AGENT`."""
    kind: type
    """The class of the workers that it can host."""
    gpu: Reservation | None
    use: IdleUse = IdleUse(0)  # noqa: RUF009 - it is frozen


class IdleActors:
    """Owns the actors that wait for the next run, their GPUs, and on each node a reservation of their memory."""

    def __init__(self, session: str, executor: Executor) -> None:
        self.actors: list[Actor] = []
        self._session, self._connection, self._titles = session, _connection(), Counter[str]()
        self._memory: list[Reservation] = []
        self._executor = executor

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self.is_connected():
            self.end(self.actors)

    def is_connected(self) -> bool:
        """Tell whether the process still has the connection to Ray with which these actors live and die."""
        return ray.is_initialized() and _connection() == self._connection

    def title(self, name: str) -> str:
        """Return a name for an actor or a reservation that nothing of this session has had."""
        self._titles[name] += 1
        return f"{self._session} {name}" + f" ({self._titles[name]})" * (self._titles[name] > 1)

    def on(self, node_id: str) -> list[Actor]:
        return [actor for actor in self.actors if actor.node_id == node_id]

    def add(self, actors: Collection[Actor]) -> None:
        """Take these actors, and ask for the memory of all. That may have to wait for the run's to be released."""
        self.actors += actors
        self.release_memory()
        for node_id in dict.fromkeys(actor.node_id for actor in self.actors):
            bundle = {"memory": sum(actor.use.memory for actor in self.on(node_id))}
            self._memory.append(self._executor.reserve(self.title("idle"), [bundle], {NODE_ID: node_id}))

    def take(self, actor: Actor) -> None:
        """Hand an actor over to a run, with its GPU."""
        self.actors.remove(actor)

    @property
    def holds_memory(self) -> bool:
        """False once a run's reservations have taken the place of the actors' own."""
        return bool(self._memory)

    def has_memory(self) -> bool:
        """Wait briefly for the actors' memory to be reserved. Another job may have taken it first."""
        return self.holds_memory and all(each.wait(_GRANT_TIMEOUT_S) for each in self._memory)

    def release_memory(self) -> None:
        while self._memory:
            self._memory.pop().release()

    def end(self, actors: Collection[Actor], keeps_gpu: Callable[[Reservation], bool] = lambda gpu: False) -> None:
        """Kill some of the actors, and release their GPUs."""
        self.actors = [actor for actor in self.actors if actor not in actors]
        stop_and_wait(self._executor, [actor.handle for actor in actors])
        for gpu in (actor.gpu for actor in actors if actor.gpu is not None and not keeps_gpu(actor.gpu)):
            gpu.release()
        if not self.actors:
            self.release_memory()

    def silent(self) -> list[Actor]:
        """Return the actors that have died or do not answer."""
        calls: dict[Future[object], Actor] = {actor.handle.ping(): actor for actor in self.actors}
        for call in self._executor.wait(list(calls), ANSWER.seconds, for_all=True):
            with suppress(Fault):
                call.result("answer", ANSWER)
                del calls[call]
        return list(calls.values())


def _connection() -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()
