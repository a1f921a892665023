"""A fixed set of actors, started through the gates while the caller waits."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from raygnn.runtime.calls import ActorLost, Deadline
from raygnn.runtime.launcher import GateLost, Launch, Occupant, end_actors
from raygnn.runtime.managed import Ready
from raygnn.runtime.reservations import when_possible
from raygnn.runtime.sites import SiteRequest
from raygnn.spec.errors import RunError

MOST_STARTS = 4  # of an actor that keeps being killed while it starts


class StaggeredStart(Launch):
    def __init__(self, name: str, starting: Deadline, say: Callable[[str], None]) -> None:
        super().__init__(name, starting, say)
        self._occupants: dict[str, Occupant] = {}

    def start(self, occupants: Mapping[str, Occupant]) -> None:
        self._occupants |= occupants
        for name, occupant in occupants.items():
            self.seat(name, occupant)
        starts = Counter(occupants.keys())
        while self.starting:
            for outcome in self.poll(1):
                if isinstance(outcome, GateLost):
                    raise outcome.error
                if not isinstance(outcome.result, Ready):
                    self._try_again(outcome.name, outcome.result, starts[outcome.name])
                    starts[outcome.name] += 1

    def replace(self, name: str) -> Any:
        """End an actor, if it is alive, and start another in its seat, through the same gate."""
        seat = self.seats[name]
        footprint, settings = seat.entrant.footprint, self.sites[seat.node_id].settings
        self._end_for_good(name)
        headroom = {seat.node_id: SiteRequest(settings, footprint.peak - footprint.steady)}
        when_possible(lambda: self.reserve([], headroom), settings.waiting, self._say)
        try:
            self.start({name: self._occupants[name]})
        except BaseException:
            self._end_for_good(name)
            self.sites[seat.node_id].gate.forget.remote(name)
            self.free_headroom(seat.node_id)
            raise
        return self.actors[name]

    def _try_again(self, name: str, error: Exception, starts: int) -> None:
        if not (isinstance(error, ActorLost) and error.name == name and error.killed):
            raise error
        if starts == MOST_STARTS:
            raise RunError(
                f"{name} was killed each of the {MOST_STARTS} times that it started, probably for memory. Give "
                f"it a node with more. Ray said: {error.cause}"
            )
        self._say(f"{name} was killed while it started, probably for memory. Trying again with fewer at once.")
        self._end_for_good(name)
        self.seat(name, self._occupants[name], after_kill=True)

    def _end_for_good(self, name: str) -> None:
        """Until Ray knows that an actor is dead, a name that the user gave it stays taken."""
        actor = self.actors[name]
        self.end(name, forget=False)
        self.actors[name] = actor
        end_actors([actor])
