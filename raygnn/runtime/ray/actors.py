"""Turn a plain class into a Ray actor whose constructor waits for the node agent's admission, and is measured."""

import functools
import inspect
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ray

from raygnn.control.calls import reported
from raygnn.control.executor import StartReport, StartTicket, WorkerFactory
from raygnn.control.node_agent import AgentSettings, NodeAgent
from raygnn.planning.memory.admission import StartRequest
from raygnn.runtime.node.agent import Agent
from raygnn.runtime.node.readings import forget_highest_usage, process_usage
from raygnn.runtime.ray import internals
from raygnn.runtime.ray.calls import UNCOUNTED, Failure, guarded
from raygnn.runtime.ray.dashboard.actor_log import begin_agents_log, described, logged, logged_start
from raygnn.runtime.ray.dashboard.task_bar import PercentTasks
from raygnn.runtime.workers.process import Process
from raygnn.storage.cache_folder import take_users_home


@dataclass(frozen=True)
class ActorFactory(WorkerFactory[Any]):
    """A user's class with its arguments and Ray options, for `raygnn.launch`."""

    cls: type
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)


@ray.method(**UNCOUNTED)
def raygnn_ping(actor: object) -> None:
    """Every actor has this method, for `Handle.ping`."""


def assigned_gpu() -> int:
    """Return CUDA's number, in this process, of the GPU that Ray gave this actor.

    Ray usually hides the others, so that it is 0. It does not under `RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES`. Its
    id is an entry of `CUDA_VISIBLE_DEVICES` if that is set, and otherwise the number itself.
    """
    assigned, listed = [str(each) for each in ray.get_gpu_ids()], os.environ.get("CUDA_VISIBLE_DEVICES")
    if not assigned:
        return 0
    if listed is None:
        return int(assigned[0])
    return next((number for number, name in enumerate(listed.split(",")) if name in assigned), 0)


def actors_process() -> Process:
    """Describe the process of the actor that calls this."""
    return Process(ray.util.get_node_ip_address(), is_own=True, gpu=assigned_gpu())


def guarded_methods(cls: Any) -> dict[str, Any]:
    """Return the public methods of a class, each wrapped by `guarded` and `logged`."""
    members = inspect.getmembers(cls, inspect.isfunction)
    return {name: guarded(logged(name, method)) for name, method in members if not name.startswith("_")}


def _construct_agent(agent: Any, settings: AgentSettings, expected: Sequence[StartRequest]) -> None:
    begin_agents_log(settings)
    Agent.__init__(agent, settings, expected)
    PercentTasks.__init__(agent)


_agent_methods = guarded_methods(Agent) | {"__init__": _construct_agent, "raygnn_ping": raygnn_ping}
AgentActor: Any = ray.remote(**UNCOUNTED)(type("NodeAgent", (Agent, PercentTasks), _agent_methods))


@functools.cache
def worker_actor(cls: Any) -> Any:
    """Return the actor class of one of raygnn's workers. It takes a `StartTicket` and the worker's factory."""

    def construct(self: Any, factory: WorkerFactory[object]) -> None:
        with logged_start(self._raygnn_ticket):
            cls.__init__(self, factory, actors_process())

    def ready(self: Any) -> Any:
        internals.name_output(self._raygnn_ticket.name)
        return self._raygnn_outcome

    methods = {name: _if_started(method) for name, method in guarded_methods(cls).items()}
    methods |= {"__repr__": lambda self: described(self._raygnn_ticket), "raygnn_ready": ready}
    return ray.remote(**UNCOUNTED)(_admitted(cls, construct, methods))


def _if_started(method: Callable[..., Any]) -> Callable[..., Any]:
    """Make a method answer with the error of its worker's start, if that failed. The store is called before that."""

    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        outcome = getattr(self, "_raygnn_outcome", None)  # The constructor itself may call the method.
        return outcome if isinstance(outcome, Failure) else method(self, *args, **kwargs)

    return call


@functools.cache
def users_actor(cls: Any) -> Any:
    """Return the actor class for a user's class. It takes a `StartTicket`, and then the class's own arguments."""
    methods: dict[str, Any] = {"raygnn_ready": ray.method(**UNCOUNTED)(lambda self: self._raygnn_outcome)}
    if cls.__repr__ is object.__repr__:
        methods["__repr__"] = lambda self: self._raygnn_ticket.name
    return ray.remote(_admitted(cls, lambda self, *args, **kwargs: cls.__init__(self, *args, **kwargs), methods))


def _admitted(cls: Any, construct: Callable[..., None], methods: dict[str, Any]) -> Any:
    def __init__(self: Any, ticket: StartTicket, *args: Any, **kwargs: Any) -> None:
        self._raygnn_ticket = ticket
        try:
            self._raygnn_outcome = start_when_admitted(ticket, lambda: construct(self, *args, **kwargs))
        except Exception as error:
            self._raygnn_outcome = Failure(reported(error, ticket.name))

    return type(cls)(cls.__name__, (cls,), methods | {"__init__": __init__, "raygnn_ping": raygnn_ping})


def start_when_admitted(ticket: StartTicket, construct: Callable[[], None]) -> StartReport:
    """Wait for the node agent's admission, run the constructor, and report its time and memory."""
    take_users_home()
    pid, name, agent = os.getpid(), ticket.name, ticket.agent
    ticket.expected.result("answer", ticket.deadline)
    agent.call(NodeAgent.enter, name, pid).result(f"let {name} start", ticket.deadline)
    forget_highest_usage()
    started = time.time()
    construct()
    usage = process_usage(pid)
    start_s = time.time() - started
    peak = agent.call(NodeAgent.settle, name, pid, usage.highest, usage.own).result("answer", ticket.deadline)
    return StartReport(pid, list(map(str, ray.get_gpu_ids())), started, start_s, peak, usage.own)
