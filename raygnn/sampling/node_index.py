"""`NodeIndex`: each node's index in the subgraph that is being sampled. Its size follows the subgraph's."""

import numpy as np

from raygnn.graph.compiled import GOLDEN, id_dtype, kernel, read_only
from raygnn.graph.prefetch import prefetch

_LEAST_SLOTS = 256
_SLOTS_PER_NODE = 2  # at least, even if every node of a call is new
_MOST_SPARE = 16  # A table that is this many times as large as its subgraph needed is dropped.
_AHEAD = 32  # The prefetch distance: a random memory read starts this many items before it is needed.


class NodeIndex:
    """A hash table from the global ids of one node type to *labels*: 0, or 1 more than the node's index.

    It grows as nodes are added. If an array with a label for every node of the type is no larger, that takes its place.
    """

    def __init__(self, count: int) -> None:
        """`count` is the number of nodes of the type."""
        self._count, self._dtype = count, id_dtype(count)
        self._used, self._needed = 0, _LEAST_SLOTS
        self._drop()

    @property
    def nbytes(self) -> int:
        return self._slots.nbytes + self._labels.nbytes

    def relabel(self, nodes: np.ndarray, known: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each node's index, and the nodes that are new. Those get the indices from `known` on, in order."""
        nodes = read_only(nodes.astype(self._dtype, copy=False))
        self._make_room(len(nodes))
        index, new = np.empty(len(nodes), np.int32), np.empty(min(len(nodes), self._count) + 1, self._dtype)
        if len(self._labels):
            added = _relabel_directly(nodes, self._labels, known, index, new)
        else:
            added = _relabel_hashed(nodes, self._slots, self._shift, known, index, new)
        self._used += added
        return index, new[:added]

    def forget(self, nodes: np.ndarray) -> None:
        """Make these nodes, which were added, count as new again."""
        if len(self._labels):
            self._labels[nodes] = 0
        else:
            nodes = read_only(nodes.astype(self._dtype, copy=False))
            _set_labels(nodes, np.zeros(len(nodes), self._dtype), self._slots, self._shift)

    def clear(self) -> None:
        """Forget all nodes. The memory is kept for the next subgraph, unless this one used little of it."""
        if self.nbytes > _MOST_SPARE * self._bytes_of(self._needed):
            self._drop()
        self._slots.fill(0)
        self._labels.fill(0)
        self._used, self._needed = 0, _LEAST_SLOTS

    def _drop(self) -> None:
        self._slots = np.zeros(
            (0, 2), self._dtype
        )  # Each has 1 more than a global id, or 0 if it is free, and a label.
        self._labels = np.zeros(0, np.int32)

    @property
    def _shift(self) -> int:
        return 65 - len(self._slots).bit_length()

    def _bytes_of(self, slots: int) -> int:
        return 2 * self._dtype.itemsize * slots

    def _make_room(self, more: int) -> None:
        self._needed = max(self._needed, _SLOTS_PER_NODE * (self._used + more))
        if len(self._labels) or self._needed <= len(self._slots):
            return
        size, held = 1 << (self._needed - 1).bit_length(), self._slots[self._slots[:, 1] > 0]
        nodes, labels = read_only(held[:, 0] - 1), held[:, 1].copy()
        if 0 < 4 * self._count <= self._bytes_of(size):
            self._slots, self._labels = np.zeros((0, 2), self._dtype), np.zeros(self._count, np.int32)
            self._labels[nodes] = labels
        else:
            self._slots = np.zeros((size, 2), self._dtype)
            _set_labels(nodes, labels, self._slots, self._shift)


def compile_index() -> None:
    for count in (1, 2**30):
        NodeIndex(count).relabel(np.zeros(1, np.int32), 0)


@kernel
def _first_slot(node: int, shift: int) -> np.uint64:
    return np.uint64(node) * np.uint64(GOLDEN) >> np.uint64(shift)


@kernel
def _set_labels(nodes: np.ndarray, labels: np.ndarray, slots: np.ndarray, shift: int) -> None:
    mask = np.uint64(len(slots) - 1)
    for at in range(len(nodes)):
        prefetch(slots, 2 * np.int64(_first_slot(nodes[min(at + _AHEAD, len(nodes) - 1)], shift)))
        key, slot = nodes[at] + 1, _first_slot(nodes[at], shift)
        while slots[slot, 0] != 0 and slots[slot, 0] != key:
            slot = (slot + np.uint64(1)) & mask
        slots[slot, 0], slots[slot, 1] = key, labels[at]


@kernel
def _relabel_hashed(
    nodes: np.ndarray, slots: np.ndarray, shift: int, known: int, index: np.ndarray, new: np.ndarray
) -> int:
    """The only branch is on a collision. One on whether a node is new could not be predicted."""
    added, mask = 0, np.uint64(len(slots) - 1)
    for at in range(len(nodes)):
        prefetch(slots, 2 * np.int64(_first_slot(nodes[min(at + _AHEAD, len(nodes) - 1)], shift)))
        key, slot = nodes[at] + 1, _first_slot(nodes[at], shift)
        while min(slots[slot, 0], slots[slot, 0] ^ key) > 0:
            slot = (slot + np.uint64(1)) & mask
        is_new = slots[slot, 1] == 0
        new[np.uint64(added)] = nodes[at]
        added += is_new
        label = slots[slot, 1] + is_new * (known + added)
        slots[slot, 0], slots[slot, 1], index[at] = key, label, label - 1
    return added


@kernel
def _relabel_directly(nodes: np.ndarray, labels: np.ndarray, known: int, index: np.ndarray, new: np.ndarray) -> int:
    added = 0
    for at in range(len(nodes)):
        prefetch(labels, nodes[min(at + _AHEAD, len(nodes) - 1)])
        node = np.uint64(nodes[at])
        is_new = labels[node] == 0
        new[np.uint64(added)] = nodes[at]
        added += is_new
        labels[node] = label = labels[node] + is_new * (known + added)
        index[at] = label - 1
    return added
