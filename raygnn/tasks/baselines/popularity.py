"""The baseline of link prediction, which scores a link by how many training links its target has."""

from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from raygnn.graph.compiled import id_dtype
from raygnn.graph.format.manifest import Manifest, target_file
from raygnn.sampling.schedule.link_filter import Queries
from raygnn.storage.local_copy import LocalArrays
from raygnn.storage.npy import in_blocks
from raygnn.tasks.ranks import RankingMetrics, ahead_in

_COUNTED_AT_ONCE = 2**20  # links
_NODES_PER_COUNTED_LINK = 8  # Adding a block of links reads all counts, so a large graph takes larger blocks.


class Popularity:
    """A `LinkScorer` that scores a target by its training links, and where sources are ranked, a source by its own."""

    def __init__(self, manifest: Manifest, files: LocalArrays, ranks: RankingMetrics | None) -> None:
        self._counts = [_Counts(manifest, files, heads=heads) for heads in (ranks.directions if ranks else [False])]

    def scores(self, queries: Queries, query: np.ndarray, node: np.ndarray) -> np.ndarray:
        return self._counts[queries.heads].of(queries.relation[query], node)

    def ahead(self, queries: Queries, query: np.ndarray, level: np.ndarray) -> np.ndarray:
        return self._counts[queries.heads].ahead(queries.relation[query], level)


class _Counts:
    """Counts each target's training links, or each source's, by relation. An undirected link counts for both ends."""

    def __init__(self, manifest: Manifest, files: LocalArrays, *, heads: bool) -> None:
        targets, edges = manifest.targets, manifest.targets.edges
        assert edges is not None
        self._nodes = nodes = manifest.node_types[targets.node_type if heads else edges.target_type].count
        dtype = id_dtype(max(nodes, 2 * targets.size("train")))
        counts = csr_array((edges.relation_count, nodes), dtype=dtype)
        size = max(_COUNTED_AT_ONCE, nodes // _NODES_PER_COUNTED_LINK)
        for source, target, relation in zip(*(in_blocks(each, size) for each in _links(files, "train")), strict=True):
            own, other = (source, target) if heads else (target, source)
            back = np.array(edges.symmetric)[relation] & (source != target)
            ends = np.append(relation, relation[back]).astype(dtype), np.append(own, other[back]).astype(dtype)
            counts += csr_array((np.ones(len(ends[0]), dtype), ends), counts.shape)
        counts.sort_indices()
        self._counts, self._starts = counts.data, counts.indptr
        """The number of training links of each relation and node that has any, and where each relation's begin."""
        self._keys = np.repeat(np.arange(edges.relation_count) * nodes, np.diff(counts.indptr))
        self._keys += counts.indices

    def of(self, relation: np.ndarray, node: np.ndarray) -> np.ndarray:
        keys = relation.astype(np.int64) * self._nodes + node
        at = np.minimum(np.searchsorted(self._keys, keys), len(self._keys) - 1)
        return np.where(self._keys[at] == keys, self._counts[at], 0)

    def ahead(self, relation: np.ndarray, level: np.ndarray) -> np.ndarray:
        """Return a row for each `level`: how many nodes have more links in its relation, and how many as many."""
        ahead = ahead_in(*self._ordered, relation, level.astype(np.int64))
        ahead[:, 1] += (level == 0) * (self._nodes - np.diff(self._starts))[relation]
        return ahead

    @cached_property
    def _ordered(self) -> tuple[np.ndarray, int]:
        """The first two arguments of `ahead_in`, with a group for each relation."""
        span = 1 + int(self._counts.max(initial=0))
        ordered = np.repeat(np.arange(len(self._starts) - 1) * span, np.diff(self._starts))
        ordered += self._counts
        ordered.sort()
        return ordered, span


def _links(files: LocalArrays, split: str) -> list[np.ndarray]:
    return [files.map(target_file(split, name)) for name in ("node", "target", "relation")]
