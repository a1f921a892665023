"""Gathers what a subgraph's nodes carry: from mapped partitions, then the cache, then remote partitions."""

import mmap
from collections.abc import Callable

import numpy as np

from raygnn.graph.compiled import offsets, ranges
from raygnn.sampling.kernels import copy_rows
from raygnn.sampling.partition import SparseRows
from raygnn.sampling.view import GraphView


class RowCache:
    """Keeps remote rows as they arrive, until it is full. The rows needed most tend to arrive first."""

    def __init__(self, nodes: int, width: int, size: int) -> None:
        capacity = min(size // (4 * width), nodes, 2**31 - 1)
        # Memory of its own, outside the heap, so that `limit` really gives it back.
        self._memory = mmap.mmap(-1, max(1, 4 * width * capacity), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._rows = np.frombuffer(self._memory, np.float32, capacity * width).reshape(capacity, width)
        self._slot = np.zeros(nodes if capacity else 0, np.int32)  # 0, or 1 more than the node's row
        self._filled = 0

    def read(self, nodes: np.ndarray, out: np.ndarray, out_rows: np.ndarray) -> np.ndarray:
        """Copy the rows that are here, and return which of `out_rows` are still to be filled."""
        if self._filled == 0:
            return out_rows
        slot = self._slot[nodes]
        hits = np.flatnonzero(slot)
        copy_rows(self._rows, slot[hits] - 1, out, out_rows[hits])
        return out_rows[slot == 0]

    def offer(self, nodes: np.ndarray, rows: np.ndarray) -> None:
        start, stop = self._filled, min(self._filled + len(nodes), len(self._rows))
        self._rows[start:stop] = rows[: stop - start]
        self._slot[nodes[: stop - start]] = np.arange(start + 1, stop + 1)
        self._filled = stop

    @property
    def used_bytes(self) -> int:
        return self._rows[: self._filled].nbytes + self._slot.nbytes

    def limit(self, size: int) -> None:
        """Hold at most `size` bytes of rows from now on. The oldest stay."""
        self._rows = self._rows[: size // (4 * self._rows.shape[1])]
        self._filled = min(self._filled, len(self._rows))
        self._slot[self._slot > self._filled] = 0
        start = -(-self._rows.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        if start < len(self._memory):
            self._memory.madvise(mmap.MADV_DONTNEED, start)


class FeatureReader:
    def __init__(self, view: GraphView, cache_bytes: int) -> None:
        self._view, self._cache_limit = view, cache_bytes
        self._caches: dict[int, RowCache] = {}
        self._new_caches(cache_bytes)

    def use(self, view: GraphView, cache_bytes: int) -> None:
        """The cache keeps its rows, unless it is to grow or other partitions are local now."""
        same, self._view = view.local.keys() == self._view.local.keys(), view
        if same and cache_bytes <= self._cache_limit:
            self.limit_cache(cache_bytes)
        else:
            self._new_caches(cache_bytes)

    @property
    def cache_bytes(self) -> int:
        return sum(cache.used_bytes for cache in self._caches.values())

    def limit_cache(self, cache_bytes: int) -> None:
        if cache_bytes < self._cache_limit:
            self._cache_limit = cache_bytes
            for cache in self._caches.values():
                cache.limit(cache_bytes // len(self._caches))

    def _new_caches(self, cache_bytes: int) -> None:
        dense = {index: t for index, t in enumerate(self._view.manifest.node_types) if t.features.layout == "dense"}
        self._cache_limit = cache_bytes
        self._caches = {
            index: RowCache(t.count, t.features.width, cache_bytes // len(dense)) for index, t in dense.items()
        }

    def dense(self, nodes: np.ndarray, node_type: int, out: np.ndarray) -> None:
        view, cache = self._view, self._caches[node_type]
        owners, pending = view.by_owner(nodes, node_type), []
        for owner, positions in owners.items():
            if owner not in view.local and len(missing := cache.read(nodes[positions], out, positions)):
                pending.append((missing, view.start(owner, nodes[missing], node_type, "dense_rows", node_type)))
        for owner, positions in owners.items():
            if owner in view.local:
                view.local[owner].copy_dense_rows(nodes[positions], node_type, out, positions)
        for positions, wait in pending:
            rows = wait()
            copy_rows(rows, np.arange(len(rows)), out, positions)
            cache.offer(nodes[positions], rows)

    def sparse(self, nodes: np.ndarray, node_type: int) -> SparseRows:
        answers = list(self._view.ask(nodes, node_type, "sparse_rows", node_type))
        lengths = np.empty(len(nodes), np.int32)
        for positions, rows in answers:
            lengths[positions] = rows.lengths
        starts = offsets(lengths)
        merged = SparseRows(lengths, np.empty(starts[-1], np.int32), np.empty(starts[-1], np.float32))
        for positions, rows in answers:
            places = ranges(starts[positions], rows.lengths)
            merged.column[places], merged.value[places] = rows.column, rows.value
        return merged

    def start_degrees(self, nodes: np.ndarray, edge_type: int) -> Callable[[], np.ndarray]:
        """Ask for in-degrees, and return the function that waits for them."""
        answers = self._view.ask(nodes, self._view.manifest.edge_types[edge_type].target_type, "degrees", edge_type)

        def wait() -> np.ndarray:
            degree = np.empty(len(nodes), np.float32)
            for positions, answer in answers:
                degree[positions] = answer
            return degree

        return wait
