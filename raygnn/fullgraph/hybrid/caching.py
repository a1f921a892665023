"""Chooses which remote rows of a level a trainer *caches*: computes itself, instead of receiving their messages."""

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
    """The two caching policies, `greedily` and `wholly`. Each returns the nodes to cache.

    Each takes a level, the remote nodes that it needs, and a mask of the nodes that the level below has already.
    """

    graph: Neighbourhoods
    costs: Costs
    space: Space
    room: float
    """Bytes that caching may still add."""
    patience_s: float
    """The predicted time of an epoch without caching. Recomputing for longer than this cannot pay."""

    def greedily(self, level: int, nodes: np.ndarray, present: np.ndarray) -> np.ndarray:
        """Cache the nodes that are cheapest to recompute, while that beats receiving them and there is memory.

        A cached node brings in neighbours that make other nodes cheaper, so the choice is made in rounds.
        """
        costs, degree, limit_s = self.costs, self.graph.degrees(nodes), self.costs.sending_s(level)
        # A cached node must also be computed at every level below, where receiving it might have been cheaper.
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
        """Cache all the nodes, or none if they are sure to take too much memory or time.

        Nodes with overlapping neighbourhoods can be worth caching together, though none is alone.
        """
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
        """Estimate the time that one more node of average degree adds below `level`, each level by its cheaper way."""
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
    """Cache nodes in `order` until `room` runs out. Return the room that is left, and how many were cached."""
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
