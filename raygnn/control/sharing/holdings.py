"""Tell apart what other raygnn jobs hold, which a job can wait for, from what its caller and other programs hold."""

import re
from collections.abc import Collection, Mapping
from contextvars import ContextVar
from dataclasses import replace

from raygnn.control.executor import Amounts, Executor
from raygnn.control.registry import Reserved
from raygnn.planning.nodes import Held, Node

# The names that `Launcher` and `Demand` give to a job's reservations.
_RESERVATION = re.compile(
    r"(.*-[0-9a-f]{6})( \(\d+\))? (trainer|partition|store|builder|node agent|start-up|wants a)\b", re.S
)
_LAG_S = 1  # The cluster lists a reservation as gone a little before it shows the resources as free.
_open_jobs: ContextVar[list[str] | None] = ContextVar("open_jobs", default=None)


def job_of(reservation: str) -> str | None:
    """Return the raygnn job that has made the reservation of this name, or None if another program has."""
    match = _RESERVATION.match(reservation)
    return match[1] if match else None


class Holdings:
    """One job's view of who holds the cluster's resources.

    A job can begin inside another on the same thread, as a prediction in a callback does. The outer job cannot end
    first, so it is never waited for. It lends its cores instead, as the calling task or actor does.
    """

    def __init__(self, executor: Executor, name: str, *, needs_cores: bool = True) -> None:
        self._registry, self._now, self._name = executor.registry, executor.clock.now, name
        self._needs_cores = needs_cores
        self.of_caller = self._registry.held_by_caller()
        self._open = _open_jobs.get() or []
        _open_jobs.set(self._open)
        self.outer_jobs = list(self._open)
        self._open.append(name)
        self._unreserved: Mapping[str, Amounts] | None = None
        self._listed: list[Reserved] = []
        self._gone: list[tuple[float, Reserved]] = []
        self._on_node: dict[str, list[Reserved]] = {}  # those that are listed, and those that have only just gone

    def update(self, unreserved: Mapping[str, Amounts]) -> None:
        """List the reservations again if the cluster's `unreserved` resources have changed."""
        self._gone = [(at, each) for at, each in self._gone if self._now() - at < _LAG_S]
        if unreserved != self._unreserved:
            listed = self._registry.reserved()
            names = {each.name for each in listed}
            self._gone += [(self._now(), each) for each in self._listed if each.name not in names]
            self._unreserved, self._listed = unreserved, listed
        self._on_node = {}
        for each in (*self._listed, *(each for _, each in self._gone)):
            self._on_node.setdefault(each.node_id, []).append(each)

    def other_jobs(self) -> list[str]:
        """Return the names of the other jobs that hold anything."""
        jobs = {job for each in self._listed if (job := job_of(each.name))}
        return sorted(jobs - {self._name, *self.outer_jobs})

    def of_outer_jobs(self, node_id: str) -> Held:
        """Return the GPUs and memory that the jobs around this one hold on a node."""
        here = [each for each in self._listed if each.node_id == node_id and job_of(each.name) in self.outer_jobs]
        return Held(0, *(int(sum(each.amounts.get(kind, 0) for each in here)) for kind in ("GPU", "memory")))

    def added_to(self, node: Node, without: Collection[str] = ()) -> Node:
        """Return the node with what other jobs hold there, and what is lent. Jobs in `without` count as programs."""
        lent, jobs = self.of_caller.get(node.id, {}).get("CPU", 0), list[Amounts]()
        for each in self._on_node.get(node.id, ()):
            job = job_of(each.name)
            if job in self.outer_jobs:
                lent += each.amounts.get("CPU", 0)
            elif job not in (None, self._name, *without):
                jobs.append(each.amounts)
        node = replace(node, lent_cpus=lent if self._needs_cores else node.cpus)
        cpus, gpus, memory = (sum(amounts.get(kind, 0) for amounts in jobs) for kind in ("CPU", "GPU", "memory"))
        held = Held(
            round(min(cpus, node.cpus - node.usable_cpus), 4),
            min(int(gpus), node.gpus - node.free_gpus),
            min(int(memory), node.memory - node.free_memory),
        )
        return replace(node, other_jobs=held)

    def close(self) -> None:
        if self._name in self._open:
            self._open.remove(self._name)
