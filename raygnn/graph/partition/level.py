"""One graph of the multilevel hierarchy, and the order in which tasks sweep over it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raygnn.graph.compiled import mixed, offsets, read_only
from raygnn.graph.dataflow.adjacency import Adjacency, EdgeRange
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.steps import Pieces
from raygnn.graph.format import chunks

IMBALANCE = 0.05
QUANTITIES = 3
"""Nodes, incoming edges and training seeds are balanced."""
_WAVES = 4


class Rows(NamedTuple):
    """The edges of consecutive nodes, from `start` on, in memory."""

    start: int
    indptr: np.ndarray
    source: np.ndarray
    weight: np.ndarray
    """Empty if each edge weighs 1."""

    @classmethod
    def read(cls, span: EdgeRange) -> "Rows":
        weight = span.columns["weight"].read() if "weight" in span.columns else np.empty(0, np.float32)
        return cls(span.start, offsets(span.degree.read()), span.columns["source"].read(), weight)


@dataclass(frozen=True)
class NodeWeights:
    """How much of each balanced quantity some nodes have."""

    counts: StoredArray
    """A row for each node."""
    totals: np.ndarray
    """The sums over the whole graph, or 1 where that is 0."""

    def __len__(self) -> int:
        return len(self.counts)

    def of(self, span: EdgeRange) -> "NodeWeights":
        return NodeWeights(self.counts.view(span.start, span.stop), self.totals)

    def shares(self) -> np.ndarray:
        """Read the counts as fractions of the totals."""
        return read_only(self.counts.read() / self.totals)


@dataclass(frozen=True)
class Level:
    """A symmetric graph with node weights: the input, or a coarsened version of it. Self loops are ignored."""

    adjacency: Adjacency
    """Its columns are `source`, and in a coarse graph `weight`, as float32."""
    weights: NodeWeights
    pieces: Sequence[Pieces]
    """What to drop once the level has been used."""

    @property
    def nodes(self) -> int:
        return self.adjacency.nodes

    @property
    def size(self) -> int:
        return self.nodes + self.adjacency.edges


def waves(spans: Sequence[EdgeRange], sweep: int) -> list[list[EdgeRange]]:
    """Divide ranges into the waves of one sweep. A wave's tasks run at once, and see the moves of earlier waves.

    Each sweep has other waves, so that two ranges do not keep reacting to each other's stale state. Waves have an even
    number of ranges, which keeps two workers busy, unless there are too few for that.
    """
    order = np.argsort(mixed(sweep, np.arange(len(spans))))
    width = 1 if len(spans) < _WAVES else 2 * -(-len(spans) // (2 * _WAVES))
    return [[spans[at] for at in sorted(order[first : first + width])] for first in range(0, len(spans), width)]


def range_edges(edges: int) -> int:
    """Return how many edges a range of a level should have. Small levels get small ranges, to fill their waves."""
    return min(max(edges // (4 * _WAVES), chunks.CHUNK_EDGES // 2), chunks.edges_per_task(edges))


def table_slots(keys: int) -> int:
    """Return the size of a hash table for so many keys: a power of two that leaves at least half of it empty."""
    return 1 << max(2 * keys, 1024).bit_length()
