"""Gives batches of about the same size exactly the same shape, as a CUDA graph needs.

Each hop is filled up with copies of the first node, and with edges into those copies. No real node has an edge from a
copy, so a model that computes each row from its neighbours gives the real nodes what it would without the padding.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from raygnn.models.batch import Batch, EdgeBatch, IndexedRows, NodeBatch, last_hop_ids
from raygnn.sampling.kernels import derive_key

_MARGIN, _DEVIATIONS = 0.05, 4  # A hop has room for this share more than the example, and for a count's usual spread.
_MOST_KEYS = 128


def can_pad(batch: Batch) -> bool:
    """Tell whether a batch is of a homogeneous graph with plain edges, whose features are read where they lie."""
    if len(batch.nodes) != 1 or len(batch.edges) != 1:
        return False
    (nodes,), (edges,) = batch.nodes, batch.edges
    others = nodes.neighbor_sum, edges.attr, edges.weight, edges.relation
    return isinstance(nodes.x, IndexedRows) and all(each is None for each in others)


class Padding:
    """Buffers on the device that `fill` copies a batch to, and from which `padded` computes without the host."""

    def __init__(self, example: Batch) -> None:
        (nodes,), (edges,) = example.nodes, example.edges
        assert isinstance(nodes.x, IndexedRows)
        self._table, device = nodes.x.table, edges.source.device
        self._nodes, self._edges = _Hops(nodes.hop_ends, device), _Hops(edges.hop_ends, device)
        rows, count = self._nodes.ends[-1], self._edges.ends[-1]
        self._buffers = [each.new_zeros(count if each is edges.source else rows) for each in _arrays(example)]
        self._sizes = [len(nodes.hop_ends) + 1, len(edges.hop_ends) + 1, 1]
        self._numbers = torch.zeros(sum(self._sizes) + _MOST_KEYS, dtype=torch.int64, device=device)
        self._purposes: list[tuple[int | str, ...]] = []
        reach = torch.tensor(self._nodes.ends[1:], device=device)
        self._spare_source = self._edges.place % reach[self._edges.hop]

    def takes(self, batch: Batch) -> bool:
        if not can_pad(batch) or not isinstance(x := batch.nodes[0].x, IndexedRows) or x.table is not self._table:
            return False
        return self._nodes.has_room(batch.nodes[0].hop_ends) and self._edges.has_room(batch.edges[0].hop_ends)

    def fill(self, batch: Batch) -> None:
        """Queue the copies of a batch that this `takes`, with the keys that any `padded` batch has been asked for."""
        arrays, keys = _arrays(batch), (derive_key(batch.key, *each) for each in self._purposes)
        torch._foreach_copy_([to[: each.shape[0]] for to, each in zip(self._buffers, arrays, strict=True)], arrays)
        numbers = [0, *batch.nodes[0].hop_ends, 0, *batch.edges[0].hop_ends, batch.shard, *keys]
        on_host = torch.tensor(numbers, pin_memory=self._numbers.is_cuda)
        self._numbers[: len(numbers)].copy_(on_host, non_blocking=True)

    def padded(self) -> Batch:
        """Return the batch that was last filled in, without its seeds. The seeds' nodes are still the first."""
        nodes, edges, (n_id, input_id, indptr, source, degree, *plain) = self._nodes, self._edges, self._buffers
        node_starts, edge_starts, shard = self._numbers[: sum(self._sizes)].split(self._sizes)
        node_counts, edge_counts = node_starts.diff(), edge_starts.diff()
        beyond = nodes.place - node_counts[nodes.hop]
        row = torch.where(beyond < 0, node_starts[nodes.hop] + nodes.place, 0)
        ids = torch.where(row < node_starts[-2], input_id[row], last_hop_ids(row, shard))

        hop, target, beyond = (each[: nodes.ends[-2]] for each in (nodes.hop, row, beyond))
        spare_edges, spare_rows = edges.room - edge_counts, nodes.room - node_counts
        of_copies = edge_counts[hop] + beyond * spare_edges[hop] // spare_rows[hop]
        first = edges.starts[hop] + torch.where(beyond < 0, indptr[target] - edge_starts[hop], of_copies)
        indptr = torch.nn.functional.pad(first, (0, 1), value=edges.ends[-1]).int()

        source = source[edge_starts[edges.hop] + edges.place]
        moved = source + (nodes.starts - node_starts[:-1])[torch.bucketize(source, node_starts[1:-1], right=True)]
        source = torch.where(edges.place < edge_counts[edges.hop], moved, self._spare_source).int()
        plain_degree = plain[0][row] if plain else None
        return Batch(
            [NodeBatch(IndexedRows(self._table, n_id[row]), nodes.ends, ids)],
            [EdgeBatch(indptr, source, edges.ends, degree[target], 0, 0, plain_degree=plain_degree)],
            seeds=None,
            key=0,
            shard=0,
            stored_key=self._stored_key,
        )

    def _stored_key(self, *purpose: int | str) -> Tensor:
        if purpose not in self._purposes:
            self._purposes.append(purpose)
        return self._numbers[sum(self._sizes) + self._purposes.index(purpose)]


class _Hops:
    """The padded rows of a batch's nodes or edges, hop after hop."""

    def __init__(self, example: Sequence[int], device: torch.device) -> None:
        self._room = [int((1 + _MARGIN) * each + _DEVIATIONS * math.sqrt(each)) + 1 for each in _counts(example)]
        self.ends, self.room = list(accumulate(self._room)), torch.tensor(self._room, device=device)
        self.starts, self.hop = self.room.cumsum(0) - self.room, torch.repeat_interleave(self.room)
        self.place = torch.arange(self.ends[-1], device=device) - self.starts[self.hop]
        """Each row's index within its `hop`."""

    def has_room(self, ends: Sequence[int]) -> bool:
        """Tell whether each hop has a row to spare, which its spare edges need."""
        return all(count < room for count, room in zip(_counts(ends), self._room, strict=True))


def _counts(ends: Sequence[int]) -> list[int]:
    return [stop - start for start, stop in pairwise([0, *ends])]


def _arrays(batch: Batch) -> list[Tensor]:
    (nodes,), (edges,) = batch.nodes, batch.edges
    assert isinstance(nodes.x, IndexedRows)
    arrays = nodes.x.index, nodes.input_id, edges.indptr, edges.source, edges.degree, edges.plain_degree
    return [each for each in arrays if each is not None]
