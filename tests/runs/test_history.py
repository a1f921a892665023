"""The driver's record of a run, and its checkpoints' thread."""

import json
import subprocess
import sys
import threading
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from raygnn.graph.format.manifest import Targets
from raygnn.runs.checkpoints.saver import Saver
from raygnn.runs.history import History, SplitProgress
from raygnn.runs.progress_tracker import ProgressTracker
from raygnn.sampling.schedule.steps import Schedule, Step
from raygnn.spec.errors import Fault, StepOutOfOrder
from raygnn.spec.job import Checkpointing
from raygnn.tasks.classification import Classification
from raygnn.tasks.metrics import Evaluator, MetricState
from raygnn.telemetry.clock import Clock
from raygnn.telemetry.events import EventLog

ROOT = Path(__file__).parents[2]
SCHEDULE = Schedule(0, 5, 10, 2, {"train": 25, "val": 20, "test": 5, "other": 0}, [2], [2])
EVALUATOR = Evaluator(Classification(Targets(0, [0, 1, 2], {})), ["accuracy", "loss"], minimize=False)


def split_progress(loss, correct):
    kept = {"rows": np.arange(10), "y": np.ones(10, int), "predicted": (np.arange(10) < correct).astype(int)}
    return SplitProgress(MetricState(10, loss, (kept,)))


def after(steps, history=None):
    history = history or History()
    for step in islice(history.step_range(SCHEDULE).steps(SCHEDULE), steps):
        history = history.after(step, split_progress(1 / (3 + step.index + history.steps), 3), SCHEDULE, EVALUATOR)
    return history


@pytest.mark.parametrize("cut", range(0, 25, 2))
def test_a_history_goes_on_from_json_as_if_unbroken(cut):
    saved = History.from_dict(json.loads(json.dumps(after(cut).savable().to_dict())))
    assert after(25 - cut + after(cut).validated, saved) == after(25)
    assert (after(25).steps, after(25).position) == (15, (5, 0))


def test_the_best_epoch_has_the_best_accuracy_then_the_lowest_loss():
    history, seen = History(), []
    for epoch, (correct, loss) in enumerate([(5, 1.0), (7, 0.9), (7, 0.8), (7, 0.85), (6, 0.1)]):
        for step in SCHEDULE.epoch(epoch):
            history = history.after(step, split_progress(loss, correct), SCHEDULE, EVALUATOR)
        seen.append((history.best_epoch, history.out_of_patience(2)))
    assert seen == [(1, False), (2, False), (3, False), (3, False), (3, True)]


def test_steps_that_a_survivor_finished_are_committed_with_their_losses():
    events = []
    tracker = ProgressTracker(after(6), SCHEDULE, EVALUATOR, None, ["all"], EventLog(events.append))
    tracker.catch_up(6, [MetricState(10, 90.0), MetricState(10, 50.0), MetricState(5, 30.0)])
    assert [(event["step"], event["epoch"], event["loss"]) for event in events] == [(5, 2, 5.0), (6, 2, 6.0)]
    assert tracker.history.position == (1, 3)


@pytest.mark.parametrize(
    ("done", "step", "message"),
    [
        (2, Step("train", 1, 0), "commit step 2, but step 3 was due"),
        (1, Step("train", 2, 0), "commit step 3, but step 2 was due"),
        (5, Step("train", 0, 0), "commit step 1, but step 4 was due"),
        (3, Step("train", 0, 1), "commit step 4, but batch 1 of the val split was due"),
        (4, Step("val", 0), "commit batch 1 of the val split, but batch 2 of the val split was due"),
        (25, Step("train", 0, 5), "commit step 16, but no step was due"),
    ],
)
def test_a_repeated_or_skipped_step_is_refused_before_it_is_recorded(done, step, message):
    events, history = [], after(done)
    tracker = ProgressTracker(history, SCHEDULE, EVALUATOR, None, ["all"], EventLog(events.append))
    with pytest.raises(StepOutOfOrder, match=f"{message}. The run was stopped"):
        tracker.commit(step, split_progress(1.0, 3))
    assert tracker.history is history and not events


def test_a_repeated_prediction_and_a_survivor_that_is_too_far_ahead_are_refused():
    tracker = ProgressTracker(History(), SCHEDULE, EVALUATOR, None, ["test"], EventLog(lambda event: None))
    with pytest.raises(StepOutOfOrder, match="A trainer is at step 2, but the driver is at step 0"):
        tracker.catch_up(2, [MetricState(10, 90.0)])
    tracker.commit_prediction(Step("val", 0), split_progress(1.0, 3).metric_state)
    with pytest.raises(StepOutOfOrder, match="batch 1 of the val split, but batch 2"):
        tracker.commit_prediction(Step("val", 0), split_progress(1.0, 3).metric_state)
    assert tracker.position == (0, 0, 1)


def test_the_order_of_steps_is_checked_under_python_o():
    code = (
        "from tests.runs.test_history import *\n"
        "tracker = ProgressTracker(History(), SCHEDULE, EVALUATOR, None, [], EventLog(print))\n"
        "tracker.commit(Step('train', 1, 0), split_progress(1.0, 3))"
    )
    done = subprocess.run([sys.executable, "-O", "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert "commit step 2, but step 1 was due" in done.stderr and not done.stdout


class Disk:
    def __init__(self):
        self.steps, self.entered, self.free, self.full = [], threading.Event(), threading.Event(), False

    def write(self, checkpoint, tables, on_progress):
        self.entered.set()
        assert self.free.wait(30)
        if self.full:
            raise OSError(28, "No space left on device")
        self.steps.append(checkpoint.step)


def test_saving_never_waits_for_the_disk_and_only_the_newest_is_kept_waiting():
    disk = Disk()
    saver = Saver(disk, Checkpointing(), EventLog(lambda event: None), None, Clock())
    saver.save(after(1), b"1")
    assert disk.entered.wait(30)
    saver.save(after(2), b"2")
    saver.save(after(3), b"3")
    disk.free.set()
    saver.flush()
    assert (disk.steps, saver.written) == ([1, 3], after(3))


def test_a_failed_write_is_told_and_its_state_is_still_there_to_fall_back_on():
    disk, events = Disk(), []
    disk.full = True
    disk.free.set()
    saver = Saver(disk, Checkpointing(), EventLog(events.append), None, Clock())
    saver.save_later(after(2), lambda: b"2")
    saver.flush()

    def lost():
        raise Fault("gone")

    saver.save_later(after(3), lost)
    saver.flush()
    assert (saver.latest.state, saver.written.steps) == (b"2", 0)
    assert ["No space left" in event["text"] for event in events] == [True]
