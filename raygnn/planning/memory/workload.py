"""The sizes of the graph and of a shard, on which memory depends. They are measured on a store, or estimated."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from raygnn.graph.format.dimensions import Dimensions
from raygnn.graph.format.manifest import KNOWN_LINKS, SPLITS, Manifest
from raygnn.graph.format.store_files import in_place
from raygnn.planning.memory.sampler_tables import table_bytes
from raygnn.sampling.ages import AGE_WIDTH
from raygnn.sampling.pair_history import WIDTH_PER_TYPE, history_types
from raygnn.sampling.samplers.base import UNIFORM, NeighborSampler
from raygnn.sampling.schedule.steps import FanOut, Schedule, Step
from raygnn.storage.folders import Location

if TYPE_CHECKING:
    from raygnn.sampling.neighbors.subgraphs import Subgraph

EDGES_IN_A_SCAN = 2**20
"""A device scans whole rows this many edges at a time."""
_DRAWS_PER_SCANNED_EDGE = 2  # in memory
_SHARDS_SAMPLED = 3
_GUESSED_IMBALANCE = 1.05
_DEVICE_NODE_BYTES, _DEVICE_TARGET_BYTES = 16, 12  # for each node; for each edge type and node of its target type


@dataclass(frozen=True)
class PartitionSize:
    """The bytes of one partition's structure and of its features."""

    structure: int
    features: int
    nodes: tuple[int, ...] = ()
    """The number of nodes of each type, if that is known."""
    known_links: int = 0
    """The bytes of the known links whose sources it owns."""


@dataclass(frozen=True)
class TypedShape:
    """The size of one shard's sampled subgraph. The lists have each type's running totals, hop by hop."""

    nodes: list[list[int]]
    edges: list[list[int]]
    reached: list[list[int]]
    """The number of targets that have any of those edges."""

    @classmethod
    def of(cls, graph: "Subgraph", manifest: Manifest) -> "TypedShape":
        edges, reached = [], []
        for each, kind in zip(graph.edges, manifest.edge_types, strict=False):
            ends, has_edges = graph.nodes[kind.target_type].hop_ends[:-1], np.diff(each.indptr) > 0
            edges.append(each.indptr[ends].tolist())
            reached.append([int(np.count_nonzero(has_edges[:end])) for end in ends])
        return cls([each.hop_ends for each in graph.nodes], edges, reached)

    @property
    def size(self) -> int:
        """The number of all its nodes and edges."""
        return sum(each[-1] for each in (*self.nodes, *self.edges))

    def totals(self) -> "ShardShape":
        nodes, edges = (np.sum(each, axis=0).tolist() for each in (self.nodes, self.edges or [[0]]))
        return ShardShape(nodes, edges)


@dataclass(frozen=True)
class ShardShape:
    """The size of one shard's sampled subgraph, hop by hop."""

    nodes: list[int]
    """The number of nodes within 0, 1, 2, ... hops of the seeds."""
    edges: list[int]
    """The number of edges into the nodes within 0, 1, ... hops."""
    sampled: TypedShape | None = None
    """The largest of the shards that were sampled to find this shape, if any was."""

    def times(self, other: "ShardShape") -> float:
        """Return how many times as large as `other` this shape is, in the hop where that is most."""
        pairs = zip([*self.nodes, *self.edges], [*other.nodes, *other.edges], strict=True)
        return max((own / theirs for own, theirs in pairs if theirs), default=1)

    def by_type(self, node_types: int, edge_types: int) -> TypedShape:
        """Return a shard of this shape. If none was sampled, it is divided equally between the types."""
        if self.sampled is not None:
            return self.sampled
        nodes = [-(-count // node_types) for count in self.nodes]
        edges = [-(-count // edge_types) for count in self.edges]
        added = (np.diff([0, *each]) for each in (nodes[:-1], edges))
        reached = np.minimum(*added).cumsum().tolist()
        return TypedShape([nodes] * node_types, [edges] * edge_types, [reached] * edge_types)


@dataclass(frozen=True)
class Workload:
    """Everything about a job's data that the memory estimates need."""

    graph: Dimensions
    partitions: list[PartitionSize]
    targets: int
    """Bytes of seeds and labels, which every node with trainers maps."""
    training: ShardShape
    evaluation: ShardShape
    foreign_share: float
    """The share of a shard's nodes that are outside the partition that has most of them."""
    edges_on_device: int
    """Bytes of the whole graph without its node features, as a trainer's device holds it."""
    most_draws: int
    """The nodes that a hop expands times its fan-out, in the hop where that is most, and more if rows are scanned."""
    at_uri: bool = False
    """Whether every node copies its share of the store from a bucket."""
    shards: int = 1
    sampler_tables: int = 0
    """Bytes of the lookup tables that each process builds if it samples."""
    sum_bytes: int = 0
    """Bytes of each node's row of the stored sum, or 0 without one. The partitions' `features` include them."""
    split_sizes: Mapping[str, int] = field(default_factory=dict)
    """The number of seeds in each split, if that is known."""
    age_features: int = 0
    """The number of features that `model.edge_age` adds to a sampled edge."""
    history_bytes: int = 0
    """The size of a shard's `PairHistory`."""

    @cached_property
    def structure(self) -> int:
        return sum(size.structure for size in self.partitions)

    @cached_property
    def features(self) -> int:
        return sum(size.features for size in self.partitions)

    def sums(self, index: int) -> int:
        """Return the size of a partition's stored sum."""
        return int(self.sum_bytes * (sum(self.partitions[index].nodes) or self.graph.nodes / len(self.partitions)))

    def with_stored_sum(self) -> "Workload":
        """Return the workload with a stored sum, which is mapped, cached and gathered as the features are."""
        summed = replace(self, sum_bytes=4 * self.graph.features)
        sizes = [replace(size, features=size.features + summed.sums(at)) for at, size in enumerate(self.partitions)]
        return replace(summed, partitions=sizes)


def measure_workload(
    store: Location, manifest: Manifest, schedule: Schedule, *, samples: bool = True, layerwise: bool = True
) -> Workload:
    """Sample a few of the job's own shards, and keep the largest sizes seen. For a store at a URI, guess them."""
    targets, sizes, known = manifest.seed_files(), [], manifest.files.get(KNOWN_LINKS, 0)
    links = np.sum(list(manifest.targets.counts.values()), axis=0).tolist()
    for index in range(manifest.partitions):
        structure = sum(manifest.structure_files(index).values())
        nodes = tuple(each.offsets[index + 1] - each.offsets[index] for each in manifest.node_types)
        features = sum(manifest.partition_files(index).values()) - structure - known
        sizes.append(PartitionSize(structure, features, nodes, known * links[index] // max(1, sum(links))))
    if not isinstance(store, Path) or not samples:
        seeds = schedule.largest_shard * samples
        seeds = schedule.nodes_for(seeds) if manifest.targets.edges else seeds
        fan_outs = schedule.num_neighbors, schedule.eval_num_neighbors
        guess = guess_workload(manifest.dimensions, manifest.partitions, seeds, fan_outs, schedule.sampler)
        if not layerwise:
            final = _guess_shape(
                manifest.dimensions, seeds + schedule.context, fan_outs[1], schedule.sampler, once_a_hop=True
            )
            guess = replace(guess, evaluation=final)
        return replace(
            guess,
            partitions=sizes,
            targets=sum(targets.values()),
            edges_on_device=_edges_on_device(manifest),
            at_uri=not isinstance(store, Path),
            shards=schedule.shards,
            sampler_tables=table_bytes(manifest, schedule.sampler, None) * samples,
            age_features=AGE_WIDTH * schedule.edge_age,
            history_bytes=_most_history_bytes(manifest, schedule),
        )

    from raygnn.sampling.neighbors.sampler import Sampler
    from raygnn.sampling.windowed import WindowedView

    files = in_place(store, manifest)
    view = WindowedView(files, manifest)
    sampler = Sampler(view, files, replace(schedule, by_source="never"))  # Only a shuffled batch is like the others.
    foreign, histories = [0.0], [0]

    def largest(steps: Sequence[Step]) -> ShardShape:
        found = []
        for turn, step in enumerate(steps):
            shards = schedule.shards_of(step, 0, 1)
            graph = (shard := sampler.shard(step, shards[turn * len(shards) // len(steps)])).subgraph
            histories.append(shard.seeds.history.nbytes if shard.seeds.history else 0)
            found.append(TypedShape.of(graph, manifest))
            owned = Counter[int]()
            for node_type, each in enumerate(graph.nodes):
                owned.update({owner: len(places) for owner, places in view.by_owner(each.n_id, node_type).items()})
            foreign.append(1 - max(owned.values()) / owned.total())
        totals = [each.totals() for each in found]
        nodes, edges = np.max([each.nodes for each in totals], 0), np.max([each.edges for each in totals], 0)
        return ShardShape(nodes.tolist(), edges.tolist(), max(found, key=lambda each: each.size))

    evaluation = largest([Step(split, 0, is_final=not layerwise) for split, size in schedule.sizes.items() if size])
    training = largest([Step("train", 0, epoch) for epoch in range(_SHARDS_SAMPLED)]) if schedule.epochs else evaluation
    return Workload(
        manifest.dimensions,
        sizes,
        sum(targets.values()),
        training,
        evaluation,
        max(foreign),
        _edges_on_device(manifest),
        _most_draws(
            manifest.dimensions,
            (training, evaluation),
            (schedule.num_neighbors, schedule.eval_num_neighbors),
            schedule.sampler,
        ),
        shards=schedule.shards,
        sampler_tables=table_bytes(manifest, schedule.sampler, files),
        split_sizes={split: schedule.sizes[split] for split in SPLITS},
        age_features=AGE_WIDTH * schedule.edge_age,
        history_bytes=max(histories),
    )


def _most_history_bytes(manifest: Manifest, schedule: Schedule) -> int:
    """Return the size of a shard's `PairHistory` if each of a source's latest edges is from another node."""
    types, candidates = len(history_types(manifest)), manifest.node_types[manifest.targets.node_types[-1]].count
    pairs = -(-schedule.batch_size // schedule.shards) * min(types * schedule.pair_history, candidates)
    return pairs * (16 + 4 * WIDTH_PER_TYPE * types)


def guess_workload(
    graph: Dimensions,
    partitions: int,
    seeds_per_shard: int,
    fan_outs: Sequence[Sequence[FanOut]],
    sampler: NeighborSampler = UNIFORM,
) -> Workload:
    """Estimate the workload of a graph that has no store yet, as if its edges were random. Real graphs need less."""
    id_bytes, share = 4 if graph.nodes < 2**31 else 8, min(1, _GUESSED_IMBALANCE / partitions)
    structure = graph.edges * (id_bytes + graph.edge_bytes) + graph.nodes * (8 + 16 * _types_into_a_node(graph))
    size = PartitionSize(int(structure * share), int(graph.nodes * graph.row_bytes * share))
    training, evaluation = (_guess_shape(graph, seeds_per_shard, each, sampler) for each in fan_outs)
    for_each_node = _DEVICE_NODE_BYTES + _DEVICE_TARGET_BYTES * _types_into_a_node(graph)
    return Workload(
        graph,
        [size] * partitions,
        max(graph.nodes * (id_bytes + 4), graph.seeds * 4 * id_bytes * (graph.seeds > graph.nodes)),
        training,
        evaluation,
        1 - 1 / partitions,
        int(graph.edges * (id_bytes + graph.edge_bytes) + graph.nodes * for_each_node),
        _most_draws(graph, (training, evaluation), fan_outs, sampler),
        sampler_tables=4 * graph.nodes * sampler.shares_sources,
    )


def _edges_on_device(manifest: Manifest) -> int:
    total = _DEVICE_NODE_BYTES * manifest.nodes
    for each in manifest.edge_types:
        sources, targets = (manifest.node_types[end].count for end in (each.source_type, each.target_type))
        edge_bytes = (4 if sources < 2**31 else 8) + 4 * (each.columns.weight + each.columns.width)
        total += _DEVICE_TARGET_BYTES * targets + edge_bytes * sum(each.counts)
    return total


def _most_draws(
    graph: Dimensions, shapes: Sequence[ShardShape], fan_outs: Sequence[Sequence[FanOut]], sampler: NeighborSampler
) -> int:
    """Return `Workload.most_draws` for shards of these shapes, each with its fan-outs. With -1, every edge is drawn."""
    most = 0.0
    for shape, hops in zip(shapes, fan_outs, strict=True):
        for fan_out, nodes, edges in zip(hops, pairwise([0, *shape.nodes]), pairwise([0, *shape.edges]), strict=False):
            widest = max(fan_out) if isinstance(fan_out, list) else fan_out
            most = max(most, (nodes[1] - nodes[0]) * widest * _types_into_a_node(graph), edges[1] - edges[0])
    return int(most) + sampler.shares_sources * _DRAWS_PER_SCANNED_EDGE * min(EDGES_IN_A_SCAN, graph.edges)


def _guess_shape(
    graph: Dimensions, seeds: int, fan_outs: Sequence[FanOut], sampler: NeighborSampler, *, once_a_hop: bool = False
) -> ShardShape:
    """Estimate a shard's size. With `once_a_hop`, as in shards that predict, a node may appear again at each hop."""
    frontier = float(seeds if graph.timed else min(seeds, graph.nodes))  # With times, nodes come more than once.
    nodes, edges = [int(frontier)], [0]
    if not fan_outs:
        return ShardShape(nodes * 2, edges)
    for each in fan_outs:
        # Edges lead to nodes of more than average degree, so a fan-out is taken to be reached.
        counts = each if isinstance(each, list) else [each]
        drawn = frontier * (graph.edges / graph.nodes if min(counts) < 0 else max(counts) * _types_into_a_node(graph))
        had_nodes, had_edges = (0, 0) if once_a_hop else (nodes[-1], edges[-1])
        drawn = drawn if graph.timed else min(drawn, graph.edges - had_edges)
        # The mean degree says too little about each of several edge types.
        share = sampler.share_of_sources(max(counts), graph.edges / graph.nodes) if graph.edge_types == 1 else 1
        frontier = (
            drawn if graph.timed else share * (graph.nodes - had_nodes) * -math.expm1(-drawn / share / graph.nodes)
        )
        nodes.append(nodes[-1] + round(frontier))
        edges.append(edges[-1] + round(drawn))
    return ShardShape(nodes, edges[1:])


def _types_into_a_node(graph: Dimensions) -> float:
    """Estimate the number of edge types into a node. It is taken to be at most the mean degree."""
    return max(1, min(graph.edge_types / max(1, len(graph.node_types)), graph.edges / graph.nodes))
