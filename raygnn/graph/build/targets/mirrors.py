"""Find the mirrors of the predicted links: other relations that hold the same pairs of nodes.

A held-out link must be removed from its mirrors too, or the model would see it. Mirrors are found by their names and by
their content, in either direction, whatever their repeats.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np
from scipy.sparse import csr_array

from raygnn.graph.build.targets.overlaps import FORWARD, REVERSED, SKETCH, Overlap, Sketches, measure_overlaps
from raygnn.graph.compiled import offsets
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.format.relations import Relations
from raygnn.graph.format.schema import find_edge_types
from raygnn.spec.errors import InputError

_ALIKE = 0.8  # the share of pairs in common from which one type is a copy of another, or of a part of it
_SUSPECT = 0.2  # the share in common, beyond chance, from which a type may be a copy
_LEAST_IN_COMMON = 8


class Mirrors:
    """Finds the relations through which a held-out link would leak. All indices here are numbers of `Relations`."""

    def __init__(
        self,
        steps: Steps,
        relations: Relations,
        targets: Sequence[int],
        sketches: Sketches,
        listed: Sequence[str] | None,
    ) -> None:
        """`targets` are the predicted relations.

        `listed` is `task.rev_edge_types`. If it is given, partial overlaps are not searched for. The mirrors are then
        the listed types, the `rev_` types and near copies.
        """
        self._steps, self._relations, self._targets, self._sketcher = steps, relations, targets, sketches
        self._detects_overlap, self._is_target = listed is None, set(targets).__contains__
        self._names, self._name = relations.names, relations.names[targets[0]]
        ends = self._name.source, self._name.target
        self._ways = {ends: [FORWARD, REVERSED]} if ends == ends[::-1] else {ends: [FORWARD], ends[::-1]: [REVERSED]}
        self._hashes = cache(lambda index, way: frozenset(self._sketches(index)[way].tolist()))
        self._overlaps, self._holds_links = dict[tuple[int, int], Overlap](), cache(self._check_for_links)
        reverses = (relations.index.get(name.reversed()) for name in self._names)
        self._reverse = {at: reverse for at, reverse in enumerate(reverses) if reverse is not None}
        self.reverse_of = {reverse: at for at, reverse in self._reverse.items()}
        """For each relation `rev_NAME`, the relation NAME."""
        key = "task.rev_edge_types"
        self._listed = {at for name in listed or () for at in find_edge_types(name, self._names, key)}
        for at in self._listed:
            if self._is_target(at) or not self._directions(at):
                raise InputError(
                    f"{key}: {self._names[at]} is not another type between {self._name.source} and "
                    f"{self._name.target}. Remove it from the list"
                )
            self._check_times(at)

    def of(self, index: int) -> list[int]:
        """Return the other relations through which a link of the relation `index` would leak."""
        suspects = {*self._foreign, *self._resembling.get(index, ()), self.reverse_of.get(index, index)}
        suspects |= {self._reverse[at] for at in (index, *suspects) if at in self._reverse}
        return [at for at in sorted(suspects - {index}) if self._leaks(at, index)]

    @cached_property
    def _foreign(self) -> list[int]:
        """The relations that the job lists, and those of other tables that hold the links."""
        origins = {self.reverse_of.get(at, at) for at in range(len(self._names)) if self._detects_overlap}
        origins -= {*self._listed, *self._targets}
        origins -= {self.reverse_of.get(self._targets[0])} if len(self._targets) == 1 else set()
        measured = (at for at in sorted(origins) if self._directions(at) and not self._is_of_table(at))
        return [*self._listed, *filter(self._holds_links, measured)]

    @cached_property
    def _resembling(self) -> dict[int, list[int]]:
        """For each predicted relation, those that may pass `_are_alike` or `_is_part`, by one sparse product."""
        others = [(at, way) for at in range(len(self._names)) for way in self._directions(at)]
        if len({at for at, _ in others} - {self._reverse.get(self._targets[0])}) == 1:
            return {}
        sketches = [self._sketches(at)[way] for at, way in (*((at, FORWARD) for at in self._targets), *others)]
        sizes, count = np.array(list(map(len, sketches))), len(self._targets)
        hashes, columns = np.unique(np.concatenate(sketches), return_inverse=True)
        has = csr_array((np.ones(len(columns), np.int32), columns, offsets(sizes)), shape=(len(sizes), len(hashes)))
        common, found = (has[:count] @ has[count:].T).tocoo(), defaultdict[int, list[int]](list)
        enough = np.minimum(_LEAST_IN_COMMON, _ALIKE * np.maximum(sizes[common.row], sizes[count + common.col]))
        for row, other in np.column_stack([common.row, common.col])[common.data >= enough].tolist():
            found[self._targets[row]].append(others[other][0])
        return found

    def _leaks(self, at: int, index: int) -> bool:
        origin = self.reverse_of.get(at, at)
        if index == origin and self._detects_overlap and self._relations.edges(at).reverse is None:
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
        return self._ways.get((self._names[at].source, self._names[at].target), [])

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
        others = set(range(len(self._names))) - {at, *self._targets, *self.reverse_of}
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
        return all(self._relations.edges(each).columns.time is not None for each in (self._targets[0], at))

    def _is_of_table(self, at: int) -> bool:
        return bool(self._name.table) and self._names[at].table == self._name.table

    def _sketches(self, index: int) -> list[np.ndarray]:
        """Return a type's sketches. The first call makes those of all types between the links' node types."""
        if index not in self._sketcher.made:
            self._sketcher.make(at for at in range(len(self._names)) if at == index or self._directions(at))
        return self._sketcher.made[index]

    def _overlap(self, index: int, way: int) -> Overlap:
        """Return a type's overlap with the links. The first call measures all that may be needed, in one shuffle."""
        if (index, way) not in self._overlaps:
            types = [at for at in range(len(self._names)) if at == index or self._may_be_measured(at)]
            wanted = [(at, each) for at in types for each in self._directions(at) if (at, each) not in self._overlaps]
            found = measure_overlaps(self._steps, self._relations, self._targets, wanted)
            self._overlaps.update(zip(wanted, found, strict=True))
        return self._overlaps[index, way]

    def _may_be_measured(self, at: int) -> bool:
        if at in self._listed or not self._detects_overlap:
            return at in self._listed and self._is_timed(at)
        if at in self.reverse_of:
            is_given = self._relations.edges(at).reverse is None
            return self._is_target(self.reverse_of[at]) and is_given and self._is_timed(at)
        return not self._is_target(at) and not self._is_of_table(at)
