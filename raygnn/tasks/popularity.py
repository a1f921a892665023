"""The baseline of link prediction, which scores a link by how many training links its target has."""

from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from raygnn.graph.compiled import id_dtype
from raygnn.graph.format.manifest import KNOWN_LINKS, Manifest, target_file
from raygnn.sampling.known_links import finder_in_windows
from raygnn.sampling.schedule.seeds import Seeds
from raygnn.sampling.schedule.steps import Schedule, Step
from raygnn.storage.local_copy import LocalArrays
from raygnn.storage.npy import in_blocks

_AT_ONCE, _COUNTED_AT_ONCE = 2**13, 2**20  # links
_NODES_PER_COUNTED_LINK = 8  # Adding a block of links reads all counts, so a large graph takes larger blocks.


class Popularity:
    """Counts each node's training links, by relation. An undirected link counts for both of its ends."""

    def __init__(self, manifest: Manifest, files: LocalArrays, schedule: Schedule, *, ranks: bool) -> None:
        targets, edges = manifest.targets, manifest.targets.edges
        assert edges is not None
        self._seeds = Seeds(manifest, files, schedule, finder_in_windows(files.map(KNOWN_LINKS)))
        self._files, self._ranks, self._is_loop = files, ranks, targets.node_type == edges.target_type
        self._nodes = nodes = manifest.node_types[edges.target_type].count
        dtype = id_dtype(max(nodes, 2 * targets.size("train")))
        counts = csr_array((edges.relation_count, nodes), dtype=dtype)
        blocks = (
            in_blocks(each, max(_COUNTED_AT_ONCE, nodes // _NODES_PER_COUNTED_LINK)) for each in self._links("train")
        )
        for source, target, relation in zip(*blocks, strict=True):
            back = np.array(edges.symmetric)[relation] & (source != target)
            ends = np.append(relation, relation[back]).astype(dtype), np.append(target, source[back]).astype(dtype)
            counts += csr_array((np.ones(len(ends[0]), dtype), ends), counts.shape)
        counts.sort_indices()
        self._counts, self._starts = counts.data, counts.indptr
        """The number of training links of each relation and target that has any, and where each relation's begin."""
        self._keys = np.repeat(np.arange(edges.relation_count) * nodes, np.diff(counts.indptr))
        self._keys += counts.indices

    def metric_inputs(self, split: str) -> dict[str, np.ndarray]:
        """Score the links of a split against the same negatives as a model gets, and rank them if that is asked.

        The links are taken in the order of their sources, so that the known links are read once.
        """
        source, target, relation = self._links(split)
        scores, rank = np.empty((len(source), 2)), np.empty(len(source) * self._ranks)
        for rows in in_blocks(np.argsort(source), _AT_ONCE):
            negative = self._seeds.for_step(Step(split, 0), rows).negative
            assert negative is not None
            ends = np.column_stack([target[rows], negative])
            scores[rows] = np.where(ends < 0, -np.inf, self._count(relation[rows, None], ends))
            if self._ranks:
                rank[rows] = self._rank(source[rows], target[rows], relation[rows])
        return {"scores": scores} | ({"rank": rank} if self._ranks else {})

    def _rank(self, source: np.ndarray, target: np.ndarray, relation: np.ndarray) -> np.ndarray:
        """Return each target's filtered rank: count the more popular nodes, less those that its source links to."""
        level, relations = self._count(relation, target).astype(np.int64), len(self._starts) - 1
        unlinked = self._nodes - np.diff(self._starts)
        ahead = _ahead(*self._ordered_counts, relation, level) + (level == 0) * unlinked[relation] / 2
        queries, query = np.unique(source.astype(np.int64) * relations + relation, return_inverse=True)
        sources, kinds = np.divmod(queries, relations)
        asker, known = self._seeds.known_targets(sources, kinds, held_out=True)
        if self._is_loop:
            others = known != sources[asker]
            asker, known = np.append(asker[others], np.arange(len(sources))), np.append(known[others], sources)
        span = self._ordered_counts[1]
        return np.asarray(
            1 + ahead - _ahead(np.sort(asker * span + self._count(kinds[asker], known)), span, query, level)
        )

    @cached_property
    def _ordered_counts(self) -> tuple[np.ndarray, int]:
        """The first two arguments of `_ahead`, with a group for each relation."""
        span = 1 + int(self._counts.max(initial=0))
        ordered = np.repeat(np.arange(len(self._starts) - 1) * span, np.diff(self._starts))
        ordered += self._counts
        ordered.sort()
        return ordered, span

    def _links(self, split: str) -> list[np.ndarray]:
        return [self._files.map(target_file(split, name)) for name in ("node", "target", "relation")]

    def _count(self, relation: np.ndarray, target: np.ndarray) -> np.ndarray:
        keys = relation.astype(np.int64) * self._nodes + target
        at = np.minimum(np.searchsorted(self._keys, keys), len(self._keys) - 1)
        return np.where(self._keys[at] == keys, self._counts[at], 0)


def _ahead(ordered: np.ndarray, span: int, group: np.ndarray, level: np.ndarray) -> np.ndarray:
    """Return, for each `group` and `level`, how many of that group's counts are higher. An equal one is a half.

    `ordered` has `span` times its group plus each count, sorted. All counts are below `span`.
    """
    first = group.astype(np.int64) * span
    lower, higher, end = (np.searchsorted(ordered, first + offset) for offset in (level, level + 1, span))
    return np.asarray(end - (lower + higher) / 2)
