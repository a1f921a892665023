"""Follows the cluster for a running job: nodes that die or drain, and room for what the job lacks."""

import time
from dataclasses import replace

from raygnn.planning.changes import holdings
from raygnn.planning.estimates import Estimates
from raygnn.planning.footprint import GATE
from raygnn.planning.nodes import Node, NotYet
from raygnn.planning.revision import revise
from raygnn.runs.events import EventLog
from raygnn.runtime.crew import Crew
from raygnn.runtime.demand import Demand, Want
from raygnn.runtime.survey import Scout
from raygnn.spec.job import JobSpec

_PERIOD_S, _RETRY_S = 1.0, 30
_DRAIN_PATIENCE_S = 4  # for probes of other nodes, so that successors start while their forerunners still work


class Recruiter:
    def __init__(
        self, crew: Crew, spec: JobSpec, estimates: Estimates, scout: Scout, demand: Demand | None, events: EventLog
    ) -> None:
        self.estimates = estimates
        self.obstacle: str | None = None
        """Why the job's minimum cannot be placed."""
        self._crew, self._spec, self._scout, self._demand, self._events = crew, spec, scout, demand, events
        trainers, shards = spec.resources.trainers, crew.layout.shards
        self._most = min(shards, trainers.max) if trainers else shards
        self._looked_at = self._retry_at = time.monotonic()
        self._draining_since: dict[str, float] = {}
        self._considered: object = None

    def tend(self) -> None:
        crew, scout = self._crew, self._scout
        if time.monotonic() - self._looked_at < _PERIOD_S and not crew.doubted:
            return
        scout.look()
        for node_id in [node_id for node_id in crew.launch.sites if node_id not in scout.alive]:
            crew.lose_node(node_id, "Ray has declared it dead")
        while crew.doubted:
            scout.doubt(crew.doubted.pop())
        draining = scout.draining & crew.launch.sites.keys()
        if draining or self._wants() or self._is_crowded():
            nodes = scout.nodes(crew.launch.sites.keys(), urgent=self.obstacle is not None)
            since = [self._draining_since.setdefault(node_id, time.monotonic()) for node_id in draining]
            if not (since and scout.probes and time.monotonic() - min(since) < _DRAIN_PATIENCE_S):
                for node_id in draining:
                    crew.drain(node_id)
                self._replan([self._as_if_left(node) for node in nodes])
        if self._demand is not None:
            if scout.probes:
                self._demand.hold_off()
            self._demand.ask(self._wants(), scout.alive.keys(), crew.launch.sites.keys())
        self._looked_at = time.monotonic()

    def _replan(self, nodes: list[Node]) -> None:
        crew = self._crew
        held = holdings(crew.members, crew.plans)
        resting = time.monotonic() < self._retry_at and not isinstance(crew.cast(), str)
        if self._considered == (situation := (nodes, held, crew.barred)) or resting:
            return
        try:
            layout = revise(self._spec, nodes, held, crew.layout.shards, self.estimates, crew.barred)
        except NotYet as need:
            self._considered, self.obstacle = situation, ". ".join([str(need), *crew.barred.values()])
            return
        self._considered, self.obstacle = situation, None
        if layout is None:
            return
        try:
            crew.adopt(layout)
        except NotYet as need:
            # Training stood still while the reservation was waited for.
            is_stopped = isinstance(crew.cast(), str) and all(member.ready for member in crew.members)
            self._considered, self.obstacle = None, str(need) if is_stopped else None
            self._retry_at = time.monotonic() + _RETRY_S
        else:
            for note in (f"Changing to {layout.summary()}", *layout.notes):
                self._events.say(note)

    def _as_if_left(self, node: Node) -> Node:
        """Count what the job holds there as free."""
        if node.id not in self._crew.launch.sites:
            return node
        held = [seat.resources for seat in self._crew.launch.seats.values() if seat.node_id == node.id]
        cpus, gpus, memory = (sum(each[kind] for each in held) for kind in ("CPU", "GPU", "memory"))
        return replace(
            node,
            free_cpus=min(node.cpus, round(node.free_cpus + cpus, 4)),
            free_gpus=min(node.gpus, node.free_gpus + int(gpus)),
            free_memory=min(node.memory, node.free_memory + GATE + int(memory)),
        )

    def _wants(self) -> list[Want]:
        """A partition without a home is asked for only if new trainers' nodes cannot be expected to take it."""
        staying = [member for member in self._crew.members if not member.leaving]
        trainers = self._most - sum(member.role == "trainer" for member in staying)
        homeless = self._crew.layout.partitions - sum(member.role == "partition" for member in staying)
        wants = [Want("trainer", int(self.estimates.on_gpus))] * trainers
        if homeless and (self._spec.resources.placement.partitions or not wants):
            wants.append(Want("partition"))
        return wants

    def _is_crowded(self) -> bool:
        crew = self._crew
        return not self.estimates.on_gpus and any(
            held.trainers > max(1, crew.plans[node_id].node.cpus)
            for node_id, held in holdings(crew.members, crew.plans).items()
        )
