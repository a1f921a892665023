"""`GraphInput`: the form in which every source passes a graph to the store's builder.

Nodes are numbered from 0 within their type, in the order of the input. These numbers are their *input ids*. Edges,
features and ids come in blocks, each of which a task can read by itself, as a stream of chunks. Anything else with one
value per node or per label is an `Array`.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Literal, TypeAlias

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.tasks import Block, chunks_of
from raygnn.graph.format.manifest import Targets
from raygnn.graph.format.schema import EdgeColumns, EdgeName, FeatureGroup, TimeKind
from raygnn.spec.units import MB

CHUNK_EDGES = 1_000_000
CHUNK_BYTES = 16 * MB
MOST_RELATIONS = 2000
_CHUNKS_PER_TASK, _MOST_CHUNKS_PER_TASK, _ENOUGH_TASKS = 2, 32, 256

FeatureChunk: TypeAlias = np.ndarray | csr_array
Array: TypeAlias = np.ndarray | StoredArray
"""An array that the input has in memory anyway, or one that tasks have written."""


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
    row: np.ndarray | None = None
    """Each edge's row number in the input, if the input holds several relations. Only their order counts."""
    held_out: np.ndarray | None = None
    """A mask of the held-out links among the edges that are used, or None. No statistics are fitted on them."""
    relation: np.ndarray | None = None
    """Each edge's index into `EdgeColumns.relations`, as int16, if its type has a relation column."""

    def select(self, rows: np.ndarray) -> "EdgeChunk":
        return replace(self, **{name: values[rows] for name, values in vars(self).items() if values is not None})


@dataclass(frozen=True)
class Times:
    """Timestamps in their stored form (see `times.py`), and the kind of time that the user gave."""

    values: Array
    kind: TimeKind


@dataclass(frozen=True)
class NodeSet:
    """The nodes of one type."""

    name: str
    count: int
    groups: list[FeatureGroup]
    blocks: Sequence[Block[FeatureChunk]]
    """The feature rows, in the order of the input ids. There are no blocks if there are no features."""
    locate: Callable[[int, int], str]
    """Describes where the feature at (input id, column) is in the user's files, for error messages."""
    ids: Sequence[Block[pa.Array]] | None = None
    """The user's ids, all of one type, or None if those are the input ids."""
    time: Times | None = None

    @property
    def width(self) -> int:
        return sum(group.width for group in self.groups)

    def features(self) -> Iterator[FeatureChunk]:
        """Read all the features in this process."""
        return chunks_of(self.blocks)

    def placed(self) -> list[tuple[int, Block[FeatureChunk]]]:
        """Return each block of features with the input id of its first row."""
        return list(zip(accumulate((block.rows for block in self.blocks), initial=0), self.blocks, strict=False))

    def chunk_bytes(self, block: Block[FeatureChunk]) -> int:
        """Return the memory that it takes to work on one chunk of a block."""
        return 3 * min(4 * block.rows * self.width, CHUNK_BYTES)

    def mapped(self, function: Callable[[FeatureChunk], FeatureChunk], **changes: Any) -> "NodeSet":
        """Return the nodes with `function` applied to each chunk of features, and with `changes` to their fields."""
        return replace(self, blocks=[block.map(function) for block in self.blocks], **changes)

    def id_of(self, node: int) -> Any:
        """Return the user's id of a node, for a message."""
        for block in self.ids or ():
            if node < block.rows:
                return pa.chunked_array(block.read())[node].as_py()
            node -= block.rows
        return node


@dataclass(frozen=True)
class EdgeSet:
    """The edges of one type. An input that has a relation column lists them relation after relation."""

    name: EdgeName
    blocks: Sequence[Block[EdgeChunk]]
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

    @property
    def most_stored(self) -> int:
        """The number of edges that the store gets at most."""
        return (1 + self.undirected) * sum(block.rows for block in self.blocks)

    @property
    def relation_names(self) -> list[EdgeName]:
        return self.name.of_relations(self.columns.relations)

    def holds(self, relation: EdgeName) -> bool:
        """Tell whether this is that relation's type, or has it in its relation column."""
        if self.columns.relations:
            return self.name.triple == (relation.source, relation.table, relation.target)
        return self.name == relation

    def chunks(self) -> Iterator[EdgeChunk]:
        """Read all the edges in this process."""
        return chunks_of(self.blocks)

    def mapped(self, function: Callable[[EdgeChunk], EdgeChunk], **changes: Any) -> "EdgeSet":
        """Return the edges with `function` applied to each chunk, and with `changes` to their fields."""
        return replace(self, blocks=[block.map(function) for block in self.blocks], **changes)


@dataclass(frozen=True)
class Labels:
    """The labels and the split of the seeds.

    There is a row for each node of `node_type`; or for each entry of `node`, if that is set; or for each edge of the
    relations in `edges`, one after another.
    """

    node_type: str
    classes: list[Any]
    y: Array | None
    """The labels. None for link prediction, or if they are not read.

    Each row is an index into `classes` (-1 if unlabelled), a multi-label row of 0, 1 and -1 (unknown), or a row of
    floats.
    """
    split: Array | None
    """An index into `manifest.SPLITS`, if the input has a split of its own."""
    origin: str
    """Where the labels came from, for messages."""
    node: Array | None = None
    time: Times | None = None
    edges: Sequence[EdgeName] = ()
    columns: Sequence[str] = ()
    """The names of the label columns. An edge feature of the same name is the label itself."""
    hard_negatives: tuple[Array, Array] | None = None
    """The sources and the targets of pairs that are known to be no links."""
    scaled_as: Targets | None = None
    """The targets of an earlier model whose label scaling is reused, so that its outputs keep their meaning."""
    withhold: Mapping[str, bool] = field(default_factory=dict)
    """Whether each named feature of the seeds leaks the label. Features not named here are checked by their values."""
    frozen_at: Sequence[float] = ()
    """As `Targets.frozen_at`."""
    as_of_last_edge: bool = False
    """Whether the seeds, which have no `time`, get that of the graph's last edge."""


@dataclass(frozen=True)
class GraphInput:
    """A whole input graph with its labels, ready to be built into a store."""

    nodes: list[NodeSet]
    edges: list[EdgeSet]
    labels: Labels
    notes: list[str]
    """What the user should be told about how the input was read."""
    conventions: Mapping[str, Any] = field(default_factory=dict)
    """What the source has inferred, and must do alike for a later graph. See `Manifest.conventions`."""


def as_dense(chunk: FeatureChunk) -> np.ndarray:
    return np.asarray(chunk.toarray() if isinstance(chunk, csr_array) else chunk)


def of_relations(is_wanted: np.ndarray, chunk: EdgeChunk) -> EdgeChunk:
    """Return a chunk's edges whose relation `is_wanted`. A chunk without a relation column stays whole."""
    return chunk if chunk.relation is None or is_wanted.all() else chunk.select(is_wanted[chunk.relation])


def rows_per_chunk(width: int) -> int:
    return max(1, CHUNK_BYTES // (4 * max(width, 1)))


def edges_per_chunk(width: int) -> int:
    return min(CHUNK_EDGES, rows_per_chunk(width)) if width else CHUNK_EDGES


def rows_per_task(width: int) -> int:
    """Return how many rows of features a block should have."""
    return _CHUNKS_PER_TASK * rows_per_chunk(width)


def nodes_per_task() -> int:
    """Return how many rows a task should take of arrays with a few numbers in each."""
    return _CHUNKS_PER_TASK * CHUNK_EDGES


def edges_per_task(edges: int, columns: EdgeColumns | None = None) -> int:
    """Return how many of `edges` edges a task of a shuffle should take.

    Tasks grow with the graph, up to a limit, since the reads of a shuffle are the square of their number.
    """
    chunk = edges_per_chunk(columns.width if columns else 0)
    return chunk * min(max(edges // (_ENOUGH_TASKS * chunk), _CHUNKS_PER_TASK), _MOST_CHUNKS_PER_TASK)


def with_reverses(edges: Sequence[EdgeSet], wanted: Sequence[bool], undirected: bool) -> list[EdgeSet]:
    """Add a reverse type for each edge set that is `wanted`, unless the input already has its reverse.

    `undirected` acts like PyG's `ToUndirected`: edges within one node type are stored in both directions, and the
    others get a reverse type.
    """
    firsts = [each.name.of_relations(each.columns.relations[:1])[0] for each in edges]
    names, result, to_reverse = {name for each in edges for name in each.relation_names}, [], set()
    reverses = {name.reversed() for name in names}
    for each, first, is_wanted in zip(edges, firsts, wanted, strict=True):
        name, is_loop = each.name, each.name.source == each.name.target
        is_paired = first.reversed() in names or first in reverses
        if not is_paired and (is_wanted or (undirected and not is_loop)):
            to_reverse.add(name)
        result.append(replace(each, undirected=undirected and not is_paired and name not in to_reverse))
    return add_reverses(result, to_reverse)


def add_reverses(edges: Sequence[EdgeSet], names: Collection[EdgeName]) -> list[EdgeSet]:
    """Return the edge sets, and after them the type `rev_NAME` for each of `names`."""
    return [replace(each, reverse=each.name.reversed()) if each.name in names else each for each in edges] + [
        _reversed(each) for each in edges if each.name in names
    ]


def _reversed(edges: EdgeSet) -> EdgeSet:
    columns = replace(edges.columns, relations=[f"rev_{name}" for name in edges.columns.relations])
    return edges.mapped(_swapped, name=edges.name.reversed(), reverse=edges.name, columns=columns)


def _swapped(chunk: EdgeChunk) -> EdgeChunk:
    return replace(chunk, source=chunk.target, target=chunk.source)
