"""Compares a job's actors with a new layout, to find which must start and which must leave."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from raygnn.planning.elastic.membership import Member
from raygnn.planning.placement.layout import Layout, NodePlan, PlannedActor
from raygnn.planning.placement.node_load import RunningActors


@dataclass(frozen=True)
class Changes:
    """The membership that a new layout leads to."""

    members: list[Member]
    """All actors, including those that are starting or leaving, with the trainers in rank order."""
    newcomers: dict[str, list[tuple[Member, PlannedActor]]]
    """The actors to start, by node id."""


def changes_for(layout: Layout, members: Sequence[Member], lives: Iterator[int]) -> Changes:
    """Return the changes that turn `members` into `layout`. `lives` yields a fresh number for each new actor.

    A trainer keeps the number in its name even if its rank changes. A new one takes the lowest free number.
    """
    taken = {member.number[0] for member in members if member.role in ("trainer", "sampler")}
    slots = {member.slot for member in members}
    free = (number for number in itertools.count() if number not in taken)
    by_node = _by_node(members)
    staying: list[Member] = []
    newcomers: dict[str, list[tuple[Member, PlannedActor]]] = {}
    for plan in sorted(layout.nodes, key=lambda plan: plan.numbers("trainer")[:1]):
        here = [member for member in by_node.get(plan.node.id, []) if member.leaving != "drained"]
        trainers = sorted((m for m in here if m.role == "trainer"), key=lambda m: (m.leaving is not None, not m.ready))
        numbers = [member.number[0] for member in trainers][: len(plan.numbers("trainer"))]
        numbers += itertools.islice(free, len(plan.numbers("trainer")) - len(numbers))
        number_of, present = dict(zip(plan.numbers("trainer"), numbers, strict=True)), {m.name: m for m in here}
        for actor in plan.actors:
            if actor.role in ("trainer", "sampler"):
                actor = replace(actor, number=(number_of[actor.number[0]], *actor.number[1:]))
            if actor.name not in present:
                life = next(lives)
                slot = f"{actor.name}, copy {life}" if actor.name in slots else actor.name
                present[actor.name] = Member(slot, life, actor.role, actor.number, plan.node.id)
                newcomers.setdefault(plan.node.id, []).append((present[actor.name], actor))
            staying.append(replace(present[actor.name], leaving=None))
    kept = set(staying)
    leaving = [replace(member, leaving=member.leaving or "moved") for member in members if member not in kept]
    return Changes(staying + leaving, newcomers)


def running_actors(members: Sequence[Member], plans: Mapping[str, NodePlan]) -> dict[str, RunningActors]:
    """Summarise the actors that are not leaving, by node id, in rank order."""
    running = {}
    for node_id, here in _by_node([member for member in members if not member.leaving]).items():
        trainers, tuning = sum(member.role == "trainer" for member in here), plans[node_id].tuning
        partitions = tuple(sorted(member.number[0] for member in here if member.role == "partition"))
        on_disk = tuning.features_on_disk and bool(partitions)
        running[node_id] = RunningActors(trainers, partitions, on_disk)
        if trainers:
            settled = tuning.samplers, tuning.device_edges, tuning.device_cache, plans[node_id].cores
            running[node_id] = RunningActors(trainers, partitions, on_disk, *settled)
    return running


def _by_node(members: Sequence[Member]) -> dict[str, list[Member]]:
    by_node: dict[str, list[Member]] = {}
    for member in members:
        by_node.setdefault(member.node_id, []).append(member)
    return by_node
