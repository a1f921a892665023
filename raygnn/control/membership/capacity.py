"""Wait until a cluster has enough free resources to start a job."""

from collections.abc import Callable
from functools import cache
from typing import TypeVar

from raygnn.control.calls import Deadlines
from raygnn.control.executor import Executor
from raygnn.control.membership.demand import Demand, MissingWorker
from raygnn.control.membership.monitor import ClusterMonitor
from raygnn.control.membership.reservations import when_possible
from raygnn.planning.nodes import Node, ResourcesUnavailable
from raygnn.planning.placement.trainer_limits import lacking_trainers
from raygnn.spec.errors import InputError
from raygnn.spec.job import JobSpec

_Result = TypeVar("_Result")


class Capacity:
    """A job's view of the cluster's nodes, and its requests to the autoscaler."""

    def __init__(self, executor: Executor, name: str, spec: JobSpec, say: Callable[[str], None]) -> None:
        self.executor, self._spec, self._say, self._deadlines = executor, spec, say, Deadlines.of(spec.resources)
        self.monitor = ClusterMonitor(executor, spec.resources.local_dir, self._deadlines.starting, cache(say))
        self.demand = Demand(executor, name, spec.resources.placement)
        self.can_grow = executor.can_grow()

    def when_enough(self, attempt: Callable[[list[Node]], _Result]) -> _Result:
        """Repeat `attempt` on a fresh snapshot of the nodes while it raises `ResourcesUnavailable`.

        Meanwhile an autoscaler is told what the job lacks. With one, a cluster that is too small is no error.
        """

        def asking() -> _Result:
            nodes = self.monitor.survey()
            try:
                return attempt(nodes)
            except (ResourcesUnavailable, InputError) as need:
                if isinstance(need, InputError) and not self.can_grow:
                    raise
                (trainers, gpus), alive = lacking_trainers(self._spec, nodes), self.monitor.alive.keys()
                self.demand.ask([MissingWorker("trainer", gpus)] * max(1, trainers), alive, alive if trainers else ())
                raise (
                    need if isinstance(need, ResourcesUnavailable) else ResourcesUnavailable(f"more nodes ({need})")
                ) from None

        return when_possible(asking, self.executor.clock, self._deadlines.waiting, self._say)

    def close(self) -> None:
        self.demand.withdraw()
