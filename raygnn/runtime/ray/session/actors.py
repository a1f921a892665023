"""The actors of a session. Each forwards its calls to the worker or node agent of the current run."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import ray

from raygnn.control.calls import reported
from raygnn.control.executor import StartReport, StartTicket, WorkerFactory
from raygnn.control.node_agent import AgentSettings
from raygnn.planning.memory.admission import StartRequest
from raygnn.planning.nodes import Machine
from raygnn.runtime.node import readings
from raygnn.runtime.node.agent import Agent
from raygnn.runtime.ray.actors import actors_process, guarded_methods, raygnn_ping, start_when_admitted
from raygnn.runtime.ray.calls import UNCOUNTED, Failure, guarded
from raygnn.runtime.ray.dashboard.actor_log import begin_agents_log, logged, logged_start
from raygnn.runtime.workers.host import IdleUse, WorkerHost
from raygnn.spec.errors import Fault


class _WorkerActor:
    """Hosts a worker.

    `raygnn_assign` returns at once, so the driver can wait for it before it gives the handle to other workers. The next
    call, whoever sends it, builds the worker, as a new actor's constructor runs before any call.
    """

    def __init__(self, ticket: StartTicket, factory: WorkerFactory[object]) -> None:
        self._host = WorkerHost(actors_process())
        self.raygnn_assign(ticket, factory)

    def __repr__(self) -> str:
        return self._name

    def raygnn_assign(self, ticket: StartTicket, factory: WorkerFactory[object]) -> None:
        self._name = ticket.name
        self._assigned: tuple[StartTicket, WorkerFactory[object]] | None = ticket, factory

    def raygnn_ready(self) -> StartReport | Failure:
        if self._assigned is not None:
            (ticket, factory), self._assigned = self._assigned, None
            try:
                self._outcome: StartReport | Failure = start_when_admitted(ticket, lambda: self._build(ticket, factory))
            except Exception as error:
                self._outcome = Failure(reported(error, ticket.name))
        return self._outcome

    @guarded
    def raygnn_retire(self) -> IdleUse:
        return self._host.retire()

    def _build(self, ticket: StartTicket, factory: WorkerFactory[object]) -> None:
        with logged_start(ticket):
            self._host.build(factory)

    def _target(self) -> Any:
        self.raygnn_ready()
        return self._host.worker


class _AgentActor:
    """Hosts a node agent. Between runs it answers the probes of its node, which saves starting a task."""

    def __init__(self, settings: AgentSettings, expected: Sequence[StartRequest]) -> None:
        begin_agents_log(settings)
        self._node_name = settings.node_name
        self._agent: Agent | None = Agent(settings, expected)

    def __repr__(self) -> str:
        return f"node agent on {self._node_name}"

    async def raygnn_assign(self, settings: AgentSettings, expected: Sequence[StartRequest]) -> None:
        self._agent = Agent(settings, expected)

    @guarded
    async def raygnn_retire(self) -> IdleUse:
        agent, self._agent = self._target(), None
        await agent.close()
        return IdleUse(readings.process_usage(os.getpid()).own)

    @guarded
    async def raygnn_probe(self, local_dir: str | None, gpus: int, unreserved_gpus: int) -> Machine:
        return readings.probe_machine(local_dir, gpus, unreserved_gpus)

    def _target(self) -> Agent:
        if self._agent is None:
            raise Fault("The run of this node agent has ended")
        return self._agent


@functools.cache
def worker_actor(cls: Any) -> Any:
    """Return the actor class that hosts workers of the class `cls`."""

    def forwarding(name: str) -> Callable[..., Any]:
        return lambda self, *args, **kwargs: getattr(self._target(), name)(*args, **kwargs)

    return _remote(cls.__name__, _WorkerActor, {name: forwarding(name) for name in guarded_methods(cls)})


@functools.cache
def agent_actor() -> Any:
    def forwarding(name: str) -> Callable[..., Any]:
        async def forward(self: _AgentActor, *args: Any, **kwargs: Any) -> Any:
            return await getattr(self._target(), name)(*args, **kwargs)

        return forward

    return _remote("NodeAgent", _AgentActor, {name: forwarding(name) for name in guarded_methods(Agent)})


def _remote(name: str, host: type, methods: dict[str, Callable[..., Any]]) -> Any:
    members = {each: guarded(logged(each, method)) for each, method in methods.items()} | {"raygnn_ping": raygnn_ping}
    return ray.remote(**UNCOUNTED)(type(name, (host,), members))
