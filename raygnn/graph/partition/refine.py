"""Moving single nodes between parts, to lower the cut and to restore the balance.

A move is made when the edges it saves outweigh the overload it causes, at some price per unit of overload.
The price rises from sweep to sweep, so the cheapest repairs come first, and two parts that are each full in a
different quantity can still trade nodes.
"""

import numpy as np

from raygnn.graph.compiled import kernel
from raygnn.graph.partition.level import Level
from raygnn.graph.prefetch import AHEAD, prefetch

_PROHIBITIVE = 1e18
_MOST_POLISHING_SWEEPS = 8


class Refiner:
    """Improves the assignment `part` in place. `limit` is a part's largest share of each balanced quantity."""

    def __init__(self, level: Level, part: np.ndarray, parts: int, limit: np.ndarray) -> None:
        self.part = part
        self._level, self._limit = level, limit
        self._load = level.totals(part, parts)

    @property
    def overload(self) -> float:
        """By how much the parts exceed their limits, in total."""
        return float(np.maximum(self._load - self._limit - 1e-12, 0).sum())

    def run(self, prices: np.ndarray) -> None:
        """Sweep at each of the rising `prices` while any part is overloaded, then make moves that add no overload."""
        for price in prices:
            if self.overload == 0:
                break
            self.sweep(price)
        for _ in range(_MOST_POLISHING_SWEEPS):
            if self.sweep(_PROHIBITIVE) <= self._level.nodes // 1000:
                break

    def sweep(self, price: float) -> int:
        """Move each node to its best part, and return how many moved."""
        moved, pull = 0, np.zeros(len(self._load))
        for block in self._level.blocks():
            edges = block.start, block.indptr, block.source, block.value
            moved += _move(*edges, self._level.weights, self._limit, price, self.part, self._load, pull)
        return moved


@kernel
def _move(
    start: int,
    indptr: np.ndarray,
    source: np.ndarray,
    weight: np.ndarray,
    weights: np.ndarray,
    limit: np.ndarray,
    price: float,
    part: np.ndarray,
    load: np.ndarray,
    pull: np.ndarray,
) -> int:
    moved = 0
    for row in range(len(indptr) - 1):
        node = start + row
        own = part[node]
        for edge in range(indptr[row], indptr[row + 1]):
            prefetch(part, source[min(edge + AHEAD, len(source) - 1)])
            if source[edge] != node:
                pull[part[source[edge]]] += weight[edge] if len(weight) else 1
        back_pressure = 0.0
        for quantity in range(len(limit)):
            back_pressure += min(max(load[own, quantity] - limit[quantity], 0.0), weights[node, quantity])
        best, best_score, own_pull = own, 0.0, pull[own]
        for other in range(len(pull)):
            gain = pull[other] - own_pull
            pull[other] = 0
            if other == own or (gain < 0 and back_pressure == 0):
                continue
            strain, evening = 0.0, 0.0
            for quantity in range(len(limit)):
                share = weights[node, quantity]
                strain += min(max(load[other, quantity] + share - limit[quantity], 0.0), share)
                evening += share * (load[own, quantity] - share - load[other, quantity])
            change = back_pressure - strain
            # `evening` is far below one edge. It decides ties in favour of the lighter part.
            score = gain + (price * change if abs(change) > 1e-14 else 0.0) + 0.1 * evening
            if score > best_score + 1e-18:
                best, best_score = other, score
        if best != own:
            for quantity in range(len(limit)):
                load[own, quantity] -= weights[node, quantity]
                load[best, quantity] += weights[node, quantity]
            part[node] = best
            moved += 1
    return moved
