"""A job's actors: started where the plan says, watched, and started again in their seats when they are lost."""

import itertools
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from raygnn.planning.changes import changes_for
from raygnn.planning.failures import Backoff, Failures
from raygnn.planning.plan import Layout, NodePlan
from raygnn.planning.roster import Cast, Member, choose_cast, is_indispensable, with_dependants
from raygnn.runs.events import EventLog, Pace
from raygnn.runtime.calls import ActorLost, Deadlines, answer, finished
from raygnn.runtime.gate import StartDoesNotFit
from raygnn.runtime.launcher import GateLost, Launch
from raygnn.runtime.managed import Ready
from raygnn.runtime.roles import Roles, seats_on
from raygnn.spec.errors import Fault, GaveUp
from raygnn.spec.job import Resources

_SIGN_OF_LIFE_S = 2
_BARRED_S, _BARRED_BRIEFLY_S = 300, 10


class Crew:
    roles: Roles
    """Must be set before `tend`."""

    def __init__(self, name: str, layout: Layout, resources: Resources, events: EventLog) -> None:
        """Reserve what `layout` needs, or raise `NotYet`."""
        self.name, self._events, self.deadlines = name, events, Deadlines.of(resources)
        self.least = resources.trainers.min if resources.trainers else 1
        self.failures, self._backoff = Failures(resources.max_failures), Backoff()
        self.launch = Launch(name, self.deadlines.starting, events.say)
        self.plans: dict[str, NodePlan] = {}
        self.last_cast: Cast | None = None
        self.on_ready: Callable[[Member, Ready], None] = lambda member, ready: None
        self.version = 0
        """Rises whenever a member or a gate comes or goes."""
        self.doubted: set[str] = set()
        """Nodes that were given up for lost."""
        self._members: dict[str, Member] = {}
        self._due: dict[str, tuple[float, bool]] = {}  # when to start a seat's actor, and whether after a kill
        self._ready_at: dict[str, float] = {}
        self._bars: dict[str, tuple[float, str]] = {}
        self._highest_use: dict[str, int] = {}
        self._lives, self._pace = itertools.count(1), Pace()
        self.adopt(layout)

    @property
    def members(self) -> list[Member]:
        return list(self._members.values())

    @property
    def barred(self) -> dict[str, str]:
        """Nodes on which a start has lately failed, and how."""
        return {node_id: reason for node_id, (until, reason) in self._bars.items() if time.monotonic() < until}

    def has(self, member: Member) -> bool:
        return self._members.get(member.seat) == member

    def actor(self, member: Member) -> Any:
        if not self.has(member):
            raise Fault(f"Lost {member.name}")
        return self.launch.actors[member.seat]

    def cast(self) -> Cast | str:
        return choose_cast(self.members, self.least, self.layout.partitions, self.last_cast)

    def adopt(self, layout: Layout) -> None:
        """Reserve what `layout` adds, or raise `NotYet`. What it drops stays until `retire`."""
        changes, plans = changes_for(layout, self.members, self._lives), {plan.node.id: plan for plan in layout.nodes}
        seats, sites = [], {}
        for node_id, newcomers in changes.newcomers.items():
            held = [seat for seat in self.launch.seats.values() if seat.node_id == node_id]
            new, sites[node_id] = seats_on(plans[node_id], newcomers, held, layout.device > 0, self.deadlines)
            seats += new
        self.launch.reserve(seats, sites)
        self.layout, self.plans = layout, self.plans | plans
        self._members = {member.seat: member for member in changes.members}
        self._due |= {seat.entrant.name: (0.0, False) for seat in seats}
        self._vacate(member for member in self.members if member.leaving and not member.ready)
        for member in self.members:
            tuning = self.plans[member.node_id].tuning
            if member.ready and member.role == "trainer":
                self.actor(member).make_room.remote(tuning)
            elif member.ready and member.role == "partition" and self._serves_others(member):
                self.actor(member).serve.remote(tuning.features_on_disk)
        nodes = [{"id": plan.node.id, **plan.to_dict()} for plan in layout.nodes]
        self._events.emit("planned", run=self.name, shards=layout.shards, nodes=nodes)

    def tend(self, timeout_s: float = 0) -> None:
        """Start what is due, and take in what has happened."""
        self._seat_those_due()
        for outcome in self.launch.poll(timeout_s):
            if isinstance(outcome, GateLost):
                self._lose_gate(outcome.node_id, outcome.error)
            elif isinstance(outcome.result, Ready):
                self._welcome(self._members[outcome.name], outcome.result)
            elif isinstance(outcome.result, ActorLost):
                self.lose(self._members[outcome.name], outcome.result)
            else:
                self._fail_start(self._members[outcome.name], outcome.result)
        self._highest_use |= {node_id: site.highest_use for node_id, site in self.launch.sites.items()}
        if self._pace.is_due():
            self._tell_memory()

    def lose(self, member: Member, error: Fault) -> None:
        """End an actor that is dead or silent, and have another start in its seat."""
        if not self.has(member):
            return
        member = self._members[member.seat]
        self._report(member, error)
        if member.leaving:
            self._vacate([member])
            return
        killed = not member.ready and isinstance(error, ActorLost) and error.killed and error.name == member.seat
        self._members[member.seat] = replace(member, life=next(self._lives), ready=False)
        delay_s, others = 0.0, sum(each.role == "trainer" and each.ready for each in self.members)
        if member.role == "trainer" and others >= self.least and self.last_cast is not None:
            lived_s = time.monotonic() - self._ready_at[member.seat] if member.ready else 0
            delay_s = self._backoff.delay_s(member.seat, lived_s)
        self.launch.end(member.seat, forget=delay_s > 0)
        self._due[member.seat] = time.monotonic() + delay_s, killed
        self.version += 1
        self.failures.record(member.name, error)

    def lose_node(self, node_id: str, cause: str) -> None:
        here = [member for member in self.members if member.node_id == node_id]
        error = Fault(f"Lost node {self.plans[node_id].node.name}: {cause}")
        self._events.say(str(error))
        for member in here:
            if member.ready:
                self._report(member, error, quietly=True)
        self._vacate(here)
        self.doubted.add(node_id)
        for member in here:
            self.failures.record(member.name, error)

    def dismiss(self, member: Member, error: Exception, barred_s: float = _BARRED_S) -> None:
        """Give up an actor that cannot work where it is, and start nothing on its node for a while."""
        if self.has(member):
            reason = f"{member.name} failed on node {self.plans[member.node_id].node.name}: {error}"
            self._events.say(f"Starting nothing there for {barred_s:g} s, since {reason}")
            self._bars[member.node_id] = time.monotonic() + barred_s, reason
            self._vacate([member])

    def drain(self, node_id: str) -> None:
        here = [member for member in self.members if member.node_id == node_id and member.leaving != "drained"]
        if here:
            self._events.emit("node_draining", node=node_id)
            self._events.say(f"Node {self.plans[node_id].node.name} is being drained, so the job leaves it.")
            self._members |= {member.seat: replace(member, leaving="drained") for member in here}
            self._vacate(member for member in here if not member.ready)

    def retire(self, keep: Collection[Member]) -> None:
        """Let go of those that are leaving."""
        if leaving := [member for member in self.members if member.leaving and member not in keep]:
            self._vacate(leaving)

    def memory(self) -> list[dict[str, Any]]:
        return [
            {"node": node, "budget": plan.budget, "planned_peak": plan.peak, "measured_peak": self._highest_use[node]}
            for node, plan in self.plans.items()
            if node in self._highest_use
        ]

    def close(self) -> None:
        self.launch.close()

    def _tell_memory(self) -> None:
        if used := {node: site.highest_lately for node, site in self.launch.sites.items() if site.highest_lately}:
            self._events.emit("memory", nodes=used)
        for site in self.launch.sites.values():
            site.highest_lately = 0

    def _seat_those_due(self) -> None:
        """The store comes first, since others need its handle. Then come trainers, which take longest."""
        due = [self._members[seat] for seat, (at, _) in self._due.items() if at <= time.monotonic()]
        for member in sorted(due, key=lambda member: (member.role != "store", member.role != "trainer")):
            store, plan = self.launch.actors.get("store"), self.plans[member.node_id]
            occupant = self.roles.occupant(member, plan, store, serves_others=self._serves_others(member))
            self.launch.seat(member.seat, occupant, after_kill=self._due.pop(member.seat)[1])

    def _serves_others(self, member: Member) -> bool:
        if member.role == "partition":
            return any(other.role == "trainer" and other.node_id != member.node_id for other in self._members.values())
        samplers = (other for other in self.members if other.role == "sampler" and other.node_id == member.node_id)
        return member.role == "sampler" and member == next(samplers)

    def _welcome(self, member: Member, ready: Ready) -> None:
        self._members[member.seat], self._ready_at[member.seat] = replace(member, ready=True), time.monotonic()
        self.version += 1
        if member.role != "store":
            self._events.emit("actor_ready", role=member.role, name=member.name, node=member.node_id, **asdict(ready))
        self.on_ready(member, ready)

    def _report(self, member: Member, error: Fault, quietly: bool = False) -> None:
        pid = self.launch.ready[member.seat].pid if member.ready else None
        cause = error.cause if isinstance(error, ActorLost) else str(error)
        self._events.emit("actor_lost", role=member.role, name=member.name, node=member.node_id, pid=pid, cause=cause)
        if not quietly:
            self._events.say(f"Lost {member.name}{'' if member.ready else ' while it started'}: {_brief(cause)}")

    def _fail_start(self, member: Member, error: Exception) -> None:
        """Once training has begun, only a mistake of the user's in an actor that the job needs is the end."""
        if self.last_cast is None:
            raise GaveUp(str(error)) if isinstance(error, Fault) else error
        is_needed = is_indispensable(member, self.members, self.least)
        if is_needed and not isinstance(error, Fault | StartDoesNotFit):
            raise error
        if member.role == "store":
            self.lose(member, Fault(str(error)))
            return
        self.dismiss(member, error, _BARRED_BRIEFLY_S if is_needed else _BARRED_S)
        if is_needed:
            self.failures.record(member.name, error)

    def _lose_gate(self, node_id: str, error: Fault) -> None:
        """If anything else answers there, only the gate is gone."""
        here = [member for member in self.members if member.node_id == node_id]
        if node_id != self.roles.home and not self._any_answers([member for member in here if member.ready]):
            self.lose_node(node_id, _brief(error.cause) if isinstance(error, ActorLost) else str(error))
            return
        self._events.say(f"Replacing the gate on node {self.plans[node_id].node.name}.")
        self.launch.replace_gate(node_id)
        self.version += 1
        self.failures.record(f"the gate on node {self.plans[node_id].node.name}", error)
        for member in here:
            if member.seat in self.launch.starting:
                self.lose(member, error)

    def _any_answers(self, members: list[Member]) -> bool:
        calls = {self.actor(member).__ray_ready__.remote() for member in members}
        end = time.monotonic() + _SIGN_OF_LIFE_S
        while calls and (left_s := end - time.monotonic()) > 0:
            for call in finished(calls, left_s):
                calls.remove(call)
                with suppress(Fault):
                    return bool(answer("an actor", call, "answer", self.deadlines.heartbeat))
        return False

    def _vacate(self, members: Iterable[Member]) -> None:
        for member in with_dependants(list(members), self.members):
            self.launch.vacate(member.seat)
            del self._members[member.seat]
            self._due.pop(member.seat, None)
        self.version += 1


def _brief(cause: str) -> str:
    """Ray explains a death at length. The event has all of it."""
    return cause.partition(". ")[0].rstrip(".") + "."
