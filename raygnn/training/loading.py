"""From a sampled shard to a `Batch` on the device."""

import threading
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from raygnn.graph.compiled import offsets
from raygnn.learning.batch import Batch, EdgeBatch, NodeBatch, SparseFeatures
from raygnn.sampling.cache import Slots
from raygnn.sampling.features import FeatureReader
from raygnn.sampling.sampler import SampledNodes, Shard
from raygnn.sampling.view import GraphView
from raygnn.training.device_rows import DeviceRows
from raygnn.training.devices import Staging


@dataclass(frozen=True)
class Loaded:
    batch: Batch
    rows: np.ndarray
    """The seeds' rows in their split."""
    remote_bytes: int


class Loader:
    def __init__(self, view: GraphView, cache_bytes: int, *, degrees: bool) -> None:
        self._view, self._degrees = view, degrees
        self.reader = FeatureReader(view, cache_bytes)
        self._on_device: dict[int, DeviceRows] = {}
        self._lock = threading.Lock()

    def use(self, view: GraphView, cache_bytes: int) -> None:
        """Read through another view from now on. No load may be in progress."""
        with self._lock:
            self._view = view
            self.reader.use(view, cache_bytes)

    def let_go(self) -> None:
        """A lost holder's copy takes room until it is unmapped, and its successor is about to write another."""
        with self._lock:
            self._view = GraphView(self._view.manifest, {}, None)
            self.reader.let_go()

    def keep_on_device(self, size: int, device: torch.device) -> None:
        """The first call decides."""
        dense = {index: self._view.manifest.node_types[index] for index in self.reader.caches}
        if size and not self._on_device:
            self._on_device = {index: DeviceRows(each, size // len(dense), device) for index, each in dense.items()}

    def limit_cache(self, cache_bytes: int) -> None:
        """Any thread may call this. It waits for the load in progress."""
        with self._lock:
            self.reader.limit_cache(cache_bytes)

    @property
    def looks_ahead(self) -> bool:
        """Whether a cache has to choose, and so gains from `announce`."""
        return any(slots.is_choosy for _, slots in self._all_slots())

    def announce(self, shard: Shard) -> None:
        """Shards are announced in the order in which they will be loaded."""
        with self._lock:
            for node_type, slots in self._all_slots():
                slots.announce(shard.subgraph.nodes[node_type].n_id)

    def forget_announced(self) -> None:
        with self._lock:
            for _, slots in self._all_slots():
                slots.forget_announced()

    def load(self, shard: Shard, index: int, staging: Staging) -> Loaded:
        graph, send = shard.subgraph, staging.send
        targets = [graph.nodes[edge_type.target_type] for edge_type in self._view.manifest.edge_types]
        degrees = [
            self.reader.start_degrees(nodes.n_id, edge_type) if self._degrees else None
            for edge_type, nodes in enumerate(targets)
        ]
        with self._lock, staging.copying():
            for _, slots in self._all_slots():
                slots.arrive()
            nodes = [
                NodeBatch(self._features(sampled, node_type, staging), sampled.hop_ends)
                for node_type, sampled in enumerate(graph.nodes)
            ]
            edges = [
                EdgeBatch(
                    send(sampled.indptr),
                    send(sampled.source),
                    sampled.indptr[target.hop_ends[:-1]].tolist(),
                    send(sampled.degree),
                    send(sampled.input_id),
                    None if degree is None else send(degree()),
                )
                for sampled, target, degree in zip(graph.edges, targets, degrees, strict=True)
            ]
            batch = Batch(nodes, edges, send(shard.y.astype(np.int64)), shard.key, index)
        return Loaded(batch, shard.rows.copy(), shard.remote_bytes + self._view.take_remote_bytes())

    def _all_slots(self) -> list[tuple[int, Slots]]:
        return [
            (index, cache.slots) for caches in (self.reader.caches, self._on_device) for index, cache in caches.items()
        ]

    def _features(self, nodes: SampledNodes, node_type: int, staging: Staging) -> Tensor | SparseFeatures:
        features = self._view.manifest.node_types[node_type].features
        if features.layout == "dense":

            def from_host(n_id: np.ndarray) -> Tensor:
                x = staging.matrix(node_type, len(n_id), features.width)
                self.reader.dense(n_id, node_type, x.numpy())
                return staging.send(x)

            on_device = self._on_device.get(node_type)
            return from_host(nodes.n_id) if on_device is None else on_device.gather(nodes.n_id, from_host, staging)
        rows = self.reader.sparse(nodes.n_id, node_type)
        indptr = offsets(rows.lengths).astype(np.int32)
        ends = {end: int(indptr[end]) for end in nodes.hop_ends}
        return SparseFeatures(
            staging.send(indptr), staging.send(rows.column), staging.send(rows.value), features.width, ends
        )
