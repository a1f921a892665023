"""Packs a job's trainers, with their samplers, and its partitions onto nodes of any sizes."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from raygnn.planning.estimates import Estimates
from raygnn.planning.node_load import NodeLoad
from raygnn.planning.nodes import LEAST_FREE_CPUS, Node, NotYet
from raygnn.planning.plan import Layout, NodePlan, Tuning
from raygnn.spec.errors import InputError, counted, listing
from raygnn.spec.job import JobSpec
from raygnn.spec.units import format_size, parse_budget, round_up


@dataclass(frozen=True)
class Team:
    """What a cluster's CPUs, GPUs and labels allow, before memory is looked at."""

    on_gpus: bool
    least: int
    most: int
    shards: int
    trainer_slots: dict[str, int]
    """By node id."""
    partition_nodes: set[str]

    @property
    def spread(self) -> int:
        """Over how many nodes the trainers are likely to go."""
        if not self.on_gpus:
            return min(self.most, len(self.trainer_slots))
        return min(len(self.trainer_slots), -(-self.most // max(self.trainer_slots.values())))


def choose_team(spec: JobSpec, nodes: Sequence[Node], shards: int | None = None) -> Team:
    resources, placement = spec.resources, spec.resources.placement
    for_trainers = _eligible(_eligible(nodes, "trainers", placement.trainers), "samplers", placement.samplers)
    for_partitions = _eligible(nodes, "partitions", placement.partitions)
    gpus = sum(node.gpus for node in for_trainers)
    on_gpus = resources.device == "cuda" or (resources.device == "auto" and gpus > 0)
    least = resources.trainers.min if resources.trainers else 1
    if on_gpus and gpus == 0:
        raise InputError("resources.device is cuda, but there is no GPU for the trainers. Set it to auto or cpu")
    if on_gpus and gpus < least:
        raise InputError(
            f"resources.trainers: {least} trainers need a GPU each, and the cluster has {gpus}. Ask for fewer, "
            "or set resources.device to cpu"
        )

    per_node = resources.trainers.max if resources.trainers else 1
    slots = {n.id: n.free_gpus if on_gpus else per_node for n in for_trainers if n.free_cpus >= LEAST_FREE_CPUS}
    slots = {node: count for node, count in slots.items() if count}
    homes = {node.id for node in for_partitions if node.free_cpus >= LEAST_FREE_CPUS}
    if on_gpus and sum(slots.values()) < least:
        raise NotYet(f"{counted(least, 'GPU')} with a free CPU beside it ({sum(slots.values())} of {gpus} are free)")
    if not slots or not homes:
        raise NotYet(f"a free CPU for the {'partitions' if slots else 'trainers'}")

    allowed = resources.trainers.max if resources.trainers else sum(slots.values())
    shards = shards or (allowed if spec.training.shards == "auto" else spec.training.shards)
    cores = sum(max(1, int(node.free_cpus)) for node in for_trainers if node.id in slots)
    most = min(allowed, shards, sum(slots.values()), allowed if on_gpus else max(least, cores))
    return Team(on_gpus, least, most, shards, slots, homes)


def place(spec: JobSpec, nodes: Sequence[Node], team: Team, estimates: Estimates) -> Layout:
    """`nodes[0]` is the driver's. Where the job does not fit, the layout's `problem` says why."""
    for trainers in _counts(team.least, team.most):
        for on_disk in (False, True):
            for partitions_first in (False, True):
                packing = _Packing(spec, nodes, team, estimates, trainers)
                if packing.pack(on_disk, partitions_first) and (layout := packing.layout()).problem is None:
                    return layout
    packing = _Packing(spec, nodes, team, estimates, team.least, force=True)
    packing.pack(on_disk=True, partitions_first=False)
    return packing.layout()


class _Packing:
    """A greedy attempt. With `force`, what fits nowhere goes where there is most room, to show the shortfall."""

    def __init__(
        self,
        spec: JobSpec,
        nodes: Sequence[Node],
        team: Team,
        estimates: Estimates,
        trainers: int,
        force: bool = False,
    ) -> None:
        self._resources, self._team, self._estimates = spec.resources, team, estimates
        self._trainers, self._force = trainers, force
        alone = len(team.partition_nodes | team.trainer_slots.keys()) == 1
        self._loads = [
            NodeLoad(node, node.budget(spec.resources.memory_per_node), estimates, trainers, index == 0, alone)
            for index, node in enumerate(nodes)
        ]
        self._by_rank: list[NodeLoad] = []

    def pack(self, on_disk: bool, partitions_first: bool) -> bool:
        if partitions_first:
            return self._add_partitions(on_disk) and self._add_trainers()
        return self._add_trainers() and self._add_partitions(on_disk)

    def layout(self) -> Layout:
        loads = [load for load in self._loads if load.is_used]
        sharing = Counter[str]()
        for load in loads:
            sharing[load.node.machine.key] += len(load.ranks)
        plans, problems, concessions = [], [], dict[str, list[str]]()
        for load in loads:
            plan, wanted = load.tuned(self._resources)
            plans.append(replace(plan, threads=_threads(plan, sharing[load.node.machine.key])))
            if problem := load.problem(plan) or self._device_problem(load):
                problems.append(_memory_problem(plan) if problem == "memory" else problem)
            for text in _given_up(wanted, plan.tuning):
                concessions.setdefault(text, []).append(load.node.name)
        notes = [f"Memory is short on {listing(names, 4)}: {text}." for text, names in concessions.items()]
        if self._trainers < self._team.most and not problems:
            notes.append(f"Memory is short: {counted(self._trainers, 'trainer')} instead of {self._team.most}.")
        partitions = len(self._estimates.workload.partitions)
        problem = f"The job does not fit: {problems[0]}." if problems else None
        return Layout(plans, self._team.shards, partitions, self._estimates.device, problem, [] if problems else notes)

    def _add_trainers(self) -> bool:
        """GPU trainers fill a node before the next, for a faster all-reduce. CPU trainers spread over the cores."""
        slots = self._team.trainer_slots
        candidates = [load for load in self._loads if load.node.id in slots]

        def preference(load: NodeLoad) -> tuple[float, ...]:
            if self._team.on_gpus:
                return not load.ranks, not load.partitions, -slots[load.node.id], -load.budget
            cpus = max(load.node.free_cpus, LEAST_FREE_CPUS)
            return bool(load.ranks), len(load.ranks) / cpus, not load.partitions, -cpus, not load.has_store

        queue = _Queue(candidates, preference)
        for _ in range(self._trainers):
            if not queue.offer(self._try_trainer):
                if not self._force:
                    return False
                open_loads = [load for load in candidates if len(load.ranks) < slots[load.node.id]]
                max(open_loads, key=NodeLoad.room).ranks.append(0)
        # Neighbouring ranks take neighbouring shards, so rank order should follow partition order.
        for load in sorted(self._loads, key=lambda load: load.partitions[:1]):
            first = len(self._by_rank)
            load.ranks = list(range(first, first + len(load.ranks)))
            self._by_rank += [load] * len(load.ranks)
        return True

    def _try_trainer(self, load: NodeLoad) -> bool:
        load.ranks.append(0)
        if len(load.ranks) <= self._team.trainer_slots[load.node.id] and load.fits() and not self._device_problem(load):
            return True
        load.ranks.pop()
        return False

    def _add_partitions(self, on_disk: bool) -> bool:
        """A partition goes to the trainer that takes most of its seeds, or else to the node with most room."""
        candidates = [load for load in self._loads if load.node.id in self._team.partition_nodes]
        count = len(self._estimates.workload.partitions)
        in_memory, from_disk = (_Queue(candidates, lambda load: (-load.room(),)) for _ in range(2))
        for index in range(count):

            def try_partition(load: NodeLoad, leave_on_disk: bool = False, index: int = index) -> bool:
                before = load.features_on_disk
                load.partitions.append(index)
                load.features_on_disk |= leave_on_disk
                if load.node.id in self._team.partition_nodes and load.fits():
                    return True
                load.partitions.pop()
                load.features_on_disk = before
                return False

            near = self._by_rank[(2 * index + 1) * self._trainers // (2 * count)] if self._by_rank else None
            if (near and not near.features_on_disk and try_partition(near)) or in_memory.offer(try_partition):
                continue
            if on_disk and (
                (near and try_partition(near, True)) or from_disk.offer(lambda load: try_partition(load, True))
            ):
                continue
            if not self._force:
                return False
            roomiest = max(candidates, key=NodeLoad.room)
            roomiest.partitions.append(index)
            roomiest.features_on_disk = True
        return True

    def _device_problem(self, load: NodeLoad) -> str | None:
        machine, setting, needed = load.node.machine, self._resources.device_memory, self._estimates.device
        limits = [] if machine.device_free is None else [machine.device_free]
        if setting is not None and (machine.device_memory or not setting.endswith("%")):
            limits.append(parse_budget(setting, machine.device_memory or 0))
        if not load.ranks or needed <= min(limits, default=needed):
            return None
        remedy = (
            f". Raise resources.device_memory to {round_up(needed)}"
            if needed <= (machine.device_free or needed)
            else ""
        )
        return (
            f"a trainer on node {load.node.name} needs {format_size(needed)} on its GPU, and "
            f"{format_size(min(limits))} is available{remedy}"
        )


class _Queue:
    """Nodes by preference, lowest first. One that turns an offer down is not asked again."""

    def __init__(self, loads: list[NodeLoad], preference: Callable[[NodeLoad], tuple[float, ...]]) -> None:
        self._loads, self._preference = loads, preference
        self._heap: list[tuple[tuple[float, ...], int]] | None = None

    def offer(self, take: Callable[[NodeLoad], bool]) -> bool:
        if self._heap is None:
            self._heap = sorted((self._preference(load), index) for index, load in enumerate(self._loads))
        while self._heap:
            index = heapq.heappop(self._heap)[1]
            if take(self._loads[index]):
                heapq.heappush(self._heap, (self._preference(self._loads[index]), index))
                return True
        return False


def _eligible(nodes: Sequence[Node], role: str, selector: dict[str, str]) -> list[Node]:
    matching = [node for node in nodes if node.matches(selector)]
    if not matching:
        found = sorted({f"{label}={node.labels.get(label, '(none)')}" for node in nodes for label in selector})
        raise InputError(f"resources.placement.{role}: no node matches {selector}. The nodes have: {listing(found)}")
    if not any(node.cpus for node in matching):
        raise InputError(f"No node that could take the {role} has a CPU in Ray. Start one with --num-cpus 1 or more")
    return matching


def _counts(least: int, most: int) -> Iterator[int]:
    """From `most` down to `least`, in steps of at most a tenth."""
    while most >= least:
        yield most
        most = max(least, min(most - 1, int(0.9 * most))) if most > least else 0


def _threads(plan: NodePlan, trainers_on_machine: int) -> int:
    trainers = len(plan.numbers("trainer"))
    if trainers == 0:
        return 1
    cores = min(int(plan.node.cpus) // trainers, plan.node.machine.cores // trainers_on_machine)
    return max(1, cores - plan.tuning.samplers if cores > 3 else cores)


def _memory_problem(plan: NodePlan) -> str:
    roles = Counter(actor.role for actor in plan.actors)
    largest = {actor.role: max(actor.footprint.steady, actor.footprint.peak) for actor in plan.actors}
    parts = [
        f"{counted(count, role)} of {format_size(largest[role])}" for role, count in roles.items() if role != "store"
    ]
    return (
        f"node {plan.node.name} needs {format_size(plan.least_budget)} and has {format_size(plan.budget)} available. "
        f"It would hold {', '.join(parts) or 'the store actor'}, and {format_size(plan.mapped)} of mapped files"
    )


def _given_up(wanted: Tuning, got: Tuning) -> Iterator[str]:
    if got.cache < wanted.cache:
        yield f"the cache is {format_size(got.cache)} a trainer instead of {format_size(wanted.cache)}"
    if got.prefetch < wanted.prefetch:
        yield f"prefetch is {got.prefetch} instead of {wanted.prefetch}"
    if got.samplers < wanted.samplers:
        yield f"a trainer has {counted(got.samplers, 'sampler')} instead of {wanted.samplers}"
    if got.features_on_disk:
        yield "features stay on disk"
