"""Incremental partitioning of a graph that has grown: old nodes stay put, and new ones join their neighbours."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from raygnn.graph.compiled import kernel
from raygnn.graph.dataflow.tasks import chunks_of
from raygnn.graph.format.chunks import NodeSet
from raygnn.graph.format.manifest import Manifest
from raygnn.graph.format.manifest_file import read_manifest
from raygnn.graph.format.store_files import fetched
from raygnn.graph.format.user_ids import UserIds
from raygnn.graph.partition.adjacency import Adjacency
from raygnn.spec.errors import InputError
from raygnn.storage.folders import Location

_IMBALANCE = 0.05


@dataclass(frozen=True)
class EarlierStore:
    """The store of an earlier run, whose assignment `graph.keep_partitions` reuses."""

    path: Location
    fingerprint: str
    partitions: int

    @cached_property
    def manifest(self) -> Manifest:
        """The earlier manifest. It is read only for a build, so a job whose store is built does not need it."""
        try:
            manifest = read_manifest(self.path)
            if (manifest.fingerprint, manifest.partitions) != (self.fingerprint, self.partitions):
                raise InputError(f"{self.path} holds another store now")
        except InputError as error:
            raise InputError(
                f"graph.keep_partitions needs the earlier run's store. Build that again, as raygnn plan does for the "
                f"earlier job, or remove the key and start a new run. {error}"
            ) from None
        return manifest

    def parts(self, nodes: NodeSet) -> np.ndarray:
        """Return each node's partition in the earlier store, or -1 for a new node."""
        node_type = [each.name for each in self.manifest.node_types].index(nodes.name)
        with fetched(self.path, self.manifest, self.manifest.id_files([node_type])) as files:
            found = UserIds(files, self.manifest, node_type).find(
                pa.array(np.arange(nodes.count)) if nodes.ids is None else pa.chunked_array(chunks_of(nodes.ids))
            )
        return (np.searchsorted(self.manifest.node_types[node_type].offsets, found, "right") - 1).astype(np.int16)


def place_new_nodes(adjacency: Adjacency, part: np.ndarray, partitions: int) -> np.ndarray:
    """Assign each node whose `part` is -1 to the partition, not yet full, that has most of its neighbours.

    `adjacency` must be symmetric. `part` is changed in place, and returned.
    """
    sizes, most = np.bincount(part[part >= 0], minlength=partitions), int((1 + _IMBALANCE) * len(part) / partitions) + 1
    for block in adjacency.blocks(values=False):
        _place(block.start, block.indptr, block.source, part, sizes, most)
    return part


@kernel
def _place(first: int, indptr: np.ndarray, source: np.ndarray, part: np.ndarray, sizes: np.ndarray, most: int) -> None:
    votes = np.zeros(len(sizes), np.int64)
    for row in range(len(indptr) - 1):
        if part[first + row] < 0:
            votes[:] = 0
            for neighbour in source[indptr[row] : indptr[row + 1]]:
                votes[part[neighbour]] += part[neighbour] >= 0
            best = int(np.argmin(sizes))
            for each in range(len(sizes)):
                best = each if sizes[each] < most and votes[each] > votes[best] else best
            part[first + row] = best
            sizes[best] += 1
