"""`graph.synthetic`: an undirected graph with power-law degrees and planted communities.

A node's class follows from its community, and its features are noise around a faint class centre, so a model
has to use the edges to do well.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from raygnn.graph.compiled import offsets, read_only
from raygnn.graph.dataflow import tasks
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Outputs
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.dataflow.tasks import Block, spans, task
from raygnn.graph.format.chunks import EdgeChunk, EdgeSet, GraphInput, Labels, NodeSet, rows_per_chunk, rows_per_task
from raygnn.graph.format.schema import EdgeName, FeatureGroup
from raygnn.graph.prefetch import look_up
from raygnn.sources.target_types import target_edge_types, target_node_type
from raygnn.spec.defaults.settings import settings_of
from raygnn.spec.errors import InputError
from raygnn.spec.graph import EDGE_TYPE, NODE_TYPE, Synthetic
from raygnn.spec.task import Task

_PAIRS_PER_CHUNK = 500_000
_DEGREE_EXPONENT, _LARGEST_WEIGHT = 1.8, 600
_NODES_PER_COMMUNITY = 1064
_TICKETS_PER_WEIGHT = 4
_BYTES_PER_NODE = 88  # while the tickets are made


class SyntheticGraph:
    """The `Source` that generates a graph from `graph.synthetic` and its seed."""

    def __init__(self, spec: Synthetic, task: Task) -> None:
        self._spec, self._task = spec, task
        if not (task.holds_out_edges or (task.takes("class") and not task.on_edges)):
            raise InputError(f"task: graph.synthetic has no labels for {task.name}. It has classes of nodes, and links")

    @property
    def has_relations(self) -> bool:
        return False

    def fingerprint(self) -> Any:
        return settings_of(self._spec)

    @contextmanager
    def open(self, steps: Steps) -> Iterator[GraphInput]:
        spec, drawn = self._spec, steps.run("generating the graph", _first_tasks(self._spec))
        y = drawn[0]["community"].map(lambda community: community % spec.classes, np.int32)
        features = [
            Block(partial(_features, spec, state, y.view(start, stop)), stop - start)
            for (start, stop), state in zip(_feature_spans(spec), drawn[1]["states"], strict=True)
        ]
        groups = [FeatureGroup("x", spec.features)]
        nodes = NodeSet(NODE_TYPE, spec.nodes, groups, features, lambda *_: "graph.synthetic.signal")
        tables = [drawn[0][table] for table in _Tickets._fields]
        needs = tasks.Needs(sum(table.nbytes for table in tables))
        blocks = [
            Block(partial(_edges, spec, state, stop - start, tables), stop - start, needs)
            for (start, stop), state in zip(_pair_spans(spec), drawn[0]["states"], strict=True)
        ]
        name = EdgeName(NODE_TYPE, EDGE_TYPE, NODE_TYPE)
        edges = EdgeSet(name, blocks, undirected=True, generated=True)
        if self._task.holds_out_edges:
            labels = Labels(
                NODE_TYPE, [], None, None, "graph.synthetic", edges=target_edge_types(self._task, [name], ())
            )
        else:
            node_type = target_node_type(self._task, [NODE_TYPE], [])
            labels = Labels(node_type, list(range(spec.classes)), y, None, "graph.synthetic")
        yield GraphInput([nodes], [edges], labels, [])


class _Tickets(NamedTuple):
    """The tables from which edges are drawn, with ends in proportion to a power-law weight for each node.

    `owner` lists each node once for each of its *tickets*, whose number is proportional to its weight. So a uniform
    draw from `owner`, or from one community's part of it, is a weighted draw of a node.
    """

    community: np.ndarray
    owner: np.ndarray
    first_ticket: np.ndarray

    def draw(self, mixing: float, random: np.random.Generator, pairs: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the sources of some edges, and the tickets of their targets."""
        source = look_up(self.owner, random.integers(len(self.owner), size=pairs))
        anywhere, home = random.random(pairs) < mixing, look_up(self.community, source)
        low = np.where(anywhere, 0, self.first_ticket[home])
        high = np.where(anywhere, len(self.owner), self.first_ticket[home + 1])
        return source, random.integers(low, high)


def _stream(spec: Synthetic, name: str, state: Any = None) -> np.random.Generator:
    random = np.random.default_rng([spec.seed, *name.encode()])
    random.bit_generator.state = state or random.bit_generator.state
    return random


def _pair_spans(spec: Synthetic) -> list[tuple[int, int]]:
    return spans(round(spec.nodes * spec.degree / 2), _PAIRS_PER_CHUNK)


def _feature_spans(spec: Synthetic) -> list[tuple[int, int]]:
    return spans(spec.nodes, rows_per_task(spec.features))


def _first_tasks(spec: Synthetic) -> list[tasks.Task[Outputs]]:
    """The edges are one stream of random numbers, and the features another.

    These tasks run through them once, and note the generator's state at the start of each block.
    """
    edges = task(_BYTES_PER_NODE * spec.nodes + 64 * _pair_spans(spec)[0][1], _edge_states, spec)
    return [edges, task(4 * spec.features * _feature_spans(spec)[0][1], _feature_states, spec)]


def _edge_states(spec: Synthetic) -> Outputs:
    communities = spec.communities or max(spec.classes, round(spec.nodes / _NODES_PER_COMMUNITY))
    community = _stream(spec, "communities").integers(communities, size=spec.nodes).astype(np.int32)
    random = _stream(spec, "edges")
    weight = np.minimum((1 - random.random(spec.nodes)) ** (-1 / _DEGREE_EXPONENT), _LARGEST_WEIGHT)
    counts = np.rint(weight * _TICKETS_PER_WEIGHT).astype(np.int64)
    del weight
    by_community = np.argsort(community, kind="stable").astype(np.int32)
    first_ticket = offsets(np.bincount(community, counts).astype(np.int64))
    tickets = _Tickets(*map(read_only, (community, np.repeat(by_community, counts[by_community]), first_ticket)))
    states = [random.bit_generator.state]
    for start, stop in _pair_spans(spec)[:-1]:
        tickets.draw(spec.mixing, random, stop - start)
        states.append(random.bit_generator.state)
    return tickets._asdict() | {"states": states}


def _edges(spec: Synthetic, state: Any, pairs: int, tables: list[StoredArray]) -> Iterator[EdgeChunk]:
    tickets = _Tickets(*(table.whole() for table in tables))
    source, ticket = tickets.draw(spec.mixing, _stream(spec, "edges", state), pairs)
    target = look_up(tickets.owner, ticket)
    yield EdgeChunk(source[source != target], target[source != target])


def _centres(spec: Synthetic, random: np.random.Generator) -> np.ndarray:
    return spec.signal * random.standard_normal((spec.classes, spec.features), np.float32)


def _feature_states(spec: Synthetic) -> Outputs:
    _centres(spec, random := _stream(spec, "features"))
    states = [random.bit_generator.state]
    for start, stop in _feature_spans(spec)[:-1]:
        random.standard_normal((stop - start, spec.features), np.float32)
        states.append(random.bit_generator.state)
    return {"states": states}


def _features(spec: Synthetic, state: Any, y: StoredArray) -> Iterator[np.ndarray]:
    centres, random = _centres(spec, _stream(spec, "features")), _stream(spec, "features", state)
    for classes in y.chunks(rows_per_chunk(spec.features)):
        yield centres[classes] + random.standard_normal((len(classes), spec.features), np.float32)
