"""Admission control: decides which of a node's waiting actors may start now without exceeding its memory.

An actor often needs more memory while its constructor runs than after. Its *claim* is the memory that is counted for it
at the moment. No clock is involved: an actor is admitted as soon as its peak fits.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from raygnn.planning.memory.footprint import Footprint, one_at_a_time
from raygnn.planning.nodes import UNLIMITED
from raygnn.spec.errors import listing
from raygnn.spec.units import format_size

LEARNED_MARGIN = 1.05
_RAISE_AFTER_KILL = 1.5


@dataclass(frozen=True)
class StartRequest:
    """An actor that is to start, with its expected memory."""

    name: str
    kind: str
    """Actors of the same kind are expected to need the same memory."""
    footprint: Footprint
    start_s: float = 1.0
    """How long its constructor takes, roughly. It only orders the starts."""

    @property
    def priority(self) -> tuple[bool, float]:
        return _priority(self.footprint, self.start_s)


def _priority(footprint: Footprint, start_s: float) -> tuple[bool, float]:
    """Return a sort key, lowest first. Actors that need most extra memory for longest are hardest to fit in later."""
    return footprint.known, (footprint.settled - footprint.peak) * start_s


@dataclass
class _Entry:
    """What `Admission` knows of one actor."""

    kind: str
    footprint: Footprint
    start_s: float
    state: Literal["expected", "waiting", "starting", "settled"] = "expected"
    using: int = 0
    suspected_peak: int = 0
    """A higher peak, guessed after a kill. It keeps other actors from starting, but never blocks this one alone."""

    @property
    def priority(self) -> tuple[bool, float]:
        return _priority(self.footprint, self.start_s)

    @property
    def claim(self) -> int:
        if self.state == "starting":
            return max(self.footprint.peak, self.suspected_peak, self.using)
        return max(self.footprint.settled if self.state == "settled" else self.footprint.waiting, self.using)


class Admission:
    """Admits a node's actors so that their claims stay within `budget`, and every later one can still start.

    An actor is first `expected`, then `waiting` once its process exists, `starting` once admitted, and then `settled`.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.most_at_once = UNLIMITED
        self._entries: dict[str, _Entry] = {}
        self._measured: dict[str, tuple[int, int]] = {}

    def expect(self, request: StartRequest) -> None:
        self._entries[request.name] = entry = _Entry(request.kind, request.footprint, request.start_s)
        self._correct(entry)

    def arrive(self, name: str, using: int) -> None:
        """Record that the actor's process exists, uses `using` bytes, and waits to run its constructor."""
        entry = self._entries[name]
        old = entry.footprint
        entry.footprint = replace(old, waiting=using, peak=max(old.peak, using), settled=max(old.settled, using))
        entry.state, entry.using = "waiting", using

    def observe(self, using: Mapping[str, int]) -> None:
        for name, size in using.items():
            self._entries[name].using = size

    def admit(self, live_room: int = UNLIMITED, most: int = UNLIMITED) -> list[str]:
        """Return the actors that start now. `live_room` is the machine's free memory, less other jobs' claims."""
        admitted: list[str] = []
        pending = sorted(self.named("expected", "waiting"), key=lambda name: self._entries[name].priority)
        for name in pending:
            entry = self._entries[name]
            if entry.state == "waiting" and len(admitted) < most and self._may_start(entry, live_room - self.unspent):
                entry.state = "starting"
                admitted.append(name)
            if not entry.footprint.known:
                break
        return admitted

    def settle(self, name: str, peak: int, settled: int) -> None:
        """Record that the constructor has returned. Its measured memory corrects the estimate for its kind."""
        entry = self._entries[name]
        entry.state, entry.using = "settled", settled
        earlier = self._measured.get(entry.kind, (0, 0))
        self._measured[entry.kind] = max(peak, settled, earlier[0]), max(settled, earlier[1])
        for other in self._entries.values():
            self._correct(other)

    def killed(self, name: str, highest_seen: int) -> None:
        """Record that the actor died while starting, presumably for lack of memory, and will be tried again."""
        entry = self._entries[name]
        self.most_at_once = max(1, min(self.most_at_once, len(self.named("starting"))) // 2)
        suspected = int(_RAISE_AFTER_KILL * max(entry.claim, entry.footprint.peak, highest_seen))
        entry.state, entry.using = "expected", 0
        for other in self._entries.values():
            if other.kind == entry.kind:
                other.suspected_peak = max(other.suspected_peak, suspected)

    def remove(self, name: str) -> None:
        self._entries.pop(name, None)

    def named(self, *states: str) -> list[str]:
        return [name for name, entry in self._entries.items() if entry.state in states]

    @property
    def claimed(self) -> int:
        return sum(entry.claim for entry in self._entries.values())

    @property
    def unspent(self) -> int:
        """The bytes that starting actors have claimed but do not use yet. An unknown peak claims the whole budget."""
        starting = [entry for entry in self._entries.values() if entry.state == "starting"]
        promised = sum(entry.claim - entry.using for entry in starting)
        if all(entry.footprint.known for entry in starting):
            return promised
        return promised + max(0, self.budget - self.claimed)

    def shortfall(self) -> str | None:
        """Say why the waiting actors can never all start, if measurements have shown that they cannot."""
        pending = [self._entries[name] for name in self.named("expected", "waiting")]
        needed = self._needed_to_finish(None)
        if not pending or self.named("starting") or needed <= self.budget:
            return None
        largest = max(pending, key=lambda entry: entry.footprint.peak)
        names = [name for name, entry in self._entries.items() if entry in pending and entry.kind == largest.kind]
        return (
            f"{listing(names, 3)} cannot start. One takes {format_size(largest.footprint.peak)} while it starts, "
            f"so even one at a time the node needs {format_size(needed)}, and {format_size(self.budget)} is available"
        )

    def _may_start(self, entry: _Entry, live_room: int) -> bool:
        starting = [other for other in self._entries.values() if other.state == "starting"]
        if starting and not all(other.footprint.known for other in (entry, *starting)):
            return False
        peak = max(entry.footprint.peak, entry.suspected_peak if starting else 0)
        return (
            len(starting) < self.most_at_once
            and peak - entry.claim <= min(self.budget - self.claimed, live_room)
            and self._needed_to_finish(entry) <= self.budget
        )

    def _needed_to_finish(self, admitted: _Entry | None) -> int:
        """The peak of starting the rest one at a time, once `admitted` and all that are starting have settled."""
        held, rest = 0, []
        for entry in self._entries.values():
            if entry.state == "settled":
                held += entry.claim
            elif entry.state == "starting" or entry is admitted:
                held += entry.footprint.settled
            else:
                rest.append(entry.footprint)
        return held + one_at_a_time(rest)

    def _correct(self, entry: _Entry) -> None:
        if entry.kind in self._measured:
            (peak, settled), old = self._measured[entry.kind], entry.footprint
            if peak > old.peak or not old.known:
                peak = int(peak * LEARNED_MARGIN)
            entry.footprint = replace(old, peak=max(old.peak, peak), settled=max(old.settled, settled), known=True)


def simulate_starts(requests: Sequence[StartRequest], budget: int) -> tuple[list[list[str]], int]:
    """Return the waves in which actors would start if all took equally long, and the highest sum of claims."""
    footprints = {request.name: request.footprint for request in requests}
    together = sum(footprint.peak for footprint in footprints.values())
    if together <= budget and all(footprint.known for footprint in footprints.values()):
        return [list(footprints)], together
    admission = Admission(max(budget, one_at_a_time(footprints.values())))
    for request in requests:
        admission.expect(request)
        admission.arrive(request.name, request.footprint.waiting)
    waves, highest = [], admission.claimed
    while wave := admission.admit():
        waves.append(wave)
        highest = max(highest, admission.claimed)
        for name in wave:
            admission.settle(name, footprints[name].peak, footprints[name].settled)
    return [*waves, *([name] for name in admission.named("waiting"))], highest


def headroom(requests: Sequence[StartRequest], budget: int) -> int:
    """Return what to reserve for the start, beyond steady memory. A peak that is not known may take it all."""
    known = all(request.footprint.known for request in requests)
    highest = simulate_starts(requests, budget)[1] if known else budget
    return max(0, highest - sum(request.footprint.steady for request in requests))
