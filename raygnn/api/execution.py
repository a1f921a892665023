"""One call of `train`: get the store, the cluster and the actors, run the job, and record the result."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raygnn.api import records
from raygnn.api.jobs import Job
from raygnn.runs.events import EventLog
from raygnn.runs.folder import EVENTS, PREDICTIONS, RunFolder, check_output, new_run_path, read_result
from raygnn.runs.progress import describe_metrics

if TYPE_CHECKING:
    from raygnn.api.staffing import Staffing


class Execution:
    def __init__(self, job: Job, overwrite: bool, events: EventLog) -> None:
        self._job, self._spec, self._events = job, job.spec, events
        self._started = time.monotonic()
        output = self._spec.output or new_run_path(self._spec.name)
        check_output(output, "output")
        self._request = job.store_request()
        self._fingerprints = self._request.fingerprint, job.user_model.fingerprint() if job.user_model else None
        self._folder = RunFolder(
            output, records.identity(self._spec.to_dict(), *self._fingerprints), overwrite=overwrite
        )

    def run(self) -> Path:
        if self._folder.is_done():
            self._events.say("This job has already finished here. Pass --overwrite to run it again.")
        else:
            self._start_and_train()
        result = read_result(self._folder.path)
        self._events.say(f"Best epoch {result['best_epoch']}: {describe_metrics(result['metrics'])}")
        self._events.say(f"Results are in {self._folder.path}")
        return self._folder.path

    def _start_and_train(self) -> None:
        from raygnn.api.staffing import Staffing

        with Staffing(self._job, self._request, self._events) as staffing:
            staffing.reserve()
            resolved = records.resolved_spec(self._job, staffing.store, staffing.crew.layout, self._folder.path)
            with self._folder.claim(resolved, records.identity(resolved, *self._fingerprints)):
                self._events.write_to(self._folder.path / EVENTS)
                manifest = staffing.manifest
                graph = {"nodes": manifest.nodes, "edges": manifest.edges, "partitions": manifest.partitions}
                result: dict[str, Any] = {
                    "graph": {**graph, "store": str(staffing.store)},
                    "metrics": {},
                    "epochs": [],
                }
                with self._recording(result):
                    self._train(staffing, result)

    def _train(self, staffing: "Staffing", result: dict[str, Any]) -> None:
        from raygnn.runtime.controller import Controller

        setup = staffing.start(self._folder.path / PREDICTIONS)
        controller = Controller(staffing.crew, setup.schedule, self._events)
        result["epochs"] = controller.epochs
        result["best_epoch"] = controller.fit(self._spec.training.patience)
        self._folder.write_model(
            staffing.crew.best_weights(), records.model_settings(setup.recipe, setup.manifest, self._spec)
        )
        result["metrics"] = controller.evaluate(self._spec.task.predict)
        result["memory"] = staffing.crew.memory()
        staffing.record_working_memory()

    @contextmanager
    def _recording(self, result: dict[str, Any]) -> Iterator[None]:
        def record(status: str, **more: Any) -> None:
            self._folder.write_result(status, **result, **more, wall_s=time.monotonic() - self._started)
            self._events.emit("run_ended", status=status, **more)

        try:
            yield
        except Exception as error:
            with suppress(OSError):
                record("failed", error=str(error))
            raise
        except BaseException:
            with suppress(OSError):
                record("interrupted")
            raise
        record("succeeded")
