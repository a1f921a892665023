"""`GraphInput`: the form in which every source passes a graph to the store's builder.

Nodes are numbered from 0 within their type, in the order of the input. These numbers are their *input ids*. Anything
with one value per node or per label is an array in memory. Edges and features are streams of chunks, which may be
opened more than once.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from raygnn.graph.format.manifest import Targets
from raygnn.graph.format.schema import EdgeColumns, EdgeName, FeatureGroup, TimeKind
from raygnn.spec.units import MB

CHUNK_EDGES = 1_000_000
CHUNK_BYTES = 16 * MB
MOST_RELATIONS = 2000

FeatureChunk: TypeAlias = np.ndarray | csr_array


@dataclass(frozen=True)
class EdgeChunk:
    """Some consecutive edges of one type. `source` and `target` are input ids, and `x` has the edge features."""

    source: np.ndarray
    target: np.ndarray
    time: np.ndarray | None = None
    weight: np.ndarray | None = None
    x: np.ndarray | None = None
    kept: np.ndarray | None = None
    """A mask of the edges that are used for message passing, or None if all are."""


@dataclass(frozen=True)
class Times:
    """Timestamps in their stored form (see `times.py`), and the kind of time that the user gave."""

    values: np.ndarray
    kind: TimeKind


@dataclass(frozen=True)
class NodeSet:
    """The nodes of one type."""

    name: str
    count: int
    groups: list[FeatureGroup]
    features: Callable[[], Iterator[FeatureChunk]]
    """Opens a stream of feature rows, in the order of the input ids."""
    locate: Callable[[int, int], str]
    """Describes where the feature at (input id, column) is in the user's files, for error messages."""
    ids: pa.ChunkedArray | None = None
    """The user's ids, or None if those are the input ids."""
    time: Times | None = None

    @property
    def width(self) -> int:
        return sum(group.width for group in self.groups)


@dataclass(frozen=True)
class EdgeSet:
    """The edges of one type."""

    name: EdgeName
    chunks: Callable[[], Iterator[EdgeChunk]]
    undirected: bool = False
    """Whether the builder stores each edge in both directions."""
    generated: bool = False
    """Whether raygnn generated the edges, in which case merged duplicates are not reported to the user."""
    columns: EdgeColumns = field(default_factory=EdgeColumns)
    reverse: EdgeName | None = None
    """The edge type that has the same rows with source and target swapped."""
    repeats: Literal["sum", "first", "keep"] | None = None
    """How duplicates of an undirected edge are merged. Most sources leave this to `graph.merge_repeats`."""
    given_undirected: bool | None = None
    """The job's `graph.undirected`."""
    rows: Callable[[], np.ndarray] | None = None
    """Returns each edge's row number in the input, if the input holds several relations."""


@dataclass(frozen=True)
class Labels:
    """The labels and the split of the seeds.

    There is a row for each node of `node_type`; or for each entry of `node`, if that is set; or for each edge of the
    types in `edges`, type after type.
    """

    node_type: str
    classes: list[Any]
    y: np.ndarray | None
    """The labels. None for link prediction, or if they are not read.

    Each row is an index into `classes` (-1 if unlabelled), a multi-label row of 0, 1 and -1 (unknown), or a row of
    floats.
    """
    split: np.ndarray | None
    """An index into `manifest.SPLITS`, if the input has a split of its own."""
    origin: str
    """Where the labels came from, for messages."""
    node: np.ndarray | None = None
    time: Times | None = None
    edges: Sequence[EdgeName] = ()
    columns: Sequence[str] = ()
    """The names of the label columns. An edge feature of the same name is the label itself."""
    hard_negatives: EdgeChunk | None = None
    scaled_as: Targets | None = None
    """The targets of an earlier model whose label scaling is reused, so that its outputs keep their meaning."""
    withhold: Mapping[str, bool] = field(default_factory=dict)
    """Whether each named feature of the seeds leaks the label. Features not named here are checked by their values."""


@dataclass(frozen=True)
class GraphInput:
    """A whole input graph with its labels, ready to be built into a store."""

    nodes: list[NodeSet]
    edges: list[EdgeSet]
    labels: Labels
    notes: list[str]
    """What the user should be told about how the input was read."""


def rows_per_chunk(width: int) -> int:
    return max(1, CHUNK_BYTES // (4 * max(width, 1)))


def edges_per_chunk(width: int) -> int:
    return min(CHUNK_EDGES, rows_per_chunk(width)) if width else CHUNK_EDGES


def with_reverses(edges: Sequence[EdgeSet], wanted: Sequence[bool], undirected: bool) -> list[EdgeSet]:
    """Add a reverse type for each edge set that is `wanted`, unless the input already has its reverse.

    `undirected` acts like PyG's `ToUndirected`: edges within one node type are stored in both directions, and the
    others get a reverse type.
    """
    names, result, to_reverse = {each.name for each in edges}, [], set()
    reverses = {name.reversed() for name in names}
    for each, is_wanted in zip(edges, wanted, strict=True):
        name, is_loop = each.name, each.name.source == each.name.target
        is_paired = name.reversed() in names or name in reverses
        if not is_paired and (is_wanted or (undirected and not is_loop)):
            to_reverse.add(name)
        result.append(replace(each, undirected=undirected and not is_paired and name not in to_reverse))
    return add_reverses(result, to_reverse)


def add_reverses(edges: Sequence[EdgeSet], names: Collection[EdgeName]) -> list[EdgeSet]:
    """Return the edge sets, and after them the type `rev_NAME` for each of `names`."""
    return [replace(each, reverse=each.name.reversed()) if each.name in names else each for each in edges] + [
        replace(each, name=each.name.reversed(), chunks=partial(_swapped, each), reverse=each.name)
        for each in edges
        if each.name in names
    ]


def _swapped(edges: EdgeSet) -> Iterator[EdgeChunk]:
    return (replace(chunk, source=chunk.target, target=chunk.source) for chunk in edges.chunks())
