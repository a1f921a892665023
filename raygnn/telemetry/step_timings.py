"""`StepTimings`: turns the trainers' per-step measurements into `timing` events."""

from collections.abc import Mapping, Sequence

from raygnn.telemetry.clock import Clock
from raygnn.telemetry.events import EventLog, Pace
from raygnn.telemetry.metering import BETWEEN_RANKS, Usage, add_to

WARM_UP_STEPS = 3


class StepTimings:
    """Sums the steps of one group of trainers, and emits the sums periodically. Warm-up gets an event of its own."""

    def __init__(
        self, trainers: Mapping[str, str], partitions: Sequence[str], device: str, events: EventLog, clock: Clock
    ) -> None:
        """`trainers` maps each trainer's name to its node's id, in rank order. `partitions` has each partition's."""
        self._trainers, self._partitions, self._device, self._events = trainers, partitions, device, events
        self._pace, self._done = Pace(clock), 0
        self._reset()

    def add(self, step: int, seeds: int, wall_s: float, usages: Sequence[Usage]) -> None:
        """Add one step. `usages` are by rank. `wall_s` is by the driver's clock, as a check on the trainers' phases."""
        for total, usage in zip(self._usages, usages, strict=True):
            total.add(usage)
        # Separate communication from waiting for a straggler. An all-reduce ends on all ranks at once, so the shortest
        # wait is its true cost. An exchange does not, so its cost is the rest of the shortest total wait. Whatever a
        # rank waits beyond those two counts as `straggler`.
        waits = [{phase: usage.seconds.get(phase, 0.0) for phase in ("allreduce", "exchange")} for usage in usages]
        summing = min(each["allreduce"] for each in waits)
        needed = {"allreduce": summing, "exchange": min(sum(each.values()) for each in waits) - summing}
        for total, each in zip(self._usages, waits, strict=True):
            for phase, wait in each.items():
                if (spare := wait - needed[phase]) > 0:
                    add_to(total.seconds, {phase: -spare, "straggler": spare})
        add_to(self._totals, {"steps": 1, "seeds": seeds, "wall_s": wall_s})
        self._step, self._done = step, self._done + 1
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


def _rounded(values: Mapping[str, float]) -> dict[str, float]:
    return {name: round(value, 6) for name, value in values.items()}
