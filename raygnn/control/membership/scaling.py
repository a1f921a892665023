"""Elastic scaling of a running job."""

from contextlib import suppress
from dataclasses import replace

from raygnn.control.executor import Amounts
from raygnn.control.membership.capacity import Capacity
from raygnn.control.membership.demand import MissingWorker
from raygnn.control.membership.pool import WorkerPool
from raygnn.control.sharing.waiting import Wait
from raygnn.planning.elastic.changes import running_actors
from raygnn.planning.elastic.revision import revise
from raygnn.planning.memory.estimates import Estimates
from raygnn.planning.memory.footprint import NODE_AGENT
from raygnn.planning.nodes import Node, ResourcesUnavailable
from raygnn.planning.placement.layout import Layout
from raygnn.spec.errors import GaveUp
from raygnn.spec.job import JobSpec
from raygnn.telemetry.events import EventLog

_PERIOD_S, _RETRY_S = 1.0, 30
_SETTLED_S = 300  # without a change of workers, after which the nodes that the job lacks are not expected soon
_DRAIN_TIMEOUT_S = 4  # The wait for other nodes' probes, so that replacements start while drained workers still run.


class ScalingController:
    """Plans a job again when nodes die, drain or arrive, and asks the autoscaler for the workers that it lacks.

    The job does not grow while others wait in the queue. Below its minimum, it goes to the front of that queue.
    """

    def __init__(
        self, pool: WorkerPool, spec: JobSpec, estimates: Estimates, capacity: Capacity, events: EventLog
    ) -> None:
        self.estimates, self._now = estimates, pool.executor.clock.now
        self.obstacle: str | None = None
        """Why the job's minimum cannot be placed."""
        self.timeout: GaveUp | None = None
        """The error with which to end the job, once it has waited too long for that to change."""
        self._pool, self._spec, self._events = pool, spec, events
        self._monitor, self._demand = capacity.monitor, capacity.demand
        self._queue, self._holdings = capacity.queue, capacity.holdings
        self._wait: Wait | None = None
        self._waits_for_jobs = False
        trainers, shards = spec.resources.trainers, pool.layout.shards
        self._max_trainers = min(shards, trainers.max) if trainers else shards
        self._looked_at = self._retry_at = self._now()
        self._draining_since: dict[str, float] = {}
        self._considered: object = None
        self._held: object = None
        self._held_since = self._now()

    def poll(self) -> None:
        """Check the cluster, at most once a second, and change the pool to match. Call this often."""
        pool, monitor = self._pool, self._monitor
        if self._now() - self._looked_at < _PERIOD_S and not pool.suspect_nodes:
            return
        monitor.look()
        for node_id in [node_id for node_id in pool.launcher.links if node_id not in monitor.alive]:
            pool.lose_node(node_id, "Ray has declared it dead")
        while pool.suspect_nodes:
            monitor.suspect(pool.suspect_nodes.pop())
        draining = [node_id for node_id in monitor.draining if node_id in pool.launcher.links]
        if draining or self._missing_workers() or self._is_crowded():
            nodes = monitor.nodes(pool.launcher.links.keys(), urgent=self.obstacle is not None)
            since = [self._draining_since.setdefault(node_id, self._now()) for node_id in draining]
            if not (since and monitor.probes and self._now() - min(since) < _DRAIN_TIMEOUT_S):
                for node_id in draining:
                    pool.drain(node_id)
                self._replan(self._as_if_left(nodes))
        if monitor.probes:
            self._demand.hold_off()
        self._demand.ask(self._missing_workers(), monitor.alive.keys(), pool.launcher.links.keys())
        self._looked_at = self._now()
        self._queue_if_stopped()

    def _queue_if_stopped(self) -> None:
        """Stay in the queue for as long as an obstacle keeps the job from working."""
        if self.obstacle is None or not isinstance(self._pool.best_group(), str):
            self._wait = self.timeout = None
            self._queue.leave()
            return
        clock = self._pool.executor.clock
        self._wait = self._wait or Wait(self._queue, self._spec.resources, clock, self._events, is_running=True)
        if self._waits_for_jobs:
            self.timeout = self._wait.for_jobs(self.obstacle, self._holdings.other_jobs())
        else:
            self.timeout = self._wait.for_cluster(self.obstacle)

    def _replan(self, nodes: list[Node]) -> None:
        pool = self._pool
        held = running_actors(pool.members, pool.plans)
        resting = self._now() < self._retry_at and not isinstance(pool.best_group(), str)
        queued = self._queue.others()
        may_grow = all(entry.can_be_passed for entry in queued)
        stopped = [entry.job for entry in queued if entry.is_running]
        if held != self._held:
            self._held, self._held_since = held, self._now()
        is_settled = self._now() - self._held_since >= _SETTLED_S
        if self._considered == (situation := (nodes, held, pool.barred, may_grow, stopped, is_settled)) or resting:
            return

        def revised(nodes: list[Node]) -> Layout | None:
            job = self._spec, nodes, held, pool.layout.shards, self.estimates, pool.barred
            return revise(*job, may_grow=may_grow, is_settled=is_settled)

        self._waits_for_jobs = False
        try:
            layout = revised(nodes)
        except ResourcesUnavailable as need:
            self._considered, self.obstacle = situation, ". ".join([str(need), *pool.barred.values()])
            # Two jobs that have both stopped may each hold what the other needs, so neither counts on the other's end.
            with suppress(ResourcesUnavailable):
                revised([self._holdings.added_to(node, stopped).without_other_jobs() for node in nodes])
                self._waits_for_jobs = True
            return
        self._considered, self.obstacle = situation, None
        if layout is None:
            return
        try:
            pool.adopt(layout)
        except ResourcesUnavailable as need:
            # Training stood still while the reservation was waited for.
            is_stopped = isinstance(pool.best_group(), str) and all(member.ready for member in pool.members)
            self._considered, self.obstacle = None, str(need) if is_stopped else None
            self._retry_at = self._now() + _RETRY_S
        else:
            self._held = None
            for note in (f"Changing to {layout.summary()}", *layout.notes):
                self._events.say(note)

    def _as_if_left(self, nodes: list[Node]) -> list[Node]:
        """Return the nodes with this job's own reservations counted as free."""
        held: dict[str, list[Amounts]] = {node_id: [] for node_id in self._pool.launcher.links}
        for slot in self._pool.launcher.slots.values():
            held[slot.node_id].append(slot.resources)

        def freed(node: Node) -> Node:
            cpus, gpus, memory = (sum(each[kind] for each in held[node.id]) for kind in ("CPU", "GPU", "memory"))
            return replace(
                node,
                free_cpus=min(node.cpus, round(node.free_cpus + cpus, 4)),
                free_gpus=min(node.gpus, node.free_gpus + int(gpus)),
                free_memory=min(node.memory, node.free_memory + NODE_AGENT + int(memory)),
            )

        return [freed(node) if node.id in held else node for node in nodes]

    def _missing_workers(self) -> list[MissingWorker]:
        """Return the workers to ask the autoscaler for.

        An unplaced partition is included only if new trainers' nodes cannot be expected to take it.
        """
        staying = [member for member in self._pool.members if not member.leaving]
        trainers = self._max_trainers - sum(member.role == "trainer" for member in staying)
        unplaced = self._pool.layout.partitions - sum(member.role == "partition" for member in staying)
        missing = [MissingWorker("trainer", int(self.estimates.on_gpus))] * trainers
        if unplaced and (self._spec.resources.placement.partitions or not missing):
            missing.append(MissingWorker("partition"))
        return missing

    def _is_crowded(self) -> bool:
        """Tell whether a node has more CPU trainers than cores."""
        pool = self._pool
        return not self.estimates.on_gpus and any(
            held.trainers > max(1, pool.plans[node_id].node.cpus)
            for node_id, held in running_actors(pool.members, pool.plans).items()
        )
