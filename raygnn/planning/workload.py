"""The sizes that memory depends on: the graph's, and a shard's. They come from a store, or from a few numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from raygnn.graph.manifest import TARGETS, Dimensions, Manifest
from raygnn.sampling.schedule import Schedule, Step
from raygnn.storage.folders import Location

_SHARDS_SAMPLED = 3
_GUESSED_IMBALANCE = 1.05


@dataclass(frozen=True)
class PartitionSize:
    structure: int
    features: int


@dataclass(frozen=True)
class ShardShape:
    nodes: list[int]
    """Within 0, 1, 2, ... hops of the seeds."""
    edges: list[int]
    """Into the nodes within 0, 1, ... hops."""


@dataclass(frozen=True)
class Workload:
    graph: Dimensions
    partitions: list[PartitionSize]
    targets: int
    """Bytes of seeds and labels, which every node with trainers maps."""
    training: ShardShape
    evaluation: ShardShape
    foreign_share: float
    """Of a shard's nodes, those outside the partition that has most of them."""
    at_uri: bool = False
    """Whether every node copies its share of the store from a bucket."""

    @cached_property
    def structure(self) -> int:
        return sum(size.structure for size in self.partitions)

    @cached_property
    def features(self) -> int:
        return sum(size.features for size in self.partitions)


def measure_workload(store: Location, manifest: Manifest, schedule: Schedule, *, samples: bool = True) -> Workload:
    """Sample a few of the job's own shards, and keep the largest sizes seen. For a store at a URI, guess them."""
    targets, sizes = manifest.files_in(TARGETS), []
    for index in range(manifest.partitions):
        structure = sum(manifest.structure_files(index).values())
        sizes.append(PartitionSize(structure, sum(manifest.partition_files(index).values()) - structure))
    if not isinstance(store, Path) or not samples:
        seeds = -(-min(schedule.batch_size, max(schedule.sizes.values())) // schedule.shards) * samples
        fan_outs = schedule.num_neighbors, schedule.eval_num_neighbors
        guess = guess_workload(manifest.dimensions, manifest.partitions, seeds, fan_outs)
        return replace(guess, partitions=sizes, targets=sum(targets.values()), at_uri=not isinstance(store, Path))

    from raygnn.sampling.sampler import Sampler
    from raygnn.sampling.view import GraphView
    from raygnn.storage.local_copy import LocalArrays

    view = GraphView.of_store(store, manifest)
    sampler = Sampler(view, LocalArrays.in_folder(store, targets), schedule)
    foreign = [0.0]

    def largest(steps: Sequence[Step]) -> ShardShape:
        nodes, edges = [], []
        for turn, step in enumerate(steps):
            shards = schedule.shards_of(step, 0, 1)
            graph = sampler.shard(step, shards[turn * len(shards) // len(steps)]).subgraph
            nodes.append([sum(ends) for ends in zip(*(each.hop_ends for each in graph.nodes), strict=True)])
            per_type = [
                each.indptr[graph.nodes[edge_type.target_type].hop_ends[:-1]]
                for each, edge_type in zip(graph.edges, manifest.edge_types, strict=True)
            ]
            edges.append([int(sum(ends)) for ends in zip(*per_type, strict=True)])
            n_id = graph.nodes[manifest.targets.node_type].n_id
            foreign.append(1 - max(map(len, view.by_owner(n_id, manifest.targets.node_type).values())) / len(n_id))
        return ShardShape(*([max(sizes) for sizes in zip(*rows, strict=True)] for rows in (nodes, edges)))

    evaluation = largest([Step(split, 0) for split, size in schedule.sizes.items() if size])
    training = largest([Step("train", 0, epoch) for epoch in range(_SHARDS_SAMPLED)]) if schedule.epochs else evaluation
    return Workload(manifest.dimensions, sizes, sum(targets.values()), training, evaluation, max(foreign))


def guess_workload(graph: Dimensions, partitions: int, seeds_per_shard: int, fan_outs: Sequence[list[int]]) -> Workload:
    """For a graph that is not there yet, as if its edges fell at random. Real graphs need less."""
    id_bytes, share = 4 if graph.nodes < 2**31 else 8, min(1, _GUESSED_IMBALANCE / partitions)
    structure = graph.edges * id_bytes + graph.nodes * 24
    size = PartitionSize(int(structure * share), int(graph.nodes * graph.row_bytes * share))
    training, evaluation = (_guess_shape(graph, seeds_per_shard, each) for each in fan_outs)
    return Workload(graph, [size] * partitions, graph.nodes * (id_bytes + 4), training, evaluation, 1 - 1 / partitions)


def _guess_shape(graph: Dimensions, seeds: int, fan_outs: list[int]) -> ShardShape:
    nodes, edges, frontier = [min(seeds, graph.nodes)], [0], float(min(seeds, graph.nodes))
    for fan_out in fan_outs:
        # Edges lead to nodes of more than average degree, so a fan-out is taken to be reached.
        drawn = min(frontier * (graph.edges / graph.nodes if fan_out < 0 else fan_out), graph.edges - edges[-1])
        frontier = (graph.nodes - nodes[-1]) * -math.expm1(-drawn / graph.nodes)
        nodes.append(nodes[-1] + round(frontier))
        edges.append(edges[-1] + round(drawn))
    return ShardShape(nodes, edges[1:])
