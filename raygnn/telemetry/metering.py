"""A light profiler: where a thread's time goes, and how much data it sends.

Code labels its work with `with Phase("forward"):`, `count` and `count_call`, and the thread's active `Meter` records
it. A meter is in exactly one phase at any moment, so its phases add up to the wall time. Without an active meter,
these calls do nothing.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Self

Route = tuple[str, int]
"""A kind of data, and the index of the peer: a rank for the kinds in `BETWEEN_RANKS`, and otherwise a partition."""
BETWEEN_RANKS = ("messages", "gradients")
COMPUTING = ("forward", "backward", "optimiser")
Span = tuple[str, float, float]
"""A phase, its start and its end."""

_meter: ContextVar["Meter | None"] = ContextVar("meter", default=None)


@dataclass
class Usage:
    """What a meter has recorded: seconds by phase, counters by name, and bytes and calls by route."""

    seconds: dict[str, float] = field(default_factory=dict)
    background: dict[str, float] = field(default_factory=dict)
    """Seconds by phase of the background threads and samplers that worked for this thread."""
    counts: dict[str, float] = field(default_factory=dict)
    bytes: dict[Route, int] = field(default_factory=dict)
    calls: dict[Route, int] = field(default_factory=dict)

    @property
    def remote_bytes(self) -> int:
        return sum(size for (kind, _), size in self.bytes.items() if kind != "gradients")

    def add(self, other: "Usage") -> None:
        for name, totals in vars(self).items():
            add_to(totals, getattr(other, name))


@dataclass
class RangeUsage:
    """A trainer's usage over some steps. Its waits for the other ranks are also kept by step, to find stragglers."""

    total: Usage = field(default_factory=Usage)
    allreduce_s: list[float] = field(default_factory=list)
    exchange_s: list[float] = field(default_factory=list)

    def add(self, step: Usage) -> None:
        self.total.add(step)
        self.allreduce_s.append(step.seconds.get("allreduce", 0.0))
        self.exchange_s.append(step.seconds.get("exchange", 0.0))


def add_to(totals: dict[Any, Any], more: Mapping[Any, Any]) -> None:
    for key, value in more.items():
        totals[key] = totals.get(key, 0) + value


class Meter:
    """Records one thread's `Usage`. It is active inside its `with` block, and time outside counts as `phase`."""

    def __init__(self, phase: str) -> None:
        self.usage, self.phase = Usage(), phase
        self.waited_for: dict[str, float] = {}
        """Seconds by phase of what other threads did while this one was `waiting` for them."""
        self.spans: list[Span] = []
        """The spans that the latest `take` covered."""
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
        self.usage, self.waited_for, self._marks = Usage(), {}, [(self.phase, self._now())]

    def take(self) -> Usage:
        """Return the usage since the last call. Time spent `waiting` is split among the phases that were waited for."""
        self.switch(self.phase)
        self.spans, seconds = self._close_spans(), defaultdict[str, float](float)
        for phase, start, end in self.spans:
            seconds[phase] += end - start
        if waited := seconds.pop("waiting", 0):
            causes = self.waited_for or {"other": 1}
            for phase, share in causes.items():
                seconds[phase] += waited * share / sum(causes.values())
        usage, self.usage, self.waited_for = self.usage, Usage(), {}
        usage.seconds = dict(seconds)
        return usage

    def _now(self) -> Any:
        return time.perf_counter()

    def _close_spans(self) -> list[Span]:
        marks, self._marks = self._marks, self._marks[-1:]
        return [(phase, start, end) for (phase, start), (_, end) in pairwise(marks)]


class Phase:
    """A `with` block whose time counts as the phase `name`, except for the phases nested in it."""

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
    """Add to the active meter's counters, as in `count(edges=100)`."""
    if (meter := _meter.get()) is not None:
        add_to(meter.usage.counts, amounts)


def count_call(kind: str, peer: int, size: int) -> None:
    """Record one remote call that moves `size` bytes."""
    if (meter := _meter.get()) is not None:
        add_to(meter.usage.bytes, {(kind, peer): size})
        add_to(meter.usage.calls, {(kind, peer): 1})


def count_helper(usage: Usage) -> None:
    """Add the usage of a thread or process that worked for this one. Its seconds count as `background`."""
    if (meter := _meter.get()) is not None:
        meter.usage.add(Usage({}, usage.background, usage.counts, usage.bytes, usage.calls))
        add_to(meter.usage.background, usage.seconds)


def blame(spans: Iterable[Span], since: float) -> None:
    """Attribute this thread's wait, which began at `since`, to the `spans` of the thread that it waited for."""
    if (meter := _meter.get()) is not None:
        for phase, start, end in spans:
            if end > since:
                add_to(meter.waited_for, {phase: end - max(start, since)})
