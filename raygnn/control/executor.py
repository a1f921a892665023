"""`Executor`, the controller's interface to where a job runs: Ray, the calling process, or a simulation."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from raygnn.control.calls import Deadline, Future, Handle
from raygnn.control.node_agent import AgentSettings, NodeAgent
from raygnn.control.registry import Registry
from raygnn.planning.memory.admission import StartRequest
from raygnn.planning.nodes import Machine
from raygnn.spec.errors import GaveUp, RunError, listing
from raygnn.telemetry.clock import Clock
from raygnn.training.waits import Check

_Value = TypeVar("_Value")
_Worker = TypeVar("_Worker", covariant=True)

NODE_ID = "ray.io/node-id"
"""The label under which every node has its id."""
Amounts = Mapping[str, float]
"""Amounts of `CPU`, `GPU`, `memory` and `object_store_memory`. A missing one is 0."""
POLL_PERIOD_S = 0.1
_EXIT_TIMEOUT_S = 10


class HeadLost(GaveUp):
    """The cluster's head is gone, so nothing can be listed, started or stopped. Workers still answer for a while."""


@dataclass(frozen=True)
class NodeInfo:
    """A node as the cluster lists it, with its total resources."""

    id: str
    address: str
    resources: Amounts
    labels: Mapping[str, str] = field(default_factory=dict)
    is_draining: bool = False

    @property
    def name(self) -> str:
        return self.address if self.id == self.address else f"{self.address}/{self.id[:6]}"


class Reservation(Protocol):
    """Bundles of resources that are granted together, as in a placement group of Ray's."""

    def wait(self, timeout_s: float) -> bool:
        """Wait for the reservation to be granted, and tell whether it was."""

    def node_ids(self) -> set[str]:
        """Return the nodes on which it has been granted, if any."""

    def release(self) -> None:
        """Release the resources, which ends any worker that uses them. This never raises."""


@dataclass(frozen=True)
class Placement:
    """Where a worker goes: into one bundle of a reservation."""

    title: str
    """The worker's name among all jobs' workers, as a dashboard shows it."""
    reservation: Reservation
    bundle: int
    resources: Amounts


@dataclass(frozen=True)
class StartTicket:
    """What a worker needs to ask its node agent for permission to run its constructor."""

    name: str
    agent: Handle[NodeAgent]
    expected: Future[None]
    """The call that tells the agent of this worker."""
    deadline: Deadline
    reserved: int
    """The bytes that are reserved for the worker, for its log."""


@dataclass(frozen=True)
class StartReport:
    """The time and memory that a worker's constructor took. The worker is ready once this arrives."""

    pid: int
    gpus: list[str]
    started: float
    """When the constructor began, in Unix seconds."""
    start_s: float
    peak_bytes: int
    settled_bytes: int


class WorkerFactory(Generic[_Worker]):
    """The arguments of a worker's constructor. An executor has a class for each kind of factory."""


class KeptWorkers(Protocol):
    """The idle processes that earlier runs of a session have left. `Executor.start` uses them in place of new ones."""

    def drop(self) -> None:
        """End them all."""

    def drop_except(self, slots: Collection[tuple[str, str]]) -> None:
        """End those that this run's plan has no room for. A slot is a node's id and a worker's name."""

    def keep(self, stages: Sequence[Sequence[Handle[Any]]]) -> list[Handle[Any]]:
        """Remove these workers from their processes, one stage after another. Return those whose processes are kept."""


class Executor(Protocol):
    """Starts, calls and stops workers on a cluster's nodes.

    Any method but `cancel`, `wait` and `share` may raise `HeadLost`.
    """

    @property
    def clock(self) -> Clock: ...

    @property
    def home(self) -> str:
        """The id of the driver's node."""

    @property
    def has_processes(self) -> bool:
        """Whether each worker has a process of its own, so that calls can be queued ahead and its memory measured."""

    @property
    def kept(self) -> KeptWorkers | None:
        """None unless the job runs in a session."""

    @property
    def registry(self) -> Registry:
        """What the job can know of the other jobs on its cluster."""

    def nodes(self) -> list[NodeInfo]:
        """Return the nodes that are alive, as far as is known. A dead one may stay listed for a minute."""

    def unreserved(self) -> Mapping[str, Amounts]:
        """Return, by node id, what no job has reserved. This too may lag."""

    def can_grow(self) -> bool:
        """Tell whether an autoscaler adds nodes for reservations that cannot be granted."""

    def probe(self, node: NodeInfo, local_dir: str | None) -> Future[Machine]:
        """Ask a node's operating system for its memory, cores and disk."""

    def cancel(self, probe: Future[Machine]) -> None: ...

    def reserve(self, name: str, bundles: Sequence[Amounts], selector: Mapping[str, str]) -> Reservation:
        """Ask for resources on nodes whose labels match `selector`, without waiting for them."""

    def start_agent(
        self, placement: Placement, settings: AgentSettings, expected: Sequence[StartRequest]
    ) -> Handle[NodeAgent]: ...

    def start(
        self, factory: WorkerFactory[_Worker], placement: Placement, ticket: StartTicket
    ) -> tuple[Handle[_Worker], Future[StartReport]]:
        """Create a worker. Its constructor runs when the node's agent admits it, and the future tells how that went."""

    def stop(self, worker: Handle[object]) -> None:
        """Kill a worker, if it is alive, without waiting."""

    def wait(
        self, calls: Collection[Future[_Value]], timeout_s: float = 0, *, for_all: bool = False
    ) -> list[Future[_Value]]:
        """Return the calls that have ended, as soon as one has, or with `for_all`, all have. Their order is kept."""

    def share(self, value: _Value) -> _Value:
        """Return a placeholder for a large argument of several calls, so that it is copied only once (`ray.put`)."""


def gather(
    executor: Executor,
    calls: Sequence[Future[_Value]],
    doing: str,
    deadline: Deadline,
    check: Check | None = None,
    idle_s: Callable[[], float] = lambda: math.inf,
    period_s: float = POLL_PERIOD_S,
) -> list[_Value]:
    """Return each call's value, in order. Raise within `period_s` of a failure, which the rest may be waiting for.

    `idle_s` returns the seconds since the workers last made progress. The deadline counts from then, if that is later.
    """
    now, values = executor.clock.now, dict[Future[_Value], _Value]()
    end = now() + deadline.seconds
    while pending := [call for call in calls if call not in values]:
        if done := executor.wait(pending, period_s, for_all=True):
            values |= {call: call.result(doing, deadline, check) for call in done}
        elif now() > end and (end := deadline.seconds - idle_s() + now()) < now():
            raise deadline.passed(f"{listing(call.worker for call in pending)} to {doing}")
        elif check is not None:
            check()
    return [values[call] for call in calls]


def stop_and_wait(executor: Executor, workers: Sequence[Handle[Any]]) -> None:
    """Kill `workers`, and wait a while for the executor to know that they are dead."""
    try:
        for worker in workers:
            executor.stop(worker)
    except HeadLost:
        return  # They end with their nodes.
    end = executor.clock.now() + _EXIT_TIMEOUT_S
    for worker in workers:
        with suppress(RunError):
            while (left_s := end - executor.clock.now()) > 0:
                worker.ping().result("end", Deadline(left_s, None))
