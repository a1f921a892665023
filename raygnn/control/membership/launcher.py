"""Reserve resources, start workers in them through the node agents, and release it all again."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raygnn.control.calls import Deadline, Future, Handle, WorkerLost
from raygnn.control.executor import (
    Amounts,
    Executor,
    Placement,
    Reservation,
    StartReport,
    StartTicket,
    WorkerFactory,
    stop_and_wait,
)
from raygnn.control.membership.agents import AGENT_RESOURCES, AgentLink
from raygnn.control.membership.reservations import Bundles, numbered, reserve_all
from raygnn.control.node_agent import AgentReport, AgentSettings, NodeAgent
from raygnn.planning.memory.admission import StartRequest
from raygnn.spec.errors import Fault, InputError, RunError, listing
from raygnn.telemetry.metering import add_to

_MOST_TURNS = 100_000  # A worker's own wait for admission is a last resort. The driver's ends sooner.


@dataclass(frozen=True)
class Slot:
    """The resources reserved for a worker on one node, which its replacements reuse."""

    start: StartRequest
    node_id: str
    group: str
    """Slots of the same group share a reservation."""
    resources: Amounts


@dataclass(frozen=True)
class NodeRequest:
    """What a node needs besides its slots: an agent, and spare memory for start-up peaks."""

    agent: AgentSettings
    headroom: int
    """The bytes reserved beyond the slots' steady memory, until all their workers have started."""


@dataclass(frozen=True)
class WorkerEvent:
    """A worker has become ready, has failed to start, or is lost."""

    name: str
    result: StartReport | InputError | RunError


@dataclass(frozen=True)
class AgentsLost:
    """Some nodes' agents have died, or have missed their heartbeats."""

    errors: Mapping[str, Fault]
    """By node id."""


class Launcher:
    """Owns a job's reservations, node agents and worker processes.

    Only `reserve` and `close` wait. `poll` reports what becomes of the workers.
    """

    def __init__(self, executor: Executor, name: str, starting: Deadline, say: Callable[[str], None]) -> None:
        self._executor, self._name, self._starting, self._say = executor, name, starting, say
        self.slots: dict[str, Slot] = {}
        self.links: dict[str, AgentLink] = {}
        """The link to each node's agent, by node id."""
        self.workers: dict[str, Handle[Any]] = {}
        self.ready: dict[str, StartReport] = {}
        self.highest_use: dict[str, int] = {}
        """By node id, the most memory that its agent has reported since the caller last cleared this."""
        self.near_kill: set[str] = set()
        """The names of nodes on which Ray is about to kill for memory, since the caller last cleared this."""
        self.paused_s: dict[str, float] = {}
        """By name, the seconds for which workers' processes were stopped, since the caller last cleared this."""
        self._bundles: dict[str, tuple[Reservation, int]] = {}
        self._headroom: dict[str, Reservation] = {}
        self._pending: dict[str, Future[StartReport]] = {}
        self._started_at: dict[str, float] = {}
        self._lives, self._titles = Counter[str](), Counter[str]()
        self._numbers: dict[str, int] = {}
        self._advanced_at = executor.clock.now()

    def reserve(self, slots: Sequence[Slot], nodes: Mapping[str, NodeRequest]) -> None:
        """Reserve all these slots and headroom, or none and raise `ResourcesUnavailable`. New nodes get an agent."""
        by_group: dict[str, list[Slot]] = {}
        for slot in slots:
            by_group.setdefault(slot.group, []).append(slot)
        wanted = {group: Bundles(each[0].node_id, [s.resources for s in each]) for group, each in by_group.items()}
        for node_id, request in nodes.items():
            number = self._numbers.setdefault(node_id, len(self._numbers))
            if node_id not in self.links:
                wanted[f"node agent {number}"] = Bundles(node_id, [AGENT_RESOURCES])
            if request.headroom > 0 and node_id not in self._headroom:
                wanted[f"start-up {number}"] = Bundles(node_id, [{"memory": request.headroom}])
        self._titles.update(wanted.keys())
        titles = {key: numbered(f"{self._name} {key}", self._titles[key]) for key in wanted}
        by_title = reserve_all(self._executor, {titles[key]: bundles for key, bundles in wanted.items()})
        reserved = {key: by_title[titles[key]] for key in wanted}

        for group, each in by_group.items():
            for index, slot in enumerate(each):
                self.slots[slot.start.name], self._bundles[slot.start.name] = slot, (reserved[group], index)
        for node_id, request in nodes.items():
            if (key := f"start-up {self._numbers[node_id]}") in reserved:
                self._headroom[node_id] = reserved[key]
            if (key := f"node agent {self._numbers[node_id]}") in reserved:
                expected = [slot.start for slot in slots if slot.node_id == node_id]
                self.links[node_id] = AgentLink(
                    self._executor, titles[key], reserved[key], request.agent, expected, self._starting
                )

    def start(self, name: str, factory: WorkerFactory[Any], *, after_kill: bool = False) -> None:
        """Create a worker's process at once. Its constructor runs when the node's agent admits it."""
        slot = self.slots[name]
        agent = self.links[slot.node_id].agent
        self._lives[name] += 1
        placement = Placement(numbered(f"{self._name} {name}", self._lives[name]), *self._bundles[name], slot.resources)
        patience = Deadline(min(_MOST_TURNS * self._starting.seconds, 1e8), self._starting.setting)
        expected = agent.call(NodeAgent.expect, slot.start, after_kill)
        ticket = StartTicket(name, agent, expected, patience, int(slot.resources["memory"]))
        self.workers[name], ready = self._executor.start(factory, placement, ticket)
        if not self._pending:
            self._advanced_at = self._executor.clock.now()
        self._pending[name], self._started_at[name] = ready, self._executor.clock.now()

    @property
    def starting(self) -> list[str]:
        return list(self._pending)

    def is_overdue(self, name: str) -> bool:
        """Tell whether a worker has been starting for longer than the deadline, which others' progress has extended."""
        return name in self._pending and self._executor.clock.now() - self._started_at[name] >= self._starting.seconds

    def poll(self, timeout_s: float = 0) -> Iterator[WorkerEvent | AgentsLost]:
        """Yield the events since the last call. The caller may act on each, and must handle lost agents."""
        calls: list[Future[object]] = [*self._pending.values(), *(link.pending_report for link in self.links.values())]
        done, now = set(self._executor.wait(calls, timeout_s)), self._executor.clock.now
        lost: dict[str, Fault] = {}
        for node_id, link in list(self.links.items()):
            if self.links.get(node_id) is link:
                try:
                    report = self._report_of(link, link.pending_report in done)
                except Fault as fault:
                    lost[node_id] = fault
                else:
                    yield from self._note_report(node_id, report) if report else ()
        if lost := {node_id: fault for node_id, fault in lost.items() if node_id in self.links}:
            yield AgentsLost(lost)
        for name, call in list(self._pending.items()):
            if call in done and self._pending.get(name) is call:
                yield self._start_event(name)
        if self._pending and now() - self._advanced_at > self._starting.seconds:
            late, self._advanced_at = self.starting, now()
            error = self._starting.passed(f"{listing(late)} to start")
            yield from (WorkerEvent(name, error) for name in late if name in self._pending)

    def end(self, name: str, *, forget: bool = True) -> None:
        """Kill the worker in a slot, if there is one. Without `forget`, the agent keeps its claim for the next."""
        self._pending.pop(name, None)
        self.ready.pop(name, None)
        if (worker := self.workers.pop(name, None)) is not None:
            self._executor.stop(worker)
        if forget:
            self.links[self.slots[name].node_id].agent.call(NodeAgent.forget, name)

    def vacate(self, name: str) -> None:
        """End a worker, and release its slot. After a node's last slot, its agent is ended too."""
        self.end(name)
        node_id, (reservation, _) = self.slots.pop(name).node_id, self._bundles.pop(name)
        if all(other is not reservation for other, _ in self._bundles.values()):
            reservation.release()
        self.free_headroom(node_id)
        if all(slot.node_id != node_id for slot in self.slots.values()):
            self.links.pop(node_id).close()

    def replace_agent(self, node_id: str) -> None:
        """Start a new agent on a node. The caller must deal with the workers that were still starting there."""
        link = self.links[node_id] = self.links[node_id].replaced()
        for name, ready in self.ready.items():
            if self.slots[name].node_id == node_id:
                link.agent.call(NodeAgent.take_over, self.slots[name].start, ready.pid)

    def free_headroom(self, node_id: str) -> None:
        """Release a node's start-up headroom, unless a worker there is still starting."""
        if node_id in self._headroom and all(self.slots[name].node_id != node_id for name in self._pending):
            self._headroom.pop(node_id).release()

    def close(self, keep: Callable[[], Collection[Handle[Any]]] = tuple) -> None:
        """End all workers and agents, except those that `keep` returns, and release the reservations."""
        workers = [*reversed(self.workers.values()), *(link.agent for link in self.links.values())]
        self.workers, self._pending = {}, {}
        try:
            kept = keep()
            stop_and_wait(self._executor, [worker for worker in workers if worker not in kept])
        finally:
            for reservation in dict.fromkeys([*(each for each, _ in self._bundles.values()), *self._headroom.values()]):
                reservation.release()
            for link in self.links.values():
                link.close()
            self._bundles, self._headroom, self.links = {}, {}, {}

    def _start_event(self, name: str) -> WorkerEvent:
        self._advanced_at = self._executor.clock.now()
        try:
            self.ready[name] = self._pending.pop(name).result("start", self._starting)
        except (InputError, RunError) as error:
            return WorkerEvent(name, error)
        self.free_headroom(self.slots[name].node_id)
        return WorkerEvent(name, self.ready[name])

    def _report_of(self, link: AgentLink, has_answered: bool) -> AgentReport | None:
        """Return an agent's new report, if there is one. Raise a `Fault` if the agent is dead or silent."""
        if has_answered:
            return link.read_report()
        if (silence := link.silence()) and not self._executor.wait([link.pending_report]):
            raise silence
        return None

    def _note_report(self, node_id: str, report: AgentReport) -> Iterator[WorkerEvent]:
        self.highest_use[node_id] = max(self.highest_use.get(node_id, 0), report.highest_use)
        add_to(self.paused_s, report.paused_s)
        if report.is_near_kill:
            self.near_kill.add(self.links[node_id].settings.node_name)
        for text in report.texts:
            self._say(text)
        for lost in report.lost_processes:
            # The executor reports the end of a worker that is starting, and says better why.
            ready = self.ready.get(lost.name)
            if ready.pid == lost.pid if ready else lost.frozen and lost.name in self._pending:
                yield WorkerEvent(lost.name, WorkerLost(lost.name, lost.cause))
