"""How much a trial reserves, and how many run at once. The graph is counted once on each node."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from raygnn.control.executor import NODE_ID
from raygnn.graph.format.store_files import OpenStore
from raygnn.jobs.checks.inference import ends_layerwise
from raygnn.jobs.job import Job
from raygnn.jobs.model_memory import request_for_store
from raygnn.jobs.planning import JobPlanning, workload_from_store
from raygnn.jobs.tuning.candidates import size_key
from raygnn.jobs.tuning.trial import with_resources
from raygnn.planning.memory.device_graph import obstacle_to_device
from raygnn.planning.nodes import Node
from raygnn.planning.placement.layout import Layout
from raygnn.planning.placement.planner import Planner, WorkloadOf
from raygnn.planning.placement.trainer_limits import trainer_limits
from raygnn.planning.trials import TrialSize, processors, share_out
from raygnn.runtime.ray.tuning.messages import Request
from raygnn.spec.errors import InputError
from raygnn.spec.job import Placement
from raygnn.spec.units import MB

_IN_ONE_PROCESS = {"executor": "local", "placement": Placement(), "samplers": 1, "cpus_per_trainer": "auto"}
_MARGIN = 1.05  # The trial plans again, on its own node.
_DRIVER = 300 * MB  # a trial's actor that only drives workers


@dataclass(frozen=True)
class Allowance:
    """What Ray reserves for a trial's actor, and the keys of `resources` that keep its own plan within its share."""

    request: Request
    resources: dict[str, Any]


class Plans:
    """Plans the jobs of a search on its store. Jobs of one size share the measurements that this takes."""

    def __init__(self, store: OpenStore) -> None:
        self._store, self._known = store, dict[tuple[str, str], tuple[Planner, WorkloadOf]]()

    def layout(self, job: Job, nodes: Sequence[Node]) -> Layout:
        if (key := (size_key(job.spec), job.spec.resources.executor)) not in self._known:
            self._known[key] = self._planner(job)
        planner, workload_of = self._known[key]
        layout = planner.layout([node.idle() for node in nodes], workload_of)
        if layout.problem is not None:
            raise InputError(layout.problem)
        return layout

    def _planner(self, job: Job) -> tuple[Planner, WorkloadOf]:
        manifest = self._store.manifest
        layerwise, schedule = ends_layerwise(job, manifest, lambda _: None), job.setup(manifest, 1).schedule
        planning = JobPlanning(job, job.fitted(manifest).spec)
        planner = planning.with_trial(partial(request_for_store, partial(job.setup, manifest)), lambda _: None)
        return (
            replace(planner, layerwise=layerwise, obstacle_to_device=obstacle_to_device(manifest, schedule)),
            workload_from_store(
                self._store.location, manifest, layerwise=layerwise, has_sums=bool(schedule.stored_sum)
            ),
        )


class InActors:
    """Sizes trials that have one trainer, which runs in the trial's own actor."""

    def __init__(self, plans: Plans, store: OpenStore, job: Job, nodes: Sequence[Node], most: int) -> None:
        """`most` bounds the trials at once. `nodes` has the driver's first."""
        resources, idle = job.spec.resources, [node.idle() for node in nodes]
        limits, self._store_bytes = trainer_limits(job.spec, idle), sum(store.manifest.files.values())
        self._plans, self._cap, self._most, self._on_gpus = plans, resources.memory_per_node, most, limits.on_gpus
        placement = resources.placement
        self._selector = placement.partitions | placement.samplers | placement.trainers
        maps_it = nodes[0] if isinstance(store.location, Path) else None
        self._unfit = [node.id for node in nodes if node is not maps_it and node.machine.disk_free < self._store_bytes]
        if not isinstance(job.spec.training.init_from, Path):
            usable = [node for node in nodes if node.id not in self._unfit]
        else:  # Only the driver's node can read that run.
            usable, self._selector = [nodes[0]], self._selector | {NODE_ID: nodes[0].id}
        self.nodes = [node for node in usable if node.id in limits.trainer_slots and node.matches(self._selector)]
        """The nodes that may take trials."""
        self._cores = None if resources.cpus_per_trainer == "auto" else resources.cpus_per_trainer
        self.largest = TrialSize(0, 0, self._on_gpus, self._cores or 1)
        """The most that any trial so far needs for itself, and what all of them share."""
        self.needs_samplers = resources.samplers not in ("auto", 1)
        """Whether the job asks for sampler processes, or one thread could not feed its GPU."""

    def size(self, job: Job, cores: int = 1) -> TrialSize:
        """Plan a trial alone on the largest node. Raise `InputError` if it does not fit there."""
        if not self.nodes:
            raise InputError("No node has both the labels that the job asks for and the disk space for its store")
        node = max(self.nodes, key=lambda node: node.idle().budget(self._cap)).idle()
        node = replace(node, cpus=cores, free_cpus=cores, gpus=int(self._on_gpus), free_gpus=int(self._on_gpus))
        plan = self._plans.layout(with_resources(job, _IN_ONE_PROCESS), [node]).nodes[0]
        shared = plan.code + min(plan.data, self._store_bytes)
        own = min(math.ceil(_MARGIN * (plan.least_budget - shared)), plan.budget - shared)
        self.largest = replace(
            self.largest, own=max(own, self.largest.own), shared=min(shared, self.largest.shared or shared)
        )
        self.needs_samplers |= self._on_gpus and not (plan.tuning.device_edges or job.spec.training.is_full_graph)
        return replace(self.largest, own=own, shared=shared)

    def allowance(self, job: Job) -> Allowance:
        idle = [node.idle() for node in self.nodes]
        counts = share_out(self.size(job), idle, self._cap, self._most)
        cpus = processors(counts, self.nodes)
        cpus = cpus if self._cores is None else min(self._cores, max(node.cpus for node in idle))
        size = self.size(job, max(1, int(cpus)))  # Each thread takes some memory.
        counts = share_out(size, idle, self._cap, self._most)
        # Trials reserve alike as far as that leaves as many running, since only then does Tune reuse an actor.
        room = min(size.room(node, self._cap, counts[node.id]) for node in idle if counts[node.id])
        memory = max(size.own, min(self.largest.own, room))
        unfit = sorted([*self._unfit, *(node.id for node in idle if not size.fits(node, self._cap))])
        selector = ({NODE_ID: f"!in({','.join(unfit)})"} if unfit else {}) | self._selector
        resources = {"CPU": cpus, "GPU": int(self._on_gpus), "memory": memory}
        own_plan = _IN_ONE_PROCESS | {"memory_per_node": str(memory + size.shared)}
        return Allowance(Request(resources, selector, sum(counts.values())), own_plan)


class WithWorkers:
    """Sizes trials that start workers as any job does. Their actors only drive those, from the driver's node."""

    def __init__(self, plans: Plans, nodes: Sequence[Node], most: int) -> None:
        self._plans, self.nodes, self._most = plans, list(nodes), most

    def size(self, job: Job) -> Layout:
        return self._plans.layout(job, self.nodes)

    def allowance(self, job: Job) -> Allowance:
        layout, resources, changes = self.size(job), job.spec.resources, dict[str, Any]()
        budget = sum(node.idle().budget(resources.memory_per_node) for node in self.nodes)
        shared = layout.nodes[0].mapped  # Trials map the same files on the driver's node.
        at_once = min(self._most, (budget - shared) // (_DRIVER + sum(n.least_budget for n in layout.nodes) - shared))
        cores = sum(node.cores for node in self.nodes if node.cpus) // layout.trainers
        if layout.device:
            at_once = min(at_once, sum(node.gpus for node in self.nodes) // layout.trainers)
        elif resources.cpus_per_trainer != "auto":
            at_once = min(at_once, cores // resources.cpus_per_trainer)
        elif len(self.nodes) == 1:
            at_once = max(1, min(at_once, cores))
            changes = {"cpus_per_trainer": max(1, cores // at_once)}
        else:  # Each trial takes whole nodes, since two on one node would each copy their partitions there.
            used = sum(bool(plan.numbers("trainer")) for plan in layout.nodes)
            at_once = min(at_once, sum(node.cpus >= 1 for node in self.nodes) // used)
        return Allowance(Request({"memory": _DRIVER}, {NODE_ID: self.nodes[0].id}, max(1, at_once)), changes)
