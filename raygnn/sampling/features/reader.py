"""Gather node features: from locally mapped partitions, from the cache, or else from remote partitions."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from raygnn.graph.compiled import offsets
from raygnn.sampling.features.cache import RowCache
from raygnn.sampling.kernels import place_runs
from raygnn.sampling.neighbors.subgraphs import Subgraph
from raygnn.sampling.partition import Partition, SparseRows
from raygnn.sampling.rows import addresses, copy_rows, stored_dtype
from raygnn.sampling.view import GraphView
from raygnn.telemetry import metering

_LEAST_BYTES_FOR_A_THREAD = 2**20


class FeatureReader:
    """Reads the feature rows of any nodes through a `GraphView`, and caches dense rows that are remote."""

    def __init__(self, view: GraphView, cache_bytes: int) -> None:
        self._view, self._local, self._cache_limit = view, set(view.local), cache_bytes
        self.threads = 1
        """The number of threads that copy rows from local partitions."""
        self.caches: dict[int, RowCache] = {}
        """A cache for each node type that has dense features."""
        self._new_caches(cache_bytes)

    @classmethod
    def caching_in(cls, folder: Path, view: GraphView, cache_bytes: int) -> "FeatureReader":
        """Return a reader that caches the first node type's rows in a file. Raise `NoRoom` if the disk is full."""
        reader, kind = cls(view, 0), view.row_types[0]
        reader.caches[0] = RowCache(kind.count, reader._remote_nodes(0), kind.features, cache_bytes, folder)
        return reader

    def use(self, view: GraphView, cache_bytes: int) -> None:
        """Switch to another view. The cache keeps its rows, unless it must grow or the local partitions changed."""
        same, self._view = view.local.keys() == self._local, view
        if same and cache_bytes <= self._cache_limit:
            self.limit_cache(cache_bytes)
        else:
            self._new_caches(cache_bytes)

    def unmap(self) -> None:
        """Unmap the partitions until the next `use`."""
        self._view = GraphView(self._view.manifest, {}, None)

    @property
    def cache_bytes(self) -> int:
        return sum(cache.used_bytes for cache in self.caches.values())

    def limit_cache(self, cache_bytes: int) -> None:
        if cache_bytes < self._cache_limit:
            self._cache_limit = cache_bytes
            for index, share in self._shares(cache_bytes).items():
                self.caches[index].limit(share)

    def drop_cache(self, node_type: int) -> None:
        """Free a node type's cache, if it has one. Its rows cannot be read after this."""
        self.caches.pop(node_type, None)
        self._remote_bytes.pop(node_type, None)

    def _new_caches(self, cache_bytes: int) -> None:
        dense = {
            index: t
            for index, t in enumerate(self._view.row_types)
            if t.features.layout == "dense" and t.features.width
        }
        self._local, self._cache_limit = set(self._view.local), cache_bytes
        self._remote_bytes = {
            index: self._remote_nodes(index) * each.features.width * each.features.value_bytes
            for index, each in dense.items()
        }
        self.caches = {}
        for index, share in self._shares(cache_bytes).items():
            self.caches[index] = RowCache(dense[index].count, self._remote_nodes(index), dense[index].features, share)

    def _shares(self, cache_bytes: int) -> dict[int, int]:
        """Divide the cache between the node types, so that each can hold the same share of its remote rows."""
        total = max(1, sum(self._remote_bytes.values()))
        return {index: cache_bytes * size // total for index, size in self._remote_bytes.items()}

    def _remote_nodes(self, node_type: int) -> int:
        kind = self._view.row_types[node_type]
        return kind.count - sum(kind.offsets[owner + 1] - kind.offsets[owner] for owner in self._view.local)

    def dense(self, nodes: np.ndarray, node_type: int, out: np.ndarray) -> None:
        """Write the dense features of `nodes` to `out`.

        Requests to remote partitions are sent first, so that they are served while the local rows are copied.
        """
        view, cache = self._view, self.caches[node_type]
        owners, pending = view.by_owner(nodes, node_type), []
        for owner, positions in owners.items():
            if owner not in view.local:
                missing = cache.read(nodes[positions], out, positions)
                metering.count(cache_hits=len(positions) - len(missing), cache_misses=len(missing))
                if len(missing):
                    pending.append(
                        (missing, view.start(owner, nodes[missing], node_type, Partition.dense_rows, node_type))
                    )
        self._copy_local(nodes, node_type, out, {owner: each for owner, each in owners.items() if owner in view.local})
        for positions, wait in pending:
            rows = wait()
            copy_rows(rows, np.arange(len(rows)), out, positions, view.row_types[node_type].features.dtype)
            cache.offer(nodes[positions], rows)

    def locate(self, nodes: np.ndarray, node_type: int) -> tuple[np.ndarray, list[object]]:
        """Return the address of each node's dense row, in the store's dtype, and objects that keep those valid.

        Local rows stay in their partition, and remote ones in a cache that never evicts. Only the rest is copied.
        """
        view, cache = self._view, self.caches[node_type]
        address, owners, remote = np.empty(len(nodes), np.int64), list[object](), []
        for owner, positions in view.by_owner(nodes, node_type).items():
            if owner in view.local:
                address[positions], table = view.local[owner].dense_addresses(nodes[positions], node_type)
                owners.append(table)
            else:
                remote.append(positions)
        if remote:
            positions, features = np.concatenate(remote), view.row_types[node_type].features
            wanted = nodes[positions]
            copied = wanted[cache.slots.find(wanted) < 0] if cache.slots.holds_all else wanted
            metering.count(cache_hits=len(wanted) - len(copied))
            rows = np.empty((len(copied), features.width), stored_dtype(features.dtype))
            self.dense(copied, node_type, rows)
            address[positions], loan = (
                cache.lend(wanted) if cache.slots.holds_all else (addresses(rows, np.arange(len(rows))), rows)
            )
            owners.append(loan)
        return address, owners

    def _copy_local(self, nodes: np.ndarray, node_type: int, out: np.ndarray, owners: dict[int, np.ndarray]) -> None:
        """Copy the rows at each owner's positions. Every thread takes an equal share of each owner's."""
        threads = max(1, min(self.threads, out.nbytes // _LEAST_BYTES_FOR_A_THREAD))

        def copy(share: int) -> None:
            for owner, positions in owners.items():
                own = positions[share * len(positions) // threads : (share + 1) * len(positions) // threads]
                self._view.local[owner].copy_dense_rows(nodes[own], node_type, out, own)

        with ThreadPoolExecutor(threads, "raygnn-gather") as pool:  # It starts a thread only for what is submitted.
            others = [pool.submit(copy, share) for share in range(1, threads)]
            copy(0)
            for other in others:
                other.result()

    def as_matrix(self, nodes: np.ndarray, node_type: int) -> np.ndarray:
        """Return the features of `nodes` as a dense float32 matrix, whether they are stored dense or sparse."""
        features = self._view.row_types[node_type].features
        x = np.zeros((len(nodes), features.width), np.float32)
        if features.layout == "sparse":
            rows = self.sparse(nodes, node_type)
            x[np.repeat(np.arange(len(nodes)), rows.lengths), rows.column] = rows.value
        elif features.width:
            self.dense(nodes, node_type, x)
        return x

    def of_subgraph(self, subgraph: Subgraph) -> list[np.ndarray]:
        """Return a subgraph's feature matrix for each node type.

        A temporal subgraph can contain a node twice. Each node is read once, since the cache needs distinct nodes.
        """
        distinct = (np.unique(nodes.n_id, return_inverse=True) for nodes in subgraph.nodes)
        return [self.as_matrix(nodes, node_type)[back] for node_type, (nodes, back) in enumerate(distinct)]

    def sparse(self, nodes: np.ndarray, node_type: int) -> SparseRows:
        """Return the sparse features of `nodes`, in their order."""
        answers = list(self._view.ask(nodes, node_type, Partition.sparse_rows, node_type))
        lengths = np.empty(len(nodes), np.int32)
        for positions, rows in answers:
            lengths[positions] = rows.lengths
        starts = offsets(lengths)
        merged = SparseRows(lengths, np.empty(starts[-1], np.int32), np.empty(starts[-1], np.float32))
        for positions, rows in answers:
            place_runs(rows.column, positions, starts, merged.column)
            place_runs(rows.value.view(np.int32), positions, starts, merged.value.view(np.int32))
        return merged
