"""`StepProfile`: a run's mean step, with each rank's time by phase, its workload, and the network traffic."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from raygnn.reporting.record import Record
from raygnn.telemetry.metering import COMPUTING, add_to

PHASES = {
    "samples": "waiting for samples",
    "gather": "local gather",
    "fetch": "remote fetch",
    "copy": "copy to the device",
    "embeddings": "learned embeddings",
    "forward": "forward",
    "backward": "backward",
    "exchange": "exchanging messages",
    "allreduce": "all-reduce",
    "straggler": "waiting for the slowest rank",
    "optimiser": "optimiser",
    "checkpoint": "checkpoints",
    "driver": "waiting for the driver",
    "other": "other",
}
Amounts = defaultdict[str, float]


@dataclass(frozen=True)
class Rank:
    """One trainer's means per step. The fields are as in `telemetry.metering.Usage`."""

    name: str
    node: str
    seconds: Amounts
    background: Amounts
    counts: Amounts

    @property
    def computing_s(self) -> float:
        return sum(self.seconds[phase] for phase in COMPUTING)


@dataclass(frozen=True)
class StepProfile:
    """The mean of a run's `timing` events. Every amount but `steps` and `warm_up_s` is per step."""

    steps: int
    seeds: float
    wall_s: float
    ranks: list[Rank]
    traffic: dict[tuple[str, str, str], Amounts]
    """`bytes` and `calls`, by source node, destination node and kind of data."""
    on_gpus: bool
    is_warm_up: bool
    """Whether these are warm-up steps, which are used only if the run has no others."""
    warm_up_s: float

    @classmethod
    def of(cls, record: Record) -> "StepProfile | None":
        """Return None if no step was timed. If the trainers changed, use the group of them that did most steps."""
        timings = record.all("timing")
        groups = defaultdict(list)
        for event in [each for each in timings if not each["warm_up"]] or timings:
            groups[tuple((rank["name"], rank["node"]) for rank in event["ranks"])].append(event)
        if not groups:
            return None
        events = max(groups.values(), key=lambda each: sum(event["steps"] for event in each))
        steps, routes = sum(event["steps"] for event in events), defaultdict(list)

        def per_step(parts: Iterable[dict[str, Any]]) -> Amounts:
            totals = Amounts(float)
            for part in parts:
                add_to(totals, {key: value / steps for key, value in part.items()})
            return totals

        for route in (route for event in events for route in event["traffic"]):
            routes[route["from"], route["to"], route["kind"]].append({key: route[key] for key in ("bytes", "calls")})
        ranks = [
            Rank(
                same[0]["name"],
                same[0]["node"],
                *(per_step(each[key] for each in same) for key in ("seconds", "background", "counts")),
            )
            for same in zip(*(event["ranks"] for event in events), strict=True)
        ]
        return cls(
            steps,
            sum(event["seeds"] for event in events) / steps,
            max(1e-9, sum(event["wall_s"] for event in events) / steps),
            ranks,
            {route: per_step(parts) for route, parts in routes.items()},
            events[0]["device"] == "cuda",
            events[0]["warm_up"],
            sum(event["wall_s"] for event in timings if event["warm_up"]),
        )

    @property
    def phases(self) -> dict[str, float]:
        """The seconds of each phase that occurred, averaged over the ranks."""
        means = {phase: fmean(rank.seconds[phase] for rank in self.ranks) for phase in PHASES}
        return {phase: seconds for phase, seconds in means.items() if seconds > 0}

    @property
    def accounted(self) -> float:
        """The share of the step, by the driver's clock, that the trainers' phases cover, without `other`."""
        return sum(seconds for phase, seconds in self.phases.items() if phase != "other") / self.wall_s

    @property
    def nodes(self) -> int:
        return len({rank.node for rank in self.ranks})

    def count(self, name: str) -> float:
        return sum(rank.counts[name] for rank in self.ranks)

    def sent(self, unit: str = "bytes", kind: str | None = None) -> float:
        return sum(sizes[unit] for route, sizes in self.traffic.items() if kind in (None, route[2]))

    @property
    def hit_rate(self) -> float | None:
        """The feature caches' hit rate, or None if no dense features were needed from another cluster node."""
        needed = self.count("cache_hits") + self.count("cache_misses")
        return self.count("cache_hits") / needed if needed else None


def duration(seconds: float) -> str:
    if abs(seconds) < 1:
        return f"{1000 * seconds:.{0 if abs(seconds) >= 0.1 else 1}f} ms"
    return f"{seconds:.{2 if abs(seconds) < 10 else 1}f} s" if abs(seconds) < 600 else f"{seconds / 60:.0f} min"
