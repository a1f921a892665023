"""Ask an autoscaler for the nodes that a job lacks.

Each missing worker becomes a pending reservation that no existing node may take. Unlike Ray's `request_resources`,
these do not replace another job's request, and they end with the driver.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from raygnn.control.executor import NODE_ID, Executor, Reservation
from raygnn.control.membership.reservations import numbered
from raygnn.spec.job import Placement

_CALM_S = 3  # The pause after a node arrives, for the job to use it and to see what it still lacks.


@dataclass(frozen=True)
class MissingWorker:
    """A trainer or partition for which the cluster has no room."""

    role: str
    gpus: int = 0


class Demand:
    """The pending reservations that one job shows to the autoscaler."""

    def __init__(self, executor: Executor, name: str, placement: Placement) -> None:
        self._executor, self._name, self._posted = executor, name, 0
        self._selectors = {"trainer": placement.samplers | placement.trainers, "partition": placement.partitions}
        self._reservations: list[Reservation] = []
        self._asked: list[MissingWorker] = []
        self._known: set[str] | None = None
        self._granted: set[str] = set()
        self._calm_at = 0.0

    def ask(self, missing: Sequence[MissingWorker], nodes: Collection[str], in_use: Collection[str] = ()) -> None:
        """Replace the earlier requests with one for each `missing` worker. `nodes` are the ids of all live nodes.

        Call this often: when a node arrives, it releases the reservations, so that the job itself can use that node.
        """
        if self._known is not None and not self._known.issuperset(nodes):
            for reservation in self._reservations:
                self._granted |= reservation.node_ids()
            self.withdraw()
            self.hold_off()
        self._known = set(nodes)
        # A node that came for this job and is of no use to it must not be followed by more of the same.
        self._granted &= self._known
        missing = list(missing)[len(self._granted - set(in_use)) :]
        if self._executor.clock.now() >= self._calm_at and missing != self._asked:
            self.withdraw()
            self._asked, self._reservations = missing, [self._post(worker, nodes) for worker in missing]

    def hold_off(self) -> None:
        """Ask for nothing new for a moment. A node that is still being probed may be all that the job needs."""
        self._calm_at = self._executor.clock.now() + _CALM_S

    def withdraw(self) -> None:
        self._asked = []
        while self._reservations:
            self._reservations.pop().release()

    def _post(self, worker: MissingWorker, nodes: Collection[str]) -> Reservation:
        self._posted += 1
        # Memory is left out. Many node types do not declare theirs, and would never be chosen.
        selector = {NODE_ID: f"!in({','.join(nodes)})", **self._selectors[worker.role]}
        name = numbered(f"{self._name} wants a {worker.role}", self._posted)
        return self._executor.reserve(name, [{"CPU": 1.0, "GPU": float(worker.gpus)}], selector)
