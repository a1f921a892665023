"""Find the mirrors of the predicted links: other edge types that hold the same pairs of nodes.

A held-out link must be removed from its mirrors too, or the model would see it. Mirrors are found by their names and by
their content, in either direction, whatever their repeats.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from raygnn.graph.compiled import is_among, mixed
from raygnn.graph.format.chunks import CHUNK_EDGES, EdgeChunk, EdgeSet
from raygnn.graph.format.schema import find_edge_types
from raygnn.spec.errors import InputError

_SKETCH = 512  # the size of a MinHash sketch: the smallest hashes of a type's pairs
_ALIKE = 0.8  # the share of pairs in common from which one type is a copy of another, or of a part of it
_SUSPECT = 0.2  # the share in common, beyond chance, from which a type may be a copy
_LEAST_IN_COMMON = 8
_FORWARD, _REVERSED = range(2)


def pair_keys(source: np.ndarray, target: np.ndarray, time: np.ndarray | None = None) -> np.ndarray:
    """Return a 64-bit hash of each ordered pair of nodes, and of its time if there is one."""
    keys = mixed(mixed(0, source), target)
    return keys if time is None else mixed(keys, (time + 0.0).view(np.int64))


def symmetric_relations(relations: Sequence[EdgeSet], arrays: dict[str, np.ndarray]) -> list[bool]:
    """Tell for each of the seeds' relations whether it is undirected, or lists every edge in both directions."""
    bounds = np.searchsorted(arrays["relation"], np.arange(1, len(relations)))
    ends = zip(relations, np.split(arrays["node"], bounds), np.split(arrays["target"], bounds), strict=True)
    return [
        edges.undirected or (edges.name.source == edges.name.target and _is_symmetric(source, target))
        for edges, source, target in ends
    ]


def _is_symmetric(source: np.ndarray, target: np.ndarray) -> bool:
    spans = (slice(start, start + CHUNK_EDGES) for start in range(0, len(source), CHUNK_EDGES))
    forward, backward = _sketches(EdgeChunk(source[span], target[span]) for span in spans)
    return np.array_equal(forward, backward)


@dataclass(frozen=True)
class _Overlap:
    """How one type's edges, read in one direction, coincide with the links."""

    inside: float
    """The share of its edges that are links."""
    beyond_chance: float
    """The larger of that share and the share of the links that it has, less what shuffled edges would reach."""
    same_time: float
    earlier: float
    """These two are shares of the edges that are links, and 0 unless both have times."""


class Mirrors:
    """Finds the edge types through which a held-out link would leak."""

    def __init__(
        self,
        edge_sets: Sequence[EdgeSet],
        targets: Sequence[int],
        links: dict[str, np.ndarray],
        listed: Sequence[str] | None,
    ) -> None:
        """`targets` index the predicted types in `edge_sets`, and `links` are their edges.

        `listed` is `task.rev_edge_types`. If it is given, partial overlaps are not searched for. The mirrors are then
        the listed types, the `rev_` types and near copies.
        """
        self._sets, self._targets, self._links = edge_sets, targets, links
        self._detects_overlap = listed is None
        self._names, self._name = [each.name for each in edge_sets], edge_sets[targets[0]].name
        self._sketches = cache(lambda index: _sketches(edge_sets[index].chunks()))
        self._hashes = cache(lambda index, way: frozenset(self._sketches(index)[way].tolist()))
        self._overlap, self._holds_links = cache(self._measure), cache(self._check_for_links)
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
            if self._name.table and self._names[origin].table == self._name.table:
                if _REVERSED in self._directions(origin) and self._is_part(index, origin, _REVERSED):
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
        if not (both := self._hashes(index, _FORWARD) & self._hashes(other, way)):
            return False
        either = np.union1d(self._sketches(index)[_FORWARD], self._sketches(other)[way])[:_SKETCH].tolist()
        return len(both.intersection(either)) >= _ALIKE * len(either)

    def _is_part(self, index: int, other: int, way: int) -> bool:
        """Whether either of two types is a part of the other, as far as their sketches tell."""
        if len(both := self._hashes(index, _FORWARD) & self._hashes(other, way)) < _LEAST_IN_COMMON:
            return False
        sketches = self._sketches(index)[_FORWARD], self._sketches(other)[way]
        end = min((each[-1] for each in sketches if len(each) == _SKETCH), default=np.iinfo(np.uint64).max)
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
        if not self._is_suspect(at) or any(self._are_alike(index, at, _REVERSED) for index in self._targets):
            return False
        if self._is_timed(at):
            return overlaps[_REVERSED].same_time > 0.5
        name = self._names[at].table or self._names[at].relation
        raise InputError(
            f"task.rev_edge_types: {name} has many of the links of {self._name.table or self._name.relation}, "
            f"reversed, among other edges. If those are the same links, set it to [{name}], and the held-out ones "
            f"are taken out of {name} too. If {name} is a relation of its own, set it to []"
        )

    def _is_suspect(self, at: int) -> bool:
        """Tell whether a type has many links reversed, and is not just the reverse of another relation."""
        shares = {way: self._overlap(at, way).beyond_chance for way in self._directions(at)}
        if shares.get(_REVERSED, 0) < max(_SUSPECT, 2 * shares.get(_FORWARD, 0)):
            return False
        others = set(range(len(self._sets))) - {at, *self._targets, *self.reverse_of}
        return not any(
            self._directions(other) == [_FORWARD] and self._are_alike(other, at, _REVERSED) for other in others
        )

    def _check_times(self, at: int) -> None:
        """Refuse a type that has the links reversed and with earlier times, since a seed would see its link coming."""
        if self._is_timed(at) and self._is_suspect(at) and self._overlap(at, _REVERSED).earlier > 0.5:
            name = self._names[at].table or self._names[at].relation
            raise InputError(
                f"task.rev_edge_types: {name} has links of {self._name.table or self._name.relation}, reversed and "
                f"with earlier times, so it foretells them. If they are the same events, give them the same times or "
                f"remove {name}. If they are events of their own, set task.rev_edge_types to []"
            )

    def _is_timed(self, at: int) -> bool:
        return "time" in self._links and self._sets[at].columns.time is not None

    @cached_property
    def _known(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The sorted keys of the links' pairs, each pair's latest time, and the sorted keys with times."""
        source, target, time = self._links["node"], self._links["target"], self._links.get("time")
        if self._sets[self._targets[0]].undirected:
            source, target = np.append(source, target), np.append(target, source)
            time = None if time is None else np.tile(time, 2)
        if time is None:
            return np.unique(pair_keys(source, target)), np.empty(0), np.empty(0, np.uint64)
        latest_first = np.argsort(-time)
        pairs, first = np.unique(pair_keys(source, target)[latest_first], return_index=True)
        return pairs, time[latest_first[first]], np.sort(pair_keys(source, target, time))

    def _measure(self, at: int, way: int) -> _Overlap:
        (pairs, latest, events), random = self._known, np.random.default_rng(0)
        seen, hits = np.zeros((2, len(pairs)), bool), np.zeros(2)  # Of the edges as they are, and shuffled.
        rows = same_time = earlier = 0
        for chunk in self._sets[at].chunks():
            source, target = (chunk.source, chunk.target)[:: 1 if way == _FORWARD else -1]
            rows += len(source)
            for shuffled, keys in enumerate((pair_keys(source, target), pair_keys(source, random.permutation(target)))):
                is_link = is_among(keys, pairs)
                places = np.searchsorted(pairs, keys[is_link])
                seen[shuffled, places] = True
                hits[shuffled] += len(places)
                if not shuffled and chunk.time is not None and self._is_timed(at):
                    is_same = is_among(pair_keys(source, target, chunk.time)[is_link], events)
                    same_time += int(is_same.sum())
                    earlier += int((~is_same & (chunk.time[is_link] < latest[places])).sum())
        beyond = max(_beyond_chance(hits, rows), _beyond_chance(seen.sum(axis=1), len(pairs)))
        return _Overlap(hits[0] / max(rows, 1), beyond, same_time / max(hits[0], 1), earlier / max(hits[0], 1))


def _beyond_chance(counts: np.ndarray, total: int) -> float:
    """Return the share of `total` that the first count has beyond the second, or 0 if luck could explain it."""
    found, by_chance = counts.tolist()
    return float((found - by_chance) / (total - by_chance)) if found - by_chance > 3 * (1 + by_chance**0.5) else 0.0


def _sketches(chunks: Iterable[EdgeChunk]) -> list[np.ndarray]:
    """Return two MinHash sketches: the smallest hashes of the pairs as they are, and of the pairs reversed."""
    sketches = [np.empty(0, np.uint64)] * 2
    for chunk in chunks:
        for way, keys in enumerate([pair_keys(chunk.source, chunk.target), pair_keys(chunk.target, chunk.source)]):
            least = sketches[way]
            sketches[way] = np.union1d(least, keys[keys < least[-1]] if len(least) == _SKETCH else keys)[:_SKETCH]
    return sketches
