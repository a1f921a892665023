"""Whether a store has each edge of a type in both directions."""

import numpy as np

from raygnn.graph.compiled import mixed
from raygnn.graph.format.chunks import CHUNK_EDGES
from raygnn.graph.format.manifest import Manifest, edge_file
from raygnn.graph.format.store_files import fetched
from raygnn.storage.folders import Location
from raygnn.storage.npy import release_pages


def is_symmetric(store: Location, manifest: Manifest, edge_type: int) -> bool:
    """Return whether every edge of a type has its reverse, by comparing a checksum of the edges with their reverses'.

    The source and target must be of the same node type.
    """
    kind, difference = manifest.edge_types[edge_type], 0
    if kind.reverse == edge_type:
        return True
    for partition, first in enumerate(manifest.node_types[kind.target_type].offsets[:-1]):
        names = [edge_file(partition, edge_type, array) for array in ("indptr", "source")]
        with fetched(store, manifest, names) as files:
            indptr, sources = mapped = list(map(files.map, names))
            for start in range(0, len(sources), CHUNK_EDGES):
                source = sources[start : start + CHUNK_EDGES]
                target = first + np.searchsorted(indptr, start + np.arange(len(source)), "right") - 1
                difference += int((mixed(mixed(0, source), target) - mixed(mixed(0, target), source)).sum())
                for array in mapped:
                    release_pages(array)
    return difference % 2**64 == 0
