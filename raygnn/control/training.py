"""The controller that trains: epochs, checkpoints, and carrying the trainers' state between generations."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext, suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, TypeVar

from raygnn.control.calls import Deadline
from raygnn.control.controller import PollCluster, State
from raygnn.control.generation import Generation
from raygnn.control.membership.pool import WorkerPool
from raygnn.control.prediction import PredictingController
from raygnn.control.ranges import RangeResult, StateRequests
from raygnn.control.states import StateTransfer
from raygnn.control.workers import Trainer
from raygnn.fullgraph.hybrid.costs import Costs
from raygnn.runs.checkpoints.files import Tables
from raygnn.runs.checkpoints.saver import Saver, Snapshot
from raygnn.runs.checkpoints.states import SavedState
from raygnn.runs.folder.run_folder import RunFolder
from raygnn.runs.folder.saved_model import SavedModel
from raygnn.runs.history import History
from raygnn.runs.progress_tracker import ProgressTracker
from raygnn.sampling.schedule.steps import Step
from raygnn.spec.errors import GaveUp, InputError, NoRoom, RunError, counted, listing
from raygnn.storage.failures import giving_up
from raygnn.telemetry.events import EventLog, Pace
from raygnn.telemetry.step_timings import StepTimings
from raygnn.training.messages import Packed

_State = TypeVar("_State")
_LAST_SAVE_TIMEOUT_S = 60


class TrainingController(PredictingController):
    """Trains a model, saves it, and then predicts with it."""

    def __init__(
        self,
        pool: WorkerPool,
        poll_cluster: PollCluster,
        folder: RunFolder,
        tracker: ProgressTracker,
        saver: Saver,
        model_settings: Mapping[str, Any],
        events: EventLog,
        *,
        layerwise: bool,
        init_from: SavedModel | None,
        has_large_state: bool,
        final_pass: bool = True,
    ) -> None:
        super().__init__(pool, poll_cluster, folder, tracker, events, layerwise=layerwise)
        self._final_pass = final_pass
        self._saver, self._concluded, self._init_from = saver, False, init_from
        self._is_past_stop = False  # Whether the trainers have done steps after the one that a callback stopped at.
        self._states = StateTransfer(pool, saver.checkpoints.drafts if has_large_state else None)
        self._write_model = partial(folder.write_model, settings=model_settings)
        self._transitions |= {State.TRAINING: self._train, State.CONCLUDING: self._conclude}
        self._step_timings: StepTimings | None = None
        self._timing_pace: Pace | None = None  # It outlasts generations, or frequent faults would fill the log.
        self._done_at = 0.0  # When the latest step of any kind ended, so that pauses between epochs are counted.
        self.costs: Costs | None = None
        """The costs of training on the whole graph, as last measured."""

    def run(self) -> None:
        try:
            super().run()
        except (KeyboardInterrupt, SystemExit, GaveUp):
            with self._tracker.callbacks.postponed():
                self._save_on_the_way_out()
            raise
        finally:
            with closing(self._states):
                self._saver.flush()

    def advance(self) -> None:
        goes_on = False
        try:
            super().advance()
            goes_on = self.state is State.TRAINING
        finally:
            if self._step_timings is not None and not goes_on:
                self._step_timings.flush()

    def _prepare_generation(self, generation: Generation) -> None:
        pool, group = self._pool, generation.group
        learned, survivors = self._learned, self._survivors.most_advanced(self._tracker.history.steps)
        if not learned.are_with(group.partitions):  # They move, or come back, by way of a checkpoint.
            self._save_from_survivors(pool.deadlines.stepping, self._poll)
            survivors = None
        if survivors is None or self._tracker.is_past_stop(survivors[1].steps):
            survivors = None
            self._fall_back(generation)
        elif not (level := set(survivors[0])).issuperset(group.trainers):
            self._states.pass_on(survivors[0][0], [each for each in group.trainers if each not in level], generation)
        learned.align(survivors[1].steps if survivors else self._tracker.history.steps, generation.number)
        generation.form()
        if survivors is not None:
            self._tracker.catch_up(survivors[1].steps, survivors[1].recent)
        self._is_past_stop = survivors is not None and self._tracker.is_past_stop(survivors[1].steps)
        self._survivors.reset(group.trainers)

    def _start_work(self) -> State:
        super()._start_work()
        if self._is_past_stop:
            return State.DISBANDING
        if not (self._concluded and self._tracker.history.best_epoch):
            self._keep_as_best()
        if self._concluded:
            return State.PREDICTING
        generation, trainers = self.generation, self.generation.group.trainers
        if self._tracker.is_trained():
            return State.CONCLUDING
        is_full_graph, step_range = (
            self._pool.factories.setup.is_full_graph,
            self._tracker.history.step_range(self._schedule),
        )
        reports = [report for report in self._begin(step_range, is_a_pass=is_full_graph) if report is not None]
        if reports:
            split, self.costs = reports[0].split, reports[0].costs
            self._events.emit("dependencies", **split.to_dict(), costs=[asdict(each.costs) for each in reports])
            for line in split.describe(on_edges=self._pool.factories.setup.manifest.targets.edges is not None):
                self._events.say(line)
        trainer_nodes = {member.name: member.node_id for member in trainers}
        partition_nodes = [member.node_id for member in generation.group.partitions]
        self._timing_pace = self._timing_pace or Pace(self._pool.executor.clock)
        device = self._pool.factories.device
        self._step_timings = StepTimings(trainer_nodes, partition_nodes, device, self._events, self._timing_pace)
        self._done_at = self._now()
        return State.TRAINING

    def _before_waiting(self) -> None:
        self._save_from_survivors(self._pool.deadlines.stepping, self._poll)
        if self._learned.exist:  # Partitions that are leaving are about to be ended.
            self._saver.flush(self._poll)

    def _on_change(self) -> None:
        trainers = self.generation.group.trainers
        drained = [member for member in self._pool.members if member.leaving == "drained"]
        if set(trainers) <= set(drained) or (self._learned.exist and any(each.role == "partition" for each in drained)):
            self._saver.hurry()

    def _fall_back(self, generation: Generation) -> None:
        """Roll all trainers back to the latest snapshot. At the start of a run, broadcast rank 0's initial weights."""
        saver = self._saver
        had_trainers = self._survivors.most_advanced(self._tracker.history.steps) is not None
        self._survivors.reset(())
        if self._learned.exist:
            saver.flush(self._poll)
        if saver.latest is None:
            if self._init_from is not None:
                generation.ask_first(Trainer.start_from, self._init_from.weights)
            saver.latest = Snapshot(self._tracker.history, self._of_first(generation, Trainer.state))
        snapshot = saver.latest
        self._concluded &= snapshot.history.position == self._tracker.history.position
        self._tracker.return_to(
            snapshot.history,
            "A partition is lost, with the learned embeddings of" if had_trainers else "No trainer is left with",
        )
        with giving_up("Could not read the saved state"):
            self._states.give(snapshot.state, generation.group.trainers, generation)
        self._learned.restore(generation.group.partitions, snapshot, saver.checkpoints, self._init_from)

    def _keep_as_best(self) -> None:
        history = self._tracker.history
        if not history.epochs and self._tracker.is_trained():  # Stopped in the first epoch, so the latest are the best.
            history = replace(history, best_epoch=-history.steps)  # Workers copy their weights when the number changes.
        self.generation.ask_all(Trainer.keep_as_best, history.best_epoch)
        self._learned.keep_as_best(history)

    def _save(self, save: Callable[[History, _State, Tables | None], None], state: _State) -> None:
        """Save a checkpoint. A partition keeps one snapshot, so the last must be written before the next is taken."""
        history = self._tracker.history
        if self._learned.exist and (
            not self._saver.flush(self._poll) or history.savable().position <= self._saver.written.position
        ):
            return
        try:
            tables = self._learned.snapshot(history)
        except NoRoom as error:
            self._events.say(
                f"Could not take the checkpoint of step {history.steps}, so the previous one is kept: {error}"
            )
        else:
            save(history, state, tables)

    def _train(self) -> State:
        tracker, generation, schedule = self._tracker, self.generation, self._schedule
        if tracker.is_trained():
            return State.CONCLUDING
        epoch, best = len(tracker.history.epochs), tracker.history.best_epoch
        steps = takewhile(tracker.may_run, islice(schedule.epoch(epoch), tracker.history.done, None))
        # Learned embeddings must be saved as they are just after the step, and the object store takes one large state.
        pauses = self._learned.exist or self._states.fills_object_store(generation.group.trainers[0])
        states = StateRequests(self._is_checkpoint_due, self._ask_for_checkpoint, pauses)
        for done in generation.run(steps, until=self._wants_to_regroup, states=states):
            self._commit(done)
            if tracker.is_trained() and len(tracker.history.epochs) == epoch:
                break  # A callback has stopped the run. Disbanding finds out whether the trainers are ahead.
            if done.state is not None:
                self._save(self._saver.save_later, done.state)
        if len(tracker.history.epochs) == epoch:
            return State.DISBANDING
        if tracker.history.best_epoch != best:
            self._keep_as_best()
        return State.TRAINING

    def _ask_for_checkpoint(self) -> Callable[[], SavedState]:
        first = self.generation.group.trainers[0]
        if self._states.fills_object_store(first):
            self._saver.flush(self._poll)
        return self._states.ask(first, self._pool.deadlines.stepping)

    def _of_first(self, generation: Generation, method: Callable[[Trainer, Path | None], Packed]) -> SavedState:
        """Return rank 0's state or its best weights."""
        first = generation.group.trainers[0]
        if self._states.fills_object_store(first):
            self._saver.flush(self._poll)
        return self._states.ask(first, self._pool.deadlines.stepping, generation.check, method)()

    def _commit(self, done: RangeResult) -> None:
        """Commit a range's steps in order. A loss that is not finite raises, before any later state can be saved."""
        tracker, ended_at = self._tracker, time.time()
        wall_s, self._done_at = (now := self._now()) - self._done_at, now
        with nullcontext() if tracker.callbacks else self._events.batched():  # A batch holds the log's lock.
            for step, split_progress, earlier_s in done.by_step():
                if not tracker.may_run(step):
                    return
                tracker.commit(step, split_progress, ended_at - earlier_s)
        usages = [report.timings for report in done.reports]
        if done.steps[0].learns and self._step_timings and len(usages) == len(self.generation.group.trainers):
            self._step_timings.add(tracker.history.steps, sum(map(self._schedule.size, done.steps)), wall_s, usages)
        self._pool.failures.reached(tracker.position)

    def _conclude(self) -> State:
        generation = self.generation
        self._save(self._saver.save, self._of_first(generation, Trainer.state))
        if (failure := self._tracker.callbacks.failure) is not None:
            raise failure
        if not self._final_pass:
            self._tracker.conclude()
            return State.FINISHED
        self._write_model(self._of_first(generation, Trainer.best_weights), add=self._learned.save_best)
        self._report_usage("training")
        if self._pool.factories.device != "cpu" or self._pool.factories.setup.graph_on == "device":
            self._events.emit("kernels", trainers=[asdict(each) for each in generation.ask_all(Trainer.kernels)])
        self._tracker.conclude()
        self._concluded = True
        return State.PREDICTING

    def _is_checkpoint_due(self, step: Step) -> bool:
        if nodes := self._pool.launcher.near_kill:
            self._events.say(f"Taking a checkpoint, since Ray may soon kill for memory on {listing(sorted(nodes), 3)}.")
            self._saver.hurry()
            nodes.clear()
        return self._saver.is_due(self._schedule.number(step) if step.learns else None)

    def _save_from_survivors(self, deadline: Deadline, check: Callable[[], None] | None) -> None:
        """Save a checkpoint from the most advanced surviving trainer, if there is one.

        Nothing is saved after training: the weights are then the best epoch's, and the last checkpoint exists.
        """
        survivors = self._survivors.most_advanced(self._tracker.history.steps)
        if survivors and self._learned.are_intact and not self._concluded:
            (holder, *_), progress = survivors
            state = self._states.ask(holder, deadline, check)()
            self._tracker.catch_up(progress.steps, progress.recent)
            if not self._tracker.is_past_stop(progress.steps):
                self._learned.align(progress.steps)
                self._save(self._saver.save, state)

    def _save_on_the_way_out(self) -> None:
        """Try to save a checkpoint when the run is interrupted or gives up."""
        if self._generation is not None and not self._concluded:
            deadline, self._polled_at = Deadline(_LAST_SAVE_TIMEOUT_S, None), math.inf  # Nothing is replaced any more.
            self._events.say(f"Saving after {counted(self._tracker.history.steps, 'step')}")
            with suppress(InputError, RunError):
                self._generation.end()
                self._survivors.wait_for_one(self._tracker.history.steps, deadline)
                self._save_from_survivors(deadline, None)
