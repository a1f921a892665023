"""The input ids of all nodes, by global id. A partition's edges name sources that any partition may own."""

from collections.abc import Callable, Mapping

import numpy as np

from raygnn.graph.compiled import read_only
from raygnn.graph.format.manifest import Manifest, node_file
from raygnn.storage.local_copy import LocalArrays
from raygnn.storage.npy import release_pages


class SourceIds:
    """Builds a node type's table when a sampler first asks for it. It takes 4 bytes for each node."""

    def __init__(
        self, manifest: Manifest, held: Mapping[int, LocalArrays], fetch: Callable[[int, int], np.ndarray] | None = None
    ) -> None:
        """`held` has the partitions whose input ids are on this machine. `fetch(partition, node_type)` gets others'."""
        self._manifest, self._fetch, self._tables = manifest, fetch, dict[int, np.ndarray]()
        self._mapped = {
            (index, node_type): arrays.map(node_file(index, node_type, "input_id"))
            for index, arrays in held.items()
            for node_type in range(len(manifest.node_types))
        }

    def table(self, node_type: int) -> np.ndarray:
        """Return the low 32 bits of each node's input id."""
        if node_type not in self._tables:
            bounds = self._manifest.node_types[node_type].offsets
            table = np.empty(bounds[-1], np.uint32)
            for index in range(self._manifest.partitions):
                if (ids := self._mapped.get((index, node_type))) is None:
                    assert self._fetch is not None
                    ids = self._fetch(index, node_type)
                table[bounds[index] : bounds[index + 1]] = ids
                release_pages(ids)
            self._tables[node_type] = read_only(table)
        return self._tables[node_type]
