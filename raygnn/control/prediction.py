"""The controllers that predict, at the end of training or with a saved model."""

from raygnn.control.calls import Deadline
from raygnn.control.controller import Controller, PollCluster, State
from raygnn.control.embeddings import LearnedTables
from raygnn.control.generation import Generation
from raygnn.control.membership.pool import WorkerPool
from raygnn.control.stored_sum import complete_stored_sum
from raygnn.control.workers import Store, Trainer
from raygnn.planning.elastic.membership import Member
from raygnn.runs.folder.lock import LockedFolder
from raygnn.runs.folder.saved_model import SavedModel
from raygnn.runs.progress_tracker import ProgressTracker
from raygnn.sampling.schedule.steps import StepRange
from raygnn.spec.errors import counted
from raygnn.telemetry.events import EventLog
from raygnn.training.messages import PassReport


class PredictingController(Controller):
    """A controller that ends by writing predictions."""

    def __init__(
        self,
        pool: WorkerPool,
        poll_cluster: PollCluster,
        folder: LockedFolder,
        tracker: ProgressTracker,
        events: EventLog,
        *,
        layerwise: bool,
    ) -> None:
        """Predictions come from one pass over the whole graph if `layerwise`, and otherwise from sampled subgraphs."""
        super().__init__(pool, poll_cluster, events)
        self._folder, self._tracker, self.is_layerwise = folder, tracker, layerwise
        self._transitions[State.PREDICTING] = self._predict
        self._learned = LearnedTables(pool, self._poll, events.say)
        self._scores_store: Member | None = None

    @property
    def _committed_steps(self) -> int:
        return self._tracker.history.steps

    def _start_work(self) -> State:
        self._tracker.resize(len(self.generation.group.trainers))
        return State.PREDICTING

    def _poll_now(self) -> None:
        self._folder.verify()
        super()._poll_now()

    def _begin(self, step_range: StepRange, *, is_a_pass: bool) -> list[PassReport | None]:
        generation = self.generation
        if self._schedule.stored_sum and not is_a_pass:
            began = self._now()
            if count := complete_stored_sum(self._pool, generation):
                self._events.say(
                    f"Made the stored sum for {counted(count, 'partition')} in {self._now() - began:.1f} s. "
                    "It takes the place of the last hop."
                )
        deadline: Deadline | None = self._pool.deadlines.starting if is_a_pass else None
        return generation.wait(generation.call(generation.group.trainers, Trainer.begin, step_range), "begin", deadline)

    def _predict(self) -> State:
        pool, tracker, generation = self._pool, self._tracker, self.generation
        store, slow = generation.group.store, pool.deadlines.starting
        if self._scores_store != store:
            opening = pool.store(store).call(Store.open_predictions, tracker.positive)
            generation.wait([opening], "open the predictions", slow)
            tracker.restart_predicting()
            self._scores_store = store
        generation.ask_all(Trainer.return_to_best)
        # The driver tried the model before it was trained. What it has learned since can still rule layers out.
        if self.is_layerwise and any(obstacles := generation.ask_all(Trainer.obstacle_to_layers)):
            reason = next(filter(None, obstacles))
            self._events.say(f"Predicting by sampling, since the trained model cannot run layer by layer: {reason}.")
            self.is_layerwise = False
        step_range = tracker.left_to_predict(layerwise=self.is_layerwise)
        self._begin(step_range, is_a_pass=self.is_layerwise)
        # After a layer-wise pass the steps only collect its scores. Regrouping would repeat the whole pass.
        until = (lambda: False) if self.is_layerwise else self._wants_to_regroup
        for done in generation.run(step_range.steps(self._schedule), until=until, save_scores_of=tracker.saved_splits):
            with self._events.batched():
                for step, split_progress, _ in done.by_step():
                    tracker.commit_prediction(step, split_progress.metric_state)
            pool.failures.reached(tracker.position)
        if not tracker.has_predicted():
            return State.DISBANDING
        self._report_usage("prediction")
        self._folder.confirm()
        while True:
            (rows,) = generation.wait([pool.store(store).call(Store.finish_predictions)], "write the predictions", slow)
            if rows is None:
                return State.FINISHED
            self._events.notify("stage", doing="writing the results", rows=rows)

    def _report_usage(self, doing: str) -> None:
        usage = self.generation.ask_all(Trainer.usage)
        if self.is_layerwise and all(usage):
            self._events.emit("chunks", during=doing, trainers=usage)
            if halved := sum(each["halvings"] > 0 for each in usage):
                self._events.say(f"Memory ran out on {counted(halved, 'device')}, which went on with smaller chunks.")


class SavedModelController(PredictingController):
    """Predicts with a finished run's model."""

    def __init__(
        self,
        pool: WorkerPool,
        poll_cluster: PollCluster,
        folder: LockedFolder,
        tracker: ProgressTracker,
        model: SavedModel,
        events: EventLog,
        *,
        layerwise: bool,
    ) -> None:
        super().__init__(pool, poll_cluster, folder, tracker, events, layerwise=layerwise)
        self._model = model

    def _prepare_generation(self, generation: Generation) -> None:
        generation.ask_all(Trainer.take_as_best, self._pool.executor.share(self._model.weights))
        if not self._learned.are_with(generation.group.partitions):
            for name, count in self._learned.load_best(generation.group.partitions, self._model.embeddings).items():
                if count and generation.number == 1:
                    self._events.say(
                        f"The model has no embedding for {counted(count, 'new id')} of {name}. Those get zeros."
                    )
        self._learned.align(0, generation.number)
        generation.form()
