"""Packs a job's trainers, with their samplers, and its partitions onto nodes of any sizes."""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TypeVar

from raygnn.planning.memory.estimates import Estimates
from raygnn.planning.nodes import LEAST_FREE_CPUS, Node
from raygnn.planning.placement.layout import Layout, NodePlan
from raygnn.planning.placement.node_load import NodeLoad
from raygnn.planning.placement.notes import notes_on_cores, notes_on_graph, notes_on_memory
from raygnn.planning.placement.trainer_limits import TrainerLimits
from raygnn.planning.placement.tuning import Tuner
from raygnn.spec.errors import counted
from raygnn.spec.job import JobSpec
from raygnn.spec.units import format_size, round_up

_Fit = TypeVar("_Fit")


def place(spec: JobSpec, nodes: Sequence[Node], limits: TrainerLimits, estimates: Estimates) -> Layout:
    """Return the layout with the most trainers that fits, or else one whose `problem` says why none does.

    `nodes[0]` is the driver's node.
    """
    attempt = cache(partial(pack, spec, nodes, limits, estimates))
    # Before trying other counts, see whether any can fit. Fewer trainers would each need more for a final pass.
    training = replace(estimates, final_pass=False)
    may_fit = attempt(limits.most) or (limits.most > limits.least and pack(spec, nodes, limits, training, limits.least))
    if may_fit and (layout := with_most_trainers(limits.least, limits.most, attempt)):
        return layout
    packing = Packing(spec, nodes, limits, estimates, limits.least, force=True)
    packing.pack(on_disk=True, partitions_first=False)
    return packing.layout()


def pack(
    spec: JobSpec, nodes: Sequence[Node], limits: TrainerLimits, estimates: Estimates, trainers: int
) -> Layout | None:
    """Return a layout with exactly this many trainers, or None if none is found."""
    for on_disk, partitions_first in itertools.product((False, True), repeat=2):
        packing = Packing(spec, nodes, limits, estimates, trainers)
        if packing.pack(on_disk, partitions_first) and (layout := packing.layout()).problem is None:
            return layout
    return None


class Packing:
    """One greedy attempt to pack a job.

    With `force`, an actor that fits nowhere goes on the node with most room, so that the layout shows the shortfall.
    """

    def __init__(
        self,
        spec: JobSpec,
        nodes: Sequence[Node],
        limits: TrainerLimits,
        estimates: Estimates,
        trainers: int,
        force: bool = False,
    ) -> None:
        self._resources, self._limits, self._estimates = spec.resources, limits, estimates
        self._trainers, self._force = trainers, force
        alone = len(limits.partition_nodes | limits.trainer_slots.keys()) == 1
        resources = spec.resources
        self._loads = [
            NodeLoad(node, node.budget(resources.memory_per_node), resources, estimates, trainers, index == 0, alone)
            for index, node in enumerate(nodes)
        ]
        for load in self._loads:
            load.most_cores = limits.cores.get(load.node.id, load.most_cores)
        self._by_rank: list[NodeLoad] = []

    def pack(self, on_disk: bool, partitions_first: bool) -> bool:
        if partitions_first:
            return self._add_partitions(on_disk) and self._add_trainers()
        return self._add_trainers() and self._add_partitions(on_disk)

    def layout(self) -> Layout:
        """Return the packing as a layout, whose `problem` says if a node is short of anything."""
        loads = [load for load in self._loads if load.is_used]
        sharing = Counter[str]()
        for load in loads:
            sharing[load.node.machine.key] += len(load.ranks)
        plans, problems, reductions = [], [], []
        for load in loads:
            plan, wanted = Tuner(load).best()
            plans.append(_with_cores(plan, load, sharing[load.node.machine.key]))
            if load.grows and (problem := load.problem(plan) or self._device_problem(load)):
                problems.append(_memory_problem(plan) if problem == "memory" else problem)
            reductions.append((plan, wanted))
        notes = notes_on_graph(plans, self._estimates, self._resources) + notes_on_memory(reductions)
        notes += notes_on_cores(plans, self._resources)
        if self._trainers < self._limits.most and not problems:
            notes.append(f"Memory is short: {counted(self._trainers, 'trainer')} instead of {self._limits.most}.")
        partitions = len(self._estimates.workload.partitions)
        problem = f"The job does not fit: {problems[0]}." if problems else None
        device, is_full_graph = self._estimates.device, self._estimates.full_graph is not None
        notes, final_pass = [] if problems else notes, self._estimates.final_pass
        return Layout(plans, self._limits.shards, partitions, device, problem, notes, is_full_graph, final_pass)

    def _add_trainers(self) -> bool:
        """GPU trainers fill a node before the next, for a faster all-reduce. CPU trainers spread over the cores."""
        slots = self._limits.trainer_slots
        candidates = [load for load in self._loads if load.node.id in slots]

        def preference(load: NodeLoad) -> tuple[float, ...]:
            if self._limits.on_gpus:
                return not load.ranks, not load.partitions, -slots[load.node.id], -load.budget
            cpus, lent = max(load.node.usable_cpus, LEAST_FREE_CPUS), load.node.lent_cpus > 0
            return bool(load.ranks), len(load.ranks) / cpus, not lent, not load.partitions, -cpus, not load.has_store

        def force(load: NodeLoad) -> bool:
            has_slot = len(load.ranks) < slots[load.node.id]
            load.ranks += [0] * has_slot
            return has_slot

        queue, roomiest = _Queue(candidates, preference), _by_room(candidates)
        for _ in range(self._trainers - sum(len(load.ranks) for load in self._loads)):
            if not queue.offer(self._try_trainer) and not (self._force and roomiest.offer(force)):
                return False
        for load in self._in_rank_order():
            first = len(self._by_rank)
            load.ranks = list(range(first, first + len(load.ranks)))
            self._by_rank += [load] * len(load.ranks)
        return True

    def _in_rank_order(self) -> list[NodeLoad]:
        """Order the nodes by their partitions, since consecutive ranks take consecutive shards of a step's seeds."""
        return sorted(self._loads, key=lambda load: load.partitions[:1])

    def _unplaced(self) -> list[int]:
        placed = {index for load in self._loads for index in load.partitions}
        return [index for index in range(len(self._estimates.workload.partitions)) if index not in placed]

    def _try_trainer(self, load: NodeLoad) -> bool:
        load.ranks.append(0)
        if (
            len(load.ranks) <= self._limits.trainer_slots[load.node.id]
            and load.fits()
            and not self._device_problem(load)
        ):
            return True
        load.ranks.pop()
        return False

    def _add_partitions(self, on_disk: bool) -> bool:
        """A partition goes to the trainer that takes most of its seeds, or else to the node with most room."""
        candidates = [load for load in self._loads if load.node.id in self._limits.partition_nodes]
        count = len(self._estimates.workload.partitions)
        in_memory, from_disk, roomiest = (_by_room(candidates) for _ in range(3))

        def force(index: int, load: NodeLoad) -> bool:
            load.partitions.append(index)
            load.features_on_disk = True
            return True

        for index in self._unplaced():

            def try_partition(load: NodeLoad, leave_on_disk: bool = False, index: int = index) -> bool:
                before = load.features_on_disk
                load.partitions.append(index)
                load.features_on_disk |= leave_on_disk
                if load.node.id in self._limits.partition_nodes and load.fits():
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
            if not (self._force and roomiest.offer(partial(force, index))):
                return False
        return True

    def _device_problem(self, load: NodeLoad) -> str | None:
        machine, needed, limit = load.node.machine, self._estimates.device, load.device_limit()
        is_full_graph = self._estimates.full_graph is not None
        if not load.ranks or limit is None:
            return None
        with_edges = load.needs_device_edges and not load.is_training
        needed = load.device_budget.least if with_edges else needed
        if is_full_graph or needed <= limit:
            is_known = self._estimates.model.built_in is not None or self._estimates.model.trial is not None
            return load.pass_budget().refusal() if is_known and (is_full_graph or self._estimates.final_pass) else None
        remedy = "Use larger GPUs"
        if not self._estimates.on_gpus or machine.device_free is None or needed <= machine.device_free:
            remedy = f"Raise resources.device_memory to {round_up(needed)}"
        elif needed <= (machine.device_memory or 0):
            remedy = "End the programs on that node's fullest GPU, or leave that GPU out of CUDA_VISIBLE_DEVICES"
        place = ("on its GPU" if self._estimates.on_gpus else "on its device") + " to hold the edges there" * with_edges
        return (
            f"a trainer on node {load.node.name} needs {format_size(needed)} {place}, and "
            f"{format_size(limit)} is available. {remedy}"
        )


class _Queue:
    """A priority queue of nodes, lowest `preference` first. A node that rejects an actor is not tried again."""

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


def _by_room(loads: list[NodeLoad]) -> _Queue:
    return _Queue(loads, lambda load: (-load.room(),))


def with_most_trainers(least: int, most: int, attempt: Callable[[int], _Fit | None]) -> _Fit | None:
    """Return `attempt(trainers)` for the largest number that fits, or None if none does.

    Too few may not fit either, so this goes down from `most` in steps of about a tenth, and bisects only the last step.
    """
    count, too_many = most, most + 1
    while (found := attempt(count)) is None:
        if count <= least:
            return None
        count, too_many = max(least, min(count - 1, int(0.9 * count))), count
    while (middle := (count + too_many) // 2) > count:
        if (larger := attempt(middle)) is None:
            too_many = middle
        else:
            count, found = middle, larger
    return found


def _with_cores(plan: NodePlan, load: NodeLoad, trainers_on_machine: int) -> NodePlan:
    """Set each trainer's threads, and the cores that it uses. A trainer on a GPU uses only those that feed it."""
    if not load.ranks:
        return plan
    node, tuning = plan.node, plan.tuning
    cores = max(1, min(load.cores, node.machine.cores // trainers_on_machine))
    threads = max(1, cores - tuning.samplers if cores > 3 else cores)
    if load.estimates.on_gpus and load.resources.cpus_per_trainer == "auto":
        feeding = tuning.gather_threads + (0 if tuning.device_edges else tuning.samplers)
        cores = max(1, min(cores, feeding, node.cores // max(1, node.gpus)))
    return replace(plan, threads=threads, cores=cores)


def _memory_problem(plan: NodePlan) -> str:
    sizes: dict[str, list[int]] = {}
    for actor in plan.actors:
        sizes.setdefault(actor.role, []).append(max(actor.footprint.steady, actor.footprint.peak))
    parts = [
        f"{counted(len(each), role)} of {'up to ' * (min(each) < max(each))}{format_size(max(each))}"
        for role, each in sizes.items()
        if role != "store"
    ]
    return (
        f"node {plan.node.name} needs {format_size(plan.least_budget)} and has {format_size(plan.budget)} available. "
        f"It would hold {', '.join(parts) or 'the store actor'}, and {format_size(plan.mapped)} of mapped files"
    )
