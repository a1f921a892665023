"""Which edge types hold the same pairs of nodes, whatever their names, their directions and their repeats."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from raygnn.graph.chunks import EdgeSet
from raygnn.graph.compiled import mixed

_SKETCH, _ALIKE = (
    512,
    0.8,
)  # the least hashes that are kept of a type's pairs, and the share that two must have in common


class Mirrors:
    def __init__(self, edge_sets: Sequence[EdgeSet]) -> None:
        self._sets, self._sketches = edge_sets, cache(self._read)

    def is_symmetric(self, index: int) -> bool:
        edges = self._sets[index]
        is_loop = edges.name.source == edges.name.target
        return edges.undirected or (is_loop and np.array_equal(self._sketches(index)[0], self._sketches(index)[1]))

    def of(self, index: int) -> list[int]:
        """Return the other types that would betray a link of this one."""
        name, found = self._sets[index].name, []
        for at, other in enumerate(each.name for each in self._sets):
            ways = (other.source, other.target), (other.target, other.source)
            is_named = other == name.reversed() or other.reversed() == name
            fitting = [way for way, ends in enumerate(ways) if ends == (name.source, name.target)]
            if at != index and (is_named or any(self._are_alike(index, at, way) for way in fitting)):
                found.append(at)
        return found

    def _are_alike(self, index: int, other: int, way: int) -> bool:
        ours, theirs = self._sketches(index)[0], self._sketches(other)[way]
        either = np.union1d(ours, theirs)[:_SKETCH]
        both = np.intersect1d(ours, theirs, assume_unique=True)
        return len(either) > 0 and int(np.count_nonzero(both <= either[-1])) >= _ALIKE * len(either)

    def _read(self, index: int) -> list[np.ndarray]:
        """Of the pairs as they are, and turned round."""
        sketches = [np.empty(0, np.uint64)] * 2
        for chunk in self._sets[index].chunks():
            for way, (first, second) in enumerate([(chunk.source, chunk.target), (chunk.target, chunk.source)]):
                keys, least = mixed(mixed(0, first), second), sketches[way]
                sketches[way] = np.union1d(least, keys[keys < least[-1]] if len(least) == _SKETCH else keys)[:_SKETCH]
        return sketches
