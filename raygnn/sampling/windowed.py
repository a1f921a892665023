"""`WindowedView`: how the driver samples a store on its disk, without keeping what it has read in memory."""

from collections.abc import Callable, Iterator
from functools import cache, cached_property
from typing import Any, TypeVar

import numpy as np

from raygnn.graph.format.manifest import KNOWN_LINKS, Manifest
from raygnn.sampling.known_links import FindLinks, KnownLinks, finder_in_windows
from raygnn.sampling.view import GraphView
from raygnn.storage import npy
from raygnn.storage.local_copy import LocalArrays

_Answer = TypeVar("_Answer")


class WindowedView(GraphView):
    """A view of a whole store that answers as any other, but asks about one window of a partition's nodes at a time.

    A shard reads a few bytes at random places, and the kernel maps the pages around each. So one shard alone would make
    nearly all of a large graph's edges resident.
    """

    def __init__(self, files: LocalArrays, manifest: Manifest) -> None:
        super().__init__(manifest, dict.fromkeys(range(manifest.partitions), files), None)
        self._files, self._windows = files, cache(lambda owner, node_type: self.local[owner].windows(node_type))

    def ask(
        self,
        nodes: np.ndarray,
        node_type: int,
        method: Callable[..., _Answer],
        *args: Any,
        each: np.ndarray | None = None,
    ) -> Iterator[tuple[np.ndarray, _Answer]]:
        for owner, positions in self.by_owner(nodes, node_type).items():
            partition = self.local[owner]
            windows = np.searchsorted(self._windows(owner, node_type), nodes[positions], "right")
            for group in npy.by_window(windows, partition.mapped):
                own = positions[group]
                yield own, method(partition, nodes[own], *(args if each is None else (*args, each[own])))

    def take(self, array: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return npy.take_in_windows(array, rows.ravel()).reshape(*rows.shape, *array.shape[1:])

    def known_links(self, sources: np.ndarray, bounds: np.ndarray) -> KnownLinks:
        return self._find_links(sources, bounds)

    @cached_property
    def _find_links(self) -> FindLinks:
        return finder_in_windows(self._files.map(KNOWN_LINKS))
