"""Turns a sampled shard into a `Batch` on the device."""

import threading
from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from raygnn.graph.compiled import offsets
from raygnn.models.batch import Batch, EdgeBatch, NodeBatch, SeedBatch, SparseFeatures
from raygnn.sampling.features.cache import CacheSlots
from raygnn.sampling.features.reader import FeatureReader
from raygnn.sampling.neighbors.sampler import Shard
from raygnn.sampling.neighbors.subgraphs import SampledNodes, Subgraph
from raygnn.sampling.schedule.seeds import SeedRows
from raygnn.sampling.view import GraphView
from raygnn.telemetry import metering
from raygnn.training.data.device_rows import DeviceRows
from raygnn.training.data.devices import Staging


@dataclass(frozen=True)
class LoadedBatch:
    """A batch on the device, with host copies of its seeds and of each node type's global ids."""

    batch: Batch
    seeds: SeedRows
    n_ids: list[np.ndarray]


class Loader:
    """Gathers a subgraph's features through the host and GPU caches, and copies the subgraph to the device."""

    def __init__(self, view: GraphView, cache_bytes: int, *, degrees: bool, weighted: bool = False) -> None:
        """With `degrees`, a batch includes the in-degrees of all its nodes, summed by edge weight if `weighted`."""
        self._view, self._degrees, self._weighted = view, degrees, weighted
        self.reader = FeatureReader(view, cache_bytes)
        self._on_device: dict[int, DeviceRows] = {}
        self._lock = threading.Lock()

    def use(self, view: GraphView, cache_bytes: int) -> None:
        """Read through another view from now on. No load may be in progress."""
        with self._lock:
            self._view = view
            self.reader.use(view, cache_bytes)

    def let_go(self) -> None:
        """Drop all references to the partitions' files, until the next `use`.

        A dead partition actor's local copy takes room until it is unmapped, and its replacement will write another.
        """
        with self._lock:
            self._view = GraphView(self._view.manifest, {}, None)
            self.reader.unmap()

    def keep_on_device(self, size: int, device: torch.device) -> None:
        """Allocate a GPU cache of `size` bytes, once. Later sizes are ignored."""
        dense = {index: self._view.manifest.node_types[index] for index in self.reader.caches}
        if size and not self._on_device:
            self._on_device = {index: DeviceRows(each, size // len(dense), device) for index, each in dense.items()}

    def limit_cache(self, cache_bytes: int) -> None:
        """Limit the size of the host cache. Any thread may call this, and it waits for a load in progress."""
        with self._lock:
            self.reader.limit_cache(cache_bytes)

    @property
    def looks_ahead(self) -> bool:
        """Whether some cache is too small for all its rows, and so gains from `announce`."""
        return any(slots.needs_eviction for _, slots in self._all_slots())

    def announce(self, shard: Shard) -> None:
        """Tell the caches which nodes a coming shard needs. Call it in the order in which shards will be loaded."""
        with self._lock:
            for node_type, slots in self._all_slots():
                nodes = shard.subgraph.nodes[node_type]
                slots.announce(nodes.n_id if nodes.before is None else np.unique(nodes.n_id))

    def forget_announced(self) -> None:
        with self._lock:
            for _, slots in self._all_slots():
                slots.forget_announced()

    def load(self, shard: Shard, index: int, staging: Staging) -> LoadedBatch:
        batch, graph = self.batch(shard.subgraph, staging), shard.subgraph
        with staging.copying():
            seeds = seed_batch(shard.seeds, shard.ends.places(graph.seeds), staging.send)
        metering.count_helper(shard.usage)
        batch = replace(batch, seeds=seeds, key=shard.key, shard=index)
        # Copies, since releasing a Ray object would wait for any fetch that the feeder has under way.
        return LoadedBatch(batch, deepcopy(shard.seeds), [nodes.n_id.copy() for nodes in graph.nodes])

    def batch(self, graph: Subgraph, staging: Staging, only: Collection[int] | None = None) -> Batch:
        """Load a subgraph without its seeds' labels. Node types that are not among `only` get zeros for features."""
        kinds, send = self._view.manifest.edge_types, staging.send
        degrees = [self._start_degrees(graph, index) if self._degrees else None for index in range(len(kinds))]
        with self._lock, staging.copying():
            for _, slots in self._all_slots():
                slots.arrive()
            nodes = [
                NodeBatch(
                    self._features(each, at, staging, only is None or at in only), each.hop_ends, send(each.input_id)
                )
                for at, each in enumerate(graph.nodes)
            ]
            edges = [
                EdgeBatch(
                    send(sampled.indptr),
                    send(sampled.source),
                    sampled.indptr[graph.nodes[kind.target_type].hop_ends[:-1]].tolist(),
                    send(sampled.degree),
                    kind.source_type,
                    kind.target_type,
                    *(
                        None if each is None else send(each)
                        for each in (sampled.attr, sampled.weight, degree and degree())
                    ),
                )
                for sampled, kind, degree in zip(graph.edges, kinds, degrees, strict=True)
            ]
        return Batch(nodes, edges, None, 0, 0)

    def _start_degrees(self, graph: Subgraph, edge_type: int) -> Callable[[], np.ndarray]:
        kind = self._view.manifest.edge_types[edge_type]
        nodes, query = graph.nodes[kind.target_type], graph.edges[edge_type].query
        return self._view.start_degrees(nodes.n_id, edge_type, query, nodes.before, weighted=self._weighted)

    def _all_slots(self) -> list[tuple[int, CacheSlots]]:
        return [
            (index, cache.slots) for caches in (self.reader.caches, self._on_device) for index, cache in caches.items()
        ]

    def _features(self, nodes: SampledNodes, node_type: int, staging: Staging, needed: bool) -> Tensor | SparseFeatures:
        features = self._view.manifest.node_types[node_type].features
        if not (needed and features.width):
            return staging.send(torch.zeros(len(nodes.n_id), features.width))
        if features.layout == "dense":

            def from_host(n_id: np.ndarray) -> Tensor:
                x = staging.matrix(node_type, len(n_id), features.width)
                self.reader.dense(n_id, node_type, x.numpy())
                return staging.send(x)

            on_device = self._on_device.get(node_type)
            # A cache takes each node once.
            n_id, back = (nodes.n_id, None) if nodes.before is None else np.unique(nodes.n_id, return_inverse=True)
            x = from_host(n_id) if on_device is None else on_device.gather(n_id, from_host, staging)
            return x if back is None else staging.hand_over(x.index_select(0, staging.send(back)))
        rows = self.reader.sparse(nodes.n_id, node_type)
        indptr = offsets(rows.lengths).astype(np.int32)
        ends = {end: int(indptr[end]) for end in nodes.hop_ends}
        return SparseFeatures(
            staging.send(indptr), staging.send(rows.column), staging.send(rows.value), features.width, ends
        )


def seed_batch(seeds: SeedRows, places: Mapping[str, np.ndarray], send: Callable[[np.ndarray], Tensor]) -> SeedBatch:
    relation = None if seeds.relation is None else seeds.relation.astype(np.int64)
    arrays = {**places, "y": seeds.y, "relation": relation, "x": seeds.x, "in_shard": seeds.in_shard}
    return SeedBatch(**{name: send(values) for name, values in arrays.items() if values is not None})
