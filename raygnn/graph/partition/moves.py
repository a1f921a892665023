"""Moving single nodes between parts, to lower the cut and to restore the balance.

A move is made when the edges it saves outweigh the overload it causes, at some price per unit of overload.
The price rises from sweep to sweep, so the cheapest repairs come first, and two parts that are each full in a
different quantity can still trade nodes.
"""

from dataclasses import dataclass

import numpy as np

from raygnn.graph.compiled import kernel
from raygnn.graph.partition.level import IMBALANCE, QUANTITIES, Level
from raygnn.graph.prefetch import AHEAD, prefetch

PROHIBITIVE = 1e18
"""At this price, no move adds overload."""
MOST_POLISHING_SWEEPS = 8
_NUDGE = 0.125


@dataclass(frozen=True)
class Balance:
    """How full the parts may be, and what it costs to exceed that."""

    parts: int
    limit: np.ndarray
    """A part's largest share of each balanced quantity."""
    prices: np.ndarray
    """The rising prices of overload, in edges."""

    @classmethod
    def of(cls, level: Level, parts: int) -> "Balance":
        totals = level.weights.totals
        limit = np.maximum((1 + IMBALANCE) * totals / parts, np.ceil(totals / parts)) / totals
        # At the price `edges`, an average node's worth of overload costs as much as cutting all its edges.
        return cls(parts, limit, max(level.adjacency.edges, 1) * 2.0 ** np.arange(-7, 5))

    def overload(self, load: np.ndarray) -> float:
        """Return by how much the parts exceed their limits, in total. `load` has a row of shares for each part."""
        return float(np.maximum(load - self.limit - 1e-12, 0).sum())


@kernel
def move_nodes(
    start: int,
    indptr: np.ndarray,
    source: np.ndarray,
    weight: np.ndarray,
    shares: np.ndarray,
    limit: np.ndarray,
    price: float,
    drift: int,
    part: np.ndarray,
    own: np.ndarray,
    load: np.ndarray,
    gains: np.ndarray,
) -> tuple[int, float, float]:
    """Move each node of a range to its best part.

    Return how many moved, the weight of the range's cut edges, and the gain that was forgone for the sake of balance.
    `own` has the range's parts and `part` those of the other nodes. `own` and `load` are updated, and `gains` gets the
    edge weight that each move saved. With a `drift` of 1 or -1, a move that neither saves nor costs an edge gains
    `_NUDGE` if it is to a higher, or a lower, part. That straightens the ragged borders of a mesh, and since all such
    moves go one way, two neighbours in different ranges do not swap sides.
    """
    rows, last, pull = np.uint64(len(own)), len(source) - 1, np.zeros(len(load))
    moved, cut, forgone = 0, 0.0, 0.0
    for row in range(len(own)):
        for edge in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            prefetch(part, source[min(int(np.int64(edge)) + 2 * AHEAD, last)])
            local = np.uint64(source[edge] - start)
            if local != np.uint64(row):
                other = own[local] if local < rows else part[np.uint64(source[edge])]
                pull[np.uint64(other)] += weight[edge] if len(weight) else 1
        current, is_overloaded = own[row], False
        for quantity in range(QUANTITIES):
            is_overloaded |= load[current, quantity] > limit[quantity]
        best, best_score, best_gain, most_gain, own_pull = current, 0.0, 0.0, 0.0, pull[current]
        for other in range(len(pull)):
            gain, cut = pull[other] - own_pull, cut + pull[other]
            pull[other] = 0
            if other != current and (gain >= 0 or is_overloaded):
                if gain == 0 < own_pull and (other - current) * drift > 0:
                    gain = _NUDGE
                most_gain = max(most_gain, gain)
                score = _score(gain, shares, row, current, other, load, limit, price)
                if score > best_score + 1e-18:
                    best, best_score, best_gain = other, score, gain
        cut, forgone = cut - own_pull - best_gain, forgone + most_gain - best_gain
        if best != current:
            for quantity in range(QUANTITIES):
                load[current, quantity] -= shares[row, quantity]
                load[best, quantity] += shares[row, quantity]
            own[row], gains[row] = best, best_gain
            moved += 1
    return moved, cut, forgone


@kernel
def accept_moves(
    nodes: np.ndarray,
    wanted: np.ndarray,
    gains: np.ndarray,
    shares: np.ndarray,
    limit: np.ndarray,
    price: float,
    part: np.ndarray,
    load: np.ndarray,
) -> tuple[int, float]:
    """Make those of the proposed moves that still pay at the true `load`. Return their number, and their gain."""
    moved, gain = 0, 0.0
    for row in range(len(nodes)):
        current, other = part[nodes[row]], int(np.int64(wanted[row]))
        if _score(np.float64(gains[row]), shares, row, current, other, load, limit, price) > 1e-18:
            for quantity in range(QUANTITIES):
                load[current, quantity] -= shares[row, quantity]
                load[other, quantity] += shares[row, quantity]
            part[nodes[row]] = other
            moved, gain = moved + 1, gain + gains[row]
    return moved, gain


@kernel
def _score(
    gain: float,
    shares: np.ndarray,
    row: int,
    current: int,
    other: int,
    load: np.ndarray,
    limit: np.ndarray,
    price: float,
) -> float:
    """Return what it is worth to move a node from the part `current` to `other`, which saves `gain` edges."""
    relief, strain, evening = 0.0, 0.0, 0.0
    for quantity in range(QUANTITIES):
        share = shares[row, quantity]
        relief += min(max(load[current, quantity] - limit[quantity], 0.0), share)
        strain += min(max(load[other, quantity] + share - limit[quantity], 0.0), share)
        evening += share * (load[current, quantity] - share - load[other, quantity])
    # `evening` is far below one edge. It decides ties in favour of the lighter part.
    return float(gain + (price * (relief - strain) if abs(relief - strain) > 1e-14 else 0.0) + 0.1 * evening)
