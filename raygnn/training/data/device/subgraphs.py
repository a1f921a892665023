"""Samples a subgraph on a device. It equals that of `sampling.neighbors.subgraphs`, node for node and edge for edge.

Each hop waits for the device once, to learn how many edges and new nodes it has found for all types.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from raygnn.device_ops.with_torch import RANK_BITS, UNSEEN, Drawn, TorchOps
from raygnn.graph.compiled import id_dtype
from raygnn.graph.format.manifest import Manifest
from raygnn.models.batch import EdgeBatch
from raygnn.sampling.samplers.base import NeighborSampler
from raygnn.sampling.schedule.steps import FanOut
from raygnn.sampling.view import edge_key
from raygnn.training.data.device.drawing import Drawing
from raygnn.training.data.device.edges import DeviceEdges
from raygnn.training.data.device.labor import LaborDrawing
from raygnn.training.data.staging import to_host


@dataclass(frozen=True)
class DeviceNodes:
    """A subgraph's nodes of one type, as in `SampledNodes`."""

    n_id: Tensor
    hop_ends: list[int]
    input_id: Tensor


@dataclass
class _FoundEdges:
    """The edges of one type that have been sampled so far, with an entry for each hop."""

    drawn: list[Drawn] = field(default_factory=list)
    source: list[Tensor] = field(default_factory=list)


class DeviceSampler:
    """Samples uniformly or by LABOR, hop by hop, from a `DeviceEdges`. All calls must be on one stream."""

    def __init__(self, manifest: Manifest, edges: DeviceEdges) -> None:
        self.manifest, self.edges = manifest, edges
        self.tables = [each.new_full((len(each) + 1,), UNSEEN, dtype=torch.int32) for each in edges.input_ids]
        """Each type's relabelling table. A spare last entry takes what is written for the node -1."""
        self.dtypes = [getattr(torch, id_dtype(each.count).name) for each in manifest.node_types]
        self._zero = self.tables[0].new_zeros(1)

    def subgraph(
        self,
        ops: TorchOps,
        sampler: NeighborSampler,
        seeds: Mapping[int, Tensor],
        fan_outs: Sequence[FanOut],
        key: int,
        hidden: Mapping[int, Tensor],
    ) -> tuple[list[DeviceNodes], list[EdgeBatch]]:
        """Sample around `seeds`, which are distinct. The other arguments are those of `SubgraphSampler.subgraph`."""
        drawings = [self._drawing(ops, sampler, at, key, hidden) for at in range(len(self.edges.adjacencies))]
        nodes = [[seeds[at] if at in seeds else self._empty(at, 0)] for at in range(len(self.tables))]
        edges = [_FoundEdges() for _ in drawings]
        try:
            for at, each in seeds.items():
                self.tables[at].index_put_((each,), torch.arange(len(each), dtype=torch.int32, device=each.device))
            for fan_out in fan_outs:
                self._hop(ops, drawings, fan_out, nodes, edges)
            joined = [self._joined_nodes(at, hops) for at, hops in enumerate(nodes)]
            for table, found in zip(self.tables, joined, strict=True):
                table.index_fill_(0, found.n_id.long(), UNSEEN)
        except BaseException:
            self.clear()
            raise
        return joined, [self._joined_edges(at, found) for at, found in enumerate(edges)]

    def clear(self) -> None:
        """Forget any nodes that a failed call has left in the relabelling tables."""
        for table in self.tables:
            table.fill_(UNSEEN)

    def _drawing(
        self, ops: TorchOps, sampler: NeighborSampler, edge_type: int, key: int, hidden: Mapping[int, Tensor]
    ) -> Drawing:
        kind, pairs = self.manifest.edge_types[edge_type], hidden.get(edge_type)
        common = (
            ops,
            self.edges.adjacencies[edge_type],
            self.edges.input_ids[kind.target_type],
            self.manifest.node_types[kind.source_type].count,
            edge_key(key, edge_type, kind.source_type, sampler),
            pairs is not None or kind.columns.row_bytes > 0,
            pairs if pairs is not None and len(pairs) else None,
        )
        if sampler.shares_sources:
            return LaborDrawing(*common, self.edges.input_ids[kind.source_type], sampler.hub_degree)
        return Drawing(*common)

    def _hop(
        self,
        ops: TorchOps,
        drawings: list[Drawing],
        fan_out: FanOut,
        nodes: list[list[Tensor]],
        edges: list[_FoundEdges],
    ) -> None:
        """Append one hop to `nodes` and `edges`. The edge types that share a source type are relabelled together."""
        by_source = defaultdict[int, list[int]](list)
        for at, kind in enumerate(self.manifest.edge_types):
            count = fan_out[at] if isinstance(fan_out, list) else fan_out
            edges[at].drawn.append(drawn := drawings[at].draw(nodes[kind.target_type][-1], count))
            if len(drawn.position):
                by_source[kind.source_type].append(at)
            else:
                edges[at].source.append(self._zero[:0])
        known, ranked, last_ranks = [sum(map(len, hops)) for hops in nodes], {}, []
        for node_type, edge_types in by_source.items():
            table, positions = self.tables[node_type], [edges[at].drawn[-1].position for at in edge_types]
            bounds = [0, *accumulate(map(len, positions))]
            source = self._empty(node_type, bounds[-1])
            for at, position, first in zip(edge_types, positions, bounds, strict=False):
                ops.claim(self.edges.adjacencies[at].source, position, table, known[node_type], source, first)
            entry, ranks = ops.rank(source, table, known[node_type])
            ranked[node_type] = source, entry, ranks
            last_ranks += [ranks[end - 1 : end] for end in bounds[1:]]
        counts = iter(to_host(_joined(last_ranks)).tolist() if last_ranks else ())
        for node_type, hops in enumerate(nodes):
            hops.append(self._empty(node_type, 0))
        for node_type, edge_types in by_source.items():
            added, ends = zip(*(divmod(next(counts), 1 << RANK_BITS) for _ in edge_types), strict=True)
            local, nodes[node_type][-1] = ops.relabel(
                *ranked[node_type], self.tables[node_type], known[node_type], ends[-1], added[-1]
            )
            for at, start, end in zip(edge_types, (0, *ends), ends, strict=False):
                edges[at].source.append(local[start:end])

    def _joined_nodes(self, node_type: int, hops: list[Tensor]) -> DeviceNodes:
        n_id, hop_ends = torch.cat(hops), list(accumulate(map(len, hops)))
        return DeviceNodes(n_id, hop_ends, self.edges.input_ids[node_type].index_select(0, n_id[: hop_ends[-2]]))

    def _joined_edges(self, edge_type: int, found: _FoundEdges) -> EdgeBatch:
        kind, adjacency = self.manifest.edge_types[edge_type], self.edges.adjacencies[edge_type]
        indptr = torch.cat([self._zero, *(each.sizes for each in found.drawn)]).cumsum(0, dtype=torch.int32)
        source, degree = torch.cat(found.source), torch.cat([each.degree for each in found.drawn])
        columns: list[Tensor | None] = []
        if adjacency.attr is not None or adjacency.weight is not None:
            position = torch.cat([each.position for each in found.drawn])
            filled = torch.nonzero_static(position >= 0, size=len(source)).view(-1)
            columns = adjacency.columns(position.index_select(0, filled))
        hop_ends = list(accumulate(map(len, found.source)))
        return EdgeBatch(indptr, source, hop_ends, degree, kind.source_type, kind.target_type, *columns)

    def _empty(self, node_type: int, count: int) -> Tensor:
        return self._zero.new_empty(count, dtype=self.dtypes[node_type])


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
