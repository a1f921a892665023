"""How many trainers a job may have and where, going by CPUs, GPUs and labels alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from raygnn.planning.nodes import LEAST_FREE_CPUS, Node, ResourcesUnavailable
from raygnn.spec.errors import InputError, counted, listing
from raygnn.spec.job import JobSpec


@dataclass(frozen=True)
class TrainerLimits:
    """What a cluster's CPUs, GPUs and labels allow, before memory is looked at."""

    on_gpus: bool
    least: int
    most: int
    shards: int
    trainer_slots: dict[str, int]
    """The most trainers that each node can take, by node id."""
    partition_nodes: set[str]
    cores: Mapping[str, int] = field(default_factory=dict)
    """The most cores that a trainer may use, by node id. On other nodes, the trainers divide all the cores."""

    @property
    def spread(self) -> int:
        """The number of nodes that the trainers are likely to use."""
        if not self.on_gpus:
            return min(self.most, len(self.trainer_slots))
        return min(len(self.trainer_slots), -(-self.most // max(self.trainer_slots.values())))


def trainer_limits(spec: JobSpec, nodes: Sequence[Node], shards: int | None = None) -> TrainerLimits:
    resources, placement = spec.resources, spec.resources.placement
    for_trainers = _eligible(_eligible(nodes, "trainers", placement.trainers), "samplers", placement.samplers)
    for_partitions = _eligible(nodes, "partitions", placement.partitions)
    gpus = sum(node.gpus for node in for_trainers)
    on_gpus = resources.device == "cuda" or (resources.device == "auto" and gpus > 0)
    least = resources.trainers.min if resources.trainers else 1
    if on_gpus and gpus == 0:
        raise InputError("resources.device is cuda, but there is no GPU on a node with CPUs. Set it to auto or cpu")
    if on_gpus and gpus < least:
        raise InputError(
            f"resources.trainers: {least} trainers need a GPU each, and the cluster has {gpus}. Ask for fewer, "
            "or set resources.device to cpu"
        )

    per_node = resources.trainers.max if resources.trainers else 1
    slots = {n.id: n.free_gpus if on_gpus else per_node for n in for_trainers if n.usable_cpus >= LEAST_FREE_CPUS}
    slots = {node: count for node, count in slots.items() if count}
    if on_gpus and sum(slots.values()) < least:
        raise ResourcesUnavailable(
            f"{counted(least, 'GPU')} with a free CPU beside it ({sum(slots.values())} of {gpus} are free)"
        )
    if not slots:
        raise ResourcesUnavailable("a free CPU for the trainers")

    # The shards decide the result, so they do not follow from what is free.
    allowed = resources.trainers.max if resources.trainers else gpus if on_gpus else len(for_trainers)
    shards = shards or (allowed if spec.training.shards == "auto" else spec.training.shards)
    cores = sum(max(1, int(node.usable_cpus)) for node in for_trainers if node.id in slots)
    most = min(allowed, shards, sum(slots.values()), allowed if on_gpus else max(least, cores))
    return TrainerLimits(on_gpus, least, most, shards, slots, {node.id for node in for_partitions})


def check_shards(spec: JobSpec, shards: int) -> None:
    """Refuse to resume with more trainers than the run has shards."""
    if spec.resources.trainers and spec.resources.trainers.min > shards:
        raise InputError(
            f"resources.trainers: {spec.resources.trainers.min} trainers cannot share the {counted(shards, 'shard')} "
            "that this run began with. Ask for fewer"
        )


def lacking_trainers(spec: JobSpec, nodes: Sequence[Node]) -> tuple[int, int]:
    """Return how many trainers of a waiting job have no free CPU or GPU, and how many GPUs each needs."""
    resources, placement = spec.resources, spec.resources.placement
    nodes = [node for node in nodes if node.matches(placement.samplers | placement.trainers)]
    on_gpus = resources.device == "cuda" or (resources.device == "auto" and any(node.gpus for node in nodes))
    free = sum(node.free_gpus if on_gpus else int(node.usable_cpus) for node in nodes)
    return max(0, (resources.trainers.max if resources.trainers else 1) - free), int(on_gpus)


def _eligible(nodes: Sequence[Node], role: str, selector: dict[str, str]) -> list[Node]:
    matching = [node for node in nodes if node.matches(selector)]
    if not matching:
        found = sorted({f"{label}={node.labels.get(label, '(none)')}" for node in nodes for label in selector})
        raise InputError(f"resources.placement.{role}: no node matches {selector}. The nodes have: {listing(found)}")
    with_cpus = [node for node in matching if node.cpus >= LEAST_FREE_CPUS]
    if not with_cpus:
        raise InputError(f"No node that could take the {role} has a CPU in Ray. Start one with --num-cpus 1 or more")
    return with_cpus
