"""Tells Ray's autoscaler what a job lacks.

Each want is a placement group that no present node may take. Unlike `request_resources`, these do not replace another
job's request, and they end with the driver.
"""

import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

import ray
from ray._raylet import GcsClient  # type: ignore[attr-defined]
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table

from raygnn.runtime.reservations import release
from raygnn.runtime.sites import numbered
from raygnn.spec.job import Placement

_CALM_S = 3  # after a node has come, for the job to take it and to see what it still lacks


@dataclass(frozen=True)
class Want:
    role: str
    gpus: int = 0


class Demand:
    def __init__(self, name: str, placement: Placement) -> None:
        self._name, self._posted = name, 0
        self._selectors = {"trainer": placement.samplers | placement.trainers, "partition": placement.partitions}
        self._groups: list[PlacementGroup] = []
        self._asked: list[Want] = []
        self._known: set[str] | None = None
        self._granted: set[str] = set()
        self._calm_at = 0.0

    def ask(self, wants: Sequence[Want], nodes: Collection[str], in_use: Collection[str] = ()) -> None:
        """Replace what was asked before. Call this often: it also frees a new node for the job itself."""
        if self._known is not None and not self._known.issuperset(nodes):
            for group in self._groups:
                self._granted |= set(placement_group_table(group)["bundles_to_node_id"].values())
            self.withdraw()
            self.hold_off()
        self._known = set(nodes)
        # A node that came for this job and is of no use to it must not be followed by more of the same.
        self._granted &= self._known
        wants = list(wants)[len(self._granted - set(in_use)) :]
        if time.monotonic() >= self._calm_at and wants != self._asked:
            self.withdraw()
            self._asked, self._groups = wants, [self._post(want, nodes) for want in wants]

    def hold_off(self) -> None:
        """Ask for nothing new for a moment. A node that is still being looked at may be all that the job needs."""
        self._calm_at = time.monotonic() + _CALM_S

    def withdraw(self) -> None:
        self._asked = []
        while self._groups:
            release(self._groups.pop())

    def _post(self, want: Want, nodes: Collection[str]) -> PlacementGroup:
        self._posted += 1
        # Memory is left out. Many node types do not declare theirs, and would never be chosen.
        bundle = {"CPU": 1.0} | ({"GPU": float(want.gpus)} if want.gpus else {})
        selector = {"ray.io/node-id": f"!in({','.join(nodes)})", **self._selectors[want.role]}
        name = numbered(f"{self._name} wants a {want.role}", self._posted)
        return placement_group([bundle], name=name, bundle_label_selector=[selector])


def can_grow() -> bool:
    """Tell whether Ray's cluster launcher or KubeRay made this cluster. Ray does not say how far it may grow."""
    with suppress(RayError):
        nodes = get_cluster_resource_state(GcsClient(ray.get_runtime_context().gcs_address)).node_states
        return any(node.instance_id for node in nodes)
    return False
