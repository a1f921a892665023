"""All-or-nothing reservations, and retrying while a cluster is busy."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from raygnn.control.calls import Deadline
from raygnn.control.executor import NODE_ID, Amounts, Executor, Reservation
from raygnn.planning.nodes import ResourcesUnavailable
from raygnn.spec.errors import GaveUp
from raygnn.telemetry.clock import Clock

_Result = TypeVar("_Result")
_GRANT_TIMEOUT_S = 3


@dataclass(frozen=True)
class Bundles:
    """The resource bundles to reserve together on one node."""

    node_id: str
    resources: Sequence[Amounts]


def reserve_all(executor: Executor, wanted: Mapping[str, Bundles]) -> dict[str, Reservation]:
    """Return a reservation for each name, or release them all and raise `ResourcesUnavailable`.

    Keeping some while waiting for the rest could deadlock two jobs.
    """
    reserved: dict[str, Reservation] = {}
    try:
        for name, bundles in wanted.items():
            reserved[name] = executor.reserve(name, bundles.resources, {NODE_ID: bundles.node_id})
        for name, reservation in reserved.items():
            if not reservation.wait(_GRANT_TIMEOUT_S):
                raise ResourcesUnavailable(f"the resources of {name}, which another job took first")
    except BaseException:
        for reservation in reserved.values():
            reservation.release()
        raise
    return reserved


def when_possible(
    attempt: Callable[[], _Result], clock: Clock, deadline: Deadline, say: Callable[[str], None]
) -> _Result:
    """Repeat `attempt` while it raises `ResourcesUnavailable`."""
    end, told = clock.now() + deadline.seconds, False
    while True:
        try:
            return attempt()
        except ResourcesUnavailable as need:
            if clock.now() >= end:
                raise GaveUp(str(deadline.passed(str(need)))) from None
            if not told:
                say(f"Waiting up to {deadline.seconds:g} s for {need}")
            told = True
        clock.sleep_between(0.25, 1)  # Two jobs that collided must not collide again.


def numbered(name: str, life: int) -> str:
    """Return the name for the `life`-th actor in a slot. Ray frees a dead actor's name only after a while."""
    return name if life == 1 else f"{name} ({life})"
