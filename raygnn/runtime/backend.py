"""`Backend`, which starts the executor that `resources.executor` names."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

from raygnn.spec.job import JobSpec, Resources

if TYPE_CHECKING:
    from raygnn.control.executor import Executor
    from raygnn.planning.nodes import Node
    from raygnn.sources.stores.request import BuildWorkers
    from raygnn.telemetry.events import EventLog


class Backend(Protocol):
    """What a job needs from Ray or from the local process, before it has an `Executor` there."""

    def limit(self, spec: JobSpec, say: Callable[[str], None]) -> JobSpec:
        """Return the spec, adjusted to run here with the same result, and `say` what was changed."""

    def store_workers(self) -> "BuildWorkers":
        """Return where a store's build runs."""

    def booting(self) -> AbstractContextManager[None]:
        """Start in the background what `connect` will need. If it is not used, it is shut down after the block."""

    def expected_nodes(self) -> "list[Node] | None":
        """Return the nodes that `connect` will create, or None if there is a cluster to ask."""

    def connect(self, name: str, events: "EventLog", object_store: int = 0) -> "AbstractContextManager[Executor]":
        """Yield the executor for the job called `name`.

        If a cluster is started for it, its object store gets at least `object_store` bytes for the workers' messages.
        """


def backend_for(resources: Resources) -> Backend:
    if resources.executor == "local":
        from raygnn.runtime.local.backend import LocalBackend

        return LocalBackend(resources)
    from raygnn.runtime.ray.backend import RayBackend

    return RayBackend(resources)
