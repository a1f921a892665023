"""What a job asks of the place that `resources.executor` names, before it has an `Executor` there."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

from raygnn.spec.job import JobSpec, Resources

if TYPE_CHECKING:
    from raygnn.control.executor import Executor
    from raygnn.planning.nodes import Node
    from raygnn.sources.stores.request import Workers
    from raygnn.telemetry.events import EventLog


class Backend(Protocol):
    def limit(self, spec: JobSpec, say: Callable[[str], None]) -> JobSpec:
        """Return the job as it can run here, with the same result, and say what differs."""

    def store_workers(self) -> "Workers":
        """Return those who help to build a store."""

    def booting(self) -> AbstractContextManager[None]:
        """Begin to start what `connect` will need, while the caller does other work. It ends with the block."""

    def expected_nodes(self) -> "list[Node] | None":
        """Return the nodes that `connect` will create, or None if there is a cluster to ask."""

    def connect(self, name: str, events: "EventLog", object_store: int = 0) -> "AbstractContextManager[Executor]":
        """`name` is the job's. Nodes that are created get at least `object_store` bytes for workers' messages."""


def backend_for(resources: Resources) -> Backend:
    if resources.executor == "local":
        from raygnn.runtime.local.backend import LocalBackend

        return LocalBackend(resources)
    from raygnn.runtime.ray.backend import RayBackend

    return RayBackend(resources)
