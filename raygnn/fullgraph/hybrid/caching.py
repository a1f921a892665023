"""Which of a level's remote dependencies a trainer recomputes, and does not receive."""

from dataclasses import dataclass

import numpy as np

from raygnn.fullgraph.hybrid.costs import Costs
from raygnn.graph.compiled import id_dtype, kernel, offsets
from raygnn.planning.memory.whole_graph import EDGE_BYTES
from raygnn.sampling.neighbourhoods import Neighbourhoods
from raygnn.storage.space import Space

_MOST_ROUNDS = 16


@dataclass
class Caching:
    """Each method takes a level, its dependencies, and a flag for each node that the level below has already."""

    graph: Neighbourhoods
    costs: Costs
    space: Space
    room: float
    """Bytes that caching may still add."""
    patience_s: float
    """What an epoch takes without it."""

    def greedily(self, level: int, nodes: np.ndarray, present: np.ndarray) -> np.ndarray:
        """Take the one whose missing subtree is cheapest, while that beats receiving it and there is room.

        Each that is taken makes others cheaper, so this goes on in rounds.
        """
        costs, degree, limit_s = self.costs, self.graph.degrees(nodes), self.costs.sending_s(level)
        # It is then computed at every level below, where it might have been received for less.
        own_s = np.full(len(nodes), costs.row_s(level, degree), np.float64)
        for below in range(level):
            own_s += np.maximum(0, costs.row_s(below, degree) - costs.sending_s(below))
        cheap = own_s < limit_s
        nodes, own_s, degree = nodes[cheap], own_s[cheap], degree[cheap] * (level > 0)

        indptr = offsets(degree)
        source = self.space.zeros(indptr[-1], id_dtype(self.graph.nodes))
        for first, _, batch in self.graph.batches(nodes) if level else ():
            source[indptr[first] : indptr[first] + len(batch)] = batch
        taken, present = np.zeros(len(nodes), np.bool_), present.copy()
        own_bytes, new_bytes = self._own_bytes(level, degree), sum(costs.held_bytes[:level])
        for _ in range(_MOST_ROUNDS):
            cost_s = own_s + self._new_node_s(level) * _count_missing(indptr, source, present, taken)
            order = np.flatnonzero(~taken & (cost_s < limit_s))
            order = order[np.argsort(cost_s[order], kind="stable")]
            self.room, count = _take(order, indptr, source, present, taken, own_bytes, new_bytes, float(self.room))
            if count == 0 or count < len(order):
                break
        return nodes[taken]

    def wholly(self, level: int, nodes: np.ndarray, present: np.ndarray) -> np.ndarray:
        """Take all, unless that is hopeless. Subtrees that overlap can be worth it together, though none is alone."""
        degree = self.graph.degrees(nodes)
        size, seconds = self._own_bytes(level, degree).sum(), np.sum(self.costs.row_s(level, degree))
        if size > self.room or seconds > self.patience_s:
            return nodes[:0]
        self.room -= size
        return nodes

    def _own_bytes(self, level: int, degree: np.ndarray) -> np.ndarray:
        costs = self.costs
        return sum(costs.held_bytes[: level + 1]) - sum(costs.message_bytes[: level + 1]) + EDGE_BYTES * level * degree

    def _new_node_s(self, level: int) -> float:
        """For a node of average degree that all levels below `level` need, each by the cheaper way."""
        degree, total = self.graph.edges / self.graph.nodes, 0.0
        for below in range(level):
            total += min(self.costs.sending_s(below), float(self.costs.row_s(below, degree)) + degree * total)
        return total


def compile_kernels() -> None:
    none, source, flags = np.zeros(0, np.int64), np.zeros(0, np.int32), np.zeros(0, np.bool_)
    _take(none, none, source, flags, flags, _count_missing(none, source, flags, flags), 0, 0.0)


@kernel
def _count_missing(indptr: np.ndarray, source: np.ndarray, present: np.ndarray, taken: np.ndarray) -> np.ndarray:
    missing = np.zeros(len(taken), np.int64)
    for row in range(len(taken)):
        for edge in range(indptr[row], indptr[row] if taken[row] else indptr[row + 1]):
            missing[row] += not present[source[edge]]
    return missing


@kernel
def _take(
    order: np.ndarray,
    indptr: np.ndarray,
    source: np.ndarray,
    present: np.ndarray,
    taken: np.ndarray,
    own_bytes: np.ndarray,
    new_bytes: int,
    room: float,
) -> tuple[float, int]:
    """Return the room that is left, and how many of `order` it was enough for."""
    for count, row in enumerate(order):
        size = own_bytes[row]
        for edge in range(indptr[row], indptr[row + 1]):
            size += new_bytes * (not present[source[edge]])
        if size > room:
            return room, count
        room -= size
        taken[row] = True
        for edge in range(indptr[row], indptr[row + 1]):
            present[source[edge]] = True
    return room, len(order)
