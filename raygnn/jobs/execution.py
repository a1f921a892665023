"""One call of `train`: get the store, the executor and the workers, run the job, and record the result."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from raygnn.jobs import records
from raygnn.jobs.callbacks import named_callbacks
from raygnn.jobs.earlier_defaults import job_in_effect
from raygnn.jobs.identity import as_resumed, resolved
from raygnn.jobs.job import Job
from raygnn.jobs.saved.run import Run
from raygnn.reporting import tensorboard
from raygnn.reporting.report import write_own_report
from raygnn.runs.callbacks import CallbackFailed, Callbacks, Stop
from raygnn.runs.checkpoints.saver import Saver
from raygnn.runs.folder.run_folder import RunFolder, check_output, new_run_path, read_result
from raygnn.runs.history import History
from raygnn.runs.progress_tracker import ProgressTracker
from raygnn.runs.scores import closing_lines
from raygnn.runtime.backend import Backend, backend_for
from raygnn.sampling.schedule.steps import Schedule
from raygnn.spec.errors import GaveUp, InputError, Interrupted, RunError, Terminated
from raygnn.storage.failures import giving_up
from raygnn.storage.folders import Location
from raygnn.telemetry.events import EventLog

if TYPE_CHECKING:
    from raygnn.jobs.session import JobSession


def execute(
    job: Job, overwrite: bool, events: EventLog, *, final_pass: bool = True, stop: Stop | None = None
) -> Location:
    """Run a job, and return its run folder.

    Without the `final_pass` it ends at its last checkpoint, with the status `trained`. The same job goes on from there,
    but not past `stop`, which a callback asked for in that earlier part.
    """
    backend = backend_for(job.spec.resources)
    with backend.booting():
        return Execution(job, backend, overwrite, events, final_pass, stop).run()


class Execution:
    """One run of a training job. The constructor checks the output, and `run` trains and writes the results."""

    def __init__(
        self,
        job: Job,
        backend: Backend,
        overwrite: bool,
        events: EventLog,
        final_pass: bool = True,
        stop: Stop | None = None,
    ) -> None:
        self._final_pass = final_pass
        self._job, self._spec, self._backend, self._events = job, job.spec, backend, events
        self._started = time.monotonic()
        self._inference: str | None = None
        self._callbacks = Callbacks([*named_callbacks(job.spec, job.folders), *job.callbacks], stop)
        self._saver: Saver | None = None
        output = self._spec.output or new_run_path(self._spec.name)
        check_output(output, "output")
        if self._spec.tensorboard is not None:
            tensorboard.check_installed()
            check_output(self._spec.tensorboard, "tensorboard")
        events.emit("run_started")
        if self._spec.tune is not None:
            events.say("This trains the job as it is written. raygnn tune runs the search in its tune section.")
        self._job, self._request, self._identity = job_in_effect(job, output, overwrite, events.say)
        self._spec = self._job.spec
        self._folder = RunFolder(
            output, self._identity, overwrite=overwrite, events=events, model_files=job.model_files()
        )

    def run(self) -> Location:
        with unwinding_on_sigterm(), self._marking_resumable(), self._ending_callbacks(), self._folder as folder:
            if folder.finished:
                self._events.say("This job has already finished here. Pass --overwrite to run it again.")
            else:
                self._start_and_train()
            for line in closing_lines(read_result(folder.location)) if self._final_pass else ():
                self._events.say(line)
            self._events.say(f"Results are in {folder.location}")
        return folder.location

    def _start_and_train(self) -> None:
        from raygnn.jobs.checks.evaluation import EvaluationSetup
        from raygnn.jobs.checks.options import faster_options
        from raygnn.jobs.session import JobSession
        from raygnn.runs.folder.text_models import text_model_files
        from raygnn.sources.trained import TrainedGraph

        spec, folder, events = self._spec, self._folder, self._events
        resumes = folder.resumes
        self._job = as_resumed(self._job, resumes)
        if self._job.warm_start is not None and folder.checkpoint is None:
            self._job.warm_start.model.hold()
        with JobSession(
            self._job, self._request, self._backend, events, folder.predictions, resumes=resumes
        ) as session:
            layout, manifest = session.pool.layout, session.manifest
            self._job = self._job.fitted(manifest)
            self._spec = spec = self._job.spec
            if folder.checkpoint is not None and not folder.checkpoint.fits(manifest):
                folder.start_afresh(
                    f"the checkpoint in {folder.location} has learned embeddings by partition, and {session.store} "
                    "has the nodes in other partitions. Give the store that the run began on as graph.store"
                )
            schedule = Schedule.of(spec, manifest, layout.shards)
            evaluation = EvaluationSetup.of(
                self._job, session.store, manifest, schedule, self._identity.defaults, is_final=self._final_pass
            )
            if resumes is None:
                self._job.check_code(manifest, layout.shards)
                evaluation.check()
            for note in evaluation.notes():
                events.say(note)
            events.emit("scoring", **evaluation.recorded(), sampled_validation=self._samples_to_evaluate(schedule))
            events.emit("options", **faster_options(self._job, session.pool.factories.setup))
            identity = resolved(self._identity, self._job, manifest, layout.shards, resumes.auto if resumes else {})
            graph = {
                "nodes": manifest.nodes,
                "edges": manifest.edges,
                "partitions": manifest.partitions,
                "store": str(session.store),
            }
            self._inference = "layerwise" if session.is_layerwise else "sampled"
            settings = records.model_settings(session.pool.factories.setup, self._job, evaluation.positive)
            with giving_up(f"Could not write to {folder.location}"):
                folder.claim(records.resolved_spec(self._job, session.store, layout, folder.location), identity)
                folder.describe_model(settings, graph=graph, inference=self._inference)
            folder.text_models = text_model_files(TrainedGraph.of(manifest), spec)
            events.notify("run_folder", path=str(folder.location))
            events.say(f"The run folder is {folder.location}")
            checkpoints = folder.checkpoints(spec.checkpoints.keep, manifest.assignment)
            clock = session.pool.executor.clock
            saver = self._saver = Saver(checkpoints, spec.checkpoints, events, folder.checkpoint, clock)
            history = saver.latest.history if saver.latest else History()
            if saver.latest is not None:
                events.emit("resumed", step=history.steps)
                events.say(f"Resuming after step {history.steps}")
            predict = [*spec.task.predict, *["embeddings"] * (spec.task.holds_out_edges and "all" in spec.task.predict)]
            tracker = ProgressTracker(
                history, schedule, evaluation.evaluator, spec.training.patience, predict, events, self._callbacks
            )

            def outcome() -> dict[str, Any]:
                return {
                    "executor": spec.resources.executor,
                    "precision": session.pool.factories.setup.precision,
                    "graph": graph,
                    "metrics": tracker.metrics if tracker.has_predicted() else {},
                    "confusion": tracker.confusion(),
                    "inference": self._inference,
                    **evaluation.recorded(),
                    "epochs": tracker.history.epochs,
                    "best_epoch": tracker.history.best_epoch,
                    "stopped": asdict(tracker.stop) if tracker.stop and not self._callbacks.failure else None,
                    "plan": session.pool.graph_placement(),
                    "memory": session.pool.memory(),
                }

            board = tensorboard.logging_to(spec.tensorboard, events) if spec.tensorboard else nullcontext()
            with self._recording(outcome, saver), board:
                self._callbacks.start(self._open_run)
                self._train(session, tracker, saver, settings)

    def _samples_to_evaluate(self, schedule: Schedule) -> bool:
        """Whether validation during training leaves some neighbours out."""
        return not self._spec.training.is_full_graph and any(np.max(hop) >= 0 for hop in schedule.eval_num_neighbors)

    def _train(self, session: "JobSession", tracker: ProgressTracker, saver: Saver, settings: dict[str, Any]) -> None:
        from raygnn.control.training import TrainingController

        session.start()
        if (warm := self._job.warm_start) and warm.model.so_far:
            self._events.say(f"training.init_from: {warm.model.so_far}")
        controller = TrainingController(
            session.pool,
            session.poll_cluster,
            self._folder,
            tracker,
            saver,
            settings,
            self._events,
            layerwise=session.is_layerwise,
            init_from=self._job.warm_start.model if self._job.warm_start else None,
            has_large_state=session.has_large_state,
            final_pass=self._final_pass,
        )
        with giving_up("The job could not go on"):
            controller.run()
        self._inference = "layerwise" if controller.is_layerwise else "sampled"
        session.record_working(controller.generation, controller.costs)

    @contextmanager
    def _recording(self, outcome: Callable[[], dict[str, Any]], saver: Saver) -> Iterator[None]:
        """Write result.json and the report when the block ends, whether it succeeded, failed or was interrupted."""

        def record(status: str, **more: Any) -> None:
            write = self._folder.succeed if status == "succeeded" else partial(self._folder.write_result, status)
            write(**outcome(), **more, wall_s=time.monotonic() - self._started)
            self._events.emit("run_ended", status=status, **more)
            try:
                self._folder.sync()
                summary = write_own_report(self._folder.location)
            except Exception as error:
                summary = [f"Warning: the report could not be written: {error}"]
            for line in summary if status == "succeeded" else ():
                self._events.say(line)

        try:
            yield
            record("succeeded" if self._final_pass else "trained")
        except BaseException as error:
            if self._folder.has_committed:
                raise
            if saver.written.steps and (isinstance(error, GaveUp | CallbackFailed) or not isinstance(error, Exception)):
                how = "Run the same job again" if self._spec.output else f"Add output={self._folder.location}"
                self._events.say(f"Step {saver.written.steps} is saved. {how} to resume.")
            with suppress(OSError, RunError):
                record("failed", error=str(error)) if isinstance(error, Exception) else record("interrupted")
            raise

    def _open_run(self) -> Run:
        return Run(self._folder.location, self._job.as_caller(has_trained=True))

    @contextmanager
    def _ending_callbacks(self) -> Iterator[None]:
        """Call each callback's `on_end` after the block. Its error is raised only if the block has none."""
        try:
            yield
        except BaseException as error:
            with suppress(InputError, OSError):  # The run folder may be what has failed.
                for failure in filter(None, [self._callbacks.failure, *self._callbacks.end(self._open_run)]):
                    if failure is not error:
                        self._events.say(f"Warning: {failure}")
            raise
        if failures := self._callbacks.end(self._open_run):
            for failure in failures[1:]:
                self._events.say(f"Warning: {failure}")
            raise failures[0]

    def _after_interrupt(self) -> str:
        """Return the line that tells what is saved, and how to go on."""
        folder = self._folder
        if folder.has_committed or folder.finished:
            return f"Interrupted after the run had finished. Its results are in {folder.location}"
        steps = self._saver.written.steps if self._saver else folder.checkpoint.step if folder.checkpoint else 0
        if not steps:
            return "Interrupted before any step was saved."
        how = "Make the same call" if self._spec.output else "Add that folder as output= to the same call"
        best = f"raygnn.load_run({str(folder.location)!r}).model is the best model so far"
        return f"Interrupted. Step {steps} is saved, and {best}. {how} to resume."

    @contextmanager
    def _marking_resumable(self) -> Iterator[None]:
        """Mark an interruption or a `GaveUp` as resumable if the job names its `output`.

        Without an `output`, running the same job again would start in a new folder.
        """
        resumable = self._spec.output is not None
        try:
            yield
        except KeyboardInterrupt as interrupt:
            interrupt.args = (self._after_interrupt(),)
            raise (Interrupted(*interrupt.args) if resumable else interrupt) from None
        except GaveUp as error:
            error.resumable = resumable
            raise


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Raise `Terminated` on SIGTERM inside the block, so that the job can save before the process ends.

    This does nothing outside the main thread, or if the program has a handler of its own.
    """
    unhandled = (
        threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )
    if unhandled:
        signal.signal(signal.SIGTERM, _terminate)
    try:
        yield
    finally:
        if unhandled:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _terminate(number: int, frame: object) -> None:
    raise Terminated(128 + number)
