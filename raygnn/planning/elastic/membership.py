"""A running job's actors, and the pure decisions about them: which form the active group, and when to change it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from raygnn.spec.errors import counted, listing

GROWTH_PATIENCE_S = 10  # how long new trainers that are ready wait for others that are still starting


@dataclass(frozen=True)
class Member:
    """One actor of a job. Two members are equal if they have the same `slot` and `life`."""

    slot: str
    """The name of its reservation, which a restart keeps."""
    life: int
    """A number that tells this process from earlier and later ones in the slot."""
    role: str = field(compare=False)
    number: tuple[int, ...] = field(compare=False)
    node_id: str = field(compare=False)
    ready: bool = field(default=False, compare=False)
    leaving: Literal["moved", "drained"] | None = field(default=None, compare=False)
    """Why it is to stop: a new layout has moved it, or its node is being drained."""

    @property
    def name(self) -> str:
        return f"{self.role} {'.'.join(map(str, self.number))}".strip()


@dataclass(frozen=True)
class ActiveGroup:
    """The actors that work together in one generation."""

    trainers: tuple[Member, ...]
    """In rank order, as are `samplers`."""
    samplers: tuple[tuple[Member, ...], ...]
    partitions: tuple[Member, ...]
    store: Member

    @property
    def members(self) -> list[Member]:
        return [*self.trainers, *(each for own in self.samplers for each in own), *self.partitions, self.store]


def choose_group(members: Sequence[Member], least: int, partitions: int, last: ActiveGroup | None) -> ActiveGroup | str:
    """Return the best group with at least `least` trainers, or a description of what the job must wait for.

    `members` lists trainers in rank order. Actors that are leaving keep working while their replacements start. On a
    draining node they do so only if the job would otherwise stop.
    """
    samplers: dict[int, list[Member]] = {}
    for member in members:
        if member.role == "sampler" and member.ready:
            samplers.setdefault(member.number[0], []).append(member)
    trainers = [member for member in members if member.role == "trainer"]

    def is_able(trainer: Member) -> bool:
        return trainer.ready and trainer.number[0] in samplers

    able = list(filter(is_able, trainers))
    staying = [member for member in able if not member.leaving]
    coming = [member for member in trainers if not member.leaving and not is_able(member)]
    # A sampler restarts quickly. Going on without its trainer meanwhile would cost two needless resizes.
    before = set(last.trainers if last else ())
    if paused := [member for member in coming if member in before]:
        return f"a sampler for {listing(member.name for member in paused)}"
    chosen = staying + [member for member in able if member.leaving == "moved"][: len(coming)]
    if len(staying) + len(coming) >= least:
        chosen += [member for member in able if member.leaving == "drained"][: max(0, least - len(chosen))]
    if len(chosen) < least:
        return f"{counted(least, 'trainer')} (it has {len(chosen)})"

    copies: dict[int, list[Member]] = {index: [] for index in range(partitions)}
    for member in members:
        if member.role == "partition":
            copies[member.number[0]].append(member)
    homes = {index: _best_copy(each) for index, each in copies.items()}
    stores = [member for member in members if member.role == "store" and member.ready]
    if missing := [f"partition {index}" for index, home in homes.items() if home is None] + ["the store"] * (
        not stores
    ):
        return listing(missing, 5)
    slots = {member.slot for member in chosen}
    ranked = tuple(member for member in trainers if member.slot in slots)
    return ActiveGroup(
        ranked,
        tuple(tuple(samplers[member.number[0]]) for member in ranked),
        tuple(home for home in homes.values() if home is not None),
        stores[0],
    )


def can_begin(group: ActiveGroup | str, members: Iterable[Member]) -> bool:
    """Tell whether `group` may start work: no actor is still starting on its trainers' nodes.

    Trainers at work would take the memory that those actors need to start.
    """
    busy = {member.node_id for member in members if not member.ready}
    return not isinstance(group, str) and all(member.node_id not in busy for member in group.trainers)


def should_regroup(
    current: ActiveGroup, best: ActiveGroup | str, members: Iterable[Member], better_for_s: float
) -> bool:
    """Tell whether to switch from `current` to `best` now.

    Regrouping pauses every trainer, so changes that are under way are waited for and made together.
    """
    if best == current:
        return False
    if isinstance(best, str):
        return True
    members, left_out = list(members), set(current.members) - set(best.members)
    if any(member.leaving == "drained" and member in left_out for member in members):
        return True
    if all(member.ready for member in members):
        return True
    return len(best.trainers) > len(current.trainers) and better_for_s >= GROWTH_PATIENCE_S


def with_dependants(going: Sequence[Member], members: Sequence[Member]) -> list[Member]:
    """Return `going` and the actors that must stop with them.

    Samplers stop with their trainer, and a trainer with its last sampler unless it is leaving anyway.
    """
    gone = set(going)
    rest = [member for member in members if member not in gone]
    trainers, sampled = ({m.number[0] for m in rest if m.role == role} for role in ("trainer", "sampler"))
    return [
        *going,
        *(m for m in rest if m.role == "sampler" and m.number[0] not in trainers),
        *(m for m in rest if m.role == "trainer" and m.number[0] not in sampled and not m.leaving),
    ]


def is_indispensable(member: Member, members: Sequence[Member], least: int) -> bool:
    """Tell whether the job would have to wait without `member`."""
    going = set(with_dependants([member], members))
    rest = [other for other in members if other not in going and other.leaving != "drained"]
    if member.role in ("trainer", "sampler"):
        return sum(other.role == "trainer" for other in rest) < least
    return all(other.name != member.name for other in rest)


def _best_copy(copies: list[Member]) -> Member | None:
    """Choose among the actors that have one partition: a ready one, and if possible one that is staying."""
    staying = [member for member in copies if not member.leaving]
    usable = [member for member in copies if member.ready and (staying or member.leaving != "drained")]
    return min(usable, key=lambda member: member.leaving is not None, default=None)
