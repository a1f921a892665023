"""Which feature rows a trainer keeps. The schedule is fixed, so it knows what the next shards will need.

A row that one of those needs is kept first, the sooner the better, and so is fetched once for all of them. Among
the rest, the rows that have been needed most often stay.
"""

import mmap
from collections import deque

import numpy as np

from raygnn.graph.format.schema import Features
from raygnn.sampling.rows import copy_rows

LONGEST_WINDOW = 7  # shards. A node has a byte, with a bit for each of these and for the one being loaded.
_MOST_USES, _USE_LEVELS = 2**16 - 1, 32
_LEVEL_OF_USES = np.minimum(2 * np.log2(np.arange(1, _MOST_USES + 2)), _USE_LEVELS - 1).astype(np.uint8)
_SLOTS_PER_OFFER = 4  # that are looked at for each row on offer, so that a step's cost does not grow with the cache


class CacheSlots:
    """The bookkeeping alone. Whoever owns this holds the rows."""

    def __init__(self, nodes: int, candidates: int, capacity: int) -> None:
        """Of the `nodes`, only `candidates` are ever offered."""
        self.capacity, self.filled, self._candidates = min(capacity, candidates, 2**31 - 2), 0, candidates
        size = nodes if self.capacity else 0
        self._slot = np.zeros(size, np.int32)  # 0, or 1 more than the node's slot
        self._node = np.zeros(self.capacity, np.int64)
        self._uses, self._needed_by = np.zeros(size, np.uint16), np.zeros(size, np.uint8)
        self._upcoming: deque[np.ndarray] = deque()
        self._turn = self._hand = 0

    @property
    def needs_eviction(self) -> bool:
        return 0 < self.capacity < self._candidates

    @property
    def nbytes(self) -> int:
        return self._slot.nbytes + 8 * self.filled + (self._uses.nbytes + self._needed_by.nbytes) * self.needs_eviction

    def announce(self, nodes: np.ndarray) -> None:
        """Tell of the distinct nodes of a shard that is to come."""
        if self.needs_eviction:
            self._needed_by[nodes] |= 1 << (self._turn + len(self._upcoming)) % 8
            self._uses[nodes] = np.minimum(self._uses[nodes], _MOST_USES - 1) + 1
        self._upcoming.append(nodes if self.needs_eviction else nodes[:0])

    def arrive(self) -> None:
        """The earliest of those is now being loaded."""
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
        """Return which of these absent nodes to keep, by position, and in which slots."""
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
        self.capacity = min(self.capacity, capacity)
        self._slot[self._node[self.capacity : self.filled]] = 0
        self.filled = min(self.filled, self.capacity)

    def _priority(self, nodes: np.ndarray) -> np.ndarray:
        by_bits = np.zeros(256, np.uint8)
        for distance in reversed(range(LONGEST_WINDOW)):
            by_bits[np.arange(256) >> (self._turn + distance) % 8 & 1 == 1] = (LONGEST_WINDOW - distance) * _USE_LEVELS
        return by_bits[self._needed_by[nodes]] + _LEVEL_OF_USES[self._uses[nodes]]


class RowCache:
    """Remote rows in the host's memory, as they are stored."""

    def __init__(self, nodes: int, remote_nodes: int, features: Features, size: int) -> None:
        self._dtype, stored = features.dtype, np.dtype(np.float32 if features.dtype == "float32" else np.uint16)
        self._row_bytes = stored.itemsize * features.width
        self.slots = CacheSlots(nodes, remote_nodes, size // self._row_bytes)
        capacity = self.slots.capacity
        # Memory of its own, outside the heap, so that `limit` really gives it back.
        self._memory = mmap.mmap(-1, max(1, self._row_bytes * capacity), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._rows = np.frombuffer(self._memory, stored, capacity * features.width).reshape(capacity, features.width)

    def read(self, nodes: np.ndarray, out: np.ndarray, out_rows: np.ndarray) -> np.ndarray:
        """Copy the rows that are here, and return which of `out_rows` are still to be filled."""
        slot = self.slots.find(nodes)
        hits = np.flatnonzero(slot >= 0)
        copy_rows(self._rows, slot[hits], out, out_rows[hits], self._dtype)
        return out_rows[slot < 0]

    def offer(self, nodes: np.ndarray, rows: np.ndarray) -> None:
        taken, slots = self.slots.offer(nodes)
        copy_rows(rows, taken, self._rows, slots)

    @property
    def used_bytes(self) -> int:
        return self.slots.filled * self._row_bytes + self.slots.nbytes

    def limit(self, size: int) -> None:
        """Hold at most `size` bytes of rows from now on."""
        self.slots.limit(size // self._row_bytes)
        start = -(-self.slots.capacity * self._row_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
        if start < len(self._memory):
            self._memory.madvise(mmap.MADV_DONTNEED, start)
