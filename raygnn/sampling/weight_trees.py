"""Weighted sampling without replacement from a hub, in time that grows with the logarithm of its degree.

A hub has a binary tree of sums of its weights, with a leaf for each `LEAF` edges. The edges that may still be drawn are
a few *gaps* between those that are hidden or drawn already. A draw picks a gap by its total weight, descends the tree
to an edge, and splits the gap there. Sums are only ever added: subtracting a huge weight from a running total, as
cumulative weights would need, rounds the small ones away.

The tree is stored in order: the node over the `width` leaves from `leaf` on is entry `2 * leaf + width - 1`. Only nodes
whose edges all lie in a gap are read, so edges that are too late for a seed have no effect on its sample.
"""

import numpy as np

from raygnn.graph.compiled import kernel, mix, offsets, read_only
from raygnn.sampling import constrained
from raygnn.sampling.constrained import Choice, Rows, uniform
from raygnn.sampling.hubs import LEAST_HUB_DEGREE

LEAF = 16
_SCANS_PER_DRAW = 32  # A draw from the tree takes about as long as scanning this many edges.


def choose(
    rows: Rows, weight: np.ndarray, streams: np.ndarray, fan_out: int, key: int, hub_degree: int, corrects: bool
) -> Choice:
    """Sample by weight, as `constrained.choose` does. It scans the rows that are not hubs, and the rest use a tree."""
    is_hub = (rows.sizes > max(hub_degree, LEAST_HUB_DEGREE, _SCANS_PER_DRAW * fan_out)) & (fan_out > 0)
    if not is_hub.any():
        return constrained.choose(rows, weight, streams, fan_out, key, constrained.WEIGHTED, corrects)
    few = constrained.choose(rows.only(~is_hub), weight, streams[~is_hub], fan_out, key, constrained.WEIGHTED, corrects)
    many = _choose_from_hubs(rows.only(is_hub), weight, streams[is_hub], fan_out, key, hub_degree, corrects)
    degree, taken = (_merged(is_hub, *pair) for pair in zip(few[:2], many[:2], strict=True))
    of_hub = np.repeat(is_hub, taken)
    return Choice(degree, taken, *(_merged(of_hub, *pair) for pair in zip(few[2:], many[2:], strict=True)))


def build(weight: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the trees of these rows, one after another, and where each begins. They take a byte for each edge."""
    firsts = offsets(sizes // LEAF * 2)
    trees = np.zeros(firsts[-1])
    _build(read_only(weight), starts, sizes, firsts, trees)
    return trees, firsts


def _choose_from_hubs(
    rows: Rows, weight: np.ndarray, streams: np.ndarray, fan_out: int, key: int, hub_degree: int, corrects: bool
) -> Choice:
    (trees, firsts), (bounds, hidden) = rows.index.weight_trees(rows.starts, hub_degree), rows.index.hidden_places(rows)
    degree, streams = rows.sizes - np.diff(bounds), streams.astype(np.uint64)
    hidden = hidden[np.lexsort((hidden, np.repeat(np.arange(len(degree)), np.diff(bounds))))]
    taken, picks, next_cost = np.empty_like(degree), np.empty(len(degree) * fan_out, np.int64), np.empty(len(degree))
    arrays = read_only(weight), rows.starts, rows.sizes, trees, firsts, bounds, hidden, streams
    _draw(*arrays, fan_out, key, taken, picks, next_cost)
    picks = picks[: taken.sum()]
    chosen = weight[picks]
    return Choice(degree, taken, picks, constrained.corrected(chosen, degree, taken, next_cost) if corrects else chosen)


def _merged(is_second: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    merged = np.empty(len(is_second), first.dtype)
    merged[~is_second], merged[is_second] = first, second
    return merged


@kernel
def _build(weight: np.ndarray, starts: np.ndarray, sizes: np.ndarray, firsts: np.ndarray, trees: np.ndarray) -> None:
    for row in range(len(starts)):
        tree, leaves, width = trees[firsts[row] :], sizes[row] // LEAF, 2
        for place in range(leaves * LEAF):
            tree[place // LEAF * 2] += weight[starts[row] + place]
        while width <= leaves:
            for node in range(width - 1, 2 * leaves - width, 2 * width):
                tree[node] = tree[node - width // 2] + tree[node + width // 2]
            width *= 2


@kernel
def _piece(weight: np.ndarray, tree: np.ndarray, low: int, high: int) -> tuple[int, float]:
    """Return the length and the weight of the largest node, or else the one edge, that starts the gap `low:high`."""
    if low % LEAF or low + LEAF > high:
        return 1, weight[low] * 1.0
    leaf, width = low // LEAF, 1
    while leaf & width == 0 and low + 2 * width * LEAF <= high:
        width *= 2
    return width * LEAF, tree[2 * leaf + width - 1]


@kernel
def _total(weight: np.ndarray, tree: np.ndarray, low: int, high: int) -> float:
    total = 0.0
    while low < high:
        length, part = _piece(weight, tree, low, high)
        low, total = low + length, total + part
    return total


@kernel
def _find(weight: np.ndarray, tree: np.ndarray, low: int, high: int, target: float) -> int:
    """Return the edge at which a gap's running sum passes `target`. However sums round, its weight is not 0."""
    while high - low > 1:
        at, end = low, high
        while at < end and target >= 0:
            length, part = _piece(weight, tree, at, end)
            if length == end - at and at == low and length > 1:  # The gap is one node, so open it.
                length, part = _piece(weight, tree, at, end - 1)
            if part > 0:
                found, found_length, left = at, length, target
                target -= part
            at += length
        low, high, target = found, found + found_length, left
    return low


@kernel
def _draw(
    weights: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
    trees: np.ndarray,
    firsts: np.ndarray,
    bounds: np.ndarray,
    hidden: np.ndarray,
    streams: np.ndarray,
    fan_out: int,
    key: int,
    taken: np.ndarray,
    picks: np.ndarray,
    next_cost: np.ndarray,
) -> None:
    """Fill `taken`, `picks` and `next_cost`.

    Had each edge an exponential cost, as in a scan, each cost would exceed the one before it by an exponential number
    whose rate is the weight that is left. That gives `next_cost` the distribution that it has there.
    """
    most, filled = fan_out + 1, 0
    for row in range(len(starts)):
        most = max(most, fan_out + 1 + bounds[row + 1] - bounds[row])
    lows, highs, totals = np.empty(most, np.int64), np.empty(most, np.int64), np.empty(most)
    for row in range(len(starts)):
        weight, tree, stream = weights[starts[row] :], trees[firsts[row] :], mix(np.uint64(key), streams[row])
        gaps, first, cost = bounds[row + 1] - bounds[row] + 1, filled, 0.0
        for gap in range(gaps):
            lows[gap] = hidden[bounds[row] + gap - 1] + 1 if gap else 0
            highs[gap] = hidden[bounds[row] + gap] if gap < gaps - 1 else sizes[row]
            totals[gap] = _total(weight, tree, lows[gap], highs[gap])
        for turn in range(fan_out + 1):
            left = 0.0
            for gap in range(gaps):
                left += totals[gap]
            cost = cost - np.log(uniform(stream, 3 * turn)) / left if left > 0 else np.inf
            if left == 0 or turn == fan_out:
                break
            target, chosen = left * uniform(stream, 3 * turn + 1), 0
            for gap in range(gaps):
                chosen = gap if target >= 0 and totals[gap] > 0 else chosen
                target -= totals[gap]
            low, high = lows[chosen], highs[chosen]
            place = _find(weight, tree, low, high, totals[chosen] * uniform(stream, 3 * turn + 2))
            highs[chosen], totals[chosen] = place, _total(weight, tree, low, place)
            lows[gaps], highs[gaps], totals[gaps] = place + 1, high, _total(weight, tree, place + 1, high)
            picks[filled] = starts[row] + place
            gaps, filled = gaps + 1, filled + 1
        taken[row], next_cost[row] = filled - first, cost
