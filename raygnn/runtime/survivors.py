"""Which trainers hold the run's state, and who is left after a fault."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from raygnn.planning.roster import Member
from raygnn.runtime.calls import ActorLost, Deadline, answer, finished
from raygnn.runtime.crew import Crew
from raygnn.spec.errors import Fault
from raygnn.training.messages import Standing

_PERIOD_S = 0.1


class Survivors:
    """Only the trainers of the last generation that formed count. Any other may hold the state of an earlier one."""

    def __init__(self, crew: Crew, tend: Callable[[], None]) -> None:
        self._crew, self._tend = crew, tend
        self._standings: dict[Member, Standing | None] = {}

    def reset(self, trainers: Iterable[Member]) -> None:
        self._standings = dict.fromkeys(trainers)

    def call_roll(self, members: Iterable[Member], deadline: Deadline) -> None:
        """Have trainers leave their group. Those of `members` that are dead, or silent to the end, are replaced."""
        crew, calls, end = self._crew, {}, time.monotonic() + deadline.seconds
        for member in filter(crew.has, {*members, *self._standings}):
            actor = crew.actor(member)
            calls[(actor.leave if member.role in ("trainer", "sampler") else actor.__ray_ready__).remote()] = member
        while calls := {call: member for call, member in calls.items() if crew.has(member)}:
            late = time.monotonic() > end
            for call in finished(calls, _PERIOD_S):
                member = calls.pop(call)
                try:
                    standing = answer(member.name, call, "answer", deadline)
                except Fault as error:
                    crew.lose(member, error)
                else:
                    self._standings |= {member: standing} if member in self._standings else {}
            for member in calls.values() if late else ():
                crew.lose(member, ActorLost(member.name, str(deadline.passed("it to answer")), killed=False))
            self._tend()

    def hear_from_one(self, steps: int, deadline: Deadline) -> None:
        """When the run is ending, any trainer that has done `steps` will do, and nothing is replaced."""
        calls = {self._crew.actor(member).leave.remote(): member for member in filter(self._crew.has, self._standings)}
        self.reset(self._standings)
        end = time.monotonic() + deadline.seconds
        while calls and self.most_advanced(steps) is None and (left_s := end - time.monotonic()) > 0:
            for call in finished(calls, left_s):
                member = calls.pop(call)
                with suppress(Fault):
                    self._standings[member] = answer(member.name, call, "answer", deadline)

    def most_advanced(self, steps: int) -> tuple[list[Member], Standing] | None:
        """Return the trainers that have come furthest, if that is at least `steps`."""
        known = {member: each for member, each in self._standings.items() if each and self._crew.has(member)}
        best = max(known.values(), key=lambda standing: standing.steps, default=None)
        if best is None or best.steps < steps:
            return None
        return [member for member, standing in known.items() if standing.steps == best.steps], best
