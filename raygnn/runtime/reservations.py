"""Placement groups, all got or none, and the wait for a cluster that is busy."""

import random
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raygnn.planning.nodes import NotYet
from raygnn.runtime.calls import Deadline
from raygnn.spec.errors import GaveUp

_Result = TypeVar("_Result")
_GROUP_PATIENCE_S = 3


@dataclass(frozen=True)
class Bundles:
    node_id: str
    resources: Sequence[Mapping[str, float]]


def reserve(wanted: Mapping[str, Bundles]) -> dict[str, PlacementGroup]:
    """Return a group for each name. Holding some while waiting for the rest could deadlock two jobs."""
    groups: dict[str, PlacementGroup] = {}
    try:
        for name, bundles in wanted.items():
            amounts = [{kind: amount for kind, amount in bundle.items() if amount} for bundle in bundles.resources]
            selectors = [{"ray.io/node-id": bundles.node_id}] * len(amounts)
            groups[name] = placement_group(amounts, name=name, bundle_label_selector=selectors)
        for name, group in groups.items():
            if not group.wait(_GROUP_PATIENCE_S):
                raise NotYet(f"the resources of {name}, which another job took first")
    except BaseException:
        for group in groups.values():
            release(group)
        raise
    return groups


def release(group: PlacementGroup) -> None:
    """An error here would only hide the one that led here, and Ray removes a driver's leftovers anyway."""
    with suppress(RayError, OSError):
        remove_placement_group(group)


def inside(group: PlacementGroup, bundle: int = 0) -> PlacementGroupSchedulingStrategy:
    return PlacementGroupSchedulingStrategy(group, bundle)


def when_possible(attempt: Callable[[], _Result], deadline: Deadline, say: Callable[[str], None]) -> _Result:
    """Repeat `attempt` while it raises `NotYet`."""
    end, told = time.monotonic() + deadline.seconds, False
    while True:
        try:
            return attempt()
        except NotYet as need:
            if time.monotonic() >= end:
                raise GaveUp(str(deadline.passed(str(need)))) from None
            if not told:
                say(f"Waiting up to {deadline.seconds:g} s for {need}")
            told = True
        time.sleep(random.SystemRandom().uniform(0.25, 1))  # Two jobs that collided must not collide again.
