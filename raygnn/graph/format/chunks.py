"""What a source hands to the store's builder.

Nodes are numbered from 0 within their type, in the order of the input: their *input ids*. Whatever has one
value per node or per label is an array. Edges and features are streams, which may be opened more than once.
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
    source: np.ndarray
    target: np.ndarray
    time: np.ndarray | None = None
    weight: np.ndarray | None = None
    x: np.ndarray | None = None
    kept: np.ndarray | None = None
    """Which of them carry messages, where not all do."""


@dataclass(frozen=True)
class Times:
    values: np.ndarray
    kind: TimeKind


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
    time: Times | None = None

    @property
    def width(self) -> int:
        return sum(group.width for group in self.groups)


@dataclass(frozen=True)
class EdgeSet:
    name: EdgeName
    chunks: Callable[[], Iterator[EdgeChunk]]
    undirected: bool = False
    generated: bool = False
    """Whether raygnn made the edges up, so that the user need not hear of repeats."""
    columns: EdgeColumns = field(default_factory=EdgeColumns)
    reverse: EdgeName | None = None
    """The type that has the same rows with their ends swapped."""
    repeats: Literal["sum", "first", "keep"] | None = None
    """What becomes of the repeats of an undirected edge. A source leaves it to `graph.merge_repeats`, as a rule."""
    given_undirected: bool | None = None
    """The job's `graph.undirected`."""
    rows: Callable[[], np.ndarray] | None = None
    """Returns each edge's row in the input, where that holds several relations."""


@dataclass(frozen=True)
class Labels:
    """A row for each node of a type, for each entry of `node`, or for each edge of the `edges`, type after type."""

    node_type: str
    classes: list[Any]
    y: np.ndarray | None
    """An index into `classes` or -1; or a row of 0, 1 and -1; or a row of floats. None for links, or if not read."""
    split: np.ndarray | None
    """An index into `manifest.SPLITS`, if the input has a split of its own."""
    origin: str
    node: np.ndarray | None = None
    time: Times | None = None
    edges: Sequence[EdgeName] = ()
    columns: Sequence[str] = ()
    """The names of the labels' columns, under which they may be among the edges' features."""
    hard_negatives: EdgeChunk | None = None
    scaled_as: Targets | None = None
    """An earlier model's, whose outputs are to keep their meaning."""
    withhold: Mapping[str, bool] = field(default_factory=dict)
    """By the name of a feature of the seeds, whether it gives the label away. The others are judged by their values."""


@dataclass(frozen=True)
class GraphInput:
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
    """Add the `wanted` reverse types. `undirected` does as PyG's `ToUndirected`, but adds no type that is there."""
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
