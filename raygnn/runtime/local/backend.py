"""The backend for `resources.executor: local`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext

from raygnn.control.executor import Executor
from raygnn.runtime.local.executor import LocalExecutor
from raygnn.runtime.node.threads import thread_runner
from raygnn.sources.stores.request import BuildWorkers
from raygnn.spec.job import JobSpec, Placement, Resources, Trainers
from raygnn.telemetry.events import EventLog


class LocalBackend:
    """Runs a job in the calling process, with one trainer and without Ray."""

    def __init__(self, resources: Resources) -> None:
        self._resources = resources

    def limit(self, spec: JobSpec, say: Callable[[str], None]) -> JobSpec:
        """Reduce the job to one trainer, which computes all the shards, so the result is the same as on Ray."""
        resources, training = spec.resources, spec.training
        asked = resources.trainers.max if resources.trainers else 1
        if asked > 1:
            say(f"The local executor has one trainer, which does the work of {asked}.")
            training = training.model_copy(update={"shards": asked}) if training.shards == "auto" else training
        if resources.placement != Placement():
            say("The local executor has one node, so resources.placement has no effect.")
        samplers = resources.samplers
        if samplers not in ("auto", 1):
            say("The local executor samples on one thread, so resources.samplers has no effect.")
        resources = resources.model_copy(update={"trainers": Trainers(max=1), "placement": Placement(), "samplers": 1})
        return spec.model_copy(update={"resources": resources, "training": training})

    def store_workers(self) -> BuildWorkers:
        return BuildWorkers(lambda say: nullcontext(thread_runner(self._resources)))

    def booting(self) -> AbstractContextManager[None]:
        return nullcontext()

    def expected_nodes(self) -> None:
        return None

    def connect(self, name: str, events: EventLog, object_store: int = 0) -> AbstractContextManager[Executor]:
        return closing(LocalExecutor(self._resources.local_dir))
