"""Samples a subgraph on a GPU with one launch and one wait: all hops are recorded once, as a CUDA graph.

A CUDA graph needs arrays of fixed sizes. So each has room for the most that its hop could find, and is padded with -1.
The result equals that of `DeviceSampler`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, islice

import numpy as np
import torch
from torch import Tensor

from raygnn.device_ops.graphs import capture
from raygnn.device_ops.with_torch import UNSEEN, Drawn, TorchOps
from raygnn.graph.format.manifest import Manifest
from raygnn.models.batch import EdgeBatch
from raygnn.sampling.kernels import ALWAYS_FLOYD
from raygnn.sampling.samplers.base import NeighborSampler
from raygnn.sampling.schedule.steps import FanOut
from raygnn.sampling.view import edge_key
from raygnn.training.data.device.subgraphs import DeviceNodes, DeviceSampler
from raygnn.training.data.staging import start_to_host

BYTES_PER_SLOT = 96
"""The device memory that a CUDA graph keeps for each neighbour that it may draw."""


def count_slots(manifest: Manifest, seeds: Mapping[int, int], fan_outs: Sequence[FanOut]) -> int | None:
    """Return how many neighbours these numbers of seeds may draw, or None if a fan-out needs whole rows scanned."""
    frontier, total = [seeds.get(at, 0) for at in range(len(manifest.node_types))], 0
    for fan_out in fan_outs:
        slots = [0] * len(frontier)
        for kind, count in zip(manifest.edge_types, _by_edge_type(manifest, fan_out), strict=True):
            if not 0 <= count <= ALWAYS_FLOYD:
                return None
            slots[kind.source_type] += frontier[kind.target_type] * count
        frontier = [min(each, kind.count) for each, kind in zip(slots, manifest.node_types, strict=True)]
        total += sum(slots)
    return total


class CapturedSampler:
    """Samples uniformly, with no hidden edges, from the graph of a `DeviceSampler` and on its stream."""

    def __init__(
        self,
        held: DeviceSampler,
        ops: TorchOps,
        sampler: NeighborSampler,
        seeds: Mapping[int, int],
        fan_outs: Sequence[FanOut],
    ) -> None:
        """`seeds` has the most seeds of each type. No other thread may use the device's generator meanwhile.

        On a CPU nothing is captured, and each call runs the operations again.
        """
        self._held, self._manifest, self._ops, self._sampler = held, held.manifest, ops, sampler
        self._fan_outs = [_by_edge_type(held.manifest, each) for each in fan_outs]
        self._room = [seeds.get(at, 0) for at in range(len(held.tables))]
        self._inputs = torch.from_numpy(self.inputs({}, 0)).to(held.tables[0].device)
        self._run()  # Triton compiles here, which it cannot during a capture.
        self._replay = capture(self._run).replay if self._inputs.is_cuda else None

    def inputs(self, seeds: Mapping[int, np.ndarray], key: int) -> np.ndarray:
        """Return what `start` needs on the device: each edge type's key, and each type's distinct seeds, padded."""
        kinds = self._manifest.edge_types
        values = np.full(len(kinds) + sum(self._room), -1, np.int64)
        values[: len(kinds)] = [edge_key(key, at, kind.source_type, self._sampler) for at, kind in enumerate(kinds)]
        for at, nodes in seeds.items():
            values[len(kinds) + sum(self._room[:at]) :][: self._room[at]][: len(nodes)] = nodes
        return values

    def start(self, inputs: Tensor) -> Callable[[], tuple[list[DeviceNodes], list[EdgeBatch]]]:
        """Queue the sampling. Return the function that waits for the subgraph, to be called before the next start."""
        self._inputs.copy_(inputs)
        (self._replay or self._run)()
        return partial(self._unpadded, start_to_host(self._outputs[2]))

    def _unpadded(self, counts: Callable[[], list[int]]) -> tuple[list[DeviceNodes], list[EdgeBatch]]:
        padded_nodes, padded_edges, _ = self._outputs
        sizes, hops, nodes, edges = iter(counts()), len(self._fan_outs), [], []
        for n_id, input_id in padded_nodes:
            ends = list(accumulate(islice(sizes, hops + 1)))
            nodes.append(DeviceNodes(n_id[: ends[-1]].clone(), ends, input_id[: ends[-2]].clone()))
        for at, (indptr, source, degree, position) in enumerate(padded_edges):
            kind, adjacency = self._manifest.edge_types[at], self._held.edges.adjacencies[at]
            ends, targets = list(accumulate(islice(sizes, hops))), nodes[kind.target_type].hop_ends[-2]
            arrays = indptr[: targets + 1].clone(), source[: ends[-1]].clone(), ends, degree[:targets].clone()
            columns = [] if position is None else adjacency.columns(position[: ends[-1]])
            edges.append(EdgeBatch(*arrays, kind.source_type, kind.target_type, *columns))
        return nodes, edges

    def _run(self) -> None:
        self._outputs = self._sample()

    def _sample(self) -> tuple[list[tuple[Tensor, Tensor]], list[tuple[Tensor, Tensor, Tensor, Tensor | None]], Tensor]:
        """Return each type's padded arrays, and the numbers of nodes and then of edges, by type and hop."""
        held, kinds = self._held, self._manifest.edge_types
        keys, *seeds = self._inputs.split([len(kinds), *self._room])
        nodes = [[each.to(dtype)] for each, dtype in zip(seeds, held.dtypes, strict=True)]
        drawn, sources = [list[Drawn]() for _ in kinds], [list[Tensor]() for _ in kinds]
        for table, each in zip(held.tables, seeds, strict=True):
            table.index_fill_(0, each, 0)
        known = 1
        for fan_outs in self._fan_outs:
            for at, (kind, adjacency) in enumerate(zip(kinds, held.edges.adjacencies, strict=True)):
                arguments = adjacency.indptr, held.edges.input_ids[kind.target_type], nodes[kind.target_type][-1]
                drawn[at].append(self._ops.draw(*arguments, fan_outs[at], keys[at], kind.columns.row_bytes > 0))
            for node_type, hops in enumerate(nodes):
                own = {at: drawn[at][-1].position for at, kind in enumerate(kinds) if kind.source_type == node_type}
                new, slots = self._new_nodes(node_type, own, known)
                hops.append(new)
                for at, part in zip(own, slots, strict=True):
                    sources[at].append(part)
                    known += len(part)
        places = [_places(torch.cat(hops) >= 0) for hops in nodes]
        n_ids = [_at(torch.cat(hops), each) for hops, each in zip(nodes, places, strict=True)]
        for table, n_id in zip(held.tables, n_ids, strict=True):
            table.index_put_((n_id,), torch.arange(len(n_id), dtype=torch.int32, device=n_id.device))
        edges = [self._edges(at, drawn[at], torch.cat(sources[at]), places) for at in range(len(kinds))]
        for table, n_id in zip(held.tables, n_ids, strict=True):
            table.index_fill_(0, n_id.long(), UNSEEN)
        expanded = [n_id[: len(n_id) - len(hops[-1])] for n_id, hops in zip(n_ids, nodes, strict=True)]
        input_ids = [table[each] for table, each in zip(held.edges.input_ids, expanded, strict=True)]
        counts = torch.stack([(each >= 0).sum() for hops in (*nodes, *sources) for each in hops])
        return list(zip(n_ids, input_ids, strict=True)), edges, counts

    def _new_nodes(self, node_type: int, positions: Mapping[int, Tensor], known: int) -> tuple[Tensor, list[Tensor]]:
        """Return the nodes that these edges reach for the first time, and the sources of each edge type's slots.

        The table's entries for the nodes so far must be less than `known`.
        """
        table, sizes = self._held.tables[node_type], [len(each) for each in positions.values()]
        source = table.new_empty(sum(sizes), dtype=self._held.dtypes[node_type])
        for (at, position), first in zip(positions.items(), accumulate(sizes, initial=0), strict=False):
            if len(position):
                self._ops.claim(self._held.edges.adjacencies[at].source, position, table, known, source, first)
        is_new = table[source] == torch.arange(known, known + len(source), dtype=torch.int32, device=table.device)
        return _at(source, _places(is_new)[: len(table) - 1]), list(source.split(sizes))

    def _edges(
        self, edge_type: int, drawn: Sequence[Drawn], source: Tensor, places: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Return `indptr`, `source`, `degree` and any `position`, while the tables have the nodes' indices."""
        kind, filled = self._manifest.edge_types[edge_type], _places(source >= 0)
        sizes, degree = torch.cat([each.sizes for each in drawn]), torch.cat([each.degree for each in drawn])
        targets = places[kind.target_type][: len(sizes)].clamp(max=len(sizes) - 1)
        indptr = torch.cat([sizes.new_zeros(1), sizes[targets]]).cumsum(0, dtype=torch.int32)
        position = torch.cat([each.position for each in drawn])[filled] if kind.columns.row_bytes else None
        return indptr, self._held.tables[kind.source_type][source[filled]], degree[targets], position


def _by_edge_type(manifest: Manifest, fan_out: FanOut) -> list[int]:
    """Return each edge type's fan-out in a hop. It is 0 for a type without edges."""
    counts = fan_out if isinstance(fan_out, list) else [fan_out] * len(manifest.edge_types)
    return [count * any(kind.counts) for count, kind in zip(counts, manifest.edge_types, strict=True)]


def _places(mask: Tensor) -> Tensor:
    """Return the indices at which `mask` is true, padded to its length."""
    return torch.nonzero_static(mask, size=len(mask)).view(-1) if len(mask) else mask.long()


def _at(values: Tensor, places: Tensor) -> Tensor:
    return torch.where(places >= 0, values[places], -1)
