"""`TrialRun`: one trial, as a job that needs neither the graph's input nor the user's files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from raygnn.control.calls import reported
from raygnn.jobs.callbacks import named_callbacks
from raygnn.jobs.execution import execute
from raygnn.jobs.job import Job
from raygnn.runs.callbacks import Stop, name_of
from raygnn.runs.folder.run_folder import read_result
from raygnn.runtime.ray.tuning.messages import Outcome
from raygnn.spec.errors import Fault, GaveUp, hidden_in_errors, hide_in_errors
from raygnn.spec.graph import Graph
from raygnn.storage.cache_folder import cache_folder
from raygnn.storage.folders import Location
from raygnn.telemetry.events import Event, EventLog

if TYPE_CHECKING:
    from raygnn.models.user.shipping import UserCode, UserModel

_SCHEDULER = "tune.scheduler"  # the name of the callback by which a search stops a trial


@dataclass(frozen=True)
class _WithCode(Job):
    """A job whose code the search's driver has imported and tried out, so that every process sees it alike."""

    model_code: "UserModel | None" = None
    functions: "dict[str, UserCode]" = field(default_factory=dict)
    findings: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, job: Job) -> "_WithCode":
        known: dict[str, Any] = {
            "known_fingerprint": job.code_fingerprint(),
            "script": job.script,
            "findings": job._trials,
        }
        return cls(job.spec, None, None, job.folders, model_code=job.user_model, functions=job.user_functions, **known)

    def __post_init__(self) -> None:
        self._trials.update(self.findings)

    @cached_property
    def user_model(self) -> "UserModel | None":
        return self.model_code

    @cached_property
    def user_functions(self) -> "dict[str, UserCode]":
        return self.functions


def with_resources(job: Job, changes: Mapping[str, Any]) -> Job:
    """Return a job as a trial runs it, with these keys of `resources`."""
    job = job.with_spec(job.spec.model_copy(update={"resources": job.spec.resources.model_copy(update=changes)}))
    if "executor" in changes:
        # What Ray's trainers measured differs between nodes, and a trial must come to the plan that is reserved for it.
        object.__setattr__(job, "measurements", cache_folder() / "measurements" / "search")
    return job


class TrialRun:
    """Trains up to the last checkpoint. The final pass, and with it the test split, is left to the best trial."""

    def __init__(self, job: Job, name: str, resources: Mapping[str, Any], *, travels: bool) -> None:
        """`resources` replace keys of the job's. A trial that `travels` to an actor gets copies of the callbacks."""
        spec, negatives = job.spec, job.spec.task.negatives.model_copy(update={"hard": None})
        without_tables = {  # They may be DataFrames or Ray Datasets, which must not travel.
            "graph": Graph.model_construct(static=spec.graph.static),
            "task": spec.task.model_copy(update={"labels": None, "negatives": negatives}),
        }
        self._job = _WithCode.of(job).with_spec(spec.model_copy(update=without_tables))
        self._name, self._resources = name, resources
        self._callbacks: list[Any] = [*named_callbacks(job.spec, job.folders), *job.callbacks]
        self._travels, self._secrets = travels, hidden_in_errors()
        if travels:
            self._callbacks = [_shipped(each, job) for each in self._callbacks]

    def run(self, store: Location, output: Location, report: Callable[[Event], bool]) -> Outcome:
        for secret, stand_in in self._secrets.items():
            hide_in_errors(secret, stand_in)
        spec = self._job.spec
        changes = {
            "name": self._name,
            "graph": Graph(store=store, static=spec.graph.static),
            "callbacks": [],
            "tensorboard": None,
            "output": output,
        }
        callbacks = [each.given if self._travels else each for each in self._callbacks]

        def scheduler(event: Event) -> bool:
            return report(event)

        scheduler.__name__ = _SCHEDULER
        job: Job = replace(self._job, spec=spec.model_copy(update=changes), callbacks=(*callbacks, scheduler))
        job = with_resources(job, self._resources)
        try:
            execute(job, False, EventLog(lambda _: None), final_pass=False)
        except Exception as error:
            status: Any = "lost" if isinstance(error, Fault | GaveUp | OSError | MemoryError) else "failed"
            return Outcome(status, error=str(reported(error, "The trial")))
        finally:
            if "executor" in self._resources:  # The actor's next trial starts with what this one has let go.
                from raygnn.training.data.devices import return_freed_memory

                return_freed_memory()
        result = read_result(output)
        val = [each["val"] for each in result["epochs"]]
        if not result["stopped"]:
            return Outcome("finished", val)
        stop = Stop(**result["stopped"])
        return Outcome("stopped", val, stop=None if stop.callback == _SCHEDULER else stop)


def _shipped(callback: Any, job: Job) -> "UserCode":
    from raygnn.models.user.shipping import UserCode

    module = getattr(getattr(callback, "func", callback), "__module__", None) or "builtins"
    return UserCode(callback, module, name_of(callback), job.folders, "callbacks")
