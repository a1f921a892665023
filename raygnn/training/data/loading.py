"""Turns a shard that was sampled on the host into a `Batch` on the device."""

import threading
from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from raygnn.device_ops.selection import uses_numba
from raygnn.graph.compiled import offsets
from raygnn.models.batch import Batch, EdgeBatch, Features, IndexedRows, NodeBatch, SeedBatch, SparseFeatures
from raygnn.models.cpu import pointers
from raygnn.sampling.features.cache import CacheSlots
from raygnn.sampling.features.reader import FeatureReader
from raygnn.sampling.neighbors.sampler import Shard
from raygnn.sampling.neighbors.subgraphs import SampledNodes, Subgraph
from raygnn.sampling.schedule.seeds import SeedRows
from raygnn.sampling.stored_sum import SUMS
from raygnn.sampling.view import GraphView
from raygnn.telemetry import metering
from raygnn.training.data.device.features import DeviceFeatures, HotRows, WholeRows
from raygnn.training.data.device.subgraphs import DeviceNodes
from raygnn.training.data.device_rows import DeviceRows
from raygnn.training.data.staging import Staging, as_stored

EDGE_ARRAYS = ("indptr", "source", "degree", "attr", "weight")


@dataclass(frozen=True)
class LoadedBatch:
    """A batch on the device, with host copies of its seeds and of global ids."""

    batch: Batch
    seeds: SeedRows
    n_ids: Mapping[int, np.ndarray]
    """By node type. It has at least the types with learned embeddings."""


class Loader:
    """Gathers a subgraph's features, from the device's tables or through the caches, and copies it to the device."""

    def __init__(
        self, view: GraphView, cache_bytes: int, *, degrees: bool, weighted: bool = False, indexed: bool = False
    ) -> None:
        """With `degrees`, a batch includes the in-degrees of all its nodes, summed by edge weight if `weighted`.

        With `indexed`, rows that are all on the device stay where they are: see `Network.takes_indexed_rows`.
        """
        self.view, self.degrees, self.weighted, self._indexed = view, degrees, weighted, indexed
        self.reader = FeatureReader(view, cache_bytes)
        self.on_device: Mapping[int, DeviceFeatures | DeviceRows] = {}
        """The features that the device holds, by node type. No load may be in progress when this is replaced."""
        self.lock = threading.Lock()
        """Held while features are read."""

    def use(self, view: GraphView, cache_bytes: int) -> None:
        """Read through another view from now on. No load may be in progress."""
        with self.lock:
            self.view = view
            self.reader.use(view, cache_bytes)

    def let_go(self) -> None:
        """Drop all references to the partitions' files, until the next `use`.

        A dead partition actor's local copy takes room until it is unmapped, and its replacement will write another.
        """
        with self.lock:
            self.view = GraphView(self.view.manifest, {}, None)
            self.reader.unmap()

    def limit_cache(self, cache_bytes: int) -> None:
        """Limit the size of the host cache. Any thread may call this, and it waits for a load in progress."""
        with self.lock:
            self.reader.limit_cache(cache_bytes)

    @property
    def looks_ahead(self) -> bool:
        """Whether some cache is too small for all its rows, and so gains from `announce`."""
        return any(slots.needs_eviction for _, slots in self._all_slots())

    def announce(self, shard: Shard) -> None:
        """Tell the caches which nodes a coming shard needs. Call it in the order in which shards will be loaded."""
        with self.lock:
            for node_type, slots in self._all_slots():
                is_sums = self.view.has_sums and node_type == SUMS
                nodes = shard.subgraph.nodes[0 if is_sums else node_type]
                n_id = nodes.n_id if nodes.before is None else np.unique(nodes.n_id)
                slots.announce(n_id[:0] if is_sums and not shard.reads_stored_sum else n_id)

    def forget_announced(self) -> None:
        with self.lock:
            for _, slots in self._all_slots():
                slots.forget_announced()

    def load(self, shard: Shard, index: int, staging: Staging) -> LoadedBatch:
        graph = shard.subgraph
        seeds = seed_arrays(shard.seeds, shard.ends.places(graph.seeds))
        batch = self.batch(graph, staging, seeds=seeds, with_sums=shard.reads_stored_sum)
        metering.count_helper(shard.usage)
        # Copies, since releasing a Ray object would wait for any fetch that the feeder has under way.
        n_ids = {at: nodes.n_id.copy() for at, nodes in enumerate(graph.nodes)}
        return LoadedBatch(replace(batch, key=shard.key, shard=index), deepcopy(shard.seeds), n_ids)

    def batch(
        self,
        graph: Subgraph,
        staging: Staging,
        only: Collection[int] | None = None,
        seeds: Mapping[str, np.ndarray] | None = None,
        *,
        with_sums: bool = False,
    ) -> Batch:
        """Load a subgraph, with any `seed_arrays`. Node types that are not among `only` get zeros for features."""
        kinds = self.view.manifest.edge_types if graph.edges else []
        degrees = {at: self._start_degrees(graph, at) for at in range(len(kinds)) if self.degrees}
        arrays: dict[tuple[str, int], np.ndarray | None] = {(name, -1): each for name, each in (seeds or {}).items()}
        for at, each in enumerate(graph.nodes):
            is_held = isinstance(self.on_device.get(at), DeviceFeatures)
            arrays |= {("input_id", at): each.input_id, ("n_id", at): each.n_id if is_held else None}
        arrays |= {(name, at): getattr(each, name) for at, each in enumerate(graph.edges) for name in EDGE_ARRAYS}
        for at, sampled in enumerate(graph.edges):
            arrays["relation", at] = None if sampled.relation is None else sampled.relation.astype(np.int64)
        with self.lock, staging.loading():
            for _, slots in self._all_slots():
                slots.arrive()
            sent = staging.send_all(arrays | {("plain_degree", at): wait() for at, wait in degrees.items()})
            nodes = [
                self._nodes(at, each, sent["input_id", at], sent.get(("n_id", at)), staging, only is None or at in only)
                for at, each in enumerate(graph.nodes)
            ]
            if with_sums:
                n_id = sent.get(("n_id", 0)) if isinstance(self.on_device.get(SUMS), DeviceFeatures) else None
                sums = self._nodes(SUMS, graph.nodes[0], nodes[0].input_id, n_id, staging, True)
                nodes = [with_neighbor_sum(nodes[0], sums, staging)]
        staging.finish()
        edges = [
            EdgeBatch(
                sent["indptr", at],
                sent["source", at],
                sampled.indptr[graph.nodes[kind.target_type].hop_ends[:-1]].tolist(),
                sent["degree", at],
                kind.source_type,
                kind.target_type,
                *(sent.get((name, at)) for name in ("attr", "weight", "plain_degree", "relation")),
            )
            for at, (sampled, kind) in enumerate(zip(graph.edges, kinds, strict=True))
        ]
        return Batch(nodes, edges, SeedBatch(**{name: sent[name, -1] for name in seeds}) if seeds else None, 0, 0)

    def held_nodes(self, node_type: int, nodes: DeviceNodes, staging: Staging, *, repeats: bool = False) -> NodeBatch:
        """Return nodes whose features are a `DeviceFeatures`. The arguments are as for `from_host`."""
        held = self.on_device[node_type]
        assert isinstance(held, DeviceFeatures)
        if not isinstance(held, HotRows):
            metering.count(device_cache_hits=len(nodes.n_id))
        if self._indexed and isinstance(held, WholeRows) and not uses_numba(staging.device):
            return NodeBatch(IndexedRows(held.rows, staging.hand_over(nodes.n_id)), nodes.hop_ends, nodes.input_id)

        def missing_rows(n_id: np.ndarray) -> Tensor:
            self.count_uses(node_type, n_id)
            return self._dense(node_type, n_id, staging, repeats)

        return NodeBatch(held.gather(nodes.n_id, nodes.hop_ends, missing_rows, staging), nodes.hop_ends, nodes.input_id)

    def from_host(
        self, node_type: int, nodes: np.ndarray, hop_ends: list[int], staging: Staging, *, repeats: bool = False
    ) -> Features:
        """Gather features on the host or from a `DeviceRows`. Call it with the `lock`, in `staging.loading`.

        `repeats` says that a node may be there more than once.
        """
        features = self.view.row_types[node_type].features
        if features.layout == "dense":
            # Rows that may be on disk are copied, so that the model never waits for a page.
            is_at_hand = not (staging.crosses_bus or self.view.features_on_disk or node_type in self.on_device)
            if self._indexed and is_at_hand and (dtype := getattr(torch, features.dtype)) in pointers.DTYPES:
                n_id, back = np.unique(nodes, return_inverse=True) if repeats else (nodes, slice(None))
                address, owners = self.reader.locate(n_id, node_type)
                return pointers.RowPointers(address[back], features.width, dtype, owners)
            return staging.hand_over(self._dense(node_type, nodes, staging, repeats).float())
        rows = self.reader.sparse(nodes, node_type)
        indptr = offsets(rows.lengths).astype(np.int32)
        sent = staging.send_all({"indptr": indptr, "column": rows.column, "value": rows.value})
        ends = {end: int(indptr[end]) for end in hop_ends}
        return SparseFeatures(sent["indptr"], sent["column"], sent["value"], features.width, ends)

    def count_uses(self, node_type: int, nodes: np.ndarray) -> None:
        """Tell the host cache of rows that are wanted now, and were not announced."""
        if (cache := self.reader.caches.get(node_type)) is not None:
            cache.slots.count_uses(nodes)

    def _nodes(
        self, node_type: int, nodes: SampledNodes, input_id: Tensor, n_id: Tensor | None, staging: Staging, needed: bool
    ) -> NodeBatch:
        width, repeats = self.view.row_types[node_type].features.width, nodes.before is not None
        if not (needed and width):
            zeros = torch.zeros(len(nodes.n_id), width, device=staging.device)
            return NodeBatch(staging.hand_over(zeros), nodes.hop_ends, input_id)
        if n_id is not None:
            return self.held_nodes(node_type, DeviceNodes(n_id, nodes.hop_ends, input_id), staging, repeats=repeats)
        x = self.from_host(node_type, nodes.n_id, nodes.hop_ends, staging, repeats=repeats)
        return NodeBatch(x, nodes.hop_ends, input_id)

    def _dense(self, node_type: int, nodes: np.ndarray, staging: Staging, repeats: bool) -> Tensor:
        """Bring rows to the device. 16-bit rows cross a bus as they are, and are widened at once for a CPU."""
        features, cache = self.view.row_types[node_type].features, self.on_device.get(node_type)

        def fetch(n_id: np.ndarray) -> Tensor:
            dtype = getattr(torch, features.dtype) if staging.crosses_bus else torch.float32
            x = staging.matrix(node_type, len(n_id), features.width, dtype)
            self.reader.dense(n_id, node_type, as_stored(x))
            return staging.send(x)

        n_id, back = np.unique(nodes, return_inverse=True) if repeats else (nodes, None)  # A cache takes a node once.
        x = cache.gather(n_id, fetch, staging) if isinstance(cache, DeviceRows) else fetch(n_id)
        return x if back is None else x.index_select(0, staging.send(back))

    def _start_degrees(self, graph: Subgraph, edge_type: int) -> Callable[[], np.ndarray]:
        kind = self.view.manifest.edge_types[edge_type]
        nodes, query = graph.nodes[kind.target_type], graph.edges[edge_type].query
        return self.view.start_degrees(nodes.n_id, edge_type, query, nodes.before, weighted=self.weighted)

    def _all_slots(self) -> list[tuple[int, CacheSlots]]:
        """Return the indices of the caches that `announce` serves. Rows that the device holds need no host cache."""
        on_host = [
            (at, each.slots)
            for at, each in self.reader.caches.items()
            if not isinstance(self.on_device.get(at), DeviceFeatures)
        ]
        return on_host + [(at, each.slots) for at, each in self.on_device.items() if isinstance(each, DeviceRows)]


def with_neighbor_sum(nodes: NodeBatch, sums: NodeBatch, staging: Staging) -> NodeBatch:
    """Return `nodes` with their rows of the stored sum, which `sums` has as features. Call it in `staging.loading`."""
    rows = sums.dense if isinstance(sums.x, IndexedRows) else sums.x
    assert not isinstance(rows, SparseFeatures)
    return replace(nodes, neighbor_sum=staging.hand_over(rows) if isinstance(rows, Tensor) else rows)


def seed_arrays(seeds: SeedRows, places: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the fields of a `SeedBatch` that these seeds have."""
    relation = None if seeds.relation is None else seeds.relation.astype(np.int64)
    arrays = {**places, "y": seeds.y, "relation": relation, "x": seeds.x, "in_shard": seeds.in_shard}
    if seeds.history is not None:
        arrays |= {"history": seeds.history.x, "history_place": seeds.history.place}
    if seeds.group is not None and len(np.unique(sizes := np.bincount(seeds.group))) > 1:
        starts, columns = offsets(sizes)[:-1], np.arange(sizes.max())
        arrays["members"] = starts[:, None] + np.minimum(columns, sizes[:, None] - 1)
        arrays["slot"] = np.flatnonzero(columns < sizes[:, None])
    return {name: values for name, values in arrays.items() if values is not None}


def seed_batch(seeds: SeedRows, places: Mapping[str, np.ndarray], send: Callable[[np.ndarray], Tensor]) -> SeedBatch:
    return SeedBatch(**{name: send(values) for name, values in seed_arrays(seeds, places).items()})
