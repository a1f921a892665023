"""`RunStatus`: one line that tells a person on call how a run is doing, computed from its events."""

from typing import Any

from raygnn.reporting.status.recent import RecentSteps
from raygnn.spec.errors import listing
from raygnn.spec.units import format_size, format_span
from raygnn.telemetry.events import Event

_LEAST_STALL_S, _STALL_STEPS = 10, 3
SEPARATOR = " | "


class RunStatus:
    """Follows a run's events. Every `now` is in seconds, on any one clock."""

    def __init__(self, now: float) -> None:
        self.recent = RecentSteps()
        self._stage, self._advanced_at = "preparing", now
        self._waiting: tuple[str, float] | None = None  # for what, and since when
        self._epochs = self._steps = self._step = self._epochs_done = self._rows = 0
        self._loss: float | None = None
        self._val_s: float | None = None
        self._predicted: tuple[int, int] | None = None  # how many batches, and of how many
        self._predicting_from = 0, now  # a batch, and when it ended
        self._plans: dict[str, dict[str, Any]] = {}
        self._peaks: dict[str, int] = {}  # each node's highest plan, since a worker that moves lingers there
        self._memory: dict[str, int] = {}
        self._ready: dict[str, str] = {}  # the node of each worker, by its name
        self._lost: dict[str, float] = {}  # when each name was last lost, in that order

    def record(self, event: Event, now: float) -> None:
        match event["event"]:
            case "planned":
                self._plans, self._waiting = {node["id"]: node for node in event["nodes"]}, None
                self._peaks = {at: max(plan["peak"], self._peaks.get(at, 0)) for at, plan in self._plans.items()}
                if self._stage == "preparing":
                    self._advance("starting", now)
            case "waiting":
                self._waiting = event["reason"], self._waiting[1] if self._waiting else now
            case "actor_ready":
                self._ready[event["name"]] = event["node"]
            case "actor_lost":
                self._ready.pop(event["name"], None)
                self._lost.pop(event["name"], None)
                self._lost[event["name"]] = now
                self.recent.forget(event["name"])
            case "memory":
                self._memory |= event["nodes"]
            case "timing":
                self.recent.add_timing(event)
            case "paused":
                self.recent.add_pauses(event, now)
            case _:
                self._record_progress(event, now)

    def _record_progress(self, event: Event, now: float) -> None:
        match event["event"]:
            case "resumed":
                self._step = event["step"]
            case "training_started":
                self._epochs, self._steps = event["epochs"], event["steps"]
                self._epochs_done = self._step // self._steps_in_epoch
                self._advance("training", now)
            case "rolled_back":
                self._step, self._epochs_done = event["step"], event["step"] // self._steps_in_epoch
                self._advance("training", now)
            case "step":
                self._step, self._loss, self._epochs_done = event["step"], event["loss"], event["epoch"] - 1
                self._advance("training", now)
            case "epoch":
                self._epochs_done, self._val_s = event["epoch"], event["val_s"]
                self._advance("training", now)
            case "stage":
                if event["doing"] != self._stage:
                    self._advance(event["doing"], now)
                self._rows = event.get("rows", 0)
            case "trained":
                self._predicting_from, self._predicted = (0, now), None
                self._advance("predicting", now)
            case "predicting":
                if event["step"] <= 1:
                    self._predicting_from = event["step"], now
                self._predicted = event["step"], event["steps"]
                self._advance("predicting" if event["step"] < event["steps"] else "writing the results", now)

    def line(self, now: float) -> str:
        """Return the progress, the speed or what the run is waiting for, its memory, and any trouble.

        The dashboard cuts a long line off, so the loss comes last.
        """
        loss = [f"loss {self._loss:.4f}"] if self._stage == "training" and self._loss is not None else []
        return SEPARATOR.join([self._progress(), *self.details(now), *loss])

    def details(self, now: float) -> list[str]:
        """Return the parts of the line between the progress and the loss."""
        straggler = self.recent.straggler(now)
        parts = [*self._speed(now), self._memory_use(), straggler and f"straggler: {straggler.name}", self._losses(now)]
        return [part for part in parts if part]

    def troubles(self, now: float) -> set[str]:
        """Return a key for each thing that is wrong. A change in them deserves a line before the next is due."""
        straggler = self.recent.straggler(now)
        found = {f"lost {name}" for name in self._missing()}
        found |= {f"straggler {straggler.name}"} if straggler else set()
        return found | ({"stalled"} if self._stage == "training" and self._is_stalled(now) else set())

    def place_of(self, name: str) -> str:
        """Return a worker's name, with its node if that is known."""
        plan = self._plans.get(self._ready.get(name, ""))
        return f"{name} on node {plan['name']}" if plan else name

    def _advance(self, stage: str, now: float) -> None:
        self._stage, self._advanced_at, self._waiting, self._rows = stage, now, None, 0

    @property
    def _steps_in_epoch(self) -> int:
        return max(1, self._steps // max(1, self._epochs))

    @property
    def _is_validating(self) -> bool:
        return self._step == (self._epochs_done + 1) * self._steps_in_epoch

    def _is_stalled(self, now: float) -> bool:
        """Tell whether it is far longer since the last step than usual. Nothing is usual before it has been timed."""
        usual_s = self._val_s if self._is_validating else self.recent.step_s
        return usual_s is not None and now - self._advanced_at > max(_LEAST_STALL_S, _STALL_STEPS * usual_s)

    def _progress(self) -> str:
        if self._stage == "starting":
            trainers = [name for plan in self._plans.values() for name in plan["actors"] if name.startswith("trainer")]
            return f"starting, {len(self._ready.keys() & trainers)}/{len(trainers)} trainers ready"
        if self._stage == "predicting" and self._predicted:
            return "predicting, batch {}/{}".format(*self._predicted)
        if self._stage != "training":
            return self._stage + f", {self._rows:,} rows" * bool(self._rows)
        return f"epoch {min(self._epochs, self._epochs_done + 1)}/{self._epochs}, step {self._step}/{self._steps}"

    def _speed(self, now: float) -> list[str]:
        """Return the ETA and the throughput, or what the run has been doing instead of steps."""
        quiet_s, step_s = now - self._advanced_at, self.recent.step_s
        if self._waiting is not None:
            return [f"waiting {format_span(now - self._waiting[1])} for {self._waiting[0]}"]
        if self._stage == "predicting" and self._predicted and self._predicted[0] > self._predicting_from[0]:
            (done, batches), (first, since) = self._predicted, self._predicting_from
            batch_s = (self._advanced_at - since) / (done - first)
            if quiet_s > max(_LEAST_STALL_S, _STALL_STEPS * batch_s):
                return [f"no batch for {format_span(quiet_s)}"]
            return [f"ETA {format_span((batches - done) * batch_s)}"]
        if self._stage != "training":
            return [f"{format_span(quiet_s)} so far"]
        is_long = quiet_s > _LEAST_STALL_S
        quiet = f"{'validating' if self._is_validating else 'no step'} for {format_span(quiet_s)}"
        if step_s is None or self._is_stalled(now):
            return ["ETA unknown", quiet * is_long]
        val_s = (self._val_s or 0) * (self._epochs - self._epochs_done)
        speed = quiet if is_long and self._is_validating else f"{self.recent.seeds_per_s:,.0f} seeds/s"
        return [f"ETA {format_span((self._steps - self._step) * step_s + val_s)}", speed]

    def _memory_use(self) -> str:
        """Return all nodes' memory against their planned peaks. A node that is over its own is not hidden in a sum."""
        sizes = {node: (size, self._peaks[node]) for node, size in self._memory.items() if node in self._plans}
        if not sizes:
            return ""
        worst = max(sizes, key=lambda node: sizes[node][0] - sizes[node][1])
        used, planned = sizes[worst]
        if used > planned:
            over = "budget" if used > self._plans[worst]["budget"] else "plan"
            where = f" on node {self._plans[worst]['name']}" * (len(self._plans) > 1)
            return f"memory {format_size(used)} of {format_size(planned)} planned, over the {over}{where}"
        used, planned = map(sum, zip(*sizes.values(), strict=True))
        return f"memory {format_size(used)} of {format_size(planned)} planned"

    def _missing(self) -> list[str]:
        """Return the lost workers that are not back, latest first. The store has no `actor_ready` to tell that."""
        back = {*self._ready, *["store"] * (self._lost.get("store", 0) < self._advanced_at)}
        return [name for name in reversed(self._lost) if name not in back]

    def _losses(self, now: float) -> str:
        """Return the workers that are missing, trainers first, or else the last that were lost and are back."""
        if not self._lost:
            return ""
        missing = self._missing()
        names = sorted(missing, key=lambda name: not name.startswith("trainer")) or list(reversed(self._lost))
        ago = f"{format_span(now - self._lost[names[0]])} ago"
        return f"lost: {listing(names, 1)} ({ago}{'' if missing else ', replaced'})"
