"""Numba kernels for temporal and weighted neighbour sampling, and for sampling with some edges hidden.

A *row* is one node's in-edges. `kernels.draw` is the faster kernel for plain uniform sampling.
"""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from raygnn.graph.compiled import kernel, mix, read_only

if TYPE_CHECKING:
    from raygnn.sampling.edge_index import EdgeIndex

UNIFORM, WEIGHTED, RECENT = range(3)
_ALL = 2**62
MAX_FLOYD_FAN_OUT = 64
RELATION_BITS = 16


class Choice(NamedTuple):
    """The edges that were sampled from some `Rows`."""

    degree: np.ndarray
    """The number of edges in each row that could have been sampled."""
    taken: np.ndarray
    """The number of edges sampled from each row."""
    positions: np.ndarray
    """The sampled edges' positions in the partition's edge arrays, row after row."""
    weight: np.ndarray
    """The sampled edges' weights, or an empty array if the edges have none."""


@dataclass(frozen=True)
class Rows:
    """The in-edges of some nodes, one row for each node, and the sources that each node must not sample."""

    source: np.ndarray
    """The source of every edge in the partition. Row `i` is the `sizes[i]` entries from `starts[i]`."""
    starts: np.ndarray
    sizes: np.ndarray
    hidden: np.ndarray
    """The hidden sources, sorted within each row. With a `relation`, each is `source << RELATION_BITS | relation`."""
    hidden_spans: np.ndarray
    """Shape [2, rows]: where each row's sources start in `hidden`, and how many there are."""
    index: "EdgeIndex"
    """The partition's lookup tables for these edges."""
    relation: np.ndarray = field(default_factory=lambda: np.empty(0, np.int16))
    """The relation of every edge in the partition, or an empty array if the type has no relation column."""

    @property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        source, starts, sizes, hidden = map(read_only, (self.source, self.starts, self.sizes, self.hidden))
        return source, starts, sizes, hidden, read_only(self.hidden_spans), read_only(self.relation)

    def only(self, mask: np.ndarray) -> "Rows":
        """Return the rows that `mask` selects."""
        return replace(self, starts=self.starts[mask], sizes=self.sizes[mask], hidden_spans=self.hidden_spans[:, mask])


def count_earlier(time: np.ndarray, starts: np.ndarray, sizes: np.ndarray, before: np.ndarray) -> np.ndarray:
    """Return how many of each row's edges are strictly earlier than its `before`. Rows must be sorted by time."""
    counts = np.empty(len(starts), np.int64)
    _count_earlier(read_only(time), read_only(starts), read_only(sizes), read_only(before), counts)
    return counts


def choose(
    rows: Rows, weight: np.ndarray, streams: np.ndarray, fan_out: int, key: int, strategy: int, corrects: bool = False
) -> Choice:
    """Sample as `NeighborSampler.choose` describes. `strategy` is `UNIFORM`, `WEIGHTED` or `RECENT`.

    With `corrects`, edges that were sampled by weight get importance-sampling weights in place of their own.
    """
    most = _ALL if fan_out < 0 else fan_out
    degree, taken = np.empty((2, len(streams)), np.int64)
    picks = np.empty(np.minimum(rows.sizes, most).sum(), np.int64)
    next_cost, streams = np.full(len(streams), np.inf), read_only(streams.astype(np.uint64))
    _choose(*rows.arrays, read_only(weight), streams, most, strategy, corrects, key, degree, taken, picks, next_cost)
    picks = picks[: taken.sum()]
    weight = weight[picks] if len(weight) else weight
    return Choice(degree, taken, picks, corrected(weight, degree, taken, next_cost) if corrects else weight)


def corrected(weight: np.ndarray, degree: np.ndarray, taken: np.ndarray, next_cost: np.ndarray) -> np.ndarray:
    """Return importance-sampling weights for edges that were sampled by weight.

    Each weight is multiplied by the edge's probability in a uniform sample of the same size, and divided by its
    probability in this one. Given the other edges' random costs, an edge is sampled if its own exponential cost is
    below `next_cost`, the lowest cost that was left out.
    """
    chance = -np.expm1(-np.where(weight > 0, weight, 1) * np.repeat(next_cost, taken))
    return np.asarray(weight * np.repeat(taken / np.maximum(degree, 1), taken) / chance, np.float32)


def count_plain(rows: Rows, nodes: np.ndarray, has_loops: np.ndarray) -> np.ndarray:
    """Return the number of edges in each row that are neither hidden nor self loops."""
    counts = np.empty(len(nodes), np.float32)
    _count_plain(*rows.arrays, read_only(nodes.astype(np.int64)), read_only(has_loops), counts)
    return counts


def sum_weights(rows: Rows, nodes: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return two columns: the total weight of each row's visible edges except self loops, and its self loop's weight.

    As in PyG, the last of several self loops counts, and a node without any has one of weight 1.
    """
    sums = np.empty((len(nodes), 2), np.float32)
    _sum_weights(*rows.arrays, read_only(nodes.astype(np.int64)), read_only(weight), sums)
    return sums


def compile_choosing(rows: Rows) -> None:
    """Compile this module's kernels by calling each on `rows`, of which there are none."""
    none = np.empty(0, np.int64)
    count_earlier(np.empty(0), none, none, np.empty(0))
    choose(rows, np.empty(0, np.float32), none, 0, 0, UNIFORM)
    sum_weights(rows, none, np.empty(0, np.float32))
    count_plain(rows, none, np.empty(0, bool))


@kernel
def _lower_bound(values: np.ndarray, low: int, high: int, value: float | np.int64) -> int:
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if values[middle] < value else (low, middle)
    return low


@kernel
def _count_earlier(
    time: np.ndarray, starts: np.ndarray, sizes: np.ndarray, before: np.ndarray, out: np.ndarray
) -> None:
    for row in range(len(starts)):
        out[row] = _lower_bound(time, starts[row], starts[row] + sizes[row], before[row]) - starts[row]


@kernel
def is_hidden(
    edge: int, source: np.ndarray, relation: np.ndarray, hidden: np.ndarray, spans: np.ndarray, row: int
) -> bool:
    end, key = spans[0, row] + spans[1, row], np.int64(source[edge])
    if len(relation):
        key = key << RELATION_BITS | relation[edge]
    at = _lower_bound(hidden, spans[0, row], end, key)
    return bool(at < end and hidden[at] == key)


@kernel
def uniform(stream: np.uint64, counter: int) -> float:
    """Return a uniform random number in (0, 1) that depends only on `stream` and `counter`."""
    return float((np.int64(mix(stream, counter) >> np.uint64(12)) + 0.5) * 2.0**-52)


@kernel
def _choose(
    source: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
    hidden: np.ndarray,
    spans: np.ndarray,
    relation: np.ndarray,
    weight: np.ndarray,
    streams: np.ndarray,
    fan_out: int,
    strategy: int,
    corrects: bool,
    key: int,
    degree: np.ndarray,
    taken: np.ndarray,
    picks: np.ndarray,
    next_cost: np.ndarray,
) -> None:
    """Fill `degree`, `taken`, `picks` and `next_cost`.

    A row is scanned in full only if it has hidden edges, is sampled by weight, or has a fan-out too large for Floyd's
    algorithm. Otherwise its cost depends on the fan-out alone.
    """
    filled, costs = 0, np.empty(min(fan_out, len(picks)) if fan_out < _ALL else 0)
    for row in range(len(starts)):
        start, size, stream = starts[row], sizes[row], mix(np.uint64(key), streams[row])
        is_plain, degree[row], count = spans[1, row] == 0 and strategy != WEIGHTED, size, min(size, fan_out)
        if is_plain and (size <= fan_out or strategy == RECENT):
            for place in range(count):
                picks[filled + place] = start + size - count + place
        elif is_plain and fan_out <= MAX_FLOYD_FAN_OUT:
            for place in range(count):
                limit = size - count + place
                pick = start + int(uniform(stream, limit) * (limit + 1))
                for earlier in range(filled, filled + place):
                    pick = start + limit if picks[earlier] == pick else pick
                picks[filled + place] = pick
        else:
            # Give each edge an exponential random cost, and keep the cheapest in an insertion-sorted list
            # (Efraimidis and Spirakis, 2006).
            count, by_weight = 0, strategy == WEIGHTED and fan_out < _ALL and not (corrects and size <= fan_out)
            for edge in range(start, start + size):
                rate = weight[edge] if by_weight else 1.0
                if is_hidden(edge, source, relation, hidden, spans, row):
                    degree[row] -= 1
                elif rate > 0 and size <= fan_out:
                    picks[filled + count] = edge
                    count += 1
                elif rate > 0 and fan_out > 0:
                    cost = -float(edge) if strategy == RECENT else -np.log(uniform(stream, edge - start)) / rate
                    if count == fan_out:
                        next_cost[row] = min(next_cost[row], max(cost, costs[count - 1]))
                    if count < fan_out or cost < costs[count - 1]:
                        count = min(count + 1, fan_out)
                        place = count - 1
                        while place > 0 and costs[place - 1] > cost:
                            costs[place], picks[filled + place] = costs[place - 1], picks[filled + place - 1]
                            place -= 1
                        costs[place], picks[filled + place] = cost, edge
        taken[row] = count
        filled += count


@kernel
def _count_plain(
    source: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
    hidden: np.ndarray,
    spans: np.ndarray,
    relation: np.ndarray,
    nodes: np.ndarray,
    has_loops: np.ndarray,
    out: np.ndarray,
) -> None:
    for row in range(len(starts)):
        count = sizes[row]
        if has_loops[row] or spans[1, row]:
            for edge in range(starts[row], starts[row] + sizes[row]):
                is_loop = has_loops[row] and source[edge] == nodes[row]
                count -= is_loop or is_hidden(edge, source, relation, hidden, spans, row)
        out[row] = count


@kernel
def _sum_weights(
    source: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
    hidden: np.ndarray,
    spans: np.ndarray,
    relation: np.ndarray,
    nodes: np.ndarray,
    weight: np.ndarray,
    out: np.ndarray,
) -> None:
    for row in range(len(starts)):
        total, loop = 0.0, 1.0
        for edge in range(starts[row], starts[row] + sizes[row]):
            if spans[1, row] and is_hidden(edge, source, relation, hidden, spans, row):
                continue
            if source[edge] == nodes[row]:
                loop = weight[edge]
            else:
                total += weight[edge]
        out[row, 0], out[row, 1] = total, loop
