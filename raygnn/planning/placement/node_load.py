"""The memory that a node needs for the actors packed onto it, and the settings that make them fit."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from raygnn.embeddings.settings import PLANES
from raygnn.planning.memory import estimates
from raygnn.planning.memory.estimates import Estimates
from raygnn.planning.memory.whole_graph import Budget
from raygnn.planning.nodes import Node
from raygnn.planning.placement.layout import MemoryTuning, NodePlan, PlannedActor
from raygnn.spec.job import Resources
from raygnn.spec.units import MB, format_size, parse_size
from raygnn.storage.npy import WINDOW_BYTES

_SLACK = 0.05  # the share of the budget that caches leave free
_OBJECT_STORE_SLACK = 1.5  # its allocator touches more pages than its objects fill
_LEAST_USEFUL_CACHE = MB
_DEVICE_SLACK = 0.2  # The estimates for CUDA have not been measured.
_MOST_FOR_NEIGHBOURS = 0.25  # of the budget. A larger copy would also delay the start.
_WINDOW = 2  # further shards that are sampled ahead, so that a cache knows what to keep


@dataclass(frozen=True)
class RunningActors:
    """The actors that a running job has on one node, which a new plan must keep."""

    trainers: int = 0
    partitions: tuple[int, ...] = ()
    samplers: int = 0
    """The number of samplers for each trainer."""
    features_on_disk: bool = False


@dataclass
class NodeLoad:
    """The trainers and partitions that a packing has put on one node so far."""

    node: Node
    budget: int
    estimates: Estimates
    trainers_in_job: int
    has_store: bool
    alone: bool
    """Whether no other node can take part, so that every partition will be here."""
    ranks: list[int] = field(default_factory=list)
    partitions: list[int] = field(default_factory=list)
    features_on_disk: bool = False
    running: RunningActors | None = None
    device_memory: str | None = None

    @property
    def grows(self) -> bool:
        """Whether the node gets any actor that is not running there already."""
        running = self.running
        return (
            running is None or len(self.ranks) > running.trainers or not set(self.partitions) <= set(running.partitions)
        )

    @property
    def _fixed_samplers(self) -> int:
        return self.running.samplers if self.running else 0

    @property
    def is_used(self) -> bool:
        return bool(self.has_store or self.ranks or self.partitions)

    @property
    def leanest(self) -> MemoryTuning:
        """The settings that take least memory."""
        return MemoryTuning(
            cache=0, prefetch=1, samplers=self._fixed_samplers or 1, features_on_disk=self.features_on_disk
        )

    def room(self) -> int:
        """Return the bytes of the budget that are left with the leanest settings."""
        return self.budget - self.plan(self.leanest, packed=False).least_budget

    def problem(self, plan: NodePlan, *, packed: bool = True) -> str | None:
        """Say what the node is short of, if anything."""
        machine, name = self.node.machine, self.node.name
        if plan.least_budget > self.budget:
            return "memory"
        if plan.object_store > min(self.node.object_store, machine.shm_free):
            place, room, remedy = "its object store", self.node.object_store, "Raise Ray's --object-store-memory"
            if machine.shm_free < room:
                place, room, remedy = "/dev/shm", machine.shm_free, "Enlarge it (docker run --shm-size)"
            return (
                f"the samplers and trainers on node {name} need {format_size(plan.object_store)} in {place}, "
                f"which has {format_size(room)}. {remedy}, or lower training.batch_size"
            )
        if (spilled := self._spilled(plan.tuning) if packed else 0) and machine.disk_is_memory:
            return (
                f"{format_size(spilled)} of the trainers' activations on node {name} do not fit in memory, and its "
                "folder for local files is in memory too. Set resources.local_dir to a disk"
            )
        spilled += self._spilled_by_final_pass(plan.tuning)
        if (on_disk := self._copied(plan.tuning) + spilled) > machine.disk_free:
            files = "partitions and activations" if spilled else "partitions"
            return (
                f"the {files} on node {name} need {format_size(on_disk)} of disk, and "
                f"{format_size(machine.disk_free)} is free. Set resources.local_dir to a larger one"
            )
        return None

    def fits(self) -> bool:
        """Tell whether the actors so far fit with the leanest settings."""
        return self.problem(self.plan(self.leanest, packed=False), packed=False) is None

    def tuned(self, resources: Resources) -> tuple[NodePlan, MemoryTuning]:
        """Return the best plan that fits, or else the leanest, and the tuning that was wanted."""
        wanted = self._wanted(resources)
        for tuning in self._fallbacks(wanted):
            plan = self.plan(tuning)
            if self.problem(plan) is None:
                return self._with_final_pass(self._with_extras(plan, resources, has_all=tuning == wanted)), wanted
        return plan, wanted

    def device_limit(self) -> int | None:
        return self.node.device_limit(self.device_memory, self.estimates.on_gpus)

    def plan(self, tuning: MemoryTuning, *, packed: bool = True) -> NodePlan:
        """Return the node's plan with these settings.

        Until the job is `packed`, assume that the node will get a partition, and that other nodes will read from it.
        """
        sizes, workload = self.estimates, self.estimates.workload
        trainers, local = len(self.ranks), len(self.partitions)
        if not packed:
            local = len(workload.partitions) if self.alone else max(local, 1)
        clients = self.trainers_in_job - trainers if packed or not self.alone else 0

        trainer = sizes.trainer
        if caches := [size for size in (tuning.cache, tuning.device_cache) if size]:
            bookkeeping = len(caches) * estimates.CACHE_BYTES_PER_NODE * workload.graph.nodes
            bookkeeping += int(sizes.cache_overhead * sum(caches))
            trainer = replace(trainer, steady=trainer.steady + tuning.cache + bookkeeping)
        if sizes.full_graph is not None:
            trainer = replace(trainer, steady=trainer.steady + tuning.tables + self.pass_budget().on_host)
        else:
            more = self._for_final_pass(tuning) - sizes.freed_by_sampling - tuning.cache
            trainer = replace(trainer, steady=trainer.steady + more)
        actors = [PlannedActor("trainer", (rank,), trainer) for rank in self.ranks]
        actors += [
            PlannedActor("sampler", (rank, index), sizes.sampler)
            for rank in self.ranks
            for index in range(tuning.samplers)
        ]
        actors += [
            PlannedActor("partition", (index,), sizes.partition(index, serves=clients > 0)) for index in self.partitions
        ]
        actors += [PlannedActor("store", (), sizes.store)] if self.has_store else []

        incoming = trainers * ((tuning.prefetch + 1) * sizes.sample + sizes.rows * sizes.remote_share(local))
        outgoing = len(self.partitions) * clients * sizes.reply
        incoming += 2 * sizes.learned_rows * (trainers + clients * bool(self.partitions))
        copying = 0 if self.has_store and clients == 0 else estimates.COPY_BUFFERS
        object_store = int(_OBJECT_STORE_SLACK * (incoming + outgoing)) + copying

        stored = [workload.partitions[index] for index in self.partitions]
        features = sum(size.features for size in stored)
        if tuning.features_on_disk:
            features = min(features, WINDOW_BYTES * (trainers + (len(stored) if clients else 0)))
        data = features + sum(size.structure for size in stored) + (workload.targets if trainers else 0)
        data += self._other_edges() if tuning.neighbours else 0
        copies = self._copied(tuning) if self.node.machine.disk_is_memory else 0
        data = 0 if copies and (workload.at_uri or not self.has_store) else data
        data += sizes.scores_mapped() if self.has_store else 0
        code = estimates.CODE + (estimates.TORCH_CODE if trainers else 0)
        return NodePlan(self.node, self.budget, actors, object_store, copies, code, data, tuning)

    def _with_extras(self, plan: NodePlan, resources: Resources, has_all: bool) -> NodePlan:
        """Spend spare memory on a GPU cache and a copy of other partitions' edges, unless `feature_cache` is 0."""
        workload = self.estimates.workload
        if not self.ranks or (resources.feature_cache != "auto" and parse_size(resources.feature_cache) == 0):
            return plan
        extras = []
        if self.estimates.can_cache_on_device and (limit := self.device_limit()):
            spare = int(limit * (1 - _DEVICE_SLACK)) - self.estimates.device - self.estimates.device_gather
            extras.append({"device_cache": max(0, min(spare, workload.features))})
        if has_all and 0 < self._other_edges() <= _MOST_FOR_NEIGHBOURS * self.budget:
            extras.append({"neighbours": True})
        for extra in extras:
            larger = self.plan(replace(plan.tuning, **extra))  # type: ignore[arg-type]
            if self.problem(larger) is None and larger.least_budget <= self.budget * (1 - _SLACK):
                plan = larger
        return plan

    def _with_final_pass(self, plan: NodePlan) -> NodePlan:
        """Set the memory for the tables of a sampled job's final, layer-wise pass.

        The pass reuses the memory that batches and caches took during training, and spills the rest to disk. It draws
        on the node's spare budget only for what cannot be spilled: its chunks, or its tables if the disk is a tmpfs.
        """
        if self.estimates.full_graph is not None or not self.ranks:
            return plan
        left = max(0, int(self.budget * (1 - _SLACK)) - plan.least_budget) // len(self.ranks)
        tables = self._for_final_pass(plan.tuning) - self.pass_budget().on_host
        tables = tables + left if self.node.machine.disk_is_memory else max(tables, min(0, tables + left))
        return replace(plan, tuning=replace(plan.tuning, tables=tables))

    def _for_final_pass(self, tuning: MemoryTuning) -> int:
        """Return a trainer's bytes for the final pass: what sampling frees, or the pass's minimum if that is more."""
        freed = self.estimates.freed_by_sampling + tuning.cache
        if not self.estimates.final_pass:
            return freed
        budget = self.pass_budget()
        if self.node.machine.disk_is_memory:
            return max(freed, budget.on_host + self._final_tables())
        return max(freed, budget.least_on_host)

    def _final_tables(self) -> int:
        """Return a trainer's bytes of the final pass's tables that have no room on its GPU."""
        on_device = (self.pass_budget().tables or 0) * self.estimates.on_gpus
        return max(0, self.estimates.final_tables(self.trainers_in_job) - on_device)

    def _spilled_by_final_pass(self, tuning: MemoryTuning) -> int:
        if not (self.estimates.final_pass and self.ranks):
            return 0
        in_memory = max(0, self._for_final_pass(tuning) - self.pass_budget().on_host)
        return len(self.ranks) * max(0, self._final_tables() - in_memory)

    def pass_budget(self) -> Budget:
        cores = int(min(self.node.cpus, self.node.machine.cores))
        threads = max(1, cores // max(1, len(self.ranks)))
        return self.estimates.budget(self.device_limit(), threads, self.trainers_in_job)

    def _spilled(self, tuning: MemoryTuning) -> int:
        """Return a lower bound of the bytes that whole-graph training spills to disk on this node.

        The rows received from other trainers come on top, and are known only when the job starts. A job that only
        predicts counts as 0, since it may want only a few nodes.
        """
        if self.estimates.full_graph is None or not self.estimates.full_graph.learns or not self.ranks:
            return 0
        on_device = (self.pass_budget().tables or 0) * self.estimates.on_gpus
        return len(self.ranks) * max(0, self.estimates.tables(self.trainers_in_job)[0] - tuning.tables - on_device)

    def _other_edges(self) -> int:
        workload = self.estimates.workload
        return workload.structure - sum(workload.partitions[index].structure for index in self.partitions)

    def _copied(self, tuning: MemoryTuning) -> int:
        """Return the bytes of files written to this node. The driver's node maps a local store without copying it."""
        workload = self.estimates.workload
        sizes = [workload.partitions[index] for index in self.partitions]
        total = sum(size.structure + size.features for size in sizes) + (workload.targets if self.ranks else 0)
        total += self._other_edges() if tuning.neighbours else 0
        snapshots = (
            PLANES * sum(map(self.estimates.learned_table, self.partitions)) * (self.estimates.model.learned_planes > 1)
        )
        return snapshots + (0 if self.has_store and not workload.at_uri else total)

    def _wanted(self, resources: Resources) -> MemoryTuning:
        """Return the settings that the node would have with unlimited memory."""
        if not self.ranks:
            return self.leanest
        if self.estimates.full_graph is not None:
            most, limit = self.estimates.tables(self.trainers_in_job)[1], self.pass_budget().tables
            return replace(
                self.leanest, tables=most if limit is None or self.estimates.on_gpus else max(0, min(most, limit))
            )
        cores = int(min(self.node.cpus, self.node.machine.cores)) // len(self.ranks)
        # A sampler is some ten times faster than a CPU core's training, and slower than a GPU's.
        enough = min(4, cores - 1) if self.estimates.on_gpus else cores // 8
        samplers = self._fixed_samplers or (max(1, enough) if resources.samplers == "auto" else resources.samplers)
        workload, here = self.estimates.workload, set(self.partitions)
        remote = workload.features - sum(workload.partitions[index].features for index in here)
        cache = 0 if workload.graph.sparse else remote
        if resources.feature_cache != "auto":
            cache = min(cache, parse_size(resources.feature_cache) // len(self.ranks))
        prefetch = 2 * samplers + 1 + _WINDOW * (cache > 0) if resources.prefetch == "auto" else resources.prefetch
        return MemoryTuning(cache, prefetch, samplers)

    def _fallbacks(self, wanted: MemoryTuning) -> Iterator[MemoryTuning]:
        """Yield settings to try, from the closest to `wanted` down to the leanest."""
        if self.estimates.full_graph is not None:
            # A pass reads the partitions' features once, so they go to disk before its tables do.
            for on_disk in (self.features_on_disk, bool(self.partitions)):
                tuning = replace(wanted, tables=0, features_on_disk=on_disk)
                left = int(self.budget * (1 - _SLACK) - self.plan(tuning).least_budget) // max(1, len(self.ranks))
                if left >= wanted.tables or on_disk == bool(self.partitions):
                    yield replace(tuning, tables=max(0, min(wanted.tables, left)))
            return
        if not self.features_on_disk:
            spare = self.budget * (1 - _SLACK) - self.plan(replace(wanted, cache=1)).least_budget
            cache = min(wanted.cache, int(spare / (1 + self.estimates.cache_overhead)) // max(1, len(self.ranks)))
            if cache > 0 and cache >= min(wanted.cache, _LEAST_USEFUL_CACHE):
                yield replace(wanted, cache=cache)
            for prefetch in _halvings(wanted.prefetch):
                yield MemoryTuning(0, prefetch, wanted.samplers)
            for samplers in range(wanted.samplers - 1, self._fixed_samplers, -1):
                yield MemoryTuning(0, 1, samplers)
        yield replace(self.leanest, features_on_disk=bool(self.partitions))


def _halvings(number: int) -> Iterator[int]:
    while number:
        yield number
        number //= 2
