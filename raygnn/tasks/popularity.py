"""The baseline of link prediction, which scores a link by how many training links its target has."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array

from raygnn.graph.format.manifest import Manifest, target_file
from raygnn.sampling.schedule.seeds import Seeds
from raygnn.sampling.schedule.steps import Schedule, Step
from raygnn.storage.local_copy import LocalArrays

_AT_ONCE, _COUNTED_AT_ONCE = 2**15, 2**22  # links, or their sources


class Popularity:
    """Counts each node's training links, by relation. An undirected link counts for both of its ends."""

    def __init__(self, manifest: Manifest, files: LocalArrays, schedule: Schedule, *, ranks: bool) -> None:
        targets, edges = manifest.targets, manifest.targets.edges
        assert edges is not None
        self._files, self._seeds, self._ranks = files, Seeds(manifest, files, schedule), ranks
        self._is_loop, nodes = targets.node_type == edges.target_type, manifest.node_types[edges.target_type].count
        self._counts = csr_array((len(edges.types), nodes), dtype=np.int64)
        """The number of training links, with a row for each relation and a column for each target."""
        for rows in _chunks(targets.size("train"), max(_COUNTED_AT_ONCE, nodes)):
            source, target, relation = (each[rows] for each in self._links("train"))
            back = np.array(edges.symmetric)[relation] & (source != target)
            ends = np.append(relation, relation[back]), np.append(target, source[back])
            self._counts += csr_array((np.ones(len(ends[0]), np.int64), ends), self._counts.shape)
        self._counts.sort_indices()
        self._relations = np.repeat(np.arange(len(edges.types)), np.diff(self._counts.indptr))
        self._keys = self._relations * nodes + self._counts.indices

    def metric_inputs(self, split: str) -> dict[str, np.ndarray]:
        """Score the links of a split against the same negatives as a model gets, and rank them if that is asked."""
        (source, target, relation), parts = self._links(split), []
        for rows in _chunks(len(source), _AT_ONCE):
            negative = self._seeds.for_step(Step(split, 0), rows).negative
            assert negative is not None
            ends = np.column_stack([target[rows], negative])
            parts.append(np.where(ends < 0, -np.inf, self._count(relation[rows, None], ends)))
        scores = np.concatenate(parts)
        return {"scores": scores} | ({"rank": self._rank(source, target, relation)} if self._ranks else {})

    def _rank(self, source: np.ndarray, target: np.ndarray, relation: np.ndarray) -> np.ndarray:
        """Return each target's filtered rank: count the more popular nodes, less those that its source links to."""
        (relations, nodes), level = self._counts.shape, self._count(relation, target)
        unlinked = nodes - np.diff(self._counts.indptr)
        ahead = _ahead(self._relations, self._counts.data, relation, level) + (level == 0) * unlinked[relation] / 2
        queries, query = np.unique(source.astype(np.int64) * relations + relation, return_inverse=True)
        order = np.argsort(query)
        ordered = query[order]
        for chunk in _chunks(len(queries), _AT_ONCE):
            sources, kinds = np.divmod(queries[chunk], relations)
            asker, known = self._seeds.known_targets(sources, kinds, held_out=True)
            if self._is_loop:
                others = known != sources[asker]
                asker, known = np.append(asker[others], np.arange(len(sources))), np.append(known[others], sources)
            rows = order[slice(*np.searchsorted(ordered, [chunk[0], chunk[-1] + 1]))]
            ahead[rows] -= _ahead(asker, self._count(kinds[asker], known), query[rows] - chunk[0], level[rows])
        return np.asarray(1 + ahead)

    def _links(self, split: str) -> list[np.ndarray]:
        return [self._files.map(target_file(split, name)) for name in ("node", "target", "relation")]

    def _count(self, relation: np.ndarray, target: np.ndarray) -> np.ndarray:
        keys = relation.astype(np.int64) * self._counts.shape[1] + target
        at = np.minimum(np.searchsorted(self._keys, keys), len(self._keys) - 1)
        return np.where(self._keys[at] == keys, self._counts.data[at], 0)


def _ahead(groups: np.ndarray, counts: np.ndarray, group: np.ndarray, level: np.ndarray) -> np.ndarray:
    """Return, for each `group` and `level`, how many of that group's `counts` are higher. An equal one is a half."""
    span = 1 + int(max(counts.max(initial=0), level.max()))
    ordered, first = np.sort(groups.astype(np.int64) * span + counts), group.astype(np.int64) * span
    lower, higher, end = (np.searchsorted(ordered, first + offset) for offset in (level, level + 1, span))
    return np.asarray(end - (lower + higher) / 2)


def _chunks(count: int, size: int) -> Iterator[np.ndarray]:
    return (np.arange(start, min(count, start + size)) for start in range(0, count, size))
