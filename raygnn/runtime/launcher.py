"""Starts actors in their placement groups and through their nodes' gates, and takes all of it away again.

Only `reserve` and `close` wait. What becomes of the actors is learned from `poll`.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import ActorAlreadyExistsError, RayError
from ray.util.placement_group import PlacementGroup

from raygnn.planning.admission import Entrant
from raygnn.planning.footprint import GATE
from raygnn.planning.nodes import NotYet
from raygnn.runtime.calls import ActorLost, Deadline, answer, finished
from raygnn.runtime.managed import Ready, Ticket, managed
from raygnn.runtime.reservations import Bundles, inside, release, reserve, when_possible
from raygnn.runtime.sites import Site, SiteRequest, numbered
from raygnn.spec.errors import Fault, InputError, RunError, listing

_EXIT_PATIENCE_S = 10
_MOST_TURNS = 100_000  # An actor's own wait at the gate is a last resort. The driver's ends sooner.


@dataclass(frozen=True)
class Seat:
    """What is reserved for an actor."""

    entrant: Entrant
    node_id: str
    group: str
    """Seats with the same name share a placement group."""
    resources: Mapping[str, float]


@dataclass(frozen=True)
class Occupant:
    cls: type
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    """An actor is ready, or has failed to start, or is lost."""

    name: str
    result: Ready | InputError | RunError


@dataclass(frozen=True)
class GateLost:
    node_id: str
    error: Fault


class Launch:
    def __init__(self, name: str, starting: Deadline, say: Callable[[str], None]) -> None:
        self._name, self._starting, self._say = name, starting, say
        self.seats: dict[str, Seat] = {}
        self.sites: dict[str, Site] = {}
        self.actors: dict[str, Any] = {}
        self.ready: dict[str, Ready] = {}
        self._bundles: dict[str, tuple[PlacementGroup, int]] = {}
        self._pending: dict[str, ray.ObjectRef] = {}
        self._lives, self._titles = Counter[str](), Counter[str]()
        self._numbers: dict[str, int] = {}
        self._advanced_at = time.monotonic()

    def reserve(self, seats: Sequence[Seat], sites: Mapping[str, SiteRequest]) -> None:
        """Reserve all of this, or raise `NotYet`. Nodes that are new get a gate."""
        by_group: dict[str, list[Seat]] = {}
        for seat in seats:
            by_group.setdefault(seat.group, []).append(seat)
        wanted = {group: Bundles(each[0].node_id, [s.resources for s in each]) for group, each in by_group.items()}
        for node_id, request in sites.items():
            number, site = self._numbers.setdefault(node_id, len(self._numbers)), self.sites.get(node_id)
            if site is None:
                wanted[f"gate {number}"] = Bundles(node_id, [{"memory": GATE}])
            if request.headroom > 0 and (site is None or site.headroom is None):
                wanted[f"start-up {number}"] = Bundles(node_id, [{"memory": request.headroom}])
        self._titles.update(wanted.keys())
        titles = {key: numbered(f"{self._name} {key}", self._titles[key]) for key in wanted}
        reserved = reserve({titles[key]: bundles for key, bundles in wanted.items()})
        groups = {key: reserved[titles[key]] for key in wanted}

        for group, each in by_group.items():
            for index, seat in enumerate(each):
                self.seats[seat.entrant.name], self._bundles[seat.entrant.name] = seat, (groups[group], index)
        for node_id, request in sites.items():
            gate, entrants = f"gate {self._numbers[node_id]}", [s.entrant for s in seats if s.node_id == node_id]
            if gate in groups:
                self.sites[node_id] = Site(titles[gate], request.gate, groups[gate], self._starting)
                self.sites[node_id].open_gate(entrants)
            site = self.sites[node_id]
            site.headroom = groups.get(f"start-up {self._numbers[node_id]}", site.headroom)

    def seat(self, name: str, occupant: Occupant, *, after_kill: bool = False) -> None:
        """Create an actor's process at once. Its constructor runs when the gate lets it."""
        seat, site = self.seats[name], self.sites[self.seats[name].node_id]
        self._lives[name] += 1
        options = {
            "name": numbered(f"{self._name} {name}", self._lives[name]),
            **occupant.options,
            "num_cpus": seat.resources.get("CPU", 0),
            "num_gpus": seat.resources.get("GPU", 0),
            "memory": seat.resources["memory"],
            "max_restarts": 0,
            "scheduling_strategy": inside(*self._bundles[name]),
        }
        patience = Deadline(min(_MOST_TURNS * self._starting.seconds, 1e8), self._starting.setting)
        ticket = Ticket(name, site.gate, site.gate.expect.remote(seat.entrant, after_kill), patience)

        def create() -> Any:
            try:
                return managed(occupant.cls).options(**options).remote(ticket, *occupant.args, **occupant.kwargs)
            except ActorAlreadyExistsError:
                raise NotYet(f"the actor name {options['name']!r} to be free") from None

        self.actors[name] = when_possible(create, Deadline(_EXIT_PATIENCE_S, None), lambda text: None)
        if not self._pending:
            self._advanced_at = time.monotonic()
        self._pending[name] = self.actors[name].raygnn_ready.remote()

    @property
    def starting(self) -> list[str]:
        return list(self._pending)

    def poll(self, timeout_s: float = 0) -> Iterator[Outcome | GateLost]:
        """Yield what has happened. The caller may act on each, and must on a lost gate."""
        done = set(finished([*self._pending.values(), *(site.call for site in self.sites.values())], timeout_s))
        for node_id, site in list(self.sites.items()):
            if self.sites.get(node_id) is site:
                yield from self._hear(node_id, site, site.call in done)
        for name, call in list(self._pending.items()):
            if call in done and self._pending.get(name) is call:
                yield self._outcome(name)
        if self._pending and time.monotonic() - self._advanced_at > self._starting.seconds:
            late, self._advanced_at = self.starting, time.monotonic()
            error = self._starting.passed(f"{listing(late)} to start")
            yield from (Outcome(name, error) for name in late if name in self._pending)

    def end(self, name: str, *, forget: bool = True) -> None:
        """Kill the actor in a seat, if there is one. Without `forget`, the gate keeps its claim for the next."""
        self._pending.pop(name, None)
        self.ready.pop(name, None)
        if (actor := self.actors.pop(name, None)) is not None:
            ray.kill(actor)
        if forget:
            self.sites[self.seats[name].node_id].gate.forget.remote(name)

    def vacate(self, name: str) -> None:
        """End an actor, and give up its seat. A node without seats is left."""
        self.end(name)
        node_id, (group, _) = self.seats.pop(name).node_id, self._bundles.pop(name)
        if all(other is not group for other, _ in self._bundles.values()):
            release(group)
        if all(seat.node_id != node_id for seat in self.seats.values()):
            self.sites.pop(node_id).close()
        else:
            self.free_headroom(node_id)

    def replace_gate(self, node_id: str) -> None:
        """Actors that were still starting there are left to the caller."""
        site = self.sites[node_id]
        site.open_gate([])
        for name, ready in self.ready.items():
            if self.seats[name].node_id == node_id:
                site.gate.take_over.remote(self.seats[name].entrant, ready.pid)

    def free_headroom(self, node_id: str) -> None:
        """Unless an actor there is still starting."""
        if all(self.seats[name].node_id != node_id for name in self._pending):
            self.sites[node_id].free_headroom()

    def close(self) -> None:
        actors = [*reversed(self.actors.values()), *(site.gate for site in self.sites.values())]
        self.actors, self._pending = {}, {}
        try:
            with suppress(RayError, OSError):
                end_actors(actors)
        finally:
            for group in {id(group): group for group, _ in self._bundles.values()}.values():
                release(group)
            for site in self.sites.values():
                site.close()
            self._bundles, self.sites = {}, {}

    def _outcome(self, name: str) -> Outcome:
        self._advanced_at = time.monotonic()
        try:
            self.ready[name] = answer(name, self._pending.pop(name), "start", self._starting)
        except (InputError, RunError) as error:
            return Outcome(name, error)
        self.free_headroom(self.seats[name].node_id)
        return Outcome(name, self.ready[name])

    def _hear(self, node_id: str, site: Site, has_answered: bool) -> Iterator[Outcome | GateLost]:
        if not has_answered:
            if (silence := site.silence()) and not finished([site.call]):
                yield GateLost(node_id, silence)
            return
        try:
            news = site.read_news()
        except Fault as error:
            yield GateLost(node_id, error)
            return
        for text in news.texts:
            self._say(text)
        for loss in news.losses:
            # Ray reports the end of an actor that is starting, and says better why.
            ready = self.ready.get(loss.name)
            if ready.pid == loss.pid if ready else loss.frozen and loss.name in self._pending:
                yield Outcome(loss.name, ActorLost(loss.name, loss.cause, killed=False))


def end_actors(actors: Sequence[Any]) -> None:
    """Kill `actors`, and wait a while for Ray to know that they are dead."""
    for actor in actors:
        ray.kill(actor)
    end = time.monotonic() + _EXIT_PATIENCE_S
    for actor in actors:
        with suppress(RayError):
            while time.monotonic() < end:
                ray.get(actor.__ray_ready__.remote(), timeout=max(0, end - time.monotonic()))
