"""The memory of the lookup tables that a process builds to sample: see `sampling/edge_index.py` and `source_ids.py`."""

from itertools import chain

from raygnn.graph.format.manifest import Manifest, edge_file
from raygnn.sampling.hubs import SORTED_DEGREE, rows_longer_than
from raygnn.sampling.samplers.base import NeighborSampler
from raygnn.storage.local_copy import LocalArrays

_GUESSED_HUB_SHARE = 0.25  # of the edges of a store that is not on this machine


def table_bytes(manifest: Manifest, sampler: NeighborSampler, files: LocalArrays | None) -> int:
    """Return the size of the tables for all partitions. `files` has the store's, if they are here to be read."""

    def edges_in_rows_over(degree: int, edge_type: int) -> int:
        if files is None:
            return int(_GUESSED_HUB_SHARE * sum(manifest.edge_types[edge_type].counts))
        indptrs = (files.map(edge_file(index, edge_type, "indptr")) for index in range(manifest.partitions))
        return sum(int(rows_longer_than(each, degree)[1].sum()) for each in indptrs)

    total, links = 4 * manifest.nodes * sampler.shares_sources, manifest.targets.edges
    hides = [*links.types, *chain(*links.mirrors)] if links and manifest.targets.holds_out_edges else []
    for index, kind in enumerate(manifest.edge_types):
        own = sampler.for_edges(kind.columns)
        if own.column == "weight":
            total += edges_in_rows_over(own.hub_degree, index)
        if (own.column == "weight" or own.shares_sources) and index in hides:
            total += 4 * edges_in_rows_over(SORTED_DEGREE, index)
    return total
