"""What a run has committed. Every change of its history goes through here, and is told as an event."""

import math
from collections.abc import Sequence

from raygnn.graph.format.manifest import SPLITS
from raygnn.runs.history import History, SplitProgress
from raygnn.sampling.schedule.steps import Schedule, Step, StepRange
from raygnn.spec.errors import RunError, counted
from raygnn.tasks.metrics import Evaluator, MetricState
from raygnn.telemetry.events import EventLog


class ProgressTracker:
    def __init__(
        self,
        history: History,
        schedule: Schedule,
        evaluator: Evaluator,
        patience: int | None,
        predict: Sequence[str],
        events: EventLog,
    ) -> None:
        self.history, self._schedule, self._evaluator = history, schedule, evaluator
        self._patience, self._events = patience, events
        self.saved_splits = {
            split for split in schedule.sizes if {*predict} & ({"all", split} if split in SPLITS else {"embeddings"})
        }
        evaluated = ("val", "test") if schedule.epochs else ()
        self._splits = tuple(split for split in schedule.sizes if split in {*evaluated, *self.saved_splits})
        self._to_predict, self._trainers = sum(map(schedule.count, self._splits)), 0
        self.restart_predicting()

    @property
    def position(self) -> tuple[int, ...]:
        return *self.history.position, self._predicted

    @property
    def positive(self) -> int | None:
        """The index of the positive class, where there are two."""
        return self._evaluator.positive

    def resize(self, trainers: int) -> None:
        """A generation has formed."""
        schedule, steps, before = self._schedule, self.history.steps, self._trainers
        self._trainers = trainers
        if before == 0 and schedule.epochs == 0:
            self._events.emit("predicting", step=0, steps=self._to_predict)
        elif before == 0:
            if self._patience is not None and schedule.sizes["val"] == 0:
                self._events.say("There are no validation seeds, so training.patience has no effect.")
            total = schedule.epochs * schedule.count("train")
            self._events.emit("training_started", epochs=schedule.epochs, steps=total)
        elif trainers != before:
            self._events.emit("resized", trainers=trainers, before=before, step=steps)
            since = f" from step {steps}" if schedule.epochs else ""
            self._events.say(f"Going on{since} with {counted(trainers, 'trainer')} instead of {before}.")

    def commit(self, step: Step, split_progress: SplitProgress) -> None:
        loss, epochs = split_progress.metric_state.mean_loss, len(self.history.epochs)
        if step.learns:
            number = self._schedule.number(step)
            self._events.emit("step", step=number, epoch=epochs + 1, loss=loss, trainers=self._trainers)
        self._require_finite(step, loss)
        self.history = self.history.after(step, split_progress, self._schedule, self._evaluator)
        if len(self.history.epochs) > epochs:
            self._events.emit("epoch", **self.history.epochs[-1])

    def catch_up(self, steps: int, recent: Sequence[MetricState]) -> None:
        """Commit the steps that a surviving trainer finished while the driver waited for one that was lost."""
        while (missed := steps - self.history.steps) > 0:
            self.commit(Step("train", self.history.done, len(self.history.epochs)), SplitProgress(recent[-missed]))

    def return_to(self, history: History, lost: str) -> None:
        if history.steps < self.history.steps:
            self._events.emit("rolled_back", step=history.steps, before=self.history.steps)
            self._events.say(f"{lost} step {self.history.steps}. Going back to step {history.steps}.")
        self.history = history

    def is_trained(self) -> bool:
        return len(self.history.epochs) >= self._schedule.epochs or self.history.out_of_patience(self._patience)

    def conclude(self) -> None:
        self._events.emit("trained", step=self.history.steps)
        if (epochs := len(self.history.epochs)) < self._schedule.epochs:
            unimproved = counted(epochs - self.history.best_epoch, "epoch")
            self._events.say(f"Stopping early: validation has not improved for {unimproved}.")

    def restart_predicting(self) -> None:
        self._predicted, self._metric_states = 0, dict.fromkeys(self._schedule.sizes, MetricState())
        self.metrics: dict[str, dict[str, float]] = {"val": {}, "test": {}}
        """They are empty until all is predicted."""

    def left_to_predict(self, *, layerwise: bool = False) -> StepRange:
        return StepRange(splits=self._splits, done=self._predicted, layerwise=layerwise)

    def commit_prediction(self, step: Step, metric_state: MetricState) -> None:
        self._require_finite(step, metric_state.mean_loss)
        self._predicted, self._metric_states[step.split] = (
            self._predicted + 1,
            self._metric_states[step.split] + metric_state,
        )
        self._events.emit("predicting", step=self._predicted, steps=self._to_predict)
        if self.has_predicted():
            self._measure()

    def has_predicted(self) -> bool:
        return self._predicted == self._to_predict

    def _measure(self) -> None:
        self.metrics = {split: self._evaluator.metrics(self._metric_states[split]) for split in self.metrics}
        for split, found in self.metrics.items():
            for name in (name for name in self._evaluator.own if found and name not in found):
                self._events.say(f"There is no {split} {name}, since it did not return a finite number.")

    def _require_finite(self, step: Step, loss: float) -> None:
        if not math.isfinite(loss):
            when = "at" if step.learns else f"on the {step.split} split after"
            raise RunError(
                f"The loss is {loss} {when} step {self.history.steps + step.learns}, so the run was stopped. Lower "
                "training.lr, or scale the features down"
            )
