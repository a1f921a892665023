"""What each role reserves, whether it has work to do, and the arguments that its worker starts with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from raygnn.control.calls import Deadlines, Handle
from raygnn.control.executor import WorkerFactory
from raygnn.control.membership.launcher import NodeRequest, Slot
from raygnn.control.node_agent import AgentSettings
from raygnn.control.workers import (
    LoaderFactory,
    PartitionFactory,
    SamplerFactory,
    Store,
    StoreAccess,
    StoreFactory,
    TrainerFactory,
)
from raygnn.planning.elastic.membership import Member
from raygnn.planning.memory.footprint import NODE_AGENT
from raygnn.planning.placement.layout import NodePlan, PlannedActor
from raygnn.spec.job import Resources
from raygnn.storage.folders import Location
from raygnn.training.messages import TrainerSetup


@dataclass(frozen=True)
class Factories:
    """Builds the `WorkerFactory` of each member of a job."""

    setup: TrainerSetup
    store: Location
    output: Location | None
    """Where predictions go. Without it the job only loads batches, and has a loader in place of a trainer."""
    resources: Resources
    device: str
    home: str
    """The id of the driver's node."""

    def access(self, node_id: str, server: Handle[Store] | None) -> StoreAccess:
        resources, manifest = self.resources, self.setup.manifest
        deadline = Deadlines.of(resources).starting
        return StoreAccess(self.store, manifest, self._has_store(node_id), server, resources.local_dir, deadline)

    def neighbours(self, plan: NodePlan) -> list[int]:
        """Return the partitions whose edges a node copies."""
        here = set(plan.numbers("partition"))
        return [
            index for index in range(self.setup.manifest.partitions) if plan.tuning.neighbours and index not in here
        ]

    def has_work(self, member: Member, members: Sequence[Member]) -> bool:
        """Tell whether a member needs a worker process.

        On the node that has the store, its files are mapped directly.
        """
        match member.role:
            case "partition" if self._has_store(member.node_id):
                keeps_table = any(self.setup.learned.widths) or self.setup.schedule.stored_sum is not None
                return keeps_table or has_clients(member, members)
            case "sampler" if self._has_store(member.node_id):
                return not self.setup.is_full_graph
            case "store" if self.output is None:
                return isinstance(self.store, Path) and any(other.node_id != self.home for other in members)
        return True

    def factory(
        self, member: Member, members: Sequence[Member], plan: NodePlan, server: Handle[Store] | None
    ) -> WorkerFactory[object]:
        setup, access = self.setup, self.access(member.node_id, server)
        match member.role:
            case "trainer" if self.output is None:
                return LoaderFactory()
            case "trainer":
                return TrainerFactory(setup, self.device, self.resources.local_dir, plan.threads)
            case "sampler":
                first = next(other for other in members if other.role == "sampler" and other.node_id == member.node_id)
                return SamplerFactory(access, self.neighbours(plan) if member == first else None)
            case "partition":
                serves, on_disk = has_clients(member, members), plan.tuning.features_on_disk
                needs_ids, keeps_sums = setup.schedule.sampler.shares_sources, setup.schedule.stored_sum is not None
                return PartitionFactory(member.number[0], access, serves, on_disk, setup.learned, needs_ids, keeps_sums)
        return StoreFactory(self.store, setup.manifest, self.output, setup.schedule.asked, setup.objective.name)

    def _has_store(self, node_id: str) -> bool:
        return isinstance(self.store, Path) and node_id == self.home


def has_clients(partition: Member, members: Sequence[Member]) -> bool:
    """Tell whether any trainer is on another node than this partition, and so has to query it."""
    return any(other.role == "trainer" and other.node_id != partition.node_id for other in members)


def slots_on(
    plan: NodePlan,
    newcomers: Sequence[tuple[Member, PlannedActor]],
    held: Sequence[Slot],
    on_gpus: bool,
    deadlines: Deadlines,
) -> tuple[list[Slot], NodeRequest]:
    """Return the slots for a node's new members, and the settings and start-up headroom for its agent.

    The slots already `held` there may reserve more than the plan now gives them. New ones then reserve what is left.
    Only trainers reserve cores, and their samplers and the node's partitions run on those too.
    """
    memory = plan.node.free_memory - NODE_AGENT - int(sum(slot.resources["memory"] for slot in held))
    trainers = sum(member.role == "trainer" for member, _ in newcomers)
    cpus, slots = plan.cpus_to_reserve(trainers, sum(slot.resources["CPU"] for slot in held), on_gpus), []
    for member, actor in newcomers:
        resources = {
            "CPU": cpus if member.role == "trainer" else 0,
            "GPU": int(member.role == "trainer" and on_gpus),
            "memory": max(1, min(actor.footprint.steady, memory - len(newcomers))),
        }
        memory -= int(resources["memory"])
        group = f"trainer {member.number[0]}" if member.role == "sampler" else member.slot
        slots.append(Slot(replace(actor.start, name=member.slot), member.node_id, group, resources))
    spikes = sum(max(0, actor.footprint.peak - actor.footprint.steady) for _, actor in newcomers)
    agent = AgentSettings(
        plan.node.name, plan.start_budget, plan.budget - plan.mapped, deadlines.waiting, deadlines.heartbeat
    )
    return slots, NodeRequest(agent, min(spikes if held else plan.headroom, memory))
