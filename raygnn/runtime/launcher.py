"""Starts actors in their placement groups and through their nodes' gates, and takes all of it away again."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import ActorAlreadyExistsError, RayError
from ray.util.placement_group import PlacementGroup, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raygnn.planning.admission import Entrant
from raygnn.planning.footprint import GATE
from raygnn.planning.nodes import NotYet
from raygnn.runtime.calls import ActorLost, Deadline, answer, answers
from raygnn.runtime.gate import Gate, GateSettings, StartDoesNotFit
from raygnn.runtime.managed import Ready, Ticket, managed
from raygnn.runtime.reservations import Bundles, reserve, when_possible
from raygnn.spec.errors import InputError, RunError, listing

MOST_STARTS = 4  # of an actor that keeps being killed while it starts
_EXIT_PATIENCE_S, _LAST_ANSWERS_S = 10, 5
_MOST_WAITING_CALLS = 10_000


@dataclass(frozen=True)
class Seat:
    """What is reserved for an actor."""

    entrant: Entrant
    node_id: str
    group: str
    """Seats with the same name share a placement group."""
    resources: Mapping[str, float]
    """Beside its steady memory."""


@dataclass(frozen=True)
class Site:
    """A node that takes part."""

    gate: GateSettings
    headroom: int
    """Reserved beyond the seats' steady memory, until all have started."""


@dataclass(frozen=True)
class Occupant:
    cls: type
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    retried: bool = True
    """False where others hold its handle before it is ready."""


class Launch:
    def __init__(
        self,
        name: str,
        seats: Sequence[Seat],
        sites: Mapping[str, Site],
        starting: Deadline,
        say: Callable[[str], None],
    ) -> None:
        """Reserve everything, or raise `NotYet`."""
        self._name, self._sites, self._starting, self._say = name, sites, starting, say
        self._seats = {seat.entrant.name: seat for seat in seats}
        self._numbers = {node_id: number for number, node_id in enumerate(sites)}
        self.actors: dict[str, Any] = {}
        self.gates: dict[str, Any] = {}
        self._occupants: dict[str, Occupant] = {}
        self._pending: dict[ray.ObjectRef, str] = {}
        self._news: dict[ray.ObjectRef, str] = {}
        self._starts = Counter[str]()

        by_group: dict[str, list[Seat]] = {}
        for seat in seats:
            by_group.setdefault(seat.group, []).append(seat)
        self._bundle_index = {s.entrant.name: index for group in by_group.values() for index, s in enumerate(group)}
        wanted = {
            f"{name} {group}": Bundles(
                inside[0].node_id, [{**s.resources, "memory": s.entrant.footprint.steady} for s in inside]
            )
            for group, inside in by_group.items()
        }
        for node_id, site in sites.items():
            wanted[self._title("gate", node_id)] = Bundles(node_id, [{"memory": GATE}])
            wanted |= self._headroom(node_id, site.headroom)
        self._groups = reserve(wanted)

    def open_gates(self) -> None:
        entrants: dict[str, list[Entrant]] = {node_id: [] for node_id in self._sites}
        for seat in self._seats.values():
            entrants[seat.node_id].append(seat.entrant)
        for node_id, site in self._sites.items():
            title = self._title("gate", node_id)
            self.gates[node_id] = _GateActor.options(
                name=title,
                num_cpus=0,
                memory=GATE,
                max_concurrency=_MOST_WAITING_CALLS,
                scheduling_strategy=_inside(self._groups[title], 0),
            ).remote(site.gate, entrants[node_id])
            self._news[self.gates[node_id].news.remote()] = node_id
        # Otherwise a gate's process might be started last, while all the others wait for it.
        self.highest_use()

    def seat(self, name: str, occupant: Occupant) -> Any:
        """Create an actor's process at once. Its constructor runs when the gate lets it."""
        seat, self._occupants[name] = self._seats[name], occupant
        self._starts[name] += 1
        options = {
            "name": f"{self._name} {name}",
            **occupant.options,
            "num_cpus": seat.resources.get("CPU", 0),
            "num_gpus": seat.resources.get("GPU", 0),
            "memory": seat.entrant.footprint.steady,
            "max_restarts": 0,
            "scheduling_strategy": _inside(self._groups[f"{self._name} {seat.group}"], self._bundle_index[name]),
        }
        # Each of the node's actors may take the whole deadline. The driver's own wait ends sooner on a real stall.
        turns = MOST_STARTS * len(self._seats)
        patience = Deadline(
            turns * (self._starting.seconds + self._sites[seat.node_id].gate.waiting.seconds),
            self._starting.setting,
        )
        ticket = Ticket(name, self.gates[seat.node_id], patience)

        def create() -> Any:
            try:
                return managed(occupant.cls).options(**options).remote(ticket, *occupant.args, **occupant.kwargs)
            except ActorAlreadyExistsError:
                raise NotYet(f"the actor name {options['name']!r} to be free") from None

        # Ray frees a dead actor's name a moment after it reports the death.
        actor = when_possible(create, Deadline(_EXIT_PATIENCE_S, None), lambda text: None)
        self.actors[name] = actor
        self._pending[actor.raygnn_ready.remote()] = name
        return actor

    def wait_until_ready(self, on_ready: Callable[[str, Ready], None]) -> None:
        """The deadline starts again with each actor that is ready. A node's headroom is freed with its last."""
        try:
            self._collect(on_ready)
        except StartDoesNotFit:
            # The actor whose measurement showed that may answer after those that were turned away.
            calls = list(self._pending)
            for call in ray.wait(calls, num_returns=len(calls), timeout=_LAST_ANSWERS_S)[0] if calls else ():
                with suppress(InputError, RunError):
                    on_ready(self._pending[call], answer(self._pending[call], call, "start", self._starting))
            raise
        finally:
            self._pending.clear()

    def _collect(self, on_ready: Callable[[str, Ready], None]) -> None:
        left = Counter(self._seats[name].node_id for name in self._pending.values())
        end = time.monotonic() + self._starting.seconds
        while self._pending:
            done, _ = ray.wait([*self._pending, *self._news], timeout=max(0, end - time.monotonic()))
            if not done or time.monotonic() > end:
                raise self._starting.passed(f"{listing(self._pending.values())} to start")
            if done[0] in self._news:
                self._pass_on(done[0])
                continue
            name = self._pending.pop(done[0])
            if (ready := self._outcome(name, done[0])) is not None:
                on_ready(name, ready)
                node_id = self._seats[name].node_id
                left[node_id] -= 1
                if left[node_id] == 0:
                    self._free_headroom(node_id)
            end = time.monotonic() + self._starting.seconds

    def replace(self, name: str, on_ready: Callable[[str, Ready], None]) -> Any:
        """End an actor, if it is alive, and start another in its seat, through the same gate."""
        seat, site = self._seats[name], self._sites[self._seats[name].node_id]
        self._end([self.actors[name]])
        headroom = self._headroom(seat.node_id, seat.entrant.footprint.peak - seat.entrant.footprint.steady)
        self._groups |= when_possible(lambda: reserve(headroom), site.gate.waiting, self._say)
        try:
            self._ask_gate(seat.node_id, "expect_replacement", seat.entrant)
            self._starts[name] = 0
            self.seat(name, self._occupants[name])
            self.wait_until_ready(on_ready)
        except BaseException:
            self._free_headroom(seat.node_id)
            ray.kill(self.actors[name])
            self.gates[seat.node_id].forget.remote(name)
            raise
        return self.actors[name]

    def pass_on_news(self) -> None:
        for call in ray.wait(list(self._news), num_returns=len(self._news), timeout=0)[0]:
            self._pass_on(call)

    def highest_use(self) -> dict[str, int]:
        calls = {self._title("gate", node_id): gate.highest_use.remote() for node_id, gate in self.gates.items()}
        return dict(zip(self.gates, answers(calls, "answer", self._starting), strict=True))

    def close(self) -> None:
        """An error here would only hide the one that led here, and Ray removes a driver's leftovers anyway."""
        actors, self.actors, self.gates = [*reversed(self.actors.values()), *self.gates.values()], {}, {}
        try:
            with suppress(RayError, OSError):
                self._end(actors)
        finally:
            while self._groups:
                with suppress(RayError, OSError):
                    remove_placement_group(self._groups.popitem()[1])

    def _outcome(self, name: str, call: ray.ObjectRef) -> Ready | None:
        """Return None where the actor was killed and has been started again."""
        try:
            ready: Ready = answer(name, call, "start", self._starting)
        except ActorLost as lost:
            if lost.name != name or not lost.killed or not self._occupants[name].retried:
                raise
            if self._starts[name] == MOST_STARTS:
                raise RunError(
                    f"{name} was killed each of the {MOST_STARTS} times that it started, probably for memory. Give "
                    f"it a node with more. Ray said: {lost.cause}"
                ) from None
            self._say(f"{name} was killed while it started, probably for memory. Trying again with fewer at once.")
            self._ask_gate(self._seats[name].node_id, "died", name)
            self._end([self.actors[name]])  # Until then this process takes the dead actor's name for used.
            self.seat(name, self._occupants[name])
            return None
        return ready

    def _pass_on(self, call: ray.ObjectRef) -> None:
        node_id = self._news.pop(call)
        for text in answer(f"the gate on {self._sites[node_id].gate.node_name}", call, "answer", self._starting):
            self._say(text)
        self._news[self.gates[node_id].news.remote()] = node_id

    def _ask_gate(self, node_id: str, method: str, *args: Any) -> None:
        call = getattr(self.gates[node_id], method).remote(*args)
        answer(f"the gate on {self._sites[node_id].gate.node_name}", call, "answer", self._starting)

    def _end(self, actors: Sequence[Any]) -> None:
        """Kill `actors`, and wait a while for Ray to know that they are dead."""
        for actor in actors:
            ray.kill(actor)
        end = time.monotonic() + _EXIT_PATIENCE_S
        for actor in actors:
            with suppress(RayError):
                while time.monotonic() < end:
                    ray.get(actor.__ray_ready__.remote(), timeout=max(0, end - time.monotonic()))

    def _headroom(self, node_id: str, size: int) -> dict[str, Bundles]:
        return {self._title("start-up", node_id): Bundles(node_id, [{"memory": size}])} if size > 0 else {}

    def _free_headroom(self, node_id: str) -> None:
        if (group := self._groups.pop(self._title("start-up", node_id), None)) is not None:
            remove_placement_group(group)

    def _title(self, what: str, node_id: str) -> str:
        return f"{self._name} {what} {self._numbers[node_id]}"


_GateActor: Any = ray.remote(Gate)


def _inside(group: PlacementGroup, bundle: int) -> PlacementGroupSchedulingStrategy:
    return PlacementGroupSchedulingStrategy(group, bundle)
