"""A model's input: one shard's sampled subgraph as tensors. Lists run over the store's node types and edge types."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from raygnn.models.cpu.pointers import RowPointers
from raygnn.sampling.kernels import derive_key

_SHARD_BITS = 24


def row_of_each_entry(indptr: Tensor, entries: int) -> Tensor:
    """Expand the `indptr` of a CSR matrix into the row index of each entry."""
    return torch.repeat_interleave(indptr.diff(), output_size=entries)


def last_hop_ids(positions: Tensor, shard: int | Tensor) -> Tensor:
    """A batch lacks the input ids of its last hop. For dropout, those nodes get negative ones, from their positions."""
    return -1 - (shard << _SHARD_BITS) - positions


@dataclass(frozen=True)
class SparseFeatures:
    """A feature matrix in CSR form."""

    indptr: Tensor
    column: Tensor
    value: Tensor
    width: int
    entries_in_first: dict[int, int]
    """`indptr` at the end of each hop, kept on the host so that slicing never waits for the device."""

    def to_dense(self) -> Tensor:
        dense = self.value.new_zeros(len(self.indptr) - 1, self.width)
        dense[row_of_each_entry(self.indptr, len(self.column)), self.column] = self.value
        return dense


@dataclass(frozen=True)
class IndexedRows:
    """A dense matrix on a GPU, given by each row's `index` in the whole graph's `table`, in the store's dtype."""

    table: Tensor
    index: Tensor

    def __len__(self) -> int:
        return self.index.shape[0]

    def __getitem__(self, rows: slice | Tensor) -> "IndexedRows":
        return IndexedRows(self.table, self.index[rows])

    def to_dense(self) -> Tensor:
        """Copy the rows to a float32 matrix."""
        return self.table.index_select(0, self.index).float()


Features = Tensor | SparseFeatures | RowPointers | IndexedRows
"""Only a network that `takes_indexed_rows` is given `RowPointers`, on a CPU, or `IndexedRows`, on a GPU."""


@dataclass(frozen=True)
class NodeBatch:
    """The sampled nodes of one type, ordered by hop, with the seeds first."""

    x: Features
    hop_ends: list[int]
    """The number of nodes within 0, 1, 2, ... hops of the seeds."""
    input_id: Tensor
    """Each node's id in the input graph, whatever the partitioning. The nodes of the last hop are left out."""
    neighbor_sum: Tensor | RowPointers | None = None
    """Each node's `BuiltInModel.first_sum` over all its in-edges. If set, the first layer reads no edges."""

    @property
    def dense(self) -> Tensor:
        return self.x if isinstance(self.x, Tensor) else self.x.to_dense()


@dataclass(frozen=True)
class EdgeBatch:
    """The sampled edges of one type in CSR form, with a row for each target. Targets are their type's first nodes."""

    indptr: Tensor
    source: Tensor
    hop_ends: list[int]
    """The number of edges into the nodes within 0, 1, 2, ... hops."""
    degree: Tensor
    """Each target's in-degree in the whole graph."""
    source_type: int
    target_type: int
    attr: Tensor | None = None
    weight: Tensor | None = None
    plain_degree: Tensor | None = None
    """The in-degree without self loops of every node of the target type. It is set only for models that need it.

    Where degrees are weighted, a second column has the weight of the node's self loop.
    """
    relation: Tensor | None = None
    """Each edge's index into its type's `EdgeColumns.relations`, as int64, if the type has a relation column."""

    @cached_property
    def target(self) -> Tensor:
        return row_of_each_entry(self.indptr, len(self.source))

    @cached_property
    def sample_size(self) -> Tensor:
        """Each target's number of edges, but at least 1, so that it can be a divisor."""
        return self.indptr.diff().clamp_(min=1)

    @cached_property
    def inverse_size(self) -> Tensor:
        return self.sample_size.reciprocal()

    @property
    def edge_index(self) -> Tensor:
        return torch.stack([self.source, self.target]).long()

    def with_copies(self, copies: Tensor) -> "EdgeBatch":
        """Return these edges with edge `i` repeated `copies[i]` times. Every node of the graph must be a seed."""
        counts = copies.long()
        rows, ends = torch.repeat_interleave(counts), torch.cat([counts.new_zeros(1), counts.cumsum(0)])
        columns = {name: getattr(self, name) for name in ("source", "attr", "weight", "relation")}
        columns = {name: values[rows] for name, values in columns.items() if values is not None}
        return replace(self, indptr=ends[self.indptr].int(), hop_ends=[len(rows)] * len(self.hop_ends), **columns)


@dataclass(frozen=True)
class SeedBatch:
    """A shard's `SeedRows` as tensors. Each node is given as its row in the model's output for its type."""

    node: Tensor
    y: Tensor | None = None
    target: Tensor | None = None
    relation: Tensor | None = None
    x: Tensor | None = None
    negative: Tensor | None = None
    in_shard: Tensor | None = None
    negative_source: Tensor | None = None
    shared: Tensor | None = None
    shared_source: Tensor | None = None
    members: Tensor | None = None
    """Shape [groups, links of the largest]: each group's links, padded. None if all groups have equally many."""
    slot: Tensor | None = None
    """Each link's place in the flattened `members`."""
    history: Tensor | None = None
    """`PairHistory.x`."""
    history_place: Tensor | None = None


@dataclass(frozen=True)
class Batch:
    """One shard of a step: its sampled subgraph and its seeds."""

    nodes: list[NodeBatch]
    edges: list[EdgeBatch]
    seeds: SeedBatch | None
    key: int
    """The step's random key."""
    shard: int
    stored_key: Callable[..., Tensor] | None = None
    """In a CUDA graph: returns where on the device each of `key_for` will be, since the graph outlasts the step."""

    def key_for(self, *purpose: int | str) -> int | Tensor:
        """Return the step's random key for something, such as one layer's dropout."""
        return derive_key(self.key, *purpose) if self.stored_key is None else self.stored_key(*purpose)

    def with_copies(self, copies: Sequence[Tensor]) -> "Batch":
        return replace(self, edges=[edges.with_copies(each) for edges, each in zip(self.edges, copies, strict=True)])
