"""One node type's features on a device, gathered by global ids that are on that device too."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from raygnn.graph.compiled import id_dtype, offsets
from raygnn.graph.format.manifest import NodeType
from raygnn.models.batch import Features, SparseFeatures
from raygnn.planning.memory.device_graph import PIECE_BYTES
from raygnn.sampling.features.reader import FeatureReader
from raygnn.telemetry import metering
from raygnn.training.data.device.edges import node_pieces, write
from raygnn.training.data.device.ragged import entries, true_positions
from raygnn.training.data.staging import Staging, as_stored, to_host
from raygnn.training.waits import Check

FromHost = Callable[[np.ndarray], Tensor]
"""Copies the dense rows of some nodes to the device."""


class DeviceFeatures(ABC):
    """Features that are loaded once, and stay on the device unchanged."""

    @abstractmethod
    def gather(self, nodes: Tensor, hop_ends: list[int], from_host: FromHost, staging: Staging) -> Features:
        """Return the features of a subgraph's `nodes` in float32. Call it in `staging.loading`."""


class WholeRows(DeviceFeatures):
    """All dense rows, in the store's dtype."""

    def __init__(
        self, reader: FeatureReader, node_type: int, kind: NodeType, device: torch.device, check: Check
    ) -> None:
        self.rows = _load_rows(reader, node_type, kind, None, device, check)

    def gather(self, nodes: Tensor, hop_ends: list[int], from_host: FromHost, staging: Staging) -> Features:
        return staging.hand_over(self.rows.index_select(0, nodes).float())


class HotRows(DeviceFeatures):
    """The dense rows of the nodes `hot`. The others come from the host for each batch."""

    def __init__(self, reader: FeatureReader, node_type: int, kind: NodeType, hot: Tensor, check: Check) -> None:
        self._slot = torch.full((kind.count,), -1, dtype=torch.int32, device=hot.device)
        self._slot.index_copy_(0, hot, torch.arange(len(hot), dtype=torch.int32, device=hot.device))
        self._rows = _load_rows(reader, node_type, kind, to_host(hot).astype(id_dtype(kind.count)), hot.device, check)

    def gather(self, nodes: Tensor, hop_ends: list[int], from_host: FromHost, staging: Staging) -> Features:
        slot = self._slot.index_select(0, nodes)
        absent = true_positions(slot < 0)
        metering.count(device_cache_hits=len(nodes) - len(absent))
        fetched = from_host(to_host(nodes.index_select(0, absent))).to(self._rows.dtype)
        x = self._rows.index_select(0, slot.clamp_(min=0)).index_copy_(0, absent, fetched)
        return staging.hand_over(x.float())


class WholeSparse(DeviceFeatures):
    """All sparse rows, in CSR form."""

    def __init__(
        self, reader: FeatureReader, node_type: int, kind: NodeType, device: torch.device, check: Check
    ) -> None:
        self._width, size, filled = kind.features.width, kind.features.entries, 0
        self._indptr = torch.zeros(kind.count + 1, dtype=torch.int64, device=device)
        self._column = torch.empty(size, dtype=torch.int32, device=device)
        self._value = torch.empty(size, dtype=torch.float32, device=device)
        for nodes in node_pieces(kind.count, 64 + 32 * size // max(1, kind.count), check):
            rows = reader.sparse(nodes, node_type)
            write(self._indptr, nodes[0], filled + offsets(rows.lengths))
            write(self._column, filled, rows.column)
            write(self._value, filled, rows.value)
            filled += len(rows.column)

    def gather(self, nodes: Tensor, hop_ends: list[int], from_host: FromHost, staging: Staging) -> Features:
        start = self._indptr.index_select(0, nodes)
        sizes = self._indptr[1:].index_select(0, nodes) - start
        indptr = torch.cat([sizes.new_zeros(1), sizes]).cumsum(0, dtype=torch.int32)
        ends = to_host(torch.stack([indptr[end] for end in hop_ends])).tolist()
        row, place = entries(sizes, ends[-1])
        position = start.index_select(0, row) + place
        arrays = indptr, self._column.index_select(0, position), self._value.index_select(0, position)
        indptr, column, value = map(staging.hand_over, arrays)
        return SparseFeatures(indptr, column, value, self._width, dict(zip(hop_ends, ends, strict=True)))


def hottest(sources: list[Tensor], count: int, capacity: int, device: torch.device) -> Tensor:
    """Return the `capacity` nodes, of `count`, that are the source of most edges, and so are sampled most often."""
    out_degree = torch.zeros(count, dtype=torch.int32, device=device)
    for piece in (piece for each in sources for piece in each.split(PIECE_BYTES // 4)):
        out_degree.index_add_(0, piece, out_degree.new_ones(1).expand(len(piece)))
    return out_degree.topk(capacity, sorted=False).indices.sort().values


def _load_rows(
    reader: FeatureReader, node_type: int, kind: NodeType, chosen: np.ndarray | None, device: torch.device, check: Check
) -> Tensor:
    """Copy the rows of the nodes `chosen`, or of all nodes, to the device."""
    features, count = kind.features, kind.count if chosen is None else len(chosen)
    rows = torch.empty(count, features.width, dtype=getattr(torch, features.dtype), device=device)
    for places in node_pieces(count, 64 + 2 * features.width * features.value_bytes, check):
        piece = torch.empty(len(places), features.width, dtype=rows.dtype)
        reader.dense(places if chosen is None else chosen[places], node_type, as_stored(piece))
        rows[int(places[0]) : int(places[-1]) + 1].copy_(piece)
    return rows
