"""How many cores each trainer gets, and so how many trainers a node has room for beside other jobs.

A trainer's threads decide the order of its sums. So its cores follow from the job and the idle cluster, and a job on a
busy cluster takes fewer trainers or waits, instead of taking smaller ones.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from raygnn.planning.memory.estimates import Estimates
from raygnn.planning.nodes import Node
from raygnn.planning.placement.packing import place
from raygnn.planning.placement.trainer_limits import TrainerLimits, trainer_limits
from raygnn.spec.job import JobSpec


def within_cores(
    spec: JobSpec, nodes: Sequence[Node], limits: TrainerLimits, estimates: Estimates, *, is_running: bool = False
) -> Iterator[TrainerLimits]:
    """Yield the limits to try: first those under which every trainer has its cores, then those that share cores.

    A job's trainers share cores only if waiting for other jobs would not give them more, or if it `is_running`. Even
    then, it takes only the cores that other raygnn jobs have left.
    """
    cores = _cores_per_trainer(spec, nodes, limits, estimates)
    if not cores:
        yield limits
        return
    limits, by_id = replace(limits, cores=cores), {node.id: node for node in nodes}
    slots = {each: min(count, _room(by_id[each], cores[each])) for each, count in limits.trainer_slots.items()}
    slots = {node_id: count for node_id, count in slots.items() if count}
    if has_cores := sum(slots.values()) >= limits.least:
        yield replace(limits, trainer_slots=slots, most=min(limits.most, sum(slots.values())))
    others = [by_id[node_id].other_jobs for node_id in cores]
    waiting_helps = any(held.cpus or (has_cores and held.memory) for held in others)
    if slots != limits.trainer_slots and (is_running or not waiting_helps):
        left = {node.id: max(1, int(node.usable_cpus)) for node in nodes if node.other_jobs.cpus}
        cores = {node_id: min(count, left.get(node_id, count)) for node_id, count in cores.items()}
        yield replace(limits, most=limits.least, cores=cores)


def _cores_per_trainer(
    spec: JobSpec, nodes: Sequence[Node], limits: TrainerLimits, estimates: Estimates
) -> dict[str, int]:
    """Return a trainer's cores on each node that could take one, or nothing if the trainers divide the nodes' cores."""
    idle, asked = [node.idle() for node in nodes], spec.resources.cpus_per_trainer
    if asked == "auto" and (limits.on_gpus or idle == list(nodes)):
        return {}
    alone, cores = trainer_limits(spec, idle, limits.shards), dict[str, int]()
    if asked == "auto":
        plans = place(spec, idle, alone, estimates).nodes
        cores = {plan.node.id: plan.cores for plan in plans if plan.numbers("trainer")}
    most = max(cores.values()) if asked == "auto" else asked
    return {node.id: cores.get(node.id, min(most, node.cores)) for node in nodes if node.id in alone.trainer_slots}


def _room(node: Node, cores: int) -> int:
    """Return how many trainers with this many cores the node can take now.

    What programs other than raygnn hold is not waited for, since they may never end.
    """
    room = int(node.usable_cpus + 1e-6) // cores
    return room if node.other_jobs.cpus else max(1, room, min(int(node.cpus) // cores, int(node.usable_cpus)))
