"""`StepTimings`: turns the trainers' measurements into `timing` events."""

from collections.abc import Mapping, Sequence
from operator import add, sub

from raygnn.telemetry.events import EventLog, Pace
from raygnn.telemetry.metering import BETWEEN_RANKS, RangeUsage, Usage, add_to

WARM_UP_STEPS = 3


class StepTimings:
    """Sums the steps of one group of trainers, and emits the sums periodically. Warm-up gets an event of its own."""

    def __init__(
        self, trainers: Mapping[str, str], partitions: Sequence[str], device: str, events: EventLog, pace: Pace
    ) -> None:
        """`trainers` maps each trainer's name to its node's id, in rank order. `partitions` has each partition's."""
        self._trainers, self._partitions, self._device, self._events = trainers, partitions, device, events
        self._pace, self._done = pace, 0
        self._reset()

    def add(self, step: int, seeds: int, wall_s: float, usages: Sequence[RangeUsage]) -> None:
        """Add the range that ends with `step`. `usages` are by rank.

        `wall_s` is by the driver's clock, as a check on the trainers' phases.
        """
        # Separate communication from waiting for a straggler. An all-reduce ends on all ranks at once, so a step's
        # shortest wait is its true cost. An exchange does not, so its cost is the rest of the shortest total wait.
        # Whatever a rank waits beyond those two counts as `straggler`.
        summing = _least([usage.allreduce_s for usage in usages])
        waiting = _least([list(map(add, usage.allreduce_s, usage.exchange_s)) for usage in usages])
        exchanging = list(map(sub, waiting, summing))
        for total, usage in zip(self._usages, usages, strict=True):
            total.add(usage.total)
            for phase, waits, needed in (
                ("allreduce", usage.allreduce_s, summing),
                ("exchange", usage.exchange_s, exchanging),
            ):
                if spare := sum(each for each in map(sub, waits, needed) if each > 0):
                    add_to(total.seconds, {phase: -spare, "straggler": spare})
        add_to(self._totals, {"steps": len(summing), "seeds": seeds, "wall_s": wall_s})
        self._step, self._done = step, self._done + len(summing)
        if self._done == WARM_UP_STEPS or (self._done > WARM_UP_STEPS and self._pace.is_due()):
            self.flush()

    def flush(self) -> None:
        """Emit a `timing` event for the steps since the last one."""
        if not self._totals:
            return
        ranks, nodes = [], list(self._trainers.values())
        routes: dict[tuple[str, str, str], dict[str, int]] = {}
        for (name, node), usage in zip(self._trainers.items(), self._usages, strict=True):
            parts = {key: _rounded(getattr(usage, key)) for key in ("seconds", "background", "counts")}
            ranks.append({"name": name, "node": node, **parts})
            for (kind, peer), size in usage.bytes.items():
                ends = (node, nodes[peer]) if kind in BETWEEN_RANKS else (self._partitions[peer], node)
                if ends[0] != ends[1]:
                    add_to(routes.setdefault((*ends, kind), {}), {"bytes": size, "calls": usage.calls[kind, peer]})
        traffic = [{"from": source, "to": to, "kind": kind, **sizes} for (source, to, kind), sizes in routes.items()]
        facts = {"step": self._step, "warm_up": self._done <= WARM_UP_STEPS, "device": self._device}
        self._events.emit("timing", **facts, **_rounded(self._totals), ranks=ranks, traffic=traffic)
        self._reset()

    def _reset(self) -> None:
        self._usages, self._totals = [Usage() for _ in self._trainers], dict[str, float]()


def _least(by_rank: Sequence[Sequence[float]]) -> list[float]:
    """Return each step's least value over the ranks."""
    return list(map(min, zip(*by_rank, strict=True)))


def _rounded(values: Mapping[str, float]) -> dict[str, float]:
    return {name: round(value, 6) for name, value in values.items()}
