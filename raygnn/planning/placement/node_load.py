"""The memory that a node needs for the actors packed onto it."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from raygnn.embeddings.settings import PLANES
from raygnn.planning.memory import estimates
from raygnn.planning.memory.device_graph import DeviceBudget
from raygnn.planning.memory.estimates import Estimates
from raygnn.planning.memory.whole_graph import Budget
from raygnn.planning.nodes import UNLIMITED, Node
from raygnn.planning.placement.layout import MemoryTuning, NodePlan, PlannedActor
from raygnn.spec.job import Resources
from raygnn.spec.units import format_size
from raygnn.storage.npy import WINDOW_BYTES

_OBJECT_STORE_SLACK = 1.5  # its allocator touches more pages than its objects fill
_COPIED_WHILE_FILLING = 0.25  # Only the first batches copy rows into a cache that holds all, while it is nearly empty.


@dataclass(frozen=True)
class RunningActors:
    """The actors that a running job has on one node, which a new plan must keep."""

    trainers: int = 0
    partitions: tuple[int, ...] = ()
    features_on_disk: bool = False
    samplers: int = 0
    """The number of samplers for each trainer."""
    device_edges: bool = False
    device_cache: int = 0
    """These two say what each trainer holds on its device, as in `MemoryTuning`."""
    cores: int = UNLIMITED
    """What each trainer was planned to use, and has reserved."""


@dataclass
class NodeLoad:
    """The trainers and partitions that a packing has put on one node so far."""

    node: Node
    budget: int
    resources: Resources
    estimates: Estimates
    trainers_in_job: int
    has_store: bool
    alone: bool
    """Whether no other node can take part, so that every partition will be here."""
    ranks: list[int] = field(default_factory=list)
    partitions: list[int] = field(default_factory=list)
    features_on_disk: bool = False
    running: RunningActors | None = None
    most_cores: int = UNLIMITED
    """The most cores that a trainer may use."""

    @property
    def grows(self) -> bool:
        """Whether the node gets any actor that is not running there already."""
        running = self.running
        return (
            running is None or len(self.ranks) > running.trainers or not set(self.partitions) <= set(running.partitions)
        )

    @property
    def fixed_samplers(self) -> int:
        """The number of samplers that each running trainer has, or 0."""
        return self.running.samplers if self.running else 0

    @property
    def cores(self) -> int:
        """Each trainer's share of the node's cores."""
        return min(self.most_cores, self.node.cores // max(1, len(self.ranks)))

    @property
    def is_training(self) -> bool:
        """Whether trainers of the job are running here, whose samplers and graph a new plan must keep."""
        return self.running is not None and self.running.trainers > 0

    @property
    def is_used(self) -> bool:
        return bool(self.has_store or self.ranks or self.partitions)

    @property
    def leanest(self) -> MemoryTuning:
        """The settings that take least memory."""
        tuning = MemoryTuning(0, 1, self.fixed_samplers or 1, self.features_on_disk)
        if not self.needs_device_edges:
            return tuning
        return replace(tuning, device_edges=True, device_cache=self.running.device_cache if self.running else 0)

    @property
    def needs_device_edges(self) -> bool:
        """Whether the trainers must hold the edges on their devices: they do so already, or the job demands it."""
        if not self.ranks:
            return False
        if self.running and self.is_training:
            return self.running.device_edges
        return self.resources.graph_on == "device" and self.estimates.obstacle_to_device is None

    @cached_property
    def device_budget(self) -> DeviceBudget:
        return DeviceBudget(self.estimates, self.device_limit())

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

    def device_limit(self) -> int | None:
        return self.node.device_limit(self.resources.device_memory, self.estimates.on_gpus)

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
        if not sizes.on_gpus:
            scratch = estimates.THREAD_SCRATCH * max(0, self.cores - 1) * (sizes.full_graph is None)
            more = sizes.gradient_sums(self.trainers_in_job) + sizes.copied_rows(self._share_copied(tuning, local))
            trainer = replace(trainer, steady=trainer.steady + more + scratch)
        if workload.sum_bytes:  # while the stored sum is made
            making = min(estimates.MAKING_SUMS, workload.features) + 4 * workload.graph.nodes
            trainer = replace(trainer, steady=trainer.steady + making)
        if tuning.device_edges:
            trainer = replace(trainer, steady=trainer.steady + self.device_budget.on_host(tuning.device_cache))
        if caches := [size for size in (tuning.cache, 0 if tuning.device_edges else tuning.device_cache) if size]:
            bookkeeping = len(caches) * estimates.CACHE_BYTES_PER_NODE * workload.graph.nodes
            bookkeeping += int(sizes.cache_overhead * sum(caches))
            trainer = replace(trainer, steady=trainer.steady + tuning.cache + bookkeeping)
        if sizes.full_graph is not None:
            trainer = replace(trainer, steady=trainer.steady + tuning.tables + self.pass_budget().on_host)
        else:
            more = self.for_final_pass(tuning) - sizes.freed_by_sampling - tuning.cache
            trainer = replace(trainer, steady=trainer.steady + more)
        actors = [PlannedActor("trainer", (rank,), trainer) for rank in self.ranks]
        has_files = self.has_store and not workload.at_uri  # As in `Factories.has_work`.
        actors += [
            PlannedActor("sampler", (rank, index), sizes.sampler, has_files and sizes.full_graph is not None)
            for rank in self.ranks
            for index in range(tuning.samplers)
        ]
        is_idle = has_files and not (clients or any(sizes.model.learned) or workload.sum_bytes)
        actors += [
            PlannedActor("partition", (index,), sizes.partition(index, serves=clients > 0), is_idle)
            for index in self.partitions
        ]
        actors += [PlannedActor("store", (), sizes.store)] if self.has_store else []

        incoming = trainers * ((tuning.prefetch + 1) * sizes.sample + sizes.rows * self._share_fetched(tuning, local))
        if tuning.device_edges and local < len(workload.partitions):
            incoming = max(incoming, trainers * self.device_budget.piece)
        outgoing = len(self.partitions) * clients * sizes.reply
        incoming += 2 * sizes.learned_rows * (trainers + clients * bool(self.partitions))
        copying = 0 if self.has_store and clients == 0 and not workload.sum_bytes else estimates.COPY_BUFFERS
        object_store = int(_OBJECT_STORE_SLACK * (incoming + outgoing)) + copying
        object_store += self._optional_objects(tuning, clients, object_store)

        stored = [workload.partitions[index] for index in self.partitions]
        features = sum(size.features for size in stored)
        if tuning.features_on_disk:
            features = min(features, WINDOW_BYTES * (trainers + (len(stored) if clients else 0)))
        data = (
            features + sum(size.structure + size.known_links for size in stored) + (workload.targets if trainers else 0)
        )
        data += self.other_edges() if tuning.neighbours else 0
        if tuning.whole_store:
            links = sum(size.known_links for size in workload.partitions) - sum(size.known_links for size in stored)
            data += self.other_features() + links
        copies = self._copied(tuning) if self.node.machine.disk_is_memory else 0
        data = 0 if copies and (workload.at_uri or not self.has_store) else data
        data += sizes.scores_mapped() if self.has_store else 0
        code = estimates.CODE + (estimates.TORCH_CODE if trainers else 0)
        share = self.share_of_features(tuning.device_cache)
        return NodePlan(self.node, self.budget, actors, object_store, copies, code, data, tuning, device_share=share)

    def _optional_objects(self, tuning: MemoryTuning, clients: int, needed: int) -> int:
        """Return what the object store holds beyond `needed` if it has room: states, and samples that are used up."""
        sizes, extra = self.estimates, 0
        if self.ranks or self.has_store:
            is_alone, sends = self.has_store and clients == 0, self.has_store != (0 in self.ranks)
            extra += sizes.states_in_object_store(is_alone=is_alone, sends=sends)
        if sizes.full_graph is None and not tuning.device_edges:
            slack = int((_OBJECT_STORE_SLACK - 1) * (tuning.prefetch + 1) * sizes.sample)
            extra += len(self.ranks) * max(0, sizes.samples_in_a_second(self.cores, tuning.samplers) - slack)
        return min(extra, max(0, self.node.object_store - needed))

    def _share_copied(self, tuning: MemoryTuning, local_partitions: int) -> float:
        """Return the share of a batch's feature rows that cannot be read where they lie."""
        if tuning.features_on_disk or tuning.device_edges:
            return 1
        holds_all = 0 < self.other_features() <= tuning.cache
        return self._share_fetched(tuning, local_partitions) * (_COPIED_WHILE_FILLING if holds_all else 1)

    def _share_fetched(self, tuning: MemoryTuning, local_partitions: int) -> float:
        """Return the share of a batch's feature rows that comes from other nodes, before a cache has any."""
        return 0 if tuning.whole_store else self.estimates.remote_share(local_partitions)

    def share_of_features(self, size: int) -> float:
        """Return the share of the graph's features that `size` bytes hold."""
        features = self.estimates.workload.features
        return size / features if features else 1.0

    def for_final_pass(self, tuning: MemoryTuning) -> int:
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
        in_memory = max(0, self.for_final_pass(tuning) - self.pass_budget().on_host)
        return len(self.ranks) * max(0, self._final_tables() - in_memory)

    def pass_budget(self) -> Budget:
        return self.estimates.budget(self.device_limit(), max(1, self.cores), self.trainers_in_job)

    def _spilled(self, tuning: MemoryTuning) -> int:
        """Return a lower bound of the bytes that whole-graph training spills to disk on this node.

        The rows received from other trainers come on top, and are known only when the job starts. A job that only
        predicts counts as 0, since it may want only a few nodes.
        """
        if self.estimates.full_graph is None or not self.estimates.full_graph.learns or not self.ranks:
            return 0
        on_device = (self.pass_budget().tables or 0) * self.estimates.on_gpus
        return len(self.ranks) * max(0, self.estimates.tables(self.trainers_in_job)[0] - tuning.tables - on_device)

    def other_edges(self) -> int:
        """Return the size of the edges of the partitions on other nodes."""
        workload = self.estimates.workload
        return workload.structure - sum(workload.partitions[index].structure for index in self.partitions)

    def other_features(self) -> int:
        """Return the size of the features of the partitions on other nodes."""
        workload = self.estimates.workload
        return workload.features - sum(workload.partitions[index].features for index in set(self.partitions))

    def _copied(self, tuning: MemoryTuning) -> int:
        """Return the bytes of files written to this node. The driver's node maps a local store without copying it."""
        workload = self.estimates.workload
        sizes = [workload.partitions[index] for index in self.partitions]
        total = sum(size.structure + size.features + size.known_links for size in sizes)
        total += workload.targets if self.ranks else 0
        total += self.other_edges() if tuning.neighbours else 0
        snapshots = (
            PLANES * sum(map(self.estimates.learned_table, self.partitions)) * (self.estimates.model.learned_planes > 1)
        )
        sums = sum(map(workload.sums, self.partitions))  # They are written even where the store is.
        return snapshots + (sums if self.has_store and not workload.at_uri else total)
