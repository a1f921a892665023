"""Which actor goes on which node."""

from collections import Counter
from dataclasses import dataclass

from raygnn.spec.errors import InputError, counted
from raygnn.spec.job import JobSpec

CPUS_PER_ACTOR = 0.1


class NotYet(Exception):
    """The cluster is large enough, but other jobs hold what this one needs."""


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    cpus: float
    free_cpus: float
    gpus: int
    free_gpus: int
    free_memory: int


@dataclass(frozen=True)
class Plan:
    trainers: list[Node]
    partitions: list[Node]
    shards: int
    samplers: int
    prefetch: int
    on_gpus: bool


def place(spec: JobSpec, nodes: list[Node], partitions: int | None) -> Plan:
    resources = spec.resources
    usable = [node for node in nodes if node.free_cpus > 0]
    if not usable:
        raise NotYet("a node with a free CPU")
    gpus = sum(node.gpus for node in nodes)
    on_gpus = resources.device == "cuda" or (resources.device == "auto" and gpus > 0)
    least = resources.trainers.min if resources.trainers else 1
    if on_gpus and gpus < least:
        raise InputError(f"resources: the job needs {counted(least, 'GPU')}, and the cluster has {gpus}")
    if on_gpus:
        slots = [node for node in usable for _ in range(node.free_gpus)]
        if len(slots) < least:
            raise NotYet(f"{counted(least, 'free GPU')}")
    else:
        slots = usable * (resources.trainers.max if resources.trainers else 1)
    most = resources.trainers.max if resources.trainers else len(slots)
    shards = most if spec.training.shards == "auto" else spec.training.shards
    trainers = sorted(slots[: min(most, shards)], key=usable.index)
    count = partitions or len({node.id for node in trainers})
    held: Counter[str] = Counter()
    homes = []
    for partition in range(count):
        near = trainers[(2 * partition + 1) * len(trainers) // (2 * count)]
        home = next(n for n in (near, *trainers, *usable) if held[n.id] < -(-count // len(usable)))
        held[home.id] += 1
        homes.append(home)
    samplers = 1 if resources.samplers == "auto" else resources.samplers
    return Plan(
        trainers, homes, shards, samplers, 4 if resources.prefetch == "auto" else resources.prefetch, on_gpus
    )
