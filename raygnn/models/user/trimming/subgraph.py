"""A batch as a traced module takes it: its input tensors, and the nodes and edges within each number of hops."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raygnn.models.batch import Batch, EdgeBatch, Features, NodeBatch, SparseFeatures, last_hop_ids
from raygnn.models.dims import ModelDims
from raygnn.models.ops.block import Block
from raygnn.models.traits import Call, NeededRows, Part
from raygnn.models.user.calling import NODE_PARTS, values_in


class Subgraph:
    """The inputs of one call of `forward`. If that takes all types in one graph, they are joined, as type 0."""

    def __init__(self, batch: Batch, call: Call, dims: ModelDims) -> None:
        self._call, self._dims, self._values = call, dims, values_in(batch, call, dims)
        self._node_order: Tensor | None = None
        self._edge_order: Tensor | None = None
        self.batch = batch if call.by_type or dims.is_homogeneous else self._joined(batch)
        self._hops = len(batch.edges[0].hop_ends)

    def input(self, part: Part, type_index: int) -> Any:
        """Return an input of `forward`, for one type. Features stay in the form in which they were loaded."""
        if part == "x" and self._node_order is None and type_index not in self._call.integer_x:
            return self.batch.nodes[type_index].x
        if self._call.by_type:
            names = self._dims.node_types if part in NODE_PARTS else self._dims.edge_types
            return self._values(part)[names[type_index]]
        order = self._node_order if part in NODE_PARTS else self._edge_order
        return self._values(part) if order is None else self._values(part).index_select(0, order)

    def count(self, rows: NeededRows) -> int:
        ends = (self.batch.edges if rows.of_edges else self.batch.nodes)[rows.type_index].hop_ends
        return int(ends[min(rows.hops, len(ends) - 1)])

    def ids(self, node_type: int, hops: int) -> Tensor:
        """Return the ids by which dropout is drawn, for the nodes within `hops`."""
        nodes = self.batch.nodes[node_type]
        return _ids(nodes, nodes.hop_ends[min(hops, self._hops)], self.batch.shard)

    def block(self, edge_type: int, hops: int) -> Block:
        """Return the edges into the nodes within `hops`. Those of the last hop have none."""
        if hops < self._hops:
            return Block.within(hops, self.batch, edge_type)
        edges = self.batch.edges[edge_type]
        ids, count = self.ids(edges.target_type, hops), len(edges.source)
        indptr = F.pad(edges.indptr, (0, len(ids) + 1 - len(edges.indptr)), value=count)
        return Block(replace(edges, indptr=indptr), len(ids), count, ids)

    def _joined(self, batch: Batch) -> Batch:
        """Merge all types into one, with its nodes ordered by hop and its edges by target."""
        edge_index, nodes = self._values("edge_index"), batch.nodes[0]
        if len(batch.nodes) > 1:
            sizes = [stop - start for each in batch.nodes for start, stop in pairwise([0, *each.hop_ends])]
            hops = torch.arange(len(nodes.hop_ends)).repeat(len(batch.nodes)).repeat_interleave(torch.tensor(sizes))
            self._node_order = order = hops.argsort(stable=True).to(edge_index.device)
            ids = [_ids(each, each.hop_ends[-1], batch.shard) for each in batch.nodes]
            unique = torch.cat([each * len(ids) + node_type for node_type, each in enumerate(ids)])
            ends = [sum(each) for each in zip(*(each.hop_ends for each in batch.nodes), strict=True)]
            nodes, edge_index = NodeBatch(self.input("x", 0), ends, unique[order]), order.argsort()[edge_index]
        target, self._edge_order = edge_index[1].sort(stable=True)
        indptr = torch.searchsorted(target, torch.arange(nodes.hop_ends[-2] + 1, device=target.device)).int()
        ends = [sum(each) for each in zip(*(each.hop_ends for each in batch.edges), strict=True)]
        edges = EdgeBatch(indptr, edge_index[0][self._edge_order].int(), ends, indptr.diff().float(), 0, 0)
        return replace(batch, nodes=[nodes], edges=[edges])


def first_rows(value: Any, count: int, axis: int = 0) -> Any:
    """Return the first rows of a tensor, of features in any form, or of each tensor in a tuple."""
    if isinstance(value, Tensor):
        return value if value.shape[axis] == count else value.narrow(axis, 0, count)
    if isinstance(value, tuple | list):
        return type(value)([first_rows(each, count, axis) for each in value])
    if isinstance(value, SparseFeatures):
        entries = value.entries_in_first[count]
        return replace(
            value, indptr=value.indptr[: count + 1], column=value.column[:entries], value=value.value[:entries]
        )
    return value[:count]


def dense(value: Any) -> Any:
    """Return features as a tensor, and anything else as it is."""
    return value.to_dense() if isinstance(value, Features) and not isinstance(value, Tensor) else value


def edge_index_of(block: Block) -> Tensor:
    return torch.stack([block.source, block.target]).long()


def _ids(nodes: NodeBatch, count: int, shard: int) -> Tensor:
    """Return the ids by which dropout is drawn for the first `count` nodes."""
    if count <= len(nodes.input_id):
        return nodes.input_id[:count]
    positions = torch.arange(len(nodes.input_id), count, device=nodes.input_id.device)
    return torch.cat([nodes.input_id, last_hop_ids(positions, shard)])
