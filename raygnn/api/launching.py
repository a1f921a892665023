"""`raygnn.launch`: start any Ray actors a few at a time, so that their start-up peaks fit each node's memory."""

import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

from raygnn.control.calls import Deadline
from raygnn.control.membership.launcher import NodeRequest, Slot
from raygnn.control.membership.monitor import ClusterMonitor
from raygnn.control.membership.reservations import when_possible
from raygnn.control.node_agent import AgentSettings
from raygnn.planning.memory.admission import StartRequest, headroom
from raygnn.planning.memory.footprint import NODE_AGENT, WORKER, Footprint
from raygnn.planning.placement.spreading import Request, Share, spread
from raygnn.runtime.ray import cluster, internals
from raygnn.runtime.ray.actors import ActorFactory
from raygnn.runtime.ray.executor import RayExecutor
from raygnn.runtime.ray.staggered import StaggeredStart
from raygnn.spec.errors import InputError, suggest
from raygnn.spec.units import GB, parse_budget, parse_size

_PLACED_BY_RAYGNN = (
    "memory",
    "resources",
    "scheduling_strategy",
    "placement_group",
    "max_restarts",
    "lifetime",
)


_open_groups: set["ActorGroup"] = set()  # so that actors outlive a group that is dropped without being closed


@dataclass(frozen=True)
class ActorSpec:
    """An actor to launch. Its constructor does the heavy loading, and must not wait for the other actors.

    Sizes are of the whole process, in bytes or like `"1GB"`.
    """

    cls: Any
    """A plain class, or one under `@ray.remote`."""
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    peak: str | int | None = None
    """The most memory that its constructor takes. Without it, the class's first actor on each node starts alone."""
    steady: str | int | None = None
    """The memory that it uses after its constructor. This much is reserved in Ray."""
    start_s: float = 1.0
    """Roughly how long the constructor takes. Where actors differ, this lets the long ones start early."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Ray's actor options, such as `num_cpus` (0 by default), `num_gpus` and `label_selector`."""


class ActorGroup:
    """Launched actors. Leaving its `with` block ends them and frees what they reserved."""

    def __init__(self, launched: StaggeredStart, names: list[str], stack: ExitStack) -> None:
        self._launch, self._names, self._stack = launched, names, stack
        _open_groups.add(self)

    @property
    def actors(self) -> list[Any]:
        """Ray's handles, in the order of the specs."""
        return [self._launch.actor(name) for name in self._names]

    def replace(self, index: int) -> Any:
        """End an actor if it is alive, start another like it when its node has room, and return its handle."""
        self._launch.replace(self._names[index])
        return self._launch.actor(self._names[index])

    def close(self) -> None:
        _open_groups.discard(self)
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def launch(
    actors: Sequence[ActorSpec],
    *,
    memory_per_node: str | int | None = None,
    then: str | None = None,
    wait_timeout_s: float = 600,
    start_timeout_s: float = 1800,
    rendezvous_timeout_s: float = 60,
) -> ActorGroup:
    """Start `actors`, on each node as many at once as its memory allows, and return when all are ready.

    Args:
        memory_per_node: A size or a percentage. By default, what each node has free.
        then: A method without arguments to call on all actors at once, after the last is ready. Barriers and
            process groups belong there.
        wait_timeout_s: How long to wait for resources that others hold.
        start_timeout_s: How long may pass with no actor becoming ready.
        rendezvous_timeout_s: How long `then` may take.
    """
    budget = None if memory_per_node is None else str(memory_per_node)
    try:
        parse_budget(budget or "100%", GB)
    except ValueError as error:
        raise InputError(f"memory_per_node: {error}") from None
    members = [_member(index, spec, then) for index, spec in enumerate(actors)]
    waiting = Deadline(wait_timeout_s, "wait_timeout_s")
    starting = Deadline(start_timeout_s, "start_timeout_s")

    with ExitStack() as stack:
        executor = RayExecutor(stack.enter_context(cluster.connected(cluster.existing_cluster(), print)))
        launched = StaggeredStart(executor, f"launch-{uuid.uuid4().hex[:6]}", starting, print)
        stack.callback(launched.close)
        monitor, requests = ClusterMonitor(executor, None, starting, print), [request for request, _ in members]
        when_possible(
            lambda: _reserve(launched, spread(requests, monitor.survey(), budget), waiting),
            executor.clock,
            waiting,
            print,
        )
        by_priority = sorted(members, key=lambda member: member[0].start.priority)
        launched.start_all({request.start.name: factory for request, factory in by_priority})
        if then is not None:
            launched.call_all(then, Deadline(rendezvous_timeout_s, "rendezvous_timeout_s"))
        return ActorGroup(launched, [request.start.name for request in requests], stack.pop_all())


def _reserve(launched: StaggeredStart, shares: Sequence[Share], waiting: Deadline) -> None:
    """Reserve each node's share of the actors, its agent, and headroom for their start-up peaks."""
    slots, nodes = [], {}
    for share in shares:
        for each in share.requests:
            resources = {"CPU": each.cpus, "GPU": each.gpus, "memory": each.start.footprint.steady}
            slots.append(Slot(each.start, share.node.id, each.start.name, resources))
        agent = AgentSettings(share.node.name, share.budget - NODE_AGENT, None, waiting)
        starts = [each.start for each in share.requests]
        nodes[share.node.id] = NodeRequest(agent, headroom(starts, agent.start_budget))
    launched.reserve(slots, nodes)


def _member(index: int, spec: ActorSpec, then: str | None) -> tuple[Request, ActorFactory]:
    """Check one `ActorSpec`, and return what to reserve for it and how to construct it."""
    cls, class_options = internals.unwrap_actor_class(getattr(spec, "cls", None))
    if not isinstance(spec, ActorSpec) or not isinstance(cls, type):
        raise InputError(f"actors[{index}] must be a raygnn.ActorSpec of a class")
    name = f"{cls.__name__} {index}"
    if then is not None and not callable(getattr(cls, then, None)):
        methods = [each for each in dir(cls) if not each.startswith("_")]
        raise InputError(f"then: {cls.__name__} has no method {then!r}. {suggest(then, methods)}")
    options = {**class_options, **spec.options}
    if taken := [key for key in _PLACED_BY_RAYGNN if options.get(key)]:
        raise InputError(f"{name}: raygnn places and restarts these actors itself. Remove the option {taken[0]}")
    try:
        steady, peak = (max(WORKER, parse_size(size or 0)) for size in (spec.steady, spec.peak))
    except ValueError as error:
        raise InputError(f"{name}: {error}") from None
    footprint = Footprint(max(peak, steady), steady, steady, known=spec.peak is not None)
    start = StartRequest(
        name, f"{cls.__module__}.{cls.__qualname__} {spec.peak} {spec.steady}", footprint, spec.start_s
    )
    request = Request(
        start,
        options.get("num_cpus") or 0,
        options.get("num_gpus") or 0,
        options.pop("label_selector", None) or {},
    )
    return request, ActorFactory(cls, tuple(spec.args), spec.kwargs, options)
