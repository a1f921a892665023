"""What each role reserves, and how its actor is made."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from raygnn.planning.footprint import GATE
from raygnn.planning.nodes import CPUS_PER_ACTOR
from raygnn.planning.plan import NodePlan, PlannedActor
from raygnn.planning.roster import Member
from raygnn.runs.destination import Destination
from raygnn.runtime.calls import Deadlines
from raygnn.runtime.gate import GateSettings
from raygnn.runtime.graph_actors import LoaderActor, PartitionActor, SamplerActor, StoreAccess, StoreActor
from raygnn.runtime.launcher import Occupant, Seat
from raygnn.runtime.sites import SiteRequest
from raygnn.runtime.trainer_actor import TrainerActor
from raygnn.spec.job import Resources
from raygnn.storage.folders import Location
from raygnn.training.messages import TrainerSetup


@dataclass(frozen=True)
class Roles:
    setup: TrainerSetup
    store: Location
    output: Destination
    resources: Resources
    device: str
    home: str
    """The driver's node."""
    only_loads: bool = False

    def access(self, store_actor: Any) -> StoreAccess:
        deadline = Deadlines.of(self.resources).starting
        return StoreAccess(self.store, self.setup.manifest, self.home, store_actor, self.resources.local_dir, deadline)

    def neighbours(self, plan: NodePlan) -> list[int]:
        """The partitions whose edges a node copies."""
        here = set(plan.numbers("partition"))
        return [
            index for index in range(self.setup.manifest.partitions) if plan.tuning.neighbours and index not in here
        ]

    def occupant(self, member: Member, plan: NodePlan, store_actor: Any, *, serves_others: bool) -> Occupant:
        """`serves_others` says that a partition has clients, or that a sampler holds the node's seeds."""
        match member.role:
            case "trainer" if self.only_loads:
                return Occupant(LoaderActor)
            case "trainer":
                args = self.setup, self.device, self.resources.local_dir, plan.threads
                return Occupant(TrainerActor, args, options=_trainer_options())
            case "sampler":
                holds = self.neighbours(plan) if serves_others else None
                return Occupant(SamplerActor, (self.access(store_actor), holds))
            case "partition":
                settings = serves_others, plan.tuning.features_on_disk, self.setup.learned
                return Occupant(PartitionActor, (member.number[0], self.access(store_actor), *settings))
        return Occupant(StoreActor, (self.store, self.setup.manifest, self.output, self.setup.schedule.asked))


def seats_on(
    plan: NodePlan,
    newcomers: Sequence[tuple[Member, PlannedActor]],
    held: Sequence[Seat],
    on_gpus: bool,
    deadlines: Deadlines,
) -> tuple[list[Seat], SiteRequest]:
    """Seats that are `held` may reserve more than the plan now gives them. New ones then reserve what is left.

    A share of a CPU is reserved, since a node of one core must be able to hold every role.
    """
    memory = plan.node.free_memory - GATE - int(sum(seat.resources["memory"] for seat in held))
    free_cpus = max(0, plan.node.free_cpus - sum(seat.resources["CPU"] for seat in held))
    cpus, seats = min(CPUS_PER_ACTOR, int(10_000 * free_cpus / len(newcomers)) / 10_000), []
    for member, actor in newcomers:
        resources = {
            "CPU": 0 if member.role == "store" else cpus,
            "GPU": int(member.role == "trainer" and on_gpus),
            "memory": max(1, min(actor.footprint.steady, memory - len(newcomers))),
        }
        memory -= int(resources["memory"])
        group = f"trainer {member.number[0]}" if member.role == "sampler" else member.seat
        seats.append(Seat(replace(actor.entrant, name=member.seat), member.node_id, group, resources))
    spikes = sum(max(0, actor.footprint.peak - actor.footprint.steady) for _, actor in newcomers)
    gate = GateSettings(
        plan.node.name, plan.start_budget, plan.budget - plan.mapped, deadlines.waiting, deadlines.heartbeat
    )
    return seats, SiteRequest(gate, min(spikes if held else plan.headroom, memory))


def _trainer_options() -> dict[str, Any]:
    """Turn off glibc's caches of small blocks, which can only be done before a process starts.

    The scraps that they hold lie between a trainer's large blocks and keep those from merging. With them the
    heap grew for dozens of steps, to twice what was in use.
    """
    tunables = ["glibc.malloc.tcache_count=0", "glibc.malloc.mxfast=0", os.environ.get("GLIBC_TUNABLES")]
    return {"runtime_env": {"env_vars": {"GLIBC_TUNABLES": ":".join(filter(None, tunables))}}}
