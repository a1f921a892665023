"""Find the mirrors of the predicted links: other edge types that hold the same pairs of nodes.

A held-out link must be removed from its mirrors too, or the model would see it. Mirrors are found by their names and by
their content, in either direction, whatever their repeats.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from raygnn.graph.build.targets.overlaps import FORWARD, REVERSED, SKETCH, Overlap, Sketches, measure_overlaps
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.format.chunks import EdgeSet
from raygnn.graph.format.schema import find_edge_types
from raygnn.spec.errors import InputError

_ALIKE = 0.8  # the share of pairs in common from which one type is a copy of another, or of a part of it
_SUSPECT = 0.2  # the share in common, beyond chance, from which a type may be a copy
_LEAST_IN_COMMON = 8


class Mirrors:
    """Finds the edge types through which a held-out link would leak."""

    def __init__(
        self,
        steps: Steps,
        edge_sets: Sequence[EdgeSet],
        targets: Sequence[int],
        sketches: Sketches,
        listed: Sequence[str] | None,
    ) -> None:
        """`targets` index the predicted types in `edge_sets`.

        `listed` is `task.rev_edge_types`. If it is given, partial overlaps are not searched for. The mirrors are then
        the listed types, the `rev_` types and near copies.
        """
        self._steps, self._sets, self._targets, self._sketcher = steps, edge_sets, targets, sketches
        self._detects_overlap = listed is None
        self._names, self._name = [each.name for each in edge_sets], edge_sets[targets[0]].name
        self._hashes = cache(lambda index, way: frozenset(self._sketches(index)[way].tolist()))
        self._overlaps, self._holds_links = dict[tuple[int, int], Overlap](), cache(self._check_for_links)
        place = {name: at for at, name in enumerate(self._names)}
        self.reverse_of = {place[n.reversed()]: at for n, at in place.items() if n.reversed() in place}
        """For each type `rev_NAME`, the type NAME."""
        key = "task.rev_edge_types"
        self._listed = {at for name in listed or () for at in find_edge_types(name, self._names, key)}
        for at in self._listed:
            if at in targets or not self._directions(at):
                raise InputError(
                    f"{key}: {self._names[at]} is not another type between {self._name.source} and "
                    f"{self._name.target}. Remove it from the list"
                )
            self._check_times(at)

    def of(self, index: int) -> list[int]:
        """Return the other edge types through which a link of type `index` would leak."""
        return [at for at in range(len(self._sets)) if at != index and self._leaks(at, index)]

    def _leaks(self, at: int, index: int) -> bool:
        origin = self.reverse_of.get(at, at)
        if index == origin and self._detects_overlap and self._sets[at].reverse is None:
            self._check_times(at)
        if index == origin or self.reverse_of.get(index) == at or {at, origin} & self._listed:
            return True
        if self._detects_overlap and self._directions(at):
            if self._is_of_table(origin):
                if REVERSED in self._directions(origin) and self._is_part(index, origin, REVERSED):
                    return True
            elif self._holds_links(origin):
                return True
        return any(self._are_alike(index, at, way) for way in self._directions(at))

    def _directions(self, at: int) -> list[int]:
        """Return the directions in which a type joins the links' node types."""
        ends = self._names[at].source, self._names[at].target
        return [way for way, each in enumerate((ends, ends[::-1])) if each == (self._name.source, self._name.target)]

    def _are_alike(self, index: int, other: int, way: int) -> bool:
        """Tell whether two types have nearly the same pairs, by the Jaccard similarity of their sketches."""
        if not (both := self._hashes(index, FORWARD) & self._hashes(other, way)):
            return False
        either = np.union1d(self._sketches(index)[FORWARD], self._sketches(other)[way])[:SKETCH].tolist()
        return len(both.intersection(either)) >= _ALIKE * len(either)

    def _is_part(self, index: int, other: int, way: int) -> bool:
        """Whether either of two types is a part of the other, as far as their sketches tell."""
        if len(both := self._hashes(index, FORWARD) & self._hashes(other, way)) < _LEAST_IN_COMMON:
            return False
        sketches = self._sketches(index)[FORWARD], self._sketches(other)[way]
        end = min((each[-1] for each in sketches if len(each) == SKETCH), default=np.iinfo(np.uint64).max)
        return len(both) >= _ALIKE * min(int(np.count_nonzero(each <= end)) for each in sketches)

    def _check_for_links(self, at: int) -> bool:
        """Tell from its edges whether a type holds the links. Raise if only the user can know.

        It does if nearly all its edges are links. A type that has the links in their own direction, among many other
        edges, is a relation of its own. One that has them reversed is a mirror if the times agree, and without times is
        ambiguous.
        """
        overlaps = {way: self._overlap(at, way) for way in self._directions(at)}
        self._check_times(at)
        if any(each.inside >= _ALIKE for each in overlaps.values()):
            return True
        if not self._is_suspect(at) or any(self._are_alike(index, at, REVERSED) for index in self._targets):
            return False
        if self._is_timed(at):
            return overlaps[REVERSED].same_time > 0.5
        name = self._names[at].table or self._names[at].relation
        raise InputError(
            f"task.rev_edge_types: {name} has many of the links of {self._name.table or self._name.relation}, "
            f"reversed, among other edges. If those are the same links, set it to [{name}], and the held-out ones "
            f"are taken out of {name} too. If {name} is a relation of its own, set it to []"
        )

    def _is_suspect(self, at: int) -> bool:
        """Tell whether a type has many links reversed, and is not just the reverse of another relation."""
        shares = {way: self._overlap(at, way).beyond_chance for way in self._directions(at)}
        if shares.get(REVERSED, 0) < max(_SUSPECT, 2 * shares.get(FORWARD, 0)):
            return False
        others = set(range(len(self._sets))) - {at, *self._targets, *self.reverse_of}
        return not any(
            self._directions(other) == [FORWARD] and self._are_alike(other, at, REVERSED) for other in others
        )

    def _check_times(self, at: int) -> None:
        """Refuse a type that has the links reversed and with earlier times, since a seed would see its link coming."""
        if self._is_timed(at) and self._is_suspect(at) and self._overlap(at, REVERSED).earlier > 0.5:
            name = self._names[at].table or self._names[at].relation
            raise InputError(
                f"task.rev_edge_types: {name} has links of {self._name.table or self._name.relation}, reversed and "
                f"with earlier times, so it foretells them. If they are the same events, give them the same times or "
                f"remove {name}. If they are events of their own, set task.rev_edge_types to []"
            )

    def _is_timed(self, at: int) -> bool:
        return all(self._sets[each].columns.time is not None for each in (self._targets[0], at))

    def _is_of_table(self, at: int) -> bool:
        return bool(self._name.table) and self._names[at].table == self._name.table

    def _sketches(self, index: int) -> list[np.ndarray]:
        """Return a type's sketches. The first call makes those of all types between the links' node types."""
        if index not in self._sketcher.made:
            self._sketcher.make(at for at in range(len(self._sets)) if at == index or self._directions(at))
        return self._sketcher.made[index]

    def _overlap(self, index: int, way: int) -> Overlap:
        """Return a type's overlap with the links. The first call measures all that may be needed, in one shuffle."""
        if (index, way) not in self._overlaps:
            types = [at for at in range(len(self._sets)) if at == index or self._may_be_measured(at)]
            wanted = [(at, each) for at in types for each in self._directions(at) if (at, each) not in self._overlaps]
            found = measure_overlaps(self._steps, self._sets, self._targets, wanted)
            self._overlaps.update(zip(wanted, found, strict=True))
        return self._overlaps[index, way]

    def _may_be_measured(self, at: int) -> bool:
        if at in self._listed or not self._detects_overlap:
            return at in self._listed and self._is_timed(at)
        if at in self.reverse_of:
            return self.reverse_of[at] in self._targets and self._sets[at].reverse is None and self._is_timed(at)
        return at not in self._targets and not self._is_of_table(at)
