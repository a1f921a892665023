"""Finds the rows that each trainer computes, receives and sends in a pass, from the wanted outputs downwards.

The trainers work this out together, each in a `Collective`. So the same code runs over a process group, and for all
ranks in one process.
"""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import numpy as np

from raygnn.fullgraph.hybrid.caching import Caching
from raygnn.fullgraph.hybrid.costs import Costs
from raygnn.fullgraph.hybrid.splitting import Split
from raygnn.graph.compiled import id_dtype
from raygnn.planning.memory.whole_graph import EDGE_BYTES
from raygnn.sampling.neighbourhoods import Neighbourhoods
from raygnn.storage.space import Space

_Result = TypeVar("_Result")
Collective: TypeAlias = Generator[list[np.ndarray], list[np.ndarray], _Result]
"""One rank's part of a joint computation, as a generator. Each `yield` is an all-to-all of one array for each rank."""
_Choice = Callable[[int, np.ndarray, np.ndarray], np.ndarray]
_MIXING_MARGIN = 0.95  # Exchanging even a few rows makes trainers wait for each other, which the costs omit.
ONCE = "once"
"""The strategy of a pass that runs once. It sends as few bytes as it can without more than doubling the work."""


@dataclass(frozen=True)
class Dependencies:
    """What one trainer computes, receives and sends. The lists are indexed by level, and nodes are global ids."""

    nodes: np.ndarray
    """The nodes computed here, those of the highest level first. A node computed at a level is so at all below."""
    ends: list[int]
    """Level `l` computes `nodes[: ends[l]]`. The last level's nodes are in ascending order."""
    edges: list[int]
    """The number of edges into each level's nodes."""
    cached: list[int]
    """How many of each level's nodes another trainer owns."""
    received: list[list[np.ndarray]]
    """The nodes whose messages arrive, by level and then by rank. `sent` is arranged in the same way."""
    sent: list[list[np.ndarray]]

    def seconds(self, costs: Costs) -> float:
        """Predict this trainer's time for a pass."""
        total = costs.computing_s(self.ends, self.edges)
        for level, (received, sent) in enumerate(zip(self.received, self.sent, strict=True)):
            if rows := max(_total(received), _total(sent)):
                own_edges = self.edges[level + 1] * self.ends[level] / (self.ends[level] + _total(received))
                total += costs.waiting_s(level, rows, len(sent) - 1, own_edges * costs.edge_s[level + 1])
        return total

    def size(self, costs: Costs) -> int:
        """Return the bytes of this trainer's tables, buffers and edges."""
        moved = [_total(received) + _total(sent) for received, sent in zip(self.received, self.sent, strict=True)]
        tables = np.dot(self.ends, costs.held_bytes) + np.dot(moved, costs.message_bytes)
        return int(tables + EDGE_BYTES * sum(self.edges))


class DependencyFinder:
    """Works out one rank's `Dependencies`, together with the other ranks."""

    def __init__(
        self, graph: Neighbourhoods, bounds: Sequence[int], rank: int, costs: Costs, space: Space, room: int
    ) -> None:
        """Rank `r` owns the global ids from `bounds[r]` up to `bounds[r + 1]`. `room` is its memory for tables."""
        self._graph, self._bounds, self._rank = graph, bounds, rank
        self._costs, self._space, self._room = costs, space, room

    def decide(self, wanted: np.ndarray, strategy: str) -> Collective[tuple[Dependencies, Split]]:
        """Return the dependencies of `wanted`, which are this rank's own nodes, and a summary over all ranks.

        The strategy `hybrid` predicts the slowest trainer's time without caching, with whole levels cached, and with
        the greedy choice, and keeps the best that fits.
        """
        plain = yield from self._trace(wanted, _everything if strategy == "cache" else _nothing)
        best, seconds = plain, (yield from self._slowest(plain.seconds(self._costs)))
        if strategy == "hybrid" and len(self._bounds) > 2:
            spare, plain_s = max(0, self._room - plain.size(self._costs)), seconds
            for way, margin in (("wholly", 1), ("greedily", _MIXING_MARGIN)):
                caching = Caching(self._graph, self._costs, self._space, spare, plain_s)
                other = yield from self._trace(wanted, getattr(caching, way))
                fits = other.size(self._costs) <= max(self._room, plain.size(self._costs))
                other_s = yield from self._slowest(other.seconds(self._costs) if fits else math.inf)
                if other_s < margin * seconds:
                    best, seconds = other, other_s
        if strategy == ONCE and len(self._bounds) > 2:
            best = yield from self._with_fewer_bytes(wanted, plain)
            seconds = yield from self._slowest(best.seconds(self._costs))
        counts = np.array([best.cached[:-1], list(map(_total, best.received))], np.int64).reshape(2, -1)
        cached, received = np.sum((yield [counts.ravel()] * (len(self._bounds) - 1)), axis=0).reshape(2, -1).tolist()
        moving = [level for level, trips in enumerate(self._costs.trips) if trips]
        split = {level + 1: (cached[level], received[level]) for level in moving}
        return best, Split(split, np.diff(self._bounds).tolist(), seconds)

    def _with_fewer_bytes(self, wanted: np.ndarray, plain: Dependencies) -> Collective[Dependencies]:
        """Compute rows here, instead of receiving them, where their inputs are on this machine already.

        All levels are tried first, then only the features. `plain` receives every row, and is kept if neither helps.
        """
        graph, costs = self._graph, self._costs
        is_spread, least, plain_s = yield from self._most(graph.is_spread, *self._bytes_and_work(plain))
        if not (is_spread and least):
            return plain
        room = math.inf if self._space.can_spill else max(self._room, plain.size(costs))
        caching = Caching(graph, costs, self._space, room, plain_s)

        def features(level: int, nodes: np.ndarray, present: np.ndarray) -> np.ndarray:
            return nodes[:0] if level else nodes[graph.has_rows(nodes)]

        def all_levels(level: int, nodes: np.ndarray, present: np.ndarray) -> np.ndarray:
            return (caching.wholly if level and graph.has_all_edges else features)(level, nodes, present)

        for choose in (all_levels, features):
            other = yield from self._trace(wanted, choose)
            is_too_large, sent, work_s = yield from self._most(other.size(costs) > room, *self._bytes_and_work(other))
            if sent < least and work_s <= 2 * plain_s and not is_too_large:
                return other
        return plain

    def _bytes_and_work(self, found: Dependencies) -> tuple[float, float]:
        """Return the bytes of messages and features that this rank receives, and its time for computing."""
        graph, costs = self._graph, self._costs
        fetched = np.count_nonzero(~graph.has_rows(found.nodes)) * graph.row_bytes
        messages = np.dot(list(map(_total, found.received)), costs.message_bytes)
        return float(fetched + messages), costs.computing_s(found.ends, found.edges)

    def _most(self, *values: float) -> Collective[list[float]]:
        """Return the maximum of each value over the ranks."""
        return np.max((yield [np.array(values, np.float64)] * (len(self._bounds) - 1)), axis=0).tolist()

    def _slowest(self, seconds: float) -> Collective[float]:
        return (yield from self._most(seconds))[0]

    def _trace(self, wanted: np.ndarray, choose: _Choice) -> Collective[Dependencies]:
        """Walk down the levels from `wanted`, caching what `choose` picks. Rows that no output needs are left out."""
        graph, depth, dtype = self._graph, self._costs.depth, id_dtype(self._graph.nodes)
        first, last = self._bounds[self._rank : self._rank + 2]
        computed, needed = np.zeros((2, graph.nodes), np.bool_)
        edges, received, sent, groups = [0] * (depth + 1), [], [], []

        def compute(nodes: np.ndarray, level: int) -> np.ndarray:
            nodes = nodes[~computed[nodes]].astype(dtype)
            computed[nodes] = needed[nodes] = True
            for _, _, source in graph.batches(nodes) if level else ():
                needed[source] = True
                edges[level] += len(source)
            return nodes

        groups.append(np.sort(compute(wanted, depth)))
        for level in reversed(range(depth)):
            edges[level] = edges[level + 1] * (level > 0)
            missing = np.flatnonzero(needed & ~computed).astype(dtype)
            is_own = (first <= missing) & (missing < last)
            here, remote = [compute(missing[is_own], level)], missing[~is_own]
            is_constant = self._costs.trips[level] == 0
            here.append(compute(remote if is_constant else choose(level, remote, needed), level))
            remote = remote[~computed[remote]]
            received.append(np.split(self._space.copy(remote), np.searchsorted(remote, self._bounds[1:-1])))
            sent.append([self._space.copy(nodes) for nodes in (yield received[-1])])
            here += [compute(nodes, level) for nodes in sent[-1]]
            groups.append(np.sort(np.concatenate(here)))
        ends = np.cumsum(list(map(len, groups)))[::-1].tolist()
        cached = np.cumsum([np.count_nonzero((each < first) | (each >= last)) for each in groups])[::-1].tolist()
        return Dependencies(self._space.copy(np.concatenate(groups)), ends, edges, cached, received[::-1], sent[::-1])


def run_in_process(collectives: Sequence[Collective[_Result]]) -> list[_Result]:
    """Run all ranks' generators in this process."""
    incoming: list[list[np.ndarray] | None] = [None] * len(collectives)
    while True:
        outgoing, results = [], []
        for collective, arrays in zip(collectives, incoming, strict=True):
            try:
                outgoing.append(next(collective) if arrays is None else collective.send(arrays))
            except StopIteration as end:
                results.append(end.value)
        if results:
            return results
        incoming = [list(arrays) for arrays in zip(*outgoing, strict=True)]


def _nothing(level: int, nodes: np.ndarray, present: np.ndarray) -> np.ndarray:
    return nodes[:0]


def _everything(level: int, nodes: np.ndarray, present: np.ndarray) -> np.ndarray:
    return nodes


def _total(arrays: Sequence[np.ndarray]) -> int:
    return sum(map(len, arrays))
