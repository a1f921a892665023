"""Where a thread's time goes, and what it sends. Code names what it is doing, and the meter in use takes note.

A meter is in one phase at any moment, so its phases add up to the wall time. Without a meter nothing is noted.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Self

Route = tuple[str, int]
"""What is sent, and to whom: a partition, or for `BETWEEN_RANKS` a rank."""
BETWEEN_RANKS = ("messages", "gradients")
COMPUTING = ("forward", "backward", "optimiser")
Span = tuple[str, float, float]

_meter: ContextVar["Meter | None"] = ContextVar("meter", default=None)


@dataclass
class Usage:
    seconds: dict[str, float] = field(default_factory=dict)
    background: dict[str, float] = field(default_factory=dict)
    """Seconds of the threads and samplers that worked for this one."""
    counts: dict[str, float] = field(default_factory=dict)
    bytes: dict[Route, int] = field(default_factory=dict)
    calls: dict[Route, int] = field(default_factory=dict)

    @property
    def remote_bytes(self) -> int:
        return sum(size for (kind, _), size in self.bytes.items() if kind != "gradients")

    def add(self, other: "Usage") -> None:
        for name, totals in vars(self).items():
            add_to(totals, getattr(other, name))


def add_to(totals: dict[Any, Any], more: Mapping[Any, Any]) -> None:
    for key, value in more.items():
        totals[key] = totals.get(key, 0) + value


class Meter:
    """It is in use, on one thread, inside a `with` block. Its clock runs outside too."""

    def __init__(self, phase: str) -> None:
        self.usage, self.phase = Usage(), phase
        self.blame: dict[str, float] = {}
        """What other threads did while this one was in the phase `waiting`."""
        self.spans: list[Span] = []
        """Of the latest `take`."""
        self._marks: list[tuple[str, Any]] = [(phase, self._now())]

    def __enter__(self) -> Self:
        self._token = _meter.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _meter.reset(self._token)

    def switch(self, phase: str) -> None:
        self.phase = phase
        self._marks.append((phase, self._now()))

    def reset(self) -> None:
        self.usage, self.blame, self._marks = Usage(), {}, [(self.phase, self._now())]

    def take(self) -> Usage:
        """Return all that has been noted since the last call."""
        self.switch(self.phase)
        self.spans, seconds = self._close_spans(), defaultdict[str, float](float)
        for phase, start, end in self.spans:
            seconds[phase] += end - start
        if waited := seconds.pop("waiting", 0):
            blame = self.blame or {"other": 1}
            for phase, share in blame.items():
                seconds[phase] += waited * share / sum(blame.values())
        usage, self.usage, self.blame = self.usage, Usage(), {}
        usage.seconds = dict(seconds)
        return usage

    def _now(self) -> Any:
        return time.perf_counter()

    def _close_spans(self) -> list[Span]:
        marks, self._marks = self._marks, self._marks[-1:]
        return [(phase, start, end) for (phase, start), (_, end) in pairwise(marks)]


class Phase:
    """A block of time that counts as `name`, but for the phases inside it."""

    def __init__(self, name: str) -> None:
        self._name, self._meter = name, _meter.get()

    def __enter__(self) -> None:
        if self._meter is not None:
            self._outer, self._cpu_s = self._meter.phase, time.thread_time() if self._name in COMPUTING else None
            self._meter.switch(self._name)

    def __exit__(self, *error: object) -> None:
        if self._meter is not None and error[0] is not None:
            self._meter.phase = self._outer  # The clock of a GPU that has failed would raise, and hide the error.
        elif self._meter is not None:
            self._meter.switch(self._outer)
            if self._cpu_s is not None:
                count(compute_s=time.thread_time() - self._cpu_s)


def count(**amounts: float) -> None:
    if (meter := _meter.get()) is not None:
        add_to(meter.usage.counts, amounts)


def count_call(kind: str, peer: int, size: int) -> None:
    if (meter := _meter.get()) is not None:
        add_to(meter.usage.bytes, {(kind, peer): size})
        add_to(meter.usage.calls, {(kind, peer): 1})


def count_helper(usage: Usage) -> None:
    """Take over what another thread or process has done for this one."""
    if (meter := _meter.get()) is not None:
        meter.usage.add(Usage({}, usage.background, usage.counts, usage.bytes, usage.calls))
        add_to(meter.usage.background, usage.seconds)


def blame(spans: Iterable[Span], since: float) -> None:
    """This thread has been `waiting`, for one that went through `spans`."""
    if (meter := _meter.get()) is not None:
        for phase, start, end in spans:
            if end > since:
                add_to(meter.blame, {phase: end - max(start, since)})
