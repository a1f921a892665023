"""The builders of one build: how many each node gets, and their replacement when they or their nodes are lost."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray

from raygnn.control.calls import Deadlines
from raygnn.control.executor import HeadLost
from raygnn.control.membership.monitor import ClusterMonitor
from raygnn.control.sharing.holdings import job_of
from raygnn.graph.dataflow.runner import LIBRARY_BYTES, tasks_at_once, too_large
from raygnn.planning.nodes import Node
from raygnn.runtime.node.readings import resident_bytes
from raygnn.runtime.ray import gcs
from raygnn.runtime.ray.build.builder import Builder
from raygnn.runtime.ray.build.driver_disk import Stamp
from raygnn.runtime.ray.calls import UNCOUNTED, RayFuture, on_node
from raygnn.runtime.ray.executor import RayExecutor
from raygnn.spec.job import Resources

LOOK_PERIOD_S, START_PATIENCE_S = 1, 20
_wanted = ray.remote(num_cpus=1, scheduling_strategy="DEFAULT", **UNCOUNTED)(lambda: None)


@dataclass(eq=False)
class Slot:
    """A builder, as the driver sees it."""

    name: str
    node: str
    actor: Any
    memory: int
    """What it has reserved."""
    call: RayFuture[Any] | None = None
    """What it is doing. Until it has begun a step, that is `Builder.begin_step`."""
    task: int | None = None
    since: float = field(default_factory=time.monotonic)
    files: set[Stamp] | None = None
    """Those of the driver's files that its node has, once it has begun the step."""

    @property
    def is_late(self) -> bool:
        """Whether it may never start, since another job may have taken the CPU first."""
        return self.files is None and time.monotonic() - self.since > START_PATIENCE_S


class BuilderPool:
    """Keeps as many builders on each node as its free CPUs and `resources.memory_per_node` allow.

    It uses the nodes that `resources.placement.partitions` selects, also those that join later.
    """

    def __init__(self, name: str, resources: Resources, say: Callable[[str], None]) -> None:
        self._name, self._resources, self._executor = name, resources, RayExecutor(None)
        self._monitor = ClusterMonitor(self._executor, resources.local_dir, Deadlines.of(resources).starting, say)
        self.home, self.can_grow, self.slots = self._executor.home, self._executor.can_grow(), list[Slot]()
        self._budgets: dict[str, int] = {}
        self._failures, self._started, self._looked_at = Counter[str](), 0, -float("inf")
        self._demand: Any = None
        self.nodes = self._selected(self._monitor.survey())

    @property
    def has_started(self) -> bool:
        return self._started > 0

    def check_room(self, step: str, memory: int) -> None:
        """Refuse a task that no node has the memory for, unless an autoscaler may add one."""
        nodes = [node.idle() for node in self.nodes if node.cpus >= 1]  # What others hold can be waited for.
        most = max(map(self._budget_now, nodes), default=None)
        if most is not None and memory + LIBRARY_BYTES > most and not self.can_grow:
            raise too_large(step, memory, most)

    def is_held_by_jobs(self) -> bool:
        """Tell whether other raygnn jobs hold CPUs of the nodes that the build may use."""
        ours, reserved = {node.id for node in self.nodes}, self._executor.registry.reserved()
        others = (each for each in reserved if job_of(each.name) and not each.name.startswith(self._name))
        return any(each.node_id in ours and each.amounts.get("CPU") for each in others)

    def working(self, memory: int, tasks: int) -> list[Slot]:
        """Return the builders that may work on `tasks` tasks of `memory` bytes. Start and end some as need be."""
        if time.monotonic() - self._looked_at > LOOK_PERIOD_S:
            self._monitor.look()
            in_use = {slot.node for slot in self.slots}
            self.nodes, self._looked_at = self._selected(self._monitor.nodes(in_use)), time.monotonic()
        limits = {node.id: tasks_at_once(self._budget(node), node.cores, memory) for node in self.nodes}
        chosen = []
        for node_id in dict.fromkeys(slot.node for slot in self.slots):
            own, limit = [slot for slot in self.slots if slot.node == node_id], limits.get(node_id, 0)
            chosen += own[:limit]
            room = (self._budgets[node_id] - limit * memory) // LIBRARY_BYTES if limit else 0
            for slot in (slot for slot in own[max(room, limit) :] if slot.task is None):
                self.remove(slot)  # Even idle, it would take memory that the others need. Or its node is leaving.
        while sum(not slot.is_late for slot in chosen) < tasks and (node := self._emptiest(limits)) is not None:
            chosen.append(self._start(node, memory))
        self._ask_autoscaler(None if chosen else memory)
        return chosen

    def remove(self, slot: Slot, *, failed: bool = False) -> None:
        """End a builder. A node on which they keep failing before their first task is left out."""
        self.slots.remove(slot)
        self._failures[slot.node] += failed and slot.task is None
        self._looked_at = -float("inf") if failed else self._looked_at
        gcs.ask(ray.kill, slot.actor)

    def close(self) -> None:
        """End the builders, and wait briefly until the cluster shows their resources as free, for the job's plan."""
        with suppress(HeadLost):
            for probe in self._monitor.probes.values():
                self._executor.cancel(probe)
            self._ask_autoscaler(None)
            with self._monitor.freeing(sum(slot.memory for slot in self.slots if slot.files is not None)):
                for slot in list(self.slots):
                    self.remove(slot)

    def _selected(self, nodes: list[Node]) -> list[Node]:
        selector, most = self._resources.placement.partitions, self._resources.max_failures
        return [node for node in nodes if node.matches(selector) and self._failures[node.id] <= most]

    def _budget(self, node: Node) -> int:
        """The node's budget before it had builders. On the driver's node, the driver takes its share."""
        return self._budgets[node.id] if any(slot.node == node.id for slot in self.slots) else self._budget_now(node)

    def _budget_now(self, node: Node) -> int:
        return node.budget(self._resources.memory_per_node) - resident_bytes() * (node.id == self.home)

    def _emptiest(self, limits: dict[str, int]) -> Node | None:
        """Return the node that should get the next builder. The driver's comes last among equals."""
        counts = Counter(slot.node for slot in self.slots)
        unseen = Counter(slot.node for slot in self.slots if slot.files is None)  # Ray may not count those yet.
        nodes = [n for n in self.nodes if counts[n.id] < limits[n.id] and n.free_cpus - unseen[n.id] >= 1]
        return min(nodes, key=lambda node: (counts[node.id], node.id == self.home), default=None)

    def _start(self, node: Node, memory: int) -> Slot:
        self._budgets[node.id] = self._budget(node)
        name, self._started = f"{self._name} builder {self._started}", self._started + 1
        options = {"name": name, "memory": LIBRARY_BYTES + memory, **on_node(node.id)}
        actor = gcs.ask(Builder.options(**options).remote, self._resources.local_dir)  # type: ignore[attr-defined]
        self.slots.append(Slot(name, node.id, actor, LIBRARY_BYTES + memory))
        return self.slots[-1]

    def _ask_autoscaler(self, memory: int | None) -> None:
        """While there is no builder, keep a task pending that needs such a node, so that an autoscaler adds one."""
        if memory is None and self._demand is not None:
            ray.cancel(self._demand)
            self._demand = None
        elif memory is not None and self._demand is None and self.can_grow:
            selector = self._resources.placement.partitions
            self._demand = gcs.ask(_wanted.options(memory=LIBRARY_BYTES + memory, label_selector=selector).remote)
