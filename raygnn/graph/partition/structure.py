"""What a partitioner is given, and what it returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from raygnn.graph.dataflow.adjacency import Adjacency
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.format.chunks import NodeSet


@dataclass(frozen=True)
class TypedEdges:
    """The edges of one type, by input id."""

    source_type: int
    target_type: int
    adjacency: Adjacency
    symmetric: bool
    """Whether both ends are of one type, and every edge has its reverse."""


@dataclass(frozen=True)
class Structure:
    """The graph that is to be partitioned."""

    nodes: Sequence[NodeSet]
    edges: Sequence[TypedEdges]
    seed_type: int
    count_seeds: Callable[[], StoredArray]
    """Runs the steps that count the training seeds of each node of `seed_type`."""
    notes: list[str]
    """What the user should be told. A partitioner may add to it."""


Partitioner: TypeAlias = Callable[[Steps, Structure, int], list[StoredArray]]
"""Divides a graph into two or more partitions. It returns each node's partition as int16, by node type."""
