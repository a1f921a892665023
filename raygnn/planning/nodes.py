"""A node as the planner sees it, and how much of its memory a job may have."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from raygnn.spec.units import parse_budget

UNLIMITED = 2**62
LEAST_FREE_CPUS = 0.01


class ResourcesUnavailable(Exception):
    """The job must wait for resources that other jobs use, or that left with a node. The message says which."""


@dataclass(frozen=True)
class Machine:
    """A node's resources as its operating system reports them. Sizes are in bytes, and swap is never counted."""

    memory: int
    """The machine's total memory, or its container's limit."""
    available: int
    """What can still be allocated before Ray's monitor starts to kill."""
    cores: int
    key: str
    """Identifies the machine. Ray nodes that share their cores have the same key."""
    shm_free: int = UNLIMITED
    """Room for the object store to grow into, if it lives in `/dev/shm`."""
    disk_free: int = UNLIMITED
    """The free space in the folder for node-local files."""
    disk_is_memory: bool = False
    device_memory: int | None = None
    device_free: int | None = None
    """What is free on the fullest GPU that the job may be given."""


@dataclass(frozen=True)
class Held:
    """Resources that are reserved on one node."""

    cpus: float = 0
    gpus: int = 0
    memory: int = 0


@dataclass(frozen=True)
class Node:
    """A Ray node. The `free_` amounts are what Ray has not reserved for any job."""

    id: str
    name: str
    machine: Machine
    cpus: float
    free_cpus: float
    memory: int
    free_memory: int
    gpus: int = 0
    free_gpus: int = 0
    object_store: int = UNLIMITED
    labels: Mapping[str, str] = field(default_factory=dict)
    other_jobs: Held = Held()
    """What other raygnn jobs have reserved. The rest of what is not free belongs to other programs."""
    lent_cpus: float = 0
    """CPUs that the job may use without reserving them, since its caller holds them."""

    @property
    def cores(self) -> int:
        """The most cores that a job's trainers can use here."""
        return max(1, int(min(self.cpus, self.machine.cores)))

    @property
    def usable_cpus(self) -> float:
        return min(self.cpus, self.free_cpus + self.lent_cpus)

    def budget(self, memory_per_node: str | None) -> int:
        """Return the bytes of memory that a job may use on this node."""
        cap = UNLIMITED if memory_per_node is None else parse_budget(memory_per_node, self.machine.memory)
        return max(0, min(cap, self.free_memory, self.machine.available))

    def device_limit(self, device_memory: str | None, on_gpus: bool) -> int | None:
        """Return the bytes that each trainer may have of its device, if those are bounded."""
        machine = self.machine
        if not on_gpus:
            return None if device_memory is None else parse_budget(device_memory, machine.memory)
        limits = [] if machine.device_free is None else [machine.device_free]
        if device_memory is not None and (machine.device_memory or not device_memory.endswith("%")):
            limits.append(parse_budget(device_memory, machine.device_memory or 0))
        return min(limits, default=None)

    def idle(self) -> "Node":
        """The node as it would be once other jobs and programs have ended."""
        reserved = Held(self.cpus, self.gpus - self.free_gpus, self.memory - self.free_memory)
        return replace(self.freeing(reserved), other_jobs=Held())

    def without_other_jobs(self) -> "Node":
        """The node as it would be once other raygnn jobs have ended."""
        return replace(self.freeing(self.other_jobs), other_jobs=Held())

    def freeing(self, held: Held) -> "Node":
        """The node as it would be once `held` has been released."""
        available = min(self.machine.memory, self.machine.available + held.memory)
        device_free = self.machine.device_memory if held.gpus else self.machine.device_free
        return replace(
            self,
            machine=replace(self.machine, available=available, device_free=device_free),
            free_cpus=min(self.cpus, round(self.free_cpus + held.cpus, 4)),
            free_gpus=min(self.gpus, self.free_gpus + held.gpus),
            free_memory=min(self.memory, self.free_memory + held.memory),
        )

    def matches(self, selector: Mapping[str, str]) -> bool:
        """Apply a Ray label selector, whose values are `a`, `!a`, `in(a, b)` or `!in(a, b)`."""
        for label, condition in selector.items():
            wanted = condition.removeprefix("!")
            listed = re.fullmatch(r"in\((.*)\)", wanted)
            values = [value.strip() for value in listed[1].split(",")] if listed else [wanted]
            if (self.labels.get(label) in values) == condition.startswith("!"):
                return False
        return True
