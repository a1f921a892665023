"""The backend for `resources.executor: ray`. It imports Ray late, so that Ray's head can start booting first."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

from raygnn.runtime.node import readings
from raygnn.runtime.ray.head import Head, address_file, room_for_object_store
from raygnn.runtime.ray.session import state as sessions
from raygnn.spec.errors import counted
from raygnn.spec.job import JobSpec, Resources

if TYPE_CHECKING:
    from raygnn.control.executor import Executor
    from raygnn.graph.dataflow.runner import Runner
    from raygnn.planning.nodes import Node
    from raygnn.sources.stores.request import BuildWorkers
    from raygnn.telemetry.events import EventLog

_MOST_THREADS_BESIDE_A_CLUSTER = 2  # The driver has reserved no CPUs, and other jobs may be using them.


class RayBackend:
    """Runs a job on the Ray cluster that exists, or on one that it starts on this machine."""

    def __init__(self, resources: Resources) -> None:
        self._resources, self._session = resources, sessions.current()
        self._least_object_store = room_for_object_store() if self._session else 0  # Later runs may need more.
        self._early_head: Head | None = None  # from `booting`, until `connect` takes it

    def limit(self, spec: JobSpec, say: Callable[[str], None]) -> JobSpec:
        """Inside a task, an actor or a Tune trial, give the trainers the CPUs that it has reserved."""
        resources = spec.resources
        if resources.cpus_per_trainer != "auto" or sys.modules.get("ray") is None:
            return spec
        from raygnn.runtime.ray.registry import RayRegistry

        cpus = sum(amounts.get("CPU", 0) for amounts in RayRegistry().held_by_caller().values())
        if not cpus:
            return spec
        each = max(1, int(cpus) // (resources.trainers.max if resources.trainers else 1))
        say(
            f"The caller has reserved {cpus:g} of the cluster's CPUs, so each trainer uses {counted(each, 'core')}. "
            "resources.cpus_per_trainer changes that."
        )
        return spec.model_copy(update={"resources": resources.model_copy(update={"cpus_per_trainer": each})})

    def store_workers(self) -> "BuildWorkers":
        from raygnn.sources.stores.request import BuildWorkers

        return BuildWorkers(self._build_runner)

    @contextmanager
    def booting(self) -> Iterator[None]:
        self._early_head = Head(self._least_object_store) if _seems_to_have_no_cluster() else None
        try:
            yield
        finally:
            if self._early_head is not None:
                self._early_head.close()
                self._early_head = None

    def expected_nodes(self) -> "list[Node] | None":
        from raygnn.runtime.ray import cluster, internals

        if cluster.existing_cluster() is not None:
            return None
        return [readings.this_machine(self._resources.local_dir, internals.count_gpus())]

    @contextmanager
    def connect(self, name: str, events: "EventLog", object_store: int = 0) -> "Iterator[Executor]":
        from raygnn.runtime.ray import cluster, metrics
        from raygnn.runtime.ray.executor import RayExecutor

        def head() -> Head:
            early, self._early_head = self._early_head, None
            if early is not None:
                if early.has_room_for(object_store):
                    return early
                early.close()
            return Head(max(object_store, self._least_object_store))

        with (
            cluster.connected(cluster.existing_cluster(), events.say, head) as head_pid,
            metrics.exporting(name, events),
            self._session.executor(head_pid, events.say) if self._session else nullcontext() as reusing,
        ):
            executor = reusing or RayExecutor(head_pid)
            with events.also_to(executor.task_bar.record):
                yield executor

    @contextmanager
    def _build_runner(self, say: Callable[[str], None]) -> "Iterator[Runner]":
        """Build on the cluster that exists. Without one, threads do as well as a cluster on this machine would."""
        from raygnn.runtime.node.threads import thread_runner

        here, address = thread_runner(self._resources), None
        if not _seems_to_have_no_cluster():
            from raygnn.runtime.ray import cluster

            address = cluster.existing_cluster()
        if address is None:
            yield here
            return
        from raygnn.runtime.ray.build.runner import RayRunner

        here = replace(here, threads=min(here.threads, _MOST_THREADS_BESIDE_A_CLUSTER))
        with closing(RayRunner(address, self._resources, here, say)) as runner:
            yield runner


def _seems_to_have_no_cluster() -> bool:
    """Guess, without importing Ray, that there is no cluster to join.

    A wrong guess only costs time: a head starts later, or is shut down unused.
    """
    if (ray := sys.modules.get("ray")) is not None and ray.is_initialized():
        return False
    if named := os.environ.get("RAY_ADDRESS"):
        return named == "local"
    return not address_file().exists()
