"""A trainer's cache of feature rows, and its eviction policy.

The schedule is deterministic, so the cache knows which rows the next few shards will need. Those rows have the highest
priority, the sooner the higher, and so are fetched once for all of these shards. Among the other rows, the most
frequently used stay.
"""

import mmap
import weakref
from collections import deque
from pathlib import Path

import numpy as np

from raygnn.graph.format.schema import Features
from raygnn.sampling.rows import addresses, copy_rows, stored_dtype
from raygnn.storage.space import Space

# The most shards to look ahead. Each node has one byte: a bit for each of these shards, and one for the current shard.
LONGEST_WINDOW = 7
_MOST_USES, _USE_LEVELS = 2**16 - 1, 32
_LEVEL_OF_USES = np.minimum(2 * np.log2(np.arange(1, _MOST_USES + 2)), _USE_LEVELS - 1).astype(np.uint8)
# Eviction examines only this many slots for each offered row, so that a step's cost does not grow with the cache.
_SLOTS_PER_OFFER = 4


class CacheSlots:
    """The index of a cache: which node is in which slot, and which to evict. Its owner stores the rows themselves."""

    def __init__(self, nodes: int, candidates: int, capacity: int) -> None:
        """`nodes` is the size of the node type, and `candidates` is how many of those can ever be offered."""
        self.capacity, self.filled, self._candidates = min(capacity, candidates, 2**31 - 2), 0, candidates
        size = nodes if self.capacity else 0
        self._slot = np.zeros(size, np.int32)  # 0, or 1 more than the node's slot
        self._node = np.zeros(self.capacity, np.int64)
        self._uses, self._needed_by = np.zeros(size, np.uint16), np.zeros(size, np.uint8)
        self._upcoming: deque[np.ndarray] = deque()
        self._turn = self._hand = 0

    @property
    def needs_eviction(self) -> bool:
        """Whether the cache is in use but too small for all candidates. Only then are priorities tracked."""
        return 0 < self.capacity < self._candidates

    @property
    def holds_all(self) -> bool:
        """Whether there is room for every candidate, so that a node never leaves its slot."""
        return self.capacity == self._candidates

    @property
    def nbytes(self) -> int:
        return self._slot.nbytes + 8 * self.filled + (self._uses.nbytes + self._needed_by.nbytes) * self.needs_eviction

    def announce(self, nodes: np.ndarray) -> None:
        """Record the distinct nodes of an upcoming shard, which raises their priority."""
        if self.needs_eviction:
            self._needed_by[nodes] |= 1 << (self._turn + len(self._upcoming)) % 8
        self.count_uses(nodes)
        self._upcoming.append(nodes if self.needs_eviction else nodes[:0])

    def count_uses(self, nodes: np.ndarray) -> None:
        """Record one more use of each of these distinct nodes."""
        if self.needs_eviction:
            self._uses[nodes] = np.minimum(self._uses[nodes], _MOST_USES - 1) + 1

    def arrive(self) -> None:
        """Record that the earliest announced shard is now being loaded."""
        if self._upcoming:
            self._needed_by[self._upcoming.popleft()] &= 255 ^ 1 << self._turn % 8
            self._turn += 1

    def forget_announced(self) -> None:
        while self._upcoming:
            self.arrive()

    def find(self, nodes: np.ndarray) -> np.ndarray:
        """Return each node's slot, or -1."""
        return self._slot[nodes] - 1 if self.filled else np.full(len(nodes), -1, np.int32)

    def offer(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Admit some of these uncached nodes, evicting nodes of lower priority if the cache is full.

        Return the admitted nodes' positions in `nodes`, and their slots.
        """
        free = min(len(nodes), self.capacity - self.filled)
        taken, slots = np.arange(free), np.arange(self.filled, self.filled + free)
        if free < len(nodes) and self.filled:
            victims = (self._hand + np.arange(min(self.filled, _SLOTS_PER_OFFER * len(nodes)))) % self.filled
            self._hand = int(victims[-1]) + 1
            cached, offered = self._priority(self._node[victims]), self._priority(nodes[free:])
            pairs = min(len(cached), len(offered))
            worst, best = np.argsort(cached, kind="stable")[:pairs], np.argsort(~offered, kind="stable")[:pairs]
            swaps = np.count_nonzero(offered[best] > cached[worst])
            self._slot[self._node[victims[worst[:swaps]]]] = 0
            taken, slots = np.concatenate([taken, free + best[:swaps]]), np.concatenate([slots, victims[worst[:swaps]]])
        self._slot[nodes[taken]], self._node[slots] = slots + 1, nodes[taken]
        self.filled += free
        return taken, slots

    def limit(self, capacity: int) -> None:
        """Shrink the cache to at most `capacity` slots, and drop the nodes in the others."""
        self.capacity = min(self.capacity, capacity)
        self._slot[self._node[self.capacity : self.filled]] = 0
        self.filled = min(self.filled, self.capacity)

    def _priority(self, nodes: np.ndarray) -> np.ndarray:
        """Rank nodes first by how soon an announced shard needs them, then by how often they have been used."""
        by_bits = np.zeros(256, np.uint8)
        for distance in reversed(range(LONGEST_WINDOW)):
            by_bits[np.arange(256) >> (self._turn + distance) % 8 & 1 == 1] = (LONGEST_WINDOW - distance) * _USE_LEVELS
        return by_bits[self._needed_by[nodes]] + _LEVEL_OF_USES[self._uses[nodes]]


class RowCache:
    """A cache in host memory for the feature rows of remote partitions, in the store's dtype."""

    def __init__(
        self, nodes: int, remote_nodes: int, features: Features, size: int, folder: Path | None = None
    ) -> None:
        """With a `folder`, the rows are in a temporary file there."""
        self._dtype, stored = features.dtype, stored_dtype(features.dtype)
        self._row_bytes = stored.itemsize * features.width
        self.slots = CacheSlots(nodes, remote_nodes, size // self._row_bytes)
        capacity = self.slots.capacity
        # An anonymous mapping, not heap memory, so that `limit` can return pages to the operating system.
        size, private = max(1, self._row_bytes * capacity), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        self._memory = mmap.mmap(-1, size, private) if folder is None else Space(0, folder).in_a_file(size)
        self._rows = np.frombuffer(self._memory, stored, capacity * features.width).reshape(capacity, features.width)
        self._loans: set[object] = set()

    def lend(self, nodes: np.ndarray) -> tuple[np.ndarray, object]:
        """Return the addresses of these cached nodes' rows, and an object that keeps them valid while it lives."""
        loan, token = self._rows.view(), object()
        self._loans.add(token)
        weakref.finalize(loan, self._take_back, token)
        return addresses(self._rows, self.slots.find(nodes)), loan

    def _take_back(self, token: object) -> None:
        self._loans.remove(token)
        if self.slots.capacity < len(self._rows):
            self._free_pages()

    def read(self, nodes: np.ndarray, out: np.ndarray, out_rows: np.ndarray) -> np.ndarray:
        """Copy the cached rows of `nodes` to `out[out_rows]`, and return the entries of `out_rows` that missed."""
        slot = self.slots.find(nodes)
        hits = np.flatnonzero(slot >= 0)
        copy_rows(self._rows, slot[hits], out, out_rows[hits], self._dtype)
        return out_rows[slot < 0]

    def offer(self, nodes: np.ndarray, rows: np.ndarray) -> None:
        """Store those of these freshly fetched rows that the eviction policy admits."""
        if self._loans and self.slots.needs_eviction:
            return
        taken, slots = self.slots.offer(nodes)
        copy_rows(rows, taken, self._rows, slots)

    @property
    def used_bytes(self) -> int:
        return self.slots.filled * self._row_bytes + self.slots.nbytes

    def limit(self, size: int) -> None:
        """Hold at most `size` bytes of rows from now on. Rows that are lent stay until they are given back."""
        self.slots.limit(size // self._row_bytes)
        self._free_pages()

    def _free_pages(self) -> None:
        start = -(-self.slots.capacity * self._row_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
        if start < len(self._memory) and not self._loans:
            self._memory.madvise(mmap.MADV_DONTNEED, start)
