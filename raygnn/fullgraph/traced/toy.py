"""A random graph in memory, on which a model is tried out and timed."""

import numpy as np

from raygnn.fullgraph.exchange import SingleRankRing
from raygnn.fullgraph.hybrid.dependencies import Dependencies
from raygnn.fullgraph.traced.passes import Pass
from raygnn.fullgraph.traced.stack import Stack
from raygnn.fullgraph.workspace import Workspace
from raygnn.graph.compiled import offsets
from raygnn.graph.format.schema import Features
from raygnn.sampling.neighbourhoods import Neighbourhoods
from raygnn.sampling.partition import Drawn, SparseRows
from raygnn.spec.units import MB

_DISTINCT_ROWS = 23


class ToyGraph(Neighbourhoods):
    """Directed, with degrees from 0 to twice the mean, and the same every time."""

    def __init__(self, nodes: int, degree: int, features: Features, entries: int) -> None:
        """A node with sparse features has this many `entries`."""
        self._degree = np.arange(nodes) % (2 * degree + 1)
        super().__init__(nodes, int(self._degree.sum()), features, MB // 4, lambda: None)
        random = np.random.default_rng(0)
        width = features.width if features.layout == "dense" else min(features.width, max(1, entries))
        self._values = random.uniform(0.05, 1, (_DISTINCT_ROWS, width)).astype(np.float32)  # Fit for a logarithm.
        self._columns = np.stack([random.choice(features.width, width, replace=False) for _ in self._values])

    def draw(self, nodes: np.ndarray, fan_out: int) -> Drawn:
        degree = self._degree[nodes]
        counts = degree * (fan_out != 0)
        place = np.arange(counts.sum()) - np.repeat(offsets(counts)[:-1], counts)
        scrambled = (np.repeat(nodes, counts).astype(np.int64) * 31 + place * 1009 + 1) ** 2 // 7
        return Drawn(degree, nodes.astype(np.int64), (scrambled % self.nodes).astype(np.int32))

    def degrees_with_loop(self, nodes: np.ndarray) -> np.ndarray:
        drawn = self.draw(nodes, -1)
        row = np.repeat(np.arange(len(nodes)), drawn.degree)
        return np.bincount(row, drawn.source != nodes[row], len(nodes)).astype(np.float32) + 1

    def rows(self, nodes: np.ndarray) -> np.ndarray | SparseRows:
        values = self._values[nodes % _DISTINCT_ROWS]
        if self.features.layout == "dense":
            return values
        columns = self._columns[nodes % _DISTINCT_ROWS].astype(np.int32)
        return SparseRows(np.full(len(nodes), values.shape[1], np.int32), columns.ravel(), values.ravel())

    def whole_pass(self, stack: Stack, workspace: Workspace) -> Pass:
        """Over every node at every level."""
        levels, nodes = stack.depth + 1, np.arange(self.nodes, dtype=np.int32)
        none = [[nodes[:0]]] * stack.depth
        dependencies = Dependencies(nodes, [self.nodes] * levels, [self.edges] * levels, [0] * levels, none, none)
        return Pass(stack, dependencies, self, workspace, SingleRankRing())
