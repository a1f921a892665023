"""What a source hands to the store's builder.

Nodes are numbered from 0 within their type, in the order of the input: their *input ids*. Whatever has one
value per node is an array. Edges and features are streams, which may be opened more than once.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from raygnn.graph.manifest import FeatureGroup
from raygnn.spec.units import MB

CHUNK_EDGES = 1_000_000
CHUNK_BYTES = 16 * MB
NODE_TYPE, EDGE_TYPE = "node", "to"  # the types of a homogeneous graph

FeatureChunk: TypeAlias = np.ndarray | csr_array


@dataclass(frozen=True)
class EdgeChunk:
    source: np.ndarray
    target: np.ndarray


@dataclass(frozen=True)
class NodeSet:
    name: str
    count: int
    groups: list[FeatureGroup]
    features: Callable[[], Iterator[FeatureChunk]]
    locate: Callable[[int, int], str]
    """Says where the feature at (input id, column) stands in the user's files."""
    ids: pa.ChunkedArray | None = None
    """The user's ids, unless those are the input ids."""

    @property
    def width(self) -> int:
        return sum(group.width for group in self.groups)


@dataclass(frozen=True)
class EdgeSet:
    name: str
    source_type: str
    target_type: str
    chunks: Callable[[], Iterator[EdgeChunk]]
    undirected: bool = False
    generated: bool = False
    """Whether raygnn made the edges up, so that the user need not hear of repeats."""


@dataclass(frozen=True)
class Labels:
    node_type: str
    classes: list[str] | list[int] | list[bool]
    y: np.ndarray
    """An index into `classes`, or -1."""
    split: np.ndarray | None
    """An index into `manifest.SPLITS`, if the input has a split of its own."""
    origin: str
    are_read: bool = True

    @classmethod
    def none(cls, nodes: NodeSet, classes: Sequence[Any] = ()) -> "Labels":
        """For a graph that is only predicted on."""
        return cls(nodes.name, list(classes), np.full(nodes.count, -1, np.int32), None, "", are_read=False)


@dataclass(frozen=True)
class GraphInput:
    nodes: list[NodeSet]
    edges: list[EdgeSet]
    labels: Labels
    notes: list[str]
    """What the user should be told about how the input was read."""


def rows_per_chunk(width: int) -> int:
    return max(1, CHUNK_BYTES // (4 * max(width, 1)))
