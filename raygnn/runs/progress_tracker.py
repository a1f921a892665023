"""`ProgressTracker`: the driver's record of the steps that a run has committed."""

import math
import time
from collections.abc import Sequence
from typing import Any

from raygnn.graph.format.manifest import SPLITS
from raygnn.runs.callbacks import Callbacks, Stop
from raygnn.runs.history import History, SplitProgress
from raygnn.sampling.schedule.steps import Schedule, Step, StepRange
from raygnn.spec.errors import RunError, StepOutOfOrder, counted
from raygnn.tasks.metrics import Evaluator, MetricState
from raygnn.telemetry.events import Event, EventLog


class ProgressTracker:
    """Commits each step exactly once and in order, and emits an event for it.

    A step is committed when the trainers have reported it as finished. Every change to the run's `History` goes through
    this class, and so does the final pass that predicts with the best model.

    Once a callback has stopped the run, no later training step is committed. Trainers that were ahead are rolled back,
    and run up to that step again. The steps that they repeat have no second event.
    """

    def __init__(
        self,
        history: History,
        schedule: Schedule,
        evaluator: Evaluator,
        patience: int | None,
        predict: Sequence[str],
        events: EventLog,
        callbacks: Callbacks | None = None,
    ) -> None:
        self.callbacks, self._recorded = callbacks or Callbacks(), history
        self.history, self._schedule, self._evaluator = history, schedule, evaluator
        self._patience, self._events = patience, events
        self.saved_splits = {
            split for split in schedule.sizes if {*predict} & ({"all", split} if split in SPLITS else {"embeddings"})
        }
        evaluated = ("val", "test") if schedule.epochs else ()
        self._splits = tuple(split for split in schedule.sizes if split in {*evaluated, *self.saved_splits})
        self._to_predict, self._trainers = sum(map(schedule.count, self._splits)), 0
        self._last_step_at = 0.0
        self.restart_predicting()

    @property
    def position(self) -> tuple[int, ...]:
        return *self.history.position, self._predicted

    @property
    def positive(self) -> int | None:
        """The index of the positive class, where there are two."""
        return self._evaluator.positive

    def resize(self, trainers: int) -> None:
        """Record that a group of `trainers` has formed: at the start of the run, or after a failure or a resize."""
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

    def commit(self, step: Step, split_progress: SplitProgress, ended_at: float | None = None) -> None:
        """Add a training or validation step to the history. Raise if it is out of order, or its loss is not finite.

        `ended_at` is the Unix time for its event, by default now.
        """
        self._require_in_order(step, self.history.next_step(self._schedule))
        loss, epochs = split_progress.metric_state.mean_loss, len(self.history.epochs)
        if self.history.position < self._recorded.position:
            later = self.history.after(step, split_progress, self._schedule, self._evaluator)
            self.history = self._recorded if later.position == self._recorded.position else later
            return
        emitted = []
        if step.learns:
            number = self._schedule.number(step)
            at = self._last_step_at = time.time() if ended_at is None else max(ended_at, self._last_step_at)
            emitted.append(
                self._emit("step", time=at, step=number, epoch=epochs + 1, loss=loss, trainers=self._trainers)
            )
        self._require_finite(step, loss)
        self.history = self._recorded = self.history.after(step, split_progress, self._schedule, self._evaluator)
        if len(self.history.epochs) > epochs:
            emitted.append(self._emit("epoch", time=time.time(), **self.history.epochs[-1]))
        self.callbacks.give(emitted, self.history.steps)

    def catch_up(self, steps: int, recent: Sequence[MetricState]) -> None:
        """Commit the steps that a surviving trainer finished while the driver waited for one that was lost.

        `steps` is the survivor's count of optimiser updates, and `recent` has the losses of its latest steps.
        A callback may stop the run before the last of them.
        """
        if steps - self.history.steps > len(recent):
            raise StepOutOfOrder(f"A trainer is at step {steps}, but the driver is at step {self.history.steps}")
        while (missed := steps - self.history.steps) > 0 and not self.is_past_stop(self.history.steps + 1):
            self.commit(Step("train", self.history.done, len(self.history.epochs)), SplitProgress(recent[-missed]))

    def return_to(self, history: History, lost: str) -> None:
        """Roll back to a checkpoint's history. `lost` begins the log line that says why, and ends before "step N"."""
        if self.callbacks.stop is not None:
            if history.steps < (last := self._recorded.steps):
                self._events.say(
                    f"Repeating steps {history.steps + 1} to {last}, to end with the state of step {last}."
                )
            self.history = history
            return
        if history.steps < self.history.steps:
            self._events.emit("rolled_back", step=history.steps, before=self.history.steps)
            self._events.say(f"{lost} step {self.history.steps}. Going back to step {history.steps}.")
        self.history = self._recorded = history

    def is_past_stop(self, steps: int) -> bool:
        """Tell whether a callback has stopped the run before it had this many optimiser updates."""
        return self.callbacks.stop is not None and steps > self.callbacks.stop.step

    def may_run(self, step: Step) -> bool:
        """Tell whether no callback has stopped the run before `step`. An epoch that is trained is also validated."""
        return not step.learns or not self.is_past_stop(self._schedule.number(step))

    def is_trained(self) -> bool:
        step = self.history.next_step(self._schedule)
        return step is None or self.history.out_of_patience(self._patience) or not self.may_run(step)

    @property
    def stop(self) -> Stop | None:
        """The callback's request that ended training, unless the job had no more to do anyway."""
        is_whole = len(self.history.epochs) >= self._schedule.epochs or self.history.out_of_patience(self._patience)
        return None if is_whole else self.callbacks.stop

    def conclude(self) -> None:
        """Record that training has ended, and say so if it stopped early."""
        self._events.emit("trained", step=self.history.steps)
        if self.stop is not None:
            self._events.say(f"Stopping after step {self.stop.step}, as the callback {self.stop.callback} asked.")
        elif (epochs := len(self.history.epochs)) < self._schedule.epochs:
            unimproved = counted(epochs - self.history.best_epoch, "epoch")
            self._events.say(f"Stopping early: validation has not improved for {unimproved}.")

    def restart_predicting(self) -> None:
        self._predicted, self._metric_states = 0, dict.fromkeys(self._schedule.sizes, MetricState())
        self.metrics: dict[str, dict[str, float]] = {"val": {}, "test": {}}
        """The final metrics by split. They are empty until the prediction pass has finished."""

    def left_to_predict(self, *, layerwise: bool = False) -> StepRange:
        return StepRange(splits=self._splits, done=self._predicted, layerwise=layerwise)

    def commit_prediction(self, step: Step, metric_state: MetricState) -> None:
        """Add a batch of the final prediction pass. Raise as `commit` does."""
        self._require_in_order(step, self._next_prediction())
        self._require_finite(step, metric_state.mean_loss)
        self._predicted += 1
        self._metric_states[step.split] += metric_state
        self._events.emit("predicting", step=self._predicted, steps=self._to_predict)
        if self.has_predicted():
            self._compute_metrics()

    def has_predicted(self) -> bool:
        return self._predicted == self._to_predict

    def confusion(self) -> dict[str, dict[str, Any]]:
        """Return the final pass's confusion matrices by split. Only a task with one class for each row has them."""
        states = {split: self._metric_states[split] for split in self.metrics if self.metrics[split]}
        found = {split: self._evaluator.task.confusion(state.kept) for split, state in states.items()}
        return {split: matrix for split, matrix in found.items() if matrix}

    def _emit(self, kind: str, **fields: Any) -> Event:
        self._events.emit(kind, **fields)
        return {"time": fields["time"], "event": kind, **fields}

    def _next_prediction(self) -> Step | None:
        index = self._predicted
        for split in self._splits:
            if index < self._schedule.count(split):
                return Step(split, index)
            index -= self._schedule.count(split)
        return None

    def _require_in_order(self, step: Step, expected: Step | None) -> None:
        """The exactly-once check. It comes before any event or change, so a wrong step leaves no trace."""
        if expected is None or (step.split, step.index, step.epoch) != (expected.split, expected.index, expected.epoch):
            due = "no step" if expected is None else self._describe(expected)
            raise StepOutOfOrder(f"The driver was about to commit {self._describe(step)}, but {due} was due")

    def _describe(self, step: Step) -> str:
        if step.learns:
            return f"step {self._schedule.number(step)}"
        return f"batch {step.index + 1} of the {step.split} split"

    def _compute_metrics(self) -> None:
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
