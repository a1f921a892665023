"""From a step and a shard to a subgraph, hop by hop.

Seeds come first in a subgraph, then the nodes that each hop added. A node is expanded once, in that order, so
the edges come out grouped by target, and the edges that a layer needs are a prefix of them. No order here
depends on the partitioning.
"""

from dataclasses import dataclass

import numpy as np

from raygnn.graph.compiled import id_dtype, offsets
from raygnn.graph.manifest import SPLITS, target_file
from raygnn.sampling import kernels
from raygnn.sampling.partition import Drawn
from raygnn.sampling.schedule import Schedule, Step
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


class Sampler:
    def __init__(self, view: GraphView, targets: LocalArrays, schedule: Schedule) -> None:
        self._view, self._schedule = view, schedule
        self._seeds = {split: targets.map(target_file(split, "node")) for split in SPLITS}
        self._y = {split: targets.map(target_file(split, "y")) for split in SPLITS}
        self._index_of = [np.zeros(node_type.count, np.int32) for node_type in view.manifest.node_types]

    def shard(self, step: Step, shard: int) -> Shard:
        schedule, seeds = self._schedule, self._seeds[step.split]
        epoch = "any" if step.epoch is None else step.epoch
        first, order_key = (
            step.index * schedule.batch_size,
            kernels.derive_key(schedule.seed, step.split, epoch),
        )
        rows = kernels.shuffled(first, first + schedule.size(step), len(seeds), order_key)
        by_partition = rows[np.argsort(seeds[rows])]
        rows = np.sort(by_partition[schedule.slice_of(step, shard)])
        key = kernels.derive_key(order_key, step.index)
        subgraph = self.subgraph(seeds[rows], schedule.fan_outs(step), key)
        return Shard(subgraph, rows, self._y[step.split][rows], key, self._view.take_remote_bytes())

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
                drawn = self._draw(found[edge_type.target_type][hop], index, fan_out, key)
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

    def _draw(self, frontier: np.ndarray, edge_type: int, fan_out: int, key: int) -> Drawn:
        """Merge the partitions' answers back into the frontier's order."""
        manifest = self._view.manifest
        node_type = manifest.edge_types[edge_type].target_type
        answers = list(
            self._view.ask(frontier, node_type, "draw", edge_type, fan_out, kernels.derive_key(key, edge_type))
        )
        if len(answers) == 1:
            return answers[0][1]
        degree, input_id = np.empty(len(frontier), np.int64), np.empty(len(frontier), np.int64)
        for positions, drawn in answers:
            degree[positions], input_id[positions] = drawn.degree, drawn.input_id
        indptr = offsets(kernels.sample_sizes(degree, fan_out))
        source = np.empty(indptr[-1], id_dtype(manifest.node_types[manifest.edge_types[edge_type].source_type].count))
        for positions, drawn in answers:
            kernels.place_runs(drawn.source, positions, indptr, source)
        return Drawn(degree, input_id, source)
