"""The executor of a run in a session, which takes over the last run's actors and leaves its own to the next.

An actor ends with its placement group, and the next run may need more or less than this one. So a session's actors ask
Ray for nothing themselves, and each run's groups reserve on their behalf. Only a GPU, which Ray must assign to a
process, has a group of its own that stays with its actor.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeVar

from raygnn.control.calls import Deadline, Future, Handle
from raygnn.control.executor import (
    NODE_ID,
    Amounts,
    HeadLost,
    NodeInfo,
    Placement,
    Reservation,
    StartReport,
    StartTicket,
    WorkerFactory,
)
from raygnn.control.node_agent import AgentSettings, NodeAgent
from raygnn.planning.memory.admission import StartRequest
from raygnn.planning.nodes import Machine
from raygnn.runtime.ray import gcs
from raygnn.runtime.ray.calls import RayFuture, RayHandle
from raygnn.runtime.ray.executor import MOST_WAITING_CALLS, RayExecutor, inside
from raygnn.runtime.ray.session.actors import agent_actor, worker_actor
from raygnn.runtime.ray.session.idle import AGENT, ANSWER, Actor, IdleActors
from raygnn.runtime.workers.classes import WORKER_CLASSES
from raygnn.runtime.workers.host import IdleUse, NotReusable
from raygnn.spec.errors import InputError, RunError
from raygnn.spec.units import MB
from raygnn.training.waits import Check

_Worker = TypeVar("_Worker")
_RETIRE_TIMEOUT_S, _LAG_S = 15, 2
_MOST_OVER_PLAN = 100 * MB  # An idle process that holds this much more than its plan for the run is leaking.


class SessionExecutor(RayExecutor):
    """A `RayExecutor` to which all that the session holds looks free. It is also its own `KeptWorkers`."""

    def __init__(self, head_pid: int | None, idle: IdleActors, say: Callable[[str], None]) -> None:
        super().__init__(head_pid)
        self.kept, self._idle, self._say = self, idle, say
        self._running: dict[Handle[Any], tuple[Actor, Placement]] = {}
        self._gpus_in_use: set[Reservation] = set()
        self._cores_reserved = self._cores_to_come = 0.0
        idle.end(idle.silent())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Wait until Ray shows the run's cores as free, or the next run would plan without them."""
        if self._idle.actors and (gcs.is_lost() or not self._idle.has_memory()):
            self.drop()
        end = self.clock.now() + _LAG_S
        with suppress(HeadLost):
            while self._idle.actors and self._free_cores() < self._cores_to_come - 1e-3 and self.clock.now() < end:
                self.clock.sleep(0.02)

    def unreserved(self) -> Mapping[str, Amounts]:
        free = {node_id: dict(amounts) for node_id, amounts in super().unreserved().items()}
        for actor in self._idle.actors if self._idle.holds_memory else ():
            if (amounts := free.get(actor.node_id)) is not None:
                amounts["memory"] = amounts.get("memory", 0) + actor.use.memory
                amounts["GPU"] = amounts.get("GPU", 0) + (actor.gpu is not None)
        return free

    def probe(self, node: NodeInfo, local_dir: str | None) -> Future[Machine]:
        here = self._idle.on(node.id)
        if (agent := self._find(node.id, AGENT)) is None or self._head_pid is not None:
            call = super().probe(node, local_dir)
            assert isinstance(call, RayFuture)
        else:
            gpus = int(node.resources.get("GPU", 0))
            unreserved = int(self.unreserved().get(node.id, {}).get("GPU", 0)) if gpus > 1 else gpus
            call = _call(agent, "raygnn_probe", local_dir, gpus, unreserved)
        held = IdleUse(sum(each.use.memory for each in here), sum(each.use.disk for each in here))
        return _ProbeWithout(call.worker, call.ref, held)

    def reserve(self, name: str, bundles: Sequence[Amounts], selector: Mapping[str, str]) -> Reservation:
        if not (node_id := selector.get(NODE_ID, "")).isalnum():  # It is not for the workers of one node.
            return super().reserve(name, bundles, selector)
        self._idle.release_memory()
        gpus = {index: self._take_gpu(node_id) for index, bundle in enumerate(bundles) if bundle.get("GPU")}
        rest = super().reserve(name, [{**bundle, "GPU": 0} for bundle in bundles], selector)
        cores = sum(bundle.get("CPU", 0) for bundle in bundles)
        self._cores_reserved += cores
        return _Slots(node_id, rest, gpus, partial(self._release, cores))

    def start_agent(
        self, placement: Placement, settings: AgentSettings, expected: Sequence[StartRequest]
    ) -> Handle[NodeAgent]:
        options = {"max_concurrency": MOST_WAITING_CALLS}
        return self._host(AGENT, NodeAgent, agent_actor(), options, placement, (settings, expected)).handle

    def start(
        self, factory: WorkerFactory[_Worker], placement: Placement, ticket: StartTicket
    ) -> tuple[Handle[_Worker], Future[StartReport]]:
        cls, options = worker_actor(WORKER_CLASSES[type(factory)]), self._environment_of(factory)
        actor = self._host(ticket.name, type(factory), cls, options, placement, (ticket, factory))
        return actor.handle, _call(actor, "raygnn_ready")

    def stop(self, worker: Handle[object]) -> None:
        self._running.pop(worker, None)
        super().stop(worker)

    def drop(self) -> None:
        self._idle.end(self._idle.actors, self._gpus_in_use.__contains__)

    def drop_except(self, slots: Collection[tuple[str, str]]) -> None:
        wanted = {*slots, *((node_id, AGENT) for node_id, _ in slots)}
        unwanted = [
            actor
            for actor in self._idle.actors
            if (actor.node_id, actor.slot) not in wanted or (actor.gpu and actor.gpu not in self._gpus_in_use)
        ]
        self._idle.end(unwanted, self._gpus_in_use.__contains__)

    def keep(self, stages: Sequence[Sequence[Handle[Any]]]) -> list[Handle[Any]]:
        kept: list[Actor] = []
        try:
            for stage in stages if not gcs.is_lost() else ():
                running = [each for each in stage if each in self._running]
                calls = [_call(self._running[each][0], "raygnn_retire") for each in running]
                done = self.wait(calls, _RETIRE_TIMEOUT_S, for_all=True)
                for handle, call in zip(running, calls, strict=True):
                    if call in done and (actor := self._retired(call, handle)) is not None:
                        kept.append(actor)
            self._idle.add(kept)
            self._cores_to_come = self._free_cores() + self._cores_reserved
        except HeadLost:
            return []
        for actor in kept:
            del self._running[actor.handle]
        return [actor.handle for actor in kept]

    def _retired(self, call: Future[IdleUse], handle: Handle[Any]) -> Actor | None:
        """Return an actor with what it holds now that its worker is gone, or None if it cannot be used again."""
        actor, placement = self._running[handle]
        try:
            use = call.result("end its run", ANSWER)
            if use.memory > placement.resources["memory"] + _MOST_OVER_PLAN:
                raise NotReusable("it has not given its memory back")
        except NotReusable as reason:
            self._say(f"The next run starts {actor.slot} afresh, since {reason}.")
        except (InputError, RunError):
            pass  # It is lost, like any worker that fails.
        else:
            return replace(actor, use=use)
        return None

    def _host(
        self, slot: str, kind: type, cls: Any, options: dict[str, Any], placement: Placement, arguments: tuple[Any, ...]
    ) -> Actor:
        """Give `arguments` to the slot's idle actor, or to a new one if that does not suit."""
        slots = placement.reservation
        assert isinstance(slots, _Slots)
        gpu, actor = slots.gpus.get(placement.bundle), self._find(slots.node_id, slot)
        if actor is not None and (actor.kind, actor.gpu) == (kind, gpu) and _accepts(actor, arguments):
            self._idle.take(actor)
        else:
            in_the_way = [each for each in self._idle.actors if each is actor or (gpu and each.gpu is gpu)]
            self._idle.end(in_the_way, self._gpus_in_use.__contains__)
            title = self._idle.title(slot)
            options = {"name": title, **options, **_on(slots.node_id, gpu)}
            remote = gcs.ask(cls.options(**options).remote, *arguments)
            actor = Actor(RayHandle(title if slot == AGENT else slot, remote), slots.node_id, slot, kind, gpu)
        self._running[actor.handle] = actor, placement
        return actor

    def _find(self, node_id: str, slot: str) -> Actor | None:
        return next((actor for actor in self._idle.on(node_id) if actor.slot == slot), None)

    def _take_gpu(self, node_id: str) -> Reservation:
        """Return the GPU of the node's first idle trainer that no slot has taken yet, or ask for another."""
        actors = sorted(self._idle.on(node_id), key=lambda actor: (len(actor.slot), actor.slot))
        gpu = next((each.gpu for each in actors if each.gpu and each.gpu not in self._gpus_in_use), None)
        gpu = gpu or super().reserve(self._idle.title("GPU"), [{"GPU": 1}], {NODE_ID: node_id})
        self._gpus_in_use.add(gpu)
        return gpu

    def _free_cores(self) -> float:
        return sum(amounts.get("CPU", 0) for amounts in super().unreserved().values())

    def _release(self, cores: float, slots: "_Slots") -> None:
        self._cores_reserved -= cores
        with suppress(HeadLost):
            for handle in [each for each, (_, placement) in self._running.items() if placement.reservation is slots]:
                self.stop(handle)
        slots.rest.release()
        for gpu in self._gpus_in_use.intersection(slots.gpus.values()):
            self._gpus_in_use.remove(gpu)
            if all(actor.gpu is not gpu for actor in self._idle.actors):
                gpu.release()


@dataclass(frozen=True, eq=False)
class _Slots:
    """The `Reservation` of some workers on one node: their GPUs by bundle, and a group with all the rest."""

    node_id: str
    rest: Reservation
    gpus: Mapping[int, Reservation]
    on_release: "Callable[[_Slots], None]"

    def wait(self, timeout_s: float) -> bool:
        return all(each.wait(timeout_s) for each in (self.rest, *self.gpus.values()))

    def node_ids(self) -> set[str]:
        return self.rest.node_ids()

    def release(self) -> None:
        self.on_release(self)


@dataclass(frozen=True, eq=False)
class _ProbeWithout(RayFuture[Machine]):
    """A probe whose answer counts the memory and the disk that idle actors hold as free."""

    held: IdleUse

    def result(self, doing: str, deadline: Deadline, check: Check | None = None) -> Machine:
        machine = super().result(doing, deadline, check)
        available = machine.available + self.held.memory + machine.disk_is_memory * self.held.disk
        return replace(machine, available=min(machine.memory, available), disk_free=machine.disk_free + self.held.disk)


def _call(actor: Actor, method: str, *arguments: Any) -> RayFuture[Any]:
    return RayFuture(actor.handle.name, getattr(actor.handle.actor, method).remote(*arguments))


def _accepts(actor: Actor, arguments: tuple[Any, ...]) -> bool:
    """Assign its next worker to an idle actor, and tell whether it answered."""
    with suppress(RunError):
        _call(actor, "raygnn_assign", *arguments).result("answer", ANSWER)
        return True
    return False


def _on(node_id: str, gpu: Reservation | None) -> dict[str, Any]:
    """Return the options of an actor that takes nothing of its node but `gpu`."""
    if gpu is not None:
        return inside(Placement("", gpu, 0, {"GPU": 1, "memory": 0}))
    return {"num_cpus": 0, "max_restarts": 0, "scheduling_strategy": "DEFAULT", "label_selector": {NODE_ID: node_id}}
