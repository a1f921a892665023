"""Plans a running job again: its actors stay where they are, and the missing ones are packed around them."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import Literal

from raygnn.planning.memory.estimates import Estimates
from raygnn.planning.nodes import Node, ResourcesUnavailable
from raygnn.planning.placement.cores import within_cores
from raygnn.planning.placement.layout import Layout
from raygnn.planning.placement.node_load import NodeLoad, RunningActors
from raygnn.planning.placement.packing import Packing, with_most_trainers
from raygnn.planning.placement.trainer_limits import TrainerLimits, trainer_limits
from raygnn.spec.errors import InputError, counted
from raygnn.spec.job import JobSpec


def revise(
    spec: JobSpec,
    nodes: Sequence[Node],
    running: Mapping[str, RunningActors],
    shards: int,
    estimates: Estimates,
    barred: Collection[str] = (),
    *,
    may_grow: bool = True,
    is_settled: bool = False,
) -> Layout | None:
    """Return a better layout, or None if there is nothing to gain.

    `running` is by node id, in rank order. The job's own reservations must count as free in `nodes`. Nothing new goes
    on a node that is `barred`. Unless it `may_grow`, the job takes only what its minimum lacks. Raise
    `ResourcesUnavailable` if that minimum does not fit.

    A lost node shifts the seeds of all later ranks, and its replacement shifts them back. So a job that lacks trainers
    makes only a few moves of partitions, in proportion to the change, until it `is_settled` at its size.
    """
    resources = spec.resources.model_copy(update={"device": "cuda" if estimates.on_gpus else "cpu"})
    on_device = spec.model_copy(update={"resources": resources})
    least = resources.trainers.min if resources.trainers else 1
    try:
        limits = trainer_limits(on_device, nodes, shards)
    except InputError as error:
        cause = str(error).partition(". ")[0]
        raise ResourcesUnavailable(f"nodes for {counted(least, 'trainer')} and all partitions ({cause})") from None
    for each in within_cores(on_device, nodes, limits, estimates, is_running=True):
        with suppress(ResourcesUnavailable):
            each = _around(each if may_grow else replace(each, most=least), nodes, running, barred)
            return _revise(spec, nodes, running, each, estimates, may_grow, is_settled and may_grow)
    raise ResourcesUnavailable(f"nodes with room for {counted(least, 'trainer')} and all partitions")


def _revise(
    spec: JobSpec,
    nodes: Sequence[Node],
    running: Mapping[str, RunningActors],
    limits: TrainerLimits,
    estimates: Estimates,
    may_spread: bool,
    is_settled: bool,
) -> Layout | None:
    trainers = sum(each.trainers for each in running.values())
    partitions = len(estimates.workload.partitions)
    unplaced = partitions - sum(len(each.partitions) for each in running.values())
    whole = not unplaced
    attempts = (
        [running]
        if limits.on_gpus or not may_spread or (uncrowded := _uncrowded(running, nodes, limits)) == running
        else [uncrowded, running]
    )
    if whole and trainers >= limits.most and len(attempts) == 1 and not is_settled:
        return None
    wanted = min(limits.shards, spec.resources.trainers.max) if spec.resources.trainers else limits.shards

    def most_moves(count: int) -> float:
        share_of_newcomers = math.ceil(partitions * (count - trainers) / count)
        return math.inf if is_settled or count >= wanted else 2 * (unplaced + share_of_newcomers)

    def attempt(count: int) -> Layout | Literal["unchanged"] | None:
        for kept, on_disk, partitions_first in itertools.product(attempts, (False, True), (False, True)):
            packing = _Repacking(spec, nodes, limits, estimates, count, running, kept)
            if packing.pack(on_disk, partitions_first):
                if packing.grows or is_settled:
                    packing.move_partitions(most_moves(count))
                if not packing.grows:
                    return "unchanged"
                if (layout := packing.layout()).problem is None:
                    return layout
        return None

    found = with_most_trainers(max(limits.least, trainers), max(limits.most, trainers), attempt)
    if isinstance(found, Layout):
        return found
    if found or (whole and trainers >= limits.least):
        return None
    raise ResourcesUnavailable


class _Repacking(Packing):
    """A packing that starts from the actors that are running."""

    def __init__(
        self,
        spec: JobSpec,
        nodes: Sequence[Node],
        limits: TrainerLimits,
        estimates: Estimates,
        trainers: int,
        running: Mapping[str, RunningActors],
        kept: Mapping[str, RunningActors],
    ) -> None:
        """`kept` has the actors to keep: all that are `running`, or those with fewer trainers."""
        super().__init__(spec, nodes, limits, estimates, trainers)
        self._previous_order = {node_id: place for place, node_id in enumerate(running)}
        for load in self._loads:
            load.running, each = running.get(load.node.id, RunningActors()), kept.get(load.node.id, RunningActors())
            load.ranks, load.partitions = [0] * each.trainers, list(each.partitions)
            load.features_on_disk = each.features_on_disk
            if not limits.on_gpus:
                load.most_cores = min(load.most_cores, each.cores)

    @property
    def grows(self) -> bool:
        return any(load.grows for load in self._loads)

    def move_partitions(self, most: float) -> None:
        """Move each partition to the node that trains on most of its seeds, if it fits in that node's spare memory.

        If that would be more than `most`, move only those that go to a node without any.
        """
        count, moved = len(self._estimates.workload.partitions), []
        for home, index in [(load, index) for load in self._loads for index in load.partitions]:
            near = self._by_rank[(2 * index + 1) * self._trainers // (2 * count)]
            allowed = near.node.id in self._limits.partition_nodes and not near.features_on_disk
            if allowed and self._share(near, index) > self._share(home, index):
                near.partitions.append(index)
                if near.fits():
                    moved.append((home, near, index))
                else:
                    near.partitions.pop()
        for home, near, index in moved:
            is_made = len(moved) <= most or not (near.running and near.running.partitions)
            (home if is_made else near).partitions.remove(index)

    def _share(self, load: NodeLoad, index: int) -> int:
        """How much of a partition's seeds a node's trainers take, in 1 / (partitions * trainers) of a step."""
        count, trainers = len(self._estimates.workload.partitions), self._trainers
        if not load.ranks:
            return 0
        start, stop = load.ranks[0] * count, (load.ranks[-1] + 1) * count
        return max(0, min(stop, (index + 1) * trainers) - max(start, index * trainers))

    def _in_rank_order(self) -> list[NodeLoad]:
        """Order the nodes. A new one takes a lost partition's place, or else follows the node with most partitions."""
        loads = sorted(
            (load for load in self._loads if load.ranks),
            key=lambda load: self._previous_order.get(load.node.id, len(self._previous_order)),
        )
        unplaced, place = self._unplaced(), {load.node.id: fmean(load.partitions) for load in loads if load.partitions}
        fullest = sorted((load for load in loads if load.partitions), key=lambda load: -len(load.partitions))
        beside, last = itertools.cycle([place[load.node.id] for load in fullest] or [0.0]), -1.0
        for load in loads:
            if not load.partitions and load.running and not load.running.trainers:
                place[load.node.id] = unplaced.pop(0) if unplaced else next(beside)
            last = place.setdefault(load.node.id, last)
        return sorted(loads, key=lambda load: place[load.node.id])


def _around(
    limits: TrainerLimits, nodes: Sequence[Node], running: Mapping[str, RunningActors], barred: Collection[str]
) -> TrainerLimits:
    """Return the limits with room for the trainers that are running, and with no more on the nodes that are barred."""
    slots = {node_id: 0 if node_id in barred else count for node_id, count in limits.trainer_slots.items()}
    for node_id, each in running.items():
        slots[node_id] = max(slots.get(node_id, 0), each.trainers)
    slots = {node_id: count for node_id, count in slots.items() if count}
    cores = sum(max(1, int(node.usable_cpus)) for node in nodes if node.id in slots)  # Barred ones do not count.
    most = min(limits.most, max(limits.least, sum(slots.values()) if limits.on_gpus else cores))
    return replace(limits, most=most, trainer_slots=slots, partition_nodes=limits.partition_nodes - set(barred))


def _uncrowded(
    running: Mapping[str, RunningActors], nodes: Sequence[Node], limits: TrainerLimits
) -> Mapping[str, RunningActors]:
    """Return `running` without the CPU trainers that share a core, as far as other nodes have spare cores for them."""
    cores = {node.id: max(1, int(node.usable_cpus)) for node in nodes if node.id in limits.trainer_slots}
    spare = sum(max(0, count - running.get(node_id, RunningActors()).trainers) for node_id, count in cores.items())
    kept = {}
    for node_id, each in running.items():
        surplus = min(spare, max(0, each.trainers - cores.get(node_id, each.trainers)))
        kept[node_id], spare = replace(each, trainers=each.trainers - surplus), spare - surplus
    return kept
