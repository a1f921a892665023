"""`RecentSteps`: how fast a run has been going lately, and which worker has held it up."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from raygnn.reporting.step_profile import PHASES, duration
from raygnn.telemetry.events import Event
from raygnn.telemetry.metering import add_to

_SHORT_S, _LONG_S, _LEAST_STEPS = 10, 60, 5
_PAUSED_SHARE, _WAITING_SHARE = 0.25, 0.25
# On a busy machine a healthy trainer may be twice as slow as the others for some seconds, but not for a minute.
_MUCH_SLOWER, _SLOWER = 3, 1.75
# Waits for others, and the checkpoints that rank 0 takes for all, say nothing of a trainer's own speed.
_NOT_OWN = ("straggler", "allreduce", "exchange", "driver", "checkpoint")


@dataclass(frozen=True)
class Straggler:
    """A worker that the others wait for."""

    name: str
    is_paused: bool
    evidence: str
    """What was measured, as a phrase to follow its name."""


class RecentSteps:
    """Keeps the latest `timing` and `paused` events."""

    def __init__(self) -> None:
        self._timings: list[Event] = []
        self._has_lost_a_rank = False
        self._pauses: deque[tuple[float, Event]] = deque()

    def add_timing(self, event: Event) -> None:
        """Add an event, and drop the old ones. Each new group begins with warm-up, which counts only until the next."""
        self._timings = self._latest(_LONG_S) if self.is_warm and not event["warm_up"] else []
        self._timings.append(event)
        self._has_lost_a_rank &= not event["warm_up"]

    def add_pauses(self, event: Event, now: float) -> None:
        self._pauses.append((now, event))
        self._drop_old_pauses(now)

    def forget(self, name: str) -> None:
        """Drop the evidence against a lost worker, whose replacement will have the same name."""
        self._pauses = deque((at, event | {"seconds": event["seconds"] | {name: 0}}) for at, event in self._pauses)
        self._has_lost_a_rank |= any(rank["name"] == name for event in self._timings for rank in event["ranks"])

    @property
    def is_warm(self) -> bool:
        return bool(self._timings) and not self._timings[-1]["warm_up"]

    @property
    def step_s(self) -> float | None:
        timings = self._latest(_SHORT_S)
        return _total(timings, "wall_s") / _total(timings, "steps") if timings else None

    @property
    def seeds_per_s(self) -> float:
        timings = self._latest(_SHORT_S)
        return _total(timings, "seeds") / max(1e-9, _total(timings, "wall_s"))

    def straggler(self, now: float) -> Straggler | None:
        """Return the worker that holds the job up, if one does.

        A pause in an all-reduce makes every rank wait alike, so timings cannot tell whose it was. The node agents can.
        """
        if paused := self._most_paused(now):
            return paused
        if self._has_lost_a_rank or not self.is_warm:
            return None
        lately = _slowest(self._latest(_SHORT_S), _SHORT_S, _SLOWER)
        for span_s, factor in ((_SHORT_S, _MUCH_SLOWER), (_LONG_S, _SLOWER)):
            if lately and (found := _slowest(self._latest(span_s), span_s, factor)) and found.name == lately.name:
                return lately
        return None

    def _latest(self, span_s: float) -> list[Event]:
        """Return the fewest of the latest events that cover `span_s` and a few steps, or else all."""
        wall_s = steps = 0
        for count, event in enumerate(reversed(self._timings), 1):
            wall_s, steps = wall_s + event["wall_s"], steps + event["steps"]
            if wall_s >= span_s and steps >= _LEAST_STEPS:
                return self._timings[-count:]
        return self._timings

    def _drop_old_pauses(self, now: float) -> None:
        """A long run's events come seldom, so each is kept at least until the next is overdue."""
        while self._pauses and now - self._pauses[0][0] > max(_SHORT_S, 1.25 * self._pauses[0][1]["wall_s"]):
            self._pauses.popleft()

    def _most_paused(self, now: float) -> Straggler | None:
        self._drop_old_pauses(now)
        paused_s: dict[str, float] = {}
        for _, event in self._pauses:
            add_to(paused_s, event["seconds"])
        wall_s = max(_SHORT_S, sum(event["wall_s"] for _, event in self._pauses))
        name = max(paused_s, key=paused_s.__getitem__, default=None)
        if name is None or paused_s[name] < _PAUSED_SHARE * wall_s:
            return None
        return Straggler(name, True, f"was paused for {min(wall_s, paused_s[name]):.0f} of the last {wall_s:.0f} s")


def _total(timings: Sequence[Event], key: str) -> float:
    return float(sum(event[key] for event in timings))


def _slowest(timings: Sequence[Event], span_s: float, factor: float) -> Straggler | None:
    """Return the trainer that has taken `factor` times the others' time over a shard, if they have waited for it."""
    wall_s, steps = _total(timings, "wall_s"), _total(timings, "steps")
    if wall_s < span_s or steps < _LEAST_STEPS:
        return None
    seconds: dict[str, dict[str, float]] = {}
    shards: dict[str, float] = {}
    for rank in (rank for event in timings for rank in event["ranks"]):
        add_to(seconds.setdefault(rank["name"], {}), rank["seconds"])
        add_to(shards, {rank["name"]: rank["counts"].get("shards", 0)})
    unit, work = ("shard", shards) if any(shards.values()) else ("step", dict.fromkeys(shards, steps))
    own = {
        name: {phase: each / work[name] for phase, each in phases.items() if phase not in _NOT_OWN}
        for name, phases in seconds.items()
        if work[name]
    }
    if len(own) < 2:
        return None
    own_s = {name: sum(phases.values()) for name, phases in own.items()}
    slowest, *others = sorted(own_s, key=lambda name: -own_s[name])
    usual_s = median(own_s[name] for name in others)
    waited_s = median(seconds[name].get("straggler", 0) for name in others) - seconds[slowest].get("straggler", 0)
    if own_s[slowest] <= factor * usual_s or waited_s < _WAITING_SHARE * wall_s:
        return None
    phase = max(own[slowest], key=lambda each: own[slowest][each] - median(own[name].get(each, 0) for name in others))
    times = f"takes {duration(own_s[slowest])} a {unit}, and the others {duration(usual_s)}"
    return Straggler(slowest, False, f"{times}. The phase that differs most is {PHASES.get(phase, phase)}")
