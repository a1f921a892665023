"""From a step and a shard to a subgraph, hop by hop.

Seeds come first in a subgraph, then the nodes that each hop added. A node is expanded once, in that order, so
the edges come out grouped by target, and the edges that a layer needs are a prefix of them. No order here
depends on the partitioning.
"""

from dataclasses import dataclass

import numpy as np

from raygnn.graph.compiled import id_dtype, offsets
from raygnn.sampling import kernels
from raygnn.sampling.schedule import Schedule, Step
from raygnn.sampling.seeds import Seeds
from raygnn.sampling.view import GraphView
from raygnn.storage.local_copy import LocalArrays


@dataclass(frozen=True)
class SampledNodes:
    n_id: np.ndarray
    """Global ids."""
    hop_ends: list[int]
    """The number of nodes within 0, 1, 2, ... hops of the seeds."""


@dataclass(frozen=True)
class SampledEdges:
    """Edges into the expanded nodes: all but those of the last hop."""

    indptr: np.ndarray
    source: np.ndarray
    """Indices into the source type's `n_id`."""
    degree: np.ndarray
    """Each target's in-degree in the whole graph."""
    input_id: np.ndarray
    """Each target's input id."""


@dataclass(frozen=True)
class Subgraph:
    """Lists run over the store's node types and edge types."""

    nodes: list[SampledNodes]
    edges: list[SampledEdges]


@dataclass(frozen=True)
class Shard:
    subgraph: Subgraph
    rows: np.ndarray
    """The seeds' rows in their split."""
    y: np.ndarray
    key: int
    """The step's key."""
    remote_bytes: int


def step_key(schedule: Schedule, step: Step) -> int:
    """The key of a step's samples and dropout."""
    return kernels.derive_key(_order_key(schedule, step), step.index)


def _order_key(schedule: Schedule, step: Step) -> int:
    return kernels.derive_key(schedule.seed, step.split, "any" if step.epoch is None else step.epoch)


class Sampler:
    def __init__(self, view: GraphView, targets: LocalArrays, schedule: Schedule) -> None:
        self._view, self._schedule = view, schedule
        self._seeds = Seeds(targets, schedule)
        self._index_of = [np.zeros(node_type.count, np.int32) for node_type in view.manifest.node_types]

    def shard(self, step: Step, shard: int) -> Shard:
        schedule, seeds = self._schedule, self._seeds.nodes(step.split)
        first = step.index * schedule.batch_size
        rows = kernels.shuffled(first, first + schedule.size(step), len(seeds), _order_key(schedule, step))
        by_partition = rows[np.argsort(seeds[rows])]
        rows = np.sort(by_partition[schedule.slice_of(step, shard)])
        key = step_key(schedule, step)
        subgraph = self.subgraph(seeds[rows], schedule.fan_outs(step), key)
        return Shard(subgraph, *self._seeds.rows_and_labels(step.split, rows), key, self._view.take_remote_bytes())

    def subgraph(self, seeds: np.ndarray, fan_outs: list[int], key: int) -> Subgraph:
        """`seeds` are distinct nodes of the labelled type."""
        try:
            subgraph = self._expand(seeds, fan_outs, key)
        except BaseException:
            for index_of in self._index_of:
                index_of.fill(0)
            raise
        for index_of, nodes in zip(self._index_of, subgraph.nodes, strict=True):
            index_of[nodes.n_id] = 0
        return subgraph

    def _expand(self, seeds: np.ndarray, fan_outs: list[int], key: int) -> Subgraph:
        manifest = self._view.manifest
        found: list[list[np.ndarray]] = [[np.empty(0, id_dtype(each.count))] for each in manifest.node_types]
        seed_type = manifest.targets.node_type
        found[seed_type][0] = kernels.relabel(seeds, self._index_of[seed_type], 0)[1]
        hops: list[list[tuple[np.ndarray, ...]]] = [[] for _ in manifest.edge_types]
        for hop, fan_out in enumerate(fan_outs):
            for arrays in found:
                arrays.append(arrays[0][:0])
            for index, edge_type in enumerate(manifest.edge_types):
                drawn = self._view.draw(found[edge_type.target_type][hop], index, fan_out, key)
                known = found[edge_type.source_type]
                source, new = kernels.relabel(drawn.source, self._index_of[edge_type.source_type], sum(map(len, known)))
                known[-1] = np.concatenate([known[-1], new])
                hops[index].append((kernels.sample_sizes(drawn.degree, fan_out), source, drawn.degree, drawn.input_id))

        nodes = [
            SampledNodes(
                np.concatenate(arrays, dtype=id_dtype(node_type.count)),
                np.cumsum(list(map(len, arrays))).tolist(),
            )
            for arrays, node_type in zip(found, manifest.node_types, strict=True)
        ]
        edges = []
        for per_hop in hops:
            counts, source, degree, input_id = map(np.concatenate, zip(*per_hop, strict=True))
            edges.append(SampledEdges(offsets(counts).astype(np.int32), source, degree.astype(np.float32), input_id))
        return Subgraph(nodes, edges)
