"""The driver's side of a node that takes part: its gate, and the headroom that is reserved for starts there."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from raygnn.planning.admission import Entrant
from raygnn.planning.footprint import GATE
from raygnn.runtime.calls import Deadline, answer
from raygnn.runtime.gate import Gate, GateSettings, News
from raygnn.runtime.reservations import inside, release
from raygnn.spec.errors import Fault

_MOST_WAITING_CALLS = 10_000
_GateActor: Any = ray.remote(Gate)


@dataclass(frozen=True)
class SiteRequest:
    gate: GateSettings
    headroom: int
    """Reserved beyond the seats' steady memory, until all have started."""


class Site:
    def __init__(self, title: str, settings: GateSettings, group: PlacementGroup, starting: Deadline) -> None:
        self.settings, self.highest_use, self.highest_lately = settings, 0, 0
        self.headroom: PlacementGroup | None = None
        self.gate: Any = None
        self._title, self._group, self._starting, self._gates = title, group, starting, 0

    def open_gate(self, entrants: Sequence[Entrant]) -> None:
        """This replaces the gate, if there is one."""
        if self.gate is not None:
            ray.kill(self.gate)
        self._gates += 1
        self.gate = _GateActor.options(
            name=numbered(self._title, self._gates),
            num_cpus=0,
            memory=GATE,
            max_concurrency=_MOST_WAITING_CALLS,
            scheduling_strategy=inside(self._group),
        ).remote(self.settings, entrants)
        self._listen(self._starting)

    def read_news(self) -> News:
        """Call this when `call` has ended. It raises a `Fault` if the gate is lost."""
        news: News = answer(f"the gate on {self.settings.node_name}", self.call, "answer", self._starting)
        self.highest_use = max(self.highest_use, news.highest_use)
        self.highest_lately = max(self.highest_lately, news.highest_use)
        self._listen(self.settings.heartbeat)
        return news

    def silence(self) -> Fault | None:
        if self._deadline is None or time.monotonic() - self._asked_at < self._deadline.seconds:
            return None
        return self._deadline.passed(f"a sign of life from node {self.settings.node_name}")

    def free_headroom(self) -> None:
        if self.headroom is not None:
            release(self.headroom)
        self.headroom = None

    def close(self) -> None:
        """Removing its group ends the gate."""
        self.free_headroom()
        release(self._group)

    def _listen(self, deadline: Deadline | None) -> None:
        self.call: ray.ObjectRef = self.gate.news.remote()
        self._asked_at, self._deadline = time.monotonic(), deadline


def numbered(name: str, life: int) -> str:
    """Ray frees a dead actor's name only after a while, so its successor takes another."""
    return name if life == 1 else f"{name} ({life})"
