"""The Ray executor, which runs workers as actors in placement groups."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import ray
from ray.exceptions import ActorAlreadyExistsError, RayError
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raygnn.control.calls import Deadline, Future, Handle
from raygnn.control.executor import (
    Amounts,
    HeadLost,
    KeptWorkers,
    NodeInfo,
    Placement,
    Reservation,
    StartReport,
    StartTicket,
    WorkerFactory,
)
from raygnn.control.membership.reservations import when_possible
from raygnn.control.node_agent import AgentSettings, NodeAgent
from raygnn.control.workers import TrainerFactory
from raygnn.planning.memory.admission import StartRequest
from raygnn.planning.nodes import Machine, ResourcesUnavailable
from raygnn.runtime.node import readings
from raygnn.runtime.ray import gcs, internals
from raygnn.runtime.ray.actors import ActorFactory, AgentActor, users_actor, worker_actor
from raygnn.runtime.ray.calls import UNCOUNTED, RayFuture, RayHandle, finished, guarded, on_node
from raygnn.runtime.ray.dashboard.task_bar import TaskBar
from raygnn.runtime.ray.head import trainer_environment
from raygnn.runtime.ray.registry import RayRegistry
from raygnn.runtime.workers.classes import WORKER_CLASSES
from raygnn.telemetry.clock import Clock

_Value = TypeVar("_Value")
_Worker = TypeVar("_Worker")
MOST_WAITING_CALLS = 10_000
_NAME_DEADLINE = Deadline(10, None)
_probe = ray.remote(num_cpus=0, max_retries=0, **UNCOUNTED)(guarded(readings.probe_machine))


class RayExecutor:
    """The `Executor` for the Ray cluster that this process is connected to."""

    has_processes = True
    kept: KeptWorkers | None = None

    def __init__(self, head_pid: int | None) -> None:
        """`head_pid` is the head's process id if raygnn started the cluster, and otherwise None."""
        self.clock, self.registry, self._head_pid = Clock(), RayRegistry(), head_pid
        self.home: str = ray.get_runtime_context().get_node_id()
        self.task_bar = TaskBar()

    def nodes(self) -> list[NodeInfo]:
        draining, nodes = gcs.ask(lambda: (internals.draining_nodes(), ray.nodes()))
        return [
            NodeInfo(
                node["NodeID"],
                node["NodeManagerAddress"],
                node["Resources"],
                node.get("Labels", {}),
                node["NodeID"] in draining,
            )
            for node in nodes
            if node["Alive"]
        ]

    def unreserved(self) -> Mapping[str, Amounts]:
        return gcs.ask(internals.unreserved_resources)

    def can_grow(self) -> bool:
        return self._head_pid is None and gcs.ask(internals.has_autoscaler)

    def probe(self, node: NodeInfo, local_dir: str | None) -> Future[Machine]:
        """Measure a node with a task. On raygnn's own cluster the driver has the same limits, so it measures itself."""
        name, gpus = f"a probe of node {node.name}", int(node.resources.get("GPU", 0))
        unreserved = int(self.unreserved().get(node.id, {}).get("GPU", 0)) if gpus > 1 else gpus
        if self._head_pid is not None:
            return RayFuture(name, ray.put(readings.probe_machine(local_dir, gpus, unreserved, self._head_pid)))
        task = _probe.options(**on_node(node.id))
        return RayFuture(name, gcs.ask(task.remote, local_dir, gpus, unreserved))

    def cancel(self, probe: Future[Machine]) -> None:
        assert isinstance(probe, RayFuture)
        ray.cancel(probe.ref)

    def reserve(self, name: str, bundles: Sequence[Amounts], selector: Mapping[str, str]) -> Reservation:
        amounts = [{kind: amount for kind, amount in bundle.items() if amount} for bundle in bundles]
        selectors = [dict(selector)] * len(amounts)
        return _Group(gcs.ask(placement_group, amounts, name=name, bundle_label_selector=selectors))

    def start_agent(
        self, placement: Placement, settings: AgentSettings, expected: Sequence[StartRequest]
    ) -> Handle[NodeAgent]:
        options = {"name": placement.title, "max_concurrency": MOST_WAITING_CALLS, **inside(placement)}
        actor = gcs.ask(AgentActor.options(**options).remote, settings, expected)
        self.task_bar.offer(actor, placement.reservation)
        return RayHandle(placement.title, actor)

    def start(
        self, factory: WorkerFactory[_Worker], placement: Placement, ticket: StartTicket
    ) -> tuple[Handle[_Worker], Future[StartReport]]:
        options: dict[str, Any] = {"name": placement.title}
        if isinstance(factory, ActorFactory):
            cls, args, kwargs = users_actor(factory.cls), factory.args, factory.kwargs
            options |= factory.options
        else:
            cls, args, kwargs = worker_actor(WORKER_CLASSES[type(factory)]), (factory,), {}
        options |= self._environment_of(factory)

        def create() -> Any:
            try:
                return gcs.ask(cls.options(**options | inside(placement)).remote, ticket, *args, **kwargs)
            except ActorAlreadyExistsError:
                raise ResourcesUnavailable(f"the actor name {options['name']!r} to be free") from None

        actor = when_possible(create, self.clock, _NAME_DEADLINE, lambda text: None)
        return RayHandle(ticket.name, actor), RayFuture(ticket.name, actor.raygnn_ready.remote())

    def stop(self, worker: Handle[object]) -> None:
        assert isinstance(worker, RayHandle)
        with suppress(RayError, OSError):
            gcs.ask(ray.kill, worker.actor)

    def wait(
        self, calls: Collection[Future[_Value]], timeout_s: float = 0, *, for_all: bool = False
    ) -> list[Future[_Value]]:
        return list(finished(cast(Collection[RayFuture[_Value]], calls), timeout_s, for_all=for_all))

    def share(self, value: _Value) -> _Value:
        return cast(_Value, ray.put(value))

    def _environment_of(self, factory: WorkerFactory[object]) -> dict[str, Any]:
        """Return a trainer's `runtime_env` option. With one, it cannot take a process that Ray has started ahead."""
        if isinstance(factory, TrainerFactory) and self._head_pid is None:
            return {"runtime_env": {"env_vars": trainer_environment()}}
        return {}


@dataclass(frozen=True, eq=False)
class _Group:
    """A placement group, as a `Reservation`."""

    group: PlacementGroup

    def wait(self, timeout_s: float) -> bool:
        return self.group.wait(timeout_s)

    def node_ids(self) -> set[str]:
        return set(gcs.ask(placement_group_table, self.group)["bundles_to_node_id"].values()) - {""}

    def release(self) -> None:
        """Remove the group. An error would only hide an earlier one, and Ray removes a driver's leftovers anyway."""
        with suppress(RayError, OSError, HeadLost):
            gcs.ask(remove_placement_group, self.group)


def inside(placement: Placement) -> dict[str, Any]:
    """Return the actor options that put an actor into its placement group's bundle."""
    assert isinstance(placement.reservation, _Group)
    return {
        "num_cpus": placement.resources.get("CPU", 0),
        "num_gpus": placement.resources.get("GPU", 0),
        "memory": placement.resources["memory"],
        "max_restarts": 0,
        "scheduling_strategy": PlacementGroupSchedulingStrategy(placement.reservation.group, placement.bundle),
    }
