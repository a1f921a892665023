"""A job's workers: started where the plan says, watched, and started again in their slots when they are lost."""

import itertools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from raygnn.control.calls import Deadlines, Handle, WorkerLost
from raygnn.control.executor import Executor, StartReport
from raygnn.control.membership.factories import Factories, has_clients, slots_on
from raygnn.control.membership.launcher import AgentsLost, Launcher
from raygnn.control.node_agent import StartDoesNotFit
from raygnn.control.workers import Loader, Partition, Sampler, ShardConsumer, Store, Trainer
from raygnn.planning.elastic.changes import changes_for
from raygnn.planning.elastic.failures import Backoff, FailureCounter
from raygnn.planning.elastic.membership import ActiveGroup, Member, choose_group, is_indispensable, with_dependants
from raygnn.planning.placement.layout import Layout, NodePlan
from raygnn.spec.errors import Fault, GaveUp
from raygnn.telemetry.events import EventLog, Pace

_SIGN_OF_LIFE_S = 2
_BARRED_S, _BARRED_BRIEFLY_S = 300, 10


class WorkerPool:
    """The members of a job, each with its slot and its worker.

    A member that has nothing to do is idle: it keeps its slot and counts as ready, but has no worker. It gets one when
    the job spreads to other nodes. Until that worker is ready, the running group still treats it as idle.
    """

    def __init__(self, executor: Executor, name: str, layout: Layout, factories: Factories, events: EventLog) -> None:
        """Reserve what `layout` needs, or raise `ResourcesUnavailable`. Workers start with the first `poll`."""
        resources = factories.resources
        self.executor, self.name, self.factories, self._events = executor, name, factories, events
        self.deadlines, self._now = Deadlines.of(resources), executor.clock.now
        self.min_trainers = resources.trainers.min if resources.trainers else 1
        self.failures, self._backoff = FailureCounter(resources.max_failures), Backoff()
        self.launcher = Launcher(executor, name, self.deadlines.starting, events.say)
        self.layout = layout
        self.plans: dict[str, NodePlan] = {}
        self.last_group: ActiveGroup | None = None
        self.version = 0
        """A counter that rises whenever a member or an agent comes or goes."""
        self.suspect_nodes: list[str] = []
        """The nodes that were given up as lost, which the monitor should probe again before they are used."""
        self._members: dict[str, Member] = {}
        self._due: dict[str, tuple[float, bool]] = {}  # when to start a slot's worker, and whether after a kill
        self._idle: set[str] = set()
        self._ready_at: dict[str, float] = {}
        self._bars: dict[str, tuple[float, str]] = {}
        self._highest_use: dict[str, int] = {}
        self._highest_plan: dict[str, int] = {}
        self._lives, self._pace = itertools.count(1), Pace(executor.clock)
        self._pauses_told_at = self._now()
        self.adopt(layout)
        if executor.kept is not None:
            executor.kept.drop_except([(member.node_id, member.slot) for member in self.members])

    @property
    def members(self) -> list[Member]:
        return list(self._members.values())

    @property
    def barred(self) -> dict[str, str]:
        """The nodes to avoid because a worker has lately failed there, each with the reason."""
        return {node_id: reason for node_id, (until, reason) in self._bars.items() if self._now() < until}

    def has(self, member: Member) -> bool:
        return self._members.get(member.slot) == member

    def require(self, member: Member) -> None:
        if not self.has(member):
            raise Fault(f"Lost {member.name}")

    def is_idle(self, member: Member) -> bool:
        """Tell whether a member goes without a worker."""
        self.require(member)
        return member.slot in self._idle

    def worker(self, member: Member) -> Handle[object]:
        return self._handle(member, member.role)

    def consumer(self, member: Member) -> Handle[ShardConsumer]:
        return self._handle(member, "trainer")

    def trainer(self, member: Member) -> Handle[Trainer]:
        return self._handle(member, "trainer")

    def loader(self, member: Member) -> Handle[Loader]:
        return self._handle(member, "trainer")

    def sampler(self, member: Member) -> Handle[Sampler]:
        return self._handle(member, "sampler")

    def partition(self, member: Member) -> Handle[Partition]:
        return self._handle(member, "partition")

    def store(self, member: Member) -> Handle[Store]:
        return self._handle(member, "store")

    def best_group(self) -> ActiveGroup | str:
        """Return the best group that the members can form now, or what there is to wait for."""
        members = self.members
        if any(self.factories.has_work(self._members[slot], members) for slot in self._idle):
            members = [replace(each, ready=False) if self._is_trainer_away(each) else each for each in members]
        return choose_group(members, self.min_trainers, self.layout.partitions, self.last_group)

    def adopt(self, layout: Layout) -> None:
        """Reserve what `layout` adds, or raise `ResourcesUnavailable`. What it drops stays until `retire`."""
        changes, plans = changes_for(layout, self.members, self._lives), {plan.node.id: plan for plan in layout.nodes}
        slots, nodes = [], {}
        for node_id, newcomers in changes.newcomers.items():
            held = [slot for slot in self.launcher.slots.values() if slot.node_id == node_id]
            new, nodes[node_id] = slots_on(plans[node_id], newcomers, held, layout.device > 0, self.deadlines)
            slots += new
        self.launcher.reserve(slots, nodes)
        retuned = {node for node in plans.keys() & self.plans.keys() if plans[node].tuning != self.plans[node].tuning}
        self.layout, self.plans = layout, self.plans | plans
        self._highest_plan |= {node: max(plan.peak, self._highest_plan.get(node, 0)) for node, plan in plans.items()}
        self._members = {member.slot: member for member in changes.members}
        self._due |= {slot.start.name: (0.0, False) for slot in slots}
        self._vacate(member for member in self.members if member.leaving and not member.ready)
        members = self.members
        for member in (each for each in members if each.ready and each.slot not in self._idle):
            tuning = self.plans[member.node_id].tuning
            if member.role == "trainer" and member.node_id in retuned:
                self.consumer(member).call(ShardConsumer.make_room, tuning)
            elif member.role == "partition" and has_clients(member, members):
                self.partition(member).call(Partition.serve, tuning.features_on_disk)
        planned = [{"id": plan.node.id, **plan.to_dict()} for plan in layout.nodes]
        self._events.emit("planned", run=self.name, shards=layout.shards, nodes=planned)

    def use_device(self, device: str, precision: str) -> None:
        """Give later trainers the device and the precision that the first ones turned out to use."""
        self.factories = replace(
            self.factories, device=device, setup=replace(self.factories.setup, precision=precision)
        )

    def poll(self, timeout_s: float = 0) -> None:
        """Start the workers that are due, and handle those that have become ready, have failed or are lost."""
        self._start_those_due()
        for event in self.launcher.poll(timeout_s):
            if isinstance(event, AgentsLost):
                self._lose_agents(event.errors)
            elif isinstance(event.result, StartReport):
                self._mark_ready(self._members[event.name], event.result)
            else:
                self._handle_failure(self._members[event.name], event.result)
        self._note_memory()

    def lose(self, member: Member, error: Fault) -> None:
        """End a worker that is dead or silent, and have another start in its slot."""
        if not self.has(member):
            return
        member = self._members[member.slot]
        self._report(member, error)
        self.launcher.paused_s.pop(member.slot, None)
        if member.leaving:
            self._vacate([member])
            return
        killed = not member.ready and isinstance(error, WorkerLost) and error.killed and error.name == member.slot
        self._members[member.slot] = replace(member, life=next(self._lives), ready=False)
        delay_s, others = 0.0, sum(each.role == "trainer" and each.ready for each in self.members)
        if member.role == "trainer" and others >= self.min_trainers and self.last_group is not None:
            lived_s = self._now() - self._ready_at[member.slot] if member.ready else 0
            delay_s = self._backoff.delay_s(member.slot, lived_s)
        self.launcher.end(member.slot, forget=delay_s > 0)
        self._due[member.slot] = self._now() + delay_s, killed
        self.version += 1
        self.failures.record(member.name, error)

    def lose_node(self, node_id: str, cause: str) -> None:
        """Remove all the members on a node that is dead or silent, and count their failures."""
        here = [member for member in self.members if member.node_id == node_id]
        error = Fault(f"Lost node {self.plans[node_id].node.name}: {cause}")
        self._events.say(str(error))
        for member in here:
            if member.ready:
                self._report(member, error, quietly=True)
        self._vacate(here)
        self.suspect_nodes.append(node_id)
        for member in here:
            self.failures.record(member.name, error)

    def dismiss(self, member: Member, error: Exception, *, is_needed: bool = False) -> None:
        """Remove a member that cannot work where it is, and start nothing on its node for a while.

        If it `is_needed`, so that the job has to wait without it, that node is tried again soon.
        """
        if self.has(member):
            barred_s = _BARRED_BRIEFLY_S if is_needed else _BARRED_S
            reason = f"{member.name} failed on node {self.plans[member.node_id].node.name}: {error}"
            if member.node_id not in self.barred:
                self._events.say(f"Starting nothing there for {barred_s:g} s, since {reason}")
            self._bars[member.node_id] = self._now() + barred_s, reason
            self._vacate([member])

    def drain(self, node_id: str) -> None:
        """Mark the members on a draining node as leaving. Those that are ready work on until `retire`."""
        here = [member for member in self.members if member.node_id == node_id and member.leaving != "drained"]
        if here:
            self._events.emit("node_draining", node=node_id)
            self._events.say(f"Node {self.plans[node_id].node.name} is being drained, so the job leaves it.")
            self._members |= {member.slot: replace(member, leaving="drained") for member in here}
            self._vacate(member for member in here if not member.ready)

    def retire(self, keep: Collection[Member]) -> None:
        """Remove the members that are leaving, except those in `keep`."""
        kept = set(keep)
        if leaving := [member for member in self.members if member.leaving and member not in kept]:
            self._vacate(leaving)

    def memory(self) -> list[dict[str, Any]]:
        """Return what `result.json` says of each node."""
        return [
            {
                "node": node,
                "budget": plan.budget,
                "planned_peak": self._highest_plan[node],
                "measured_peak": self._highest_use[node],
                "over_plan": self._highest_use[node] > self._highest_plan[node],
            }
            for node, plan in self.plans.items()
            if node in self._highest_use
        ]

    def graph_placement(self) -> list[dict[str, Any]]:
        """Return where each node's trainers were last planned to sample and gather, for `result.json`."""
        return [
            {"node": node, **plan.graph_placement()} for node, plan in self.plans.items() if plan.numbers("trainer")
        ]

    def tell_memory(self) -> None:
        """Emit a `memory` event with each node's highest use since the last one."""
        if lately := self.launcher.highest_use:
            self._events.emit("memory", nodes=dict(lately))
            lately.clear()

    def close(self, *, keep: bool = True) -> None:
        """End the workers. In a session, with `keep`, the processes of those that are ready stay for the next run.

        The agents go first, which makes trainers give up their steps, and the trainers before those that they call.
        """
        launcher, kept = self.launcher, self.executor.kept
        if kept is None or not keep:
            launcher.close()
            return
        ready = {self._members[slot]: worker for slot, worker in launcher.workers.items() if slot in launcher.ready}
        trainers = [worker for member, worker in ready.items() if member.role == "trainer"]
        others = [worker for worker in ready.values() if worker not in trainers]
        launcher.close(partial(kept.keep, [[link.agent for link in launcher.links.values()], trainers, others]))

    def _handle(self, member: Member, role: str) -> Handle[Any]:
        """Return a member's worker, whose type follows from its role, or raise a `Fault` if it is lost."""
        assert member.role == role
        worker = self.launcher.workers.get(member.slot)
        if worker is None or not self.has(member):  # The thread that writes checkpoints may outlast the workers.
            raise Fault(f"Lost {member.name}")
        return worker

    def _note_memory(self) -> None:
        lately = self.launcher.highest_use
        self._highest_use |= {node: max(size, self._highest_use.get(node, 0)) for node, size in lately.items()}
        if self._pace.is_due():
            self.tell_memory()
            self._tell_pauses()

    def _tell_pauses(self) -> None:
        wall_s, self._pauses_told_at = self._now() - self._pauses_told_at, self._now()
        if paused_s := self.launcher.paused_s:
            seconds = {each.name: round(paused_s[each.slot], 3) for each in self.members if each.slot in paused_s}
            self._events.emit("paused", seconds=seconds, wall_s=round(wall_s, 3))
            paused_s.clear()

    def _start_those_due(self) -> None:
        """Start the workers that are due: first trainers, which take longest, then the store, which the others call."""
        members = self.members
        for slot in sorted(slot for slot in self._idle if slot not in self.launcher.workers):
            if self.factories.has_work(self._members[slot], members):
                self._due[slot] = 0.0, False
        due = [self._members[slot] for slot, (at, _) in self._due.items() if at <= self._now()]
        for member in sorted(due, key=lambda member: (member.role != "trainer", member.role != "store")):
            after_kill = self._due.pop(member.slot)[1]
            if self.factories.has_work(member, members):
                plan, server = self.plans[member.node_id], self.launcher.workers.get("store")
                factory = self.factories.factory(member, members, plan, server)
                self.launcher.start(member.slot, factory, after_kill=after_kill)
            else:
                self.launcher.end(member.slot)
                self._idle.add(member.slot)
                self._members[member.slot] = replace(member, ready=True)
                self.version += 1
        for node_id in dict.fromkeys(member.node_id for member in due):
            self.launcher.free_headroom(node_id)

    def _mark_ready(self, member: Member, ready: StartReport) -> None:
        self._members[member.slot], self._ready_at[member.slot] = replace(member, ready=True), self._now()
        self._idle.discard(member.slot)
        self.version += 1
        if member.role != "store":
            self._events.emit("actor_ready", role=member.role, name=member.name, node=member.node_id, **asdict(ready))

    def _report(self, member: Member, error: Fault, quietly: bool = False) -> None:
        ready = self.launcher.ready.get(member.slot)
        pid = ready.pid if ready else None
        cause = error.cause if isinstance(error, WorkerLost) and error.name == member.slot else str(error)
        self._events.emit("actor_lost", role=member.role, name=member.name, node=member.node_id, pid=pid, cause=cause)
        if not quietly:
            self._events.say(f"Lost {member.name}{'' if ready else ' while it started'}: {_brief(cause)}")

    def _handle_failure(self, member: Member, error: Exception) -> None:
        """Handle a worker that is lost or has failed to start, and the store if that is the cause."""
        if member.slot in self._idle:
            self._fail_to_wake(member, error)
        elif isinstance(error, WorkerLost):
            self.lose(member, error)
        else:
            self._fail_start(member, error)
        if member.role != "store" and (fault := self._fault_of_store(error)):
            self._handle_failure(self._members["store"], fault)

    def _fault_of_store(self, error: Exception) -> Fault | None:
        """Return what is wrong with the store, if that may be why another worker has failed with `error`.

        Its agent does not always tell. The agent may be frozen itself, and watches no process that has not yet asked
        for admission. Meanwhile the starts that fail for want of the store keep putting off the launcher's deadline.
        """
        if not isinstance(error, WorkerLost):
            is_late = isinstance(error, Fault) and self.launcher.is_overdue("store")
            return self.deadlines.starting.passed("store to start") if is_late else None
        if error.name == "store" and "store" in self.launcher.ready:  # It may be a new one, or only cut off.
            return self._ping([self._members["store"]]).get(self.executor.home)
        return None

    def _fail_start(self, member: Member, error: Exception) -> None:
        """Handle a worker that failed to start.

        Before the first generation, that ends the job. Later, only a user's error in an indispensable worker does.
        """
        if self.last_group is None:
            raise GaveUp(str(error)) if isinstance(error, Fault) else error
        is_needed = is_indispensable(member, self.members, self.min_trainers)
        if is_needed and not isinstance(error, Fault | StartDoesNotFit):
            raise error
        if member.role == "store":
            self.lose(member, Fault(str(error)))
            return
        self.dismiss(member, error, is_needed=is_needed)
        if is_needed:
            self.failures.record(member.name, error)

    def _fail_to_wake(self, member: Member, error: Exception) -> None:
        """Handle an idle member whose worker failed to start. The member still serves its own node.

        A lost worker is started again. After any other failure, the trainers on other nodes are dismissed.
        """
        self.launcher.end(member.slot)
        if isinstance(error, WorkerLost):
            self._report(member, error)
        else:
            away = [each for each in self.members if self._is_trainer_away(each)]
            is_needed = sum(each.role == "trainer" for each in self.members) - len(away) < self.min_trainers
            for each in away:
                self.dismiss(each, error, is_needed=is_needed)
        self.failures.record(member.name, error)

    def _is_trainer_away(self, member: Member) -> bool:
        return member.role == "trainer" and member.node_id != self.executor.home

    def _lose_agents(self, errors: Mapping[str, Fault]) -> None:
        """Replace lost agents.

        If no worker on an agent's node answers either, give up the node, unless it is the driver's. The nodes are
        asked together, since a whole rack can fall silent.
        """
        away = errors.keys() - {self.executor.home}
        answers = self._ping([member for member in self.members if member.node_id in away and member.ready])
        for node_id, error in errors.items():
            if node_id in away and answers.get(node_id, error) is not None:
                self.lose_node(node_id, _brief(error.cause) if isinstance(error, WorkerLost) else str(error))
            else:
                self._replace_agent(node_id, error)

    def _replace_agent(self, node_id: str, error: Fault) -> None:
        here, name = [member for member in self.members if member.node_id == node_id], self.plans[node_id].node.name
        self._events.say(f"Replacing the agent on node {name}.")
        self.launcher.replace_agent(node_id)
        self.version += 1
        self.failures.record(f"the agent on node {name}", error)
        for member in here:
            if member.slot in self.launcher.starting and member.slot in self._idle:
                self.launcher.end(member.slot)
            elif member.slot in self.launcher.starting:
                self.lose(member, error)

    def _ping(self, members: list[Member]) -> dict[str, Fault | None]:
        """Return, by node id, None if a worker there answers, or else the error of one that is lost.

        A node whose workers are all silent is left out.
        """
        calls = {self.worker(member).ping(): member.node_id for member in members}
        end, answers = self._now() + _SIGN_OF_LIFE_S, dict[str, Fault | None]()
        while calls and (left_s := end - self._now()) > 0:
            for call in self.executor.wait(calls, left_s):
                node_id = calls.pop(call)
                try:
                    call.result("answer", self.deadlines.heartbeat)
                except Fault as fault:
                    answers.setdefault(node_id, fault)
                else:
                    answers[node_id] = None
            answered = {node_id for node_id, fault in answers.items() if fault is None}
            calls = {call: node_id for call, node_id in calls.items() if node_id not in answered}
        return answers

    def _vacate(self, members: Iterable[Member]) -> None:
        for member in with_dependants(list(members), self.members):
            self.launcher.vacate(member.slot)
            del self._members[member.slot]
            self._due.pop(member.slot, None)
            self._idle.discard(member.slot)
        self.version += 1


def _brief(cause: str) -> str:
    """Return the first sentence of Ray's long account of a death. The event has all of it."""
    return cause.partition(". ")[0].rstrip(".") + "."
