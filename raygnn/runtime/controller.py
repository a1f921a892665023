"""The driver's loop. It hands out steps and reads their reports, and never touches graph data."""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from raygnn.graph.manifest import SPLITS
from raygnn.learning.metrics import BestEpoch, Tally, mean_loss, metrics
from raygnn.runs.events import EventLog
from raygnn.runtime.crew import Crew
from raygnn.sampling.schedule import Agenda, Schedule, Step
from raygnn.spec.errors import RunError, counted

_STEPS_QUEUED = 8  # on each trainer, so that it never waits for the driver


@dataclass(frozen=True)
class _Done:
    step: Step
    tallies: list[Tally]
    remote_bytes: int


class Controller:
    def __init__(self, crew: Crew, schedule: Schedule, events: EventLog) -> None:
        self._crew, self._schedule, self._events = crew, schedule, events
        self.epochs: list[dict[str, Any]] = []

    def fit(self, patience: int | None) -> int:
        """Train, leave the trainers holding the best epoch's weights, and return that epoch, counted from 1."""
        schedule, best = self._schedule, BestEpoch(patience)
        if patience is not None and schedule.sizes["val"] == 0:
            self._events.say("There are no validation nodes, so training.patience has no effect.")
        self._crew.tell_trainers("begin", Agenda(epochs=range(schedule.epochs)))
        self._events.emit("training_started", epochs=schedule.epochs, steps=schedule.epochs * schedule.count("train"))
        for epoch in range(1, schedule.epochs + 1):
            record = self._epoch(epoch)
            self.epochs.append(record)
            self._events.emit("epoch", **record)
            if best.offer(epoch, record["val"]):
                self._crew.tell_trainers("keep_as_best")
            elif best.out_of_patience(epoch):
                self._events.say(
                    f"Stopping early: validation has not improved for {counted(epoch - best.epoch, 'epoch')}."
                )
                break
        self._crew.tell_trainers("return_to_best")
        return best.epoch

    def evaluate(self, predict: Sequence[str]) -> dict[str, dict[str, float]]:
        """Return the validation and test metrics, and write predictions for the splits in `predict`."""
        saved = set(SPLITS if "all" in predict else predict)
        agenda = Agenda(splits=tuple(split for split in SPLITS if split in {"val", "test", *saved}))
        self._crew.tell_trainers("begin", agenda)
        self._crew.tell_store("open_predictions")
        tallies: dict[str, list[Tally]] = {"val": [], "test": []}
        steps = sum(map(self._schedule.count, agenda.splits))
        for number, done in enumerate(self._run(agenda.steps(self._schedule), saved), start=1):
            tallies.get(done.step.split, []).extend(done.tallies)
            self._events.emit("predicting", step=number, steps=steps)
        self._crew.tell_store("finish_predictions")
        return {split: metrics(each) for split, each in tallies.items()}

    def _epoch(self, epoch: int) -> dict[str, Any]:
        started = trained = time.monotonic()
        train: list[Tally] = []
        val: list[Tally] = []
        remote_bytes = 0
        for done in self._run(self._schedule.epoch(epoch - 1)):
            (train if done.step.learns else val).extend(done.tallies)
            if done.step.learns:
                trained, remote_bytes = time.monotonic(), remote_bytes + done.remote_bytes
        return {
            "epoch": epoch,
            "loss": mean_loss(train),
            "train_s": trained - started,
            "val_s": time.monotonic() - trained,
            "remote_bytes": remote_bytes,
            "val": metrics(val),
        }

    def _run(self, steps: Iterator[Step], save_scores_of: Iterable[str] = ()) -> Iterator[_Done]:
        queued: deque[tuple[Step, Any]] = deque()
        while True:
            for step in islice(steps, _STEPS_QUEUED - len(queued)):
                queued.append((step, self._crew.call_trainers("run", step, step.split in save_scores_of)))
            if not queued:
                return
            step, calls = queued.popleft()
            reports = self._crew.wait(calls, f"finish {self._name(step)}")
            tallies = [tally for report in reports for tally in report.tallies]
            self._record(step, mean_loss(tallies))
            yield _Done(step, tallies, sum(report.remote_bytes for report in reports))

    def _record(self, step: Step, loss: float) -> None:
        if step.epoch is not None:
            self._last_step = self._schedule.number(step)
            self._events.emit(
                "step",
                step=self._last_step,
                epoch=step.epoch + 1,
                loss=loss,
                trainers=self._crew.layout.trainers,
            )
        if not math.isfinite(loss):
            when = "at" if step.learns else f"on the {step.split} split after"
            raise RunError(
                f"The loss is {loss} {when} step {self._last_step}, so the run was stopped. Lower training.lr, "
                "or scale the features down"
            )

    def _name(self, step: Step) -> str:
        return (
            f"step {self._schedule.number(step)}"
            if step.learns
            else f"batch {step.index + 1} of the {step.split} split"
        )
