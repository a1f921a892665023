"""One graph of the multilevel hierarchy."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from raygnn.graph.format import chunks
from raygnn.graph.partition.adjacency import Adjacency, Block


@dataclass(frozen=True)
class Level:
    """A symmetric graph with node weights: the input, or a coarsened version of it. Self loops are ignored."""

    adjacency: Adjacency
    weighted: bool
    """Whether the adjacency's values are edge weights. Otherwise each edge weighs 1."""
    weights: np.ndarray
    """A row per node, with its share of each balanced quantity. Each column sums to 1, or to 0."""

    @property
    def nodes(self) -> int:
        return self.adjacency.nodes

    @cached_property
    def whole(self) -> Block:
        return self.adjacency.block(0, self.nodes, values=self.weighted)

    def blocks(self) -> Iterator[Block]:
        if self.adjacency.edges <= chunks.CHUNK_EDGES:
            return iter([self.whole])
        return self.adjacency.blocks(values=self.weighted)

    def totals(self, group: np.ndarray, groups: int) -> np.ndarray:
        """Sum the nodes' weights by group."""
        return np.stack([np.bincount(group, column, groups) for column in self.weights.T], axis=1)
