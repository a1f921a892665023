"""The driver's record of a run, and its checkpoints' thread."""

import json
import threading
from itertools import islice

import numpy as np
import pytest

from raygnn.runs.checkpoints.saver import Saver
from raygnn.runs.history import History, SplitProgress
from raygnn.runs.progress_tracker import ProgressTracker
from raygnn.sampling.schedule.steps import Schedule
from raygnn.spec.errors import Fault
from raygnn.spec.job import Checkpointing
from raygnn.tasks.metrics import Evaluator, MetricState
from raygnn.telemetry.clock import Clock
from raygnn.telemetry.events import EventLog

SCHEDULE = Schedule(0, 5, 10, 2, {"train": 25, "val": 20, "test": 5, "other": 0}, [2], [2])
EVALUATOR = Evaluator("class", ["accuracy", "loss"], minimize=False)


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


class Disk:
    def __init__(self):
        self.steps, self.entered, self.free, self.full = [], threading.Event(), threading.Event(), False

    def write(self, checkpoint, tables):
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
