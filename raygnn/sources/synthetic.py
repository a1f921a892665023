"""`graph.synthetic`: an undirected graph with power-law degrees and planted communities.

A node's class follows from its community, and its features are noise around a faint class centre, so a model
has to use the edges to do well.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from raygnn.graph.compiled import offsets
from raygnn.graph.format.chunks import EdgeChunk, EdgeSet, GraphInput, Labels, NodeSet, rows_per_chunk
from raygnn.graph.format.schema import EdgeName, FeatureGroup
from raygnn.sources.target_types import target_edge_types, target_node_type
from raygnn.spec.defaults.settings import settings_of
from raygnn.spec.errors import InputError
from raygnn.spec.graph import EDGE_TYPE, NODE_TYPE, Synthetic
from raygnn.spec.task import Task

_PAIRS_PER_CHUNK = 500_000
_DEGREE_EXPONENT, _LARGEST_WEIGHT = 1.8, 600
_NODES_PER_COMMUNITY = 1064
_TICKETS_PER_WEIGHT = 4


class SyntheticGraph:
    """The `Source` that generates a graph from `graph.synthetic` and its seed."""

    def __init__(self, spec: Synthetic, task: Task) -> None:
        self._spec, self._task = spec, task
        if not (task.holds_out_edges or (task.takes("class") and not task.on_edges)):
            raise InputError(f"task: graph.synthetic has no labels for {task.name}. It has classes of nodes, and links")

    def fingerprint(self) -> Any:
        return settings_of(self._spec)

    @contextmanager
    def open(self, scratch: Path) -> Iterator[GraphInput]:
        spec = self._spec
        communities = spec.communities or max(spec.classes, round(spec.nodes / _NODES_PER_COMMUNITY))
        community = self._stream("communities").integers(communities, size=spec.nodes)
        y = (community % spec.classes).astype(np.int32)
        nodes = NodeSet(
            NODE_TYPE,
            spec.nodes,
            [FeatureGroup("x", spec.features)],
            lambda: self._features(y),
            lambda *_: "graph.synthetic.signal",
        )
        name = EdgeName(NODE_TYPE, EDGE_TYPE, NODE_TYPE)
        edges = EdgeSet(name, lambda: self._edges(community), undirected=True, generated=True)
        if self._task.holds_out_edges:
            labels = Labels(
                NODE_TYPE, [], None, None, "graph.synthetic", edges=target_edge_types(self._task, [name], ())
            )
        else:
            node_type = target_node_type(self._task, [NODE_TYPE], [])
            labels = Labels(node_type, list(range(spec.classes)), y, None, "graph.synthetic")
        yield GraphInput([nodes], [edges], labels, [])

    def _stream(self, name: str) -> np.random.Generator:
        return np.random.default_rng([self._spec.seed, *name.encode()])

    def _features(self, y: np.ndarray) -> Iterator[np.ndarray]:
        spec, random = self._spec, self._stream("features")
        centres = spec.signal * random.standard_normal((spec.classes, spec.features), np.float32)
        step = rows_per_chunk(spec.features)
        for start in range(0, spec.nodes, step):
            classes = y[start : start + step]
            yield centres[classes] + random.standard_normal((len(classes), spec.features), np.float32)

    def _edges(self, community: np.ndarray) -> Iterator[EdgeChunk]:
        """Yield random edges whose ends are drawn in proportion to a power-law weight for each node.

        `owner` lists each node once for each of its *tickets*, whose number is proportional to its weight. So a uniform
        draw from `owner`, or from one community's part of it, is a weighted draw of a node.
        """
        spec, random = self._spec, self._stream("edges")
        weight = np.minimum((1 - random.random(spec.nodes)) ** (-1 / _DEGREE_EXPONENT), _LARGEST_WEIGHT)
        tickets = np.rint(weight * _TICKETS_PER_WEIGHT).astype(np.int64)
        by_community = np.argsort(community, kind="stable").astype(np.int32)
        owner = np.repeat(by_community, tickets[by_community])
        first_ticket = offsets(np.bincount(community, tickets).astype(np.int64))
        pairs = round(spec.nodes * spec.degree / 2)
        for done in range(0, pairs, _PAIRS_PER_CHUNK):
            size = min(_PAIRS_PER_CHUNK, pairs - done)
            source = owner[random.integers(len(owner), size=size)]
            anywhere, home = random.random(size) < spec.mixing, community[source]
            low = np.where(anywhere, 0, first_ticket[home])
            high = np.where(anywhere, len(owner), first_ticket[home + 1])
            target = owner[random.integers(low, high)]
            yield EdgeChunk(source[source != target], target[source != target])
