"""`Registry`: what the jobs on one cluster can know of each other, without a service of their own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Reserved:
    """What a granted reservation holds on one node."""

    name: str
    node_id: str
    amounts: Mapping[str, float]


class Registry(Protocol):
    """The cluster's reservations, and a key-value store for its queue. Any method may raise `HeadLost`."""

    def reserved(self) -> list[Reserved]:
        """Return the reservations of all programs, this one's included."""

    def held_by_caller(self) -> Mapping[str, Mapping[str, float]]:
        """Return, by node id, what is reserved for the task, actor or Tune trial that has called raygnn."""

    def entries(self) -> dict[str, str]:
        """Return the queue's entries, by job."""

    def put(self, job: str, entry: str) -> None:
        """Add or replace an entry. It outlives its driver."""

    def delete(self, job: str) -> None:
        """Delete an entry, if it is there."""


class PrivateRegistry:
    """The `Registry` of an executor that no other job shares."""

    def __init__(self) -> None:
        self._entries: dict[str, str] = {}

    def reserved(self) -> list[Reserved]:
        return []

    def held_by_caller(self) -> Mapping[str, Mapping[str, float]]:
        return {}

    def entries(self) -> dict[str, str]:
        return dict(self._entries)

    def put(self, job: str, entry: str) -> None:
        self._entries[job] = entry

    def delete(self, job: str) -> None:
        self._entries.pop(job, None)
