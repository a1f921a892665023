"""Presents the trial graph to the layer-wise engine, which checks, warms up and times a model on it."""

import numpy as np
import torch

from raygnn.fullgraph.exchange import SingleRankRing
from raygnn.fullgraph.hybrid.dependencies import Dependencies
from raygnn.fullgraph.traced.passes import Pass
from raygnn.fullgraph.traced.stack import Stack
from raygnn.fullgraph.workspace import Workspace
from raygnn.graph.compiled import offsets, ranges
from raygnn.graph.format.schema import Features
from raygnn.models.dims import ModelDims
from raygnn.models.trial_graph import TrialGraph
from raygnn.sampling.neighbourhoods import Neighbourhoods
from raygnn.sampling.partition import SampledNeighbors, SparseRows
from raygnn.spec.units import MB

_MOST_GENERATED_NODES, _DISTINCT_ROWS = 1024, 23


class TrialNeighbourhoods(Neighbourhoods):
    """A homogeneous `TrialGraph` with `nodes` nodes, whose in-degrees run from 0 to twice the mean `degree`.

    A large graph is made of interlinked copies of a small one, and a few feature rows are repeated. So it takes
    little memory whatever its size, and its edges do not depend on the features.
    """

    def __init__(self, nodes: int, degree: int, features: Features, entries: int) -> None:
        """If the features are sparse, each node has `entries` values that are not zero."""
        generated = min(nodes, _MOST_GENERATED_NODES)
        graph = TrialGraph(ModelDims.plain(), torch.device("cpu"), nodes=generated, max_degree=2 * degree)
        ((self._sources, targets, *_),) = graph.edges
        self._degree = np.bincount(targets, minlength=generated)
        self._indptr = offsets(self._degree)
        edges = nodes // generated * len(targets) + int(self._indptr[nodes % generated])
        super().__init__(nodes, edges, features, MB // 4, lambda: None)
        width = features.width if features.layout == "dense" else min(features.width, max(1, entries))
        self._values = graph.random_values(_DISTINCT_ROWS, width)

    def draw(self, nodes: np.ndarray, fan_out: int) -> SampledNeighbors:
        copy, original = np.divmod(nodes.astype(np.int64), len(self._degree))
        counts = self._degree[original] * (fan_out != 0)
        edges = ranges(self._indptr[original], counts)
        # Each edge comes from another copy, so that reads are scattered over memory as in a real graph.
        sources = self._sources[edges] + len(self._degree) * (np.repeat(copy, counts) + edges)
        return SampledNeighbors(self._degree[original], nodes.astype(np.int64), (sources % self.nodes).astype(np.int32))

    def degrees_with_loop(self, nodes: np.ndarray) -> np.ndarray:
        drawn = self.draw(nodes, -1)
        row = np.repeat(np.arange(len(nodes)), drawn.degree)
        return np.bincount(row, drawn.source != nodes[row], len(nodes)).astype(np.float32) + 1

    def rows(self, nodes: np.ndarray) -> np.ndarray | SparseRows:
        values = self._values[nodes % _DISTINCT_ROWS]
        if self.features.layout == "dense":
            return values
        width, entries = self.features.width, values.shape[1]
        columns = (nodes[:, None] + np.arange(entries) * (width // entries)) % width
        return SparseRows(np.full(len(nodes), entries, np.int32), columns.astype(np.int32).ravel(), values.ravel())

    def whole_pass(self, stack: Stack, workspace: Workspace) -> Pass:
        """Return a pass that computes every node at every level, on this trainer alone."""
        levels, nodes = stack.depth + 1, np.arange(self.nodes, dtype=np.int32)
        none = [[nodes[:0]]] * stack.depth
        dependencies = Dependencies(nodes, [self.nodes] * levels, [self.edges] * levels, [0] * levels, none, none)
        return Pass(stack, dependencies, self, workspace, SingleRankRing())
