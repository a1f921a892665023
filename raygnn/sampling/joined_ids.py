"""One numbering for the nodes of all types, as in PyG's `to_homogeneous`."""

from collections.abc import Iterator, Sequence

import numpy as np

from raygnn.graph.compiled import id_dtype, offsets
from raygnn.graph.format.manifest import Manifest


class JoinedIds:
    """Numbers the nodes by partition, then by type, then by global id. With one type, these are the global ids.

    So a range of joined ids lies in few partitions, and holds a range of each type's global ids.
    """

    def __init__(self, manifest: Manifest) -> None:
        self._bounds = np.array([each.offsets for each in manifest.node_types])
        self.types = len(self._bounds)
        self.offsets: list[int] = self._bounds.sum(axis=0).tolist()
        """The first joined id of each partition, and then the number of nodes."""
        self._sizes = np.diff(self._bounds).T
        self._starts = offsets(self._sizes.ravel())[:-1].reshape(self._sizes.shape)
        self._shifts = self._starts - self._bounds[:, :-1].T

    def join(self, node_type: int, nodes: np.ndarray) -> np.ndarray:
        """Return the joined ids of some nodes of one type."""
        if self.types == 1:
            return nodes
        partition = np.searchsorted(self._bounds[node_type, 1:], nodes, "right")
        return (nodes + self._shifts[partition, node_type]).astype(id_dtype(self.offsets[-1]))

    def split(self, joined: np.ndarray) -> Iterator[tuple[int, np.ndarray | slice, np.ndarray]]:
        """Yield each node type, the positions of its nodes in `joined`, and their global ids."""
        if self.types == 1:
            yield 0, slice(None), joined
            return
        block = np.searchsorted(self._starts.ravel(), joined, "right") - 1
        nodes, types = (joined - self._shifts.ravel()[block]).astype(joined.dtype), block % self.types
        for node_type in range(self.types):
            if len(positions := np.flatnonzero(types == node_type)):
                yield node_type, positions, nodes[positions]

    def bounds_of(self, node_type: int, bounds: Sequence[int]) -> list[int]:
        """Return, for each of some joined ids, how many nodes of a type come before it."""
        before = np.subtract.outer(bounds, self._starts[:, node_type])
        return before.clip(0, self._sizes[:, node_type]).sum(axis=1).tolist()
