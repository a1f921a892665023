"""`SearchTrials`: decides which trial is next and which to stop, and keeps the search's record."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raygnn.jobs.tuning import standings
from raygnn.reporting import tensorboard
from raygnn.runs.folder.search_folder import SearchFolder, SearchRecord, TrialRecord, trial_name
from raygnn.runtime.ray.tuning.algorithms import Goal, Stopping, Suggestions
from raygnn.runtime.ray.tuning.messages import Launch, Outcome
from raygnn.runtime.ray.tuning.space import Params
from raygnn.spec.errors import GaveUp, InputError, RunError
from raygnn.telemetry.events import Event, EventLog

_PROGRESS_S = 60


@dataclass
class _Live:
    """What is kept of a trial while it runs."""

    events: EventLog = field(default_factory=lambda: EventLog(lambda _: None))
    closing: ExitStack = field(default_factory=ExitStack)
    began_at: float | None = None


class SearchTrials:
    """The `Trials` of a search. The constructor replays those of its record to the searcher and the scheduler."""

    def __init__(
        self,
        record: SearchRecord,
        folder: SearchFolder,
        algorithms: tuple[Suggestions, Stopping],
        count: int,
        launch: Callable[[int, Params], Launch],
        say: Callable[[str], None],
        board: Path | None,
    ) -> None:
        """`launch` prepares a trial, and `board` is the job's folder for TensorBoard."""
        self._record, self._folder, (self._searcher, self._scheduler) = record, folder, algorithms
        self._count, self._launch, self._say, self._board = count, launch, say, board
        self._goal, self._told_at = Goal(record.metric, record.minimize), time.monotonic()
        self._again: deque[TrialRecord] = deque()
        self._live: dict[int, _Live] = {}
        self._stopping: set[int] = set()
        for trial in record.trials:
            self._searcher.recall(trial.number, trial.params)
            self._scheduler.add(trial.number, trial.params)
            for epochs in range(1, len(trial.val) + 1):
                self._judge(trial, epochs)
            if trial.status == "unfinished":
                self._again.append(trial)
            else:
                self._tell_end(trial)

    @property
    def is_exhausted(self) -> bool:
        return not self._again and (len(self._record.trials) >= self._count or self._searcher.is_exhausted)

    def next_launch(self) -> Launch | None:
        while not self.is_exhausted:
            if (trial := self._again.popleft() if self._again else self._new_trial()) is None:
                if not self._live and not self._searcher.is_exhausted:
                    raise RunError("The searcher suggests nothing, though no trial is running. Choose another")
                break
            try:
                launch = self._launch(trial.number, trial.params)
            except GaveUp:
                raise
            except (InputError, RunError) as error:
                self._end(trial, Outcome("failed", error=str(error)))
            else:
                self._live[trial.number] = _Live()
                return launch
        return None

    def on_start(self, number: int) -> None:
        live, trial = self._live[number], self._record.trials[number - 1]
        if live.began_at is not None:
            self._say(f"Trial {number} lost its actor, and starts again")
            return
        live.began_at = self._told_at = time.monotonic()
        self._say(f"Trial {number} of {max(self._count, number)}: {standings.settings(trial.params)}")
        if self._board is not None:
            live.closing.enter_context(tensorboard.logging_to(self._board / trial_name(number), live.events))

    def on_events(self, number: int, events: Sequence[Event]) -> bool:
        live, trial = self._live[number], self._record.trials[number - 1]
        for event in events:
            live.events.notify(**event)
            if event["event"] == "epoch" and event["epoch"] > len(trial.val):  # A repeated one comes out the same.
                unseen = event["epoch"] - 1 - len(trial.val)  # A kill may have left the record behind the checkpoint.
                trial.val += [*[{}] * unseen, event["val"]]
                self._judge(trial, event["epoch"], time.monotonic() - (live.began_at or 0))
        if time.monotonic() - self._told_at > _PROGRESS_S:
            self._told_at, trials = time.monotonic(), self._record.trials
            places = [f"trial {each} has done epoch {len(trials[each - 1].val)}" for each in self._live]
            self._say(f"Running: {', '.join(places)}")
        return number in self._stopping

    def on_end(self, number: int, outcome: Outcome) -> None:
        self._live.pop(number).closing.close()
        self._end(self._record.trials[number - 1], outcome)

    def close(self) -> None:
        for live in self._live.values():
            live.closing.close()
        if self._live:
            with suppress(RunError):  # The search is ending with another error.
                self._folder.save(self._record)

    def _judge(self, trial: TrialRecord, epochs: int, seconds: float = 0) -> None:
        result = self._result(trial, epochs, seconds)
        self._searcher.on_result(trial.number, result)
        if trial.number not in self._stopping and self._scheduler.should_stop(trial.number, result):
            self._stopping.add(trial.number)

    def _new_trial(self) -> TrialRecord | None:
        number = len(self._record.trials) + 1
        if (params := self._searcher.suggest(number)) is None:
            return None
        self._record.trials.append(trial := TrialRecord(number, params))
        self._record.best = None
        self._folder.save(self._record)
        self._scheduler.add(number, params)
        return trial

    def _end(self, trial: TrialRecord, outcome: Outcome) -> None:
        trial.status, trial.val = outcome.status, outcome.val or trial.val
        trial.error, trial.stop = outcome.error, outcome.stop
        if trial.status == "stopped" and not trial.val:
            trial.status, trial.error = "failed", "A callback stopped it in its first epoch, so it has no score"
        self._folder.save(self._record)
        self._tell_end(trial)
        self._told_at = time.monotonic()
        self._say(standings.ending(self._record, trial))

    def _tell_end(self, trial: TrialRecord) -> None:
        result = self._result(trial, len(trial.val)) if trial.has_score else None
        self._scheduler.on_end(trial.number, result)
        self._searcher.on_end(trial.number, result)

    def _result(self, trial: TrialRecord, epochs: int, seconds: float = 0) -> dict[str, Any]:
        """A trial's score is that of its best epoch so far, since that is the model which a run keeps."""
        worst = math.inf if self._record.minimize else -math.inf
        best = standings.best_val(self._record, trial.val[:epochs])
        return self._goal.result(epochs, best.get(self._record.metric, worst), seconds)
