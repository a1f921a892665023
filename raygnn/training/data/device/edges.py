"""The whole graph's edges on a device, in the store's order, so that a sample there equals the host's."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from raygnn.graph.compiled import bounded_spans, id_dtype, offsets
from raygnn.planning.memory.device_graph import PIECE_BYTES
from raygnn.sampling.partition import Partition
from raygnn.sampling.samplers.base import EdgeQuery
from raygnn.sampling.view import GraphView
from raygnn.training.waits import Check

_BYTES_PER_NODE, _BYTES_PER_EDGE = 128, 32  # what reading takes beside the edges' features


@dataclass(frozen=True)
class Adjacency:
    """One edge type in CSR form, with a row for each global id of its target type."""

    indptr: Tensor
    source: Tensor
    attr: Tensor | None
    weight: Tensor | None
    plain_degree: Tensor | None
    """In-degrees without self loops, if the model needs them."""

    def columns(self, position: Tensor) -> list[Tensor | None]:
        """Return the `attr` and the `weight` of some edges."""
        return [None if each is None else each.index_select(0, position) for each in (self.attr, self.weight)]


@dataclass(frozen=True)
class DeviceEdges:
    """An `Adjacency` for each edge type, and the input ids of each node type."""

    adjacencies: list[Adjacency]
    input_ids: list[Tensor]

    @classmethod
    def load(cls, view: GraphView, device: torch.device, check: Check, *, degrees: bool) -> "DeviceEdges":
        """Copy the edges from local and remote partitions. `check` is called before each piece."""
        input_ids = [torch.empty(each.count, dtype=torch.int64, device=device) for each in view.manifest.node_types]
        for at, table in enumerate(input_ids):
            for nodes in node_pieces(len(table), _BYTES_PER_NODE, check):
                write(table, nodes[0], view.start_values(nodes, at, np.int64, Partition.input_ids, at)())
        types = range(len(view.manifest.edge_types))
        return cls([_load_type(view, at, device, check, degrees) for at in types], input_ids)


def node_pieces(count: int, bytes_each: int, check: Check) -> Iterator[np.ndarray]:
    """Yield the global ids of a type with `count` nodes, a piece at a time."""
    step = max(1, PIECE_BYTES // bytes_each)
    for first in range(0, count, step):
        check()
        yield np.arange(first, min(first + step, count), dtype=id_dtype(count))


def write(table: Tensor, first: int, values: np.ndarray) -> None:
    """Copy `values` to the rows of `table` from `first` on."""
    table[int(first) : int(first) + len(values)].copy_(torch.from_numpy(np.require(values, requirements="W")))


def _load_type(view: GraphView, edge_type: int, device: torch.device, check: Check, degrees: bool) -> Adjacency:
    kind, node_types = view.manifest.edge_types[edge_type], view.manifest.node_types
    edges, targets, columns = sum(kind.counts), node_types[kind.target_type].count, kind.columns
    held = Adjacency(
        torch.zeros(targets + 1, dtype=torch.int64, device=device),
        torch.empty(edges, dtype=getattr(torch, id_dtype(node_types[kind.source_type].count).name), device=device),
        torch.empty(edges, columns.width, dtype=torch.float32, device=device) if columns.width else None,
        torch.empty(edges, dtype=torch.float32, device=device) if columns.weight else None,
        torch.empty(targets, dtype=torch.float32, device=device) if degrees else None,
    )
    query, filled = EdgeQuery() if columns.row_bytes else None, 0
    for nodes in node_pieces(targets, _BYTES_PER_NODE, check):
        indptr = filled + offsets(view.draw(nodes, edge_type, 0, 0).degree)
        write(held.indptr, nodes[0], indptr)
        if held.plain_degree is not None:
            write(held.plain_degree, nodes[0], view.start_degrees(nodes, edge_type, weighted=False)())
        for span in bounded_spans(indptr, PIECE_BYTES // (_BYTES_PER_EDGE + 2 * columns.row_bytes)):
            check()
            drawn = view.draw(nodes[span], edge_type, -1, 0, query)
            for table, values in ((held.source, drawn.source), (held.attr, drawn.attr), (held.weight, drawn.weight)):
                if table is not None and values is not None:
                    write(table, indptr[span.start], values)
        filled = int(indptr[-1])
    return held
