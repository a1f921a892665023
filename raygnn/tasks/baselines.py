"""The trivial baselines: the commonest class, the mean, and the popularity of a link's target.

Each is fitted on the training rows, and gives what a model would for the same validation and test rows.
"""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from raygnn.graph.format.manifest import Manifest, Targets, target_file
from raygnn.models.user.errors import ModelError
from raygnn.sampling.schedule.seeds import Seeds
from raygnn.sampling.schedule.steps import Schedule, Step
from raygnn.storage.local_copy import LocalArrays
from raygnn.tasks.metrics import Evaluator

_AT_ONCE, _COUNTED_AT_ONCE = 2**15, 2**22  # links, or their sources


def baselines(
    manifest: Manifest, files: LocalArrays, schedule: Schedule, evaluator: Evaluator
) -> dict[str, dict[str, float]]:
    """Return the metrics of `val` and `test`, without a loss. `files` are the manifest's `seed_files`."""
    targets = manifest.targets
    if targets.kind == "link":
        baseline: _Popularity | _Constant = _Popularity(manifest, files, schedule, ranks="mrr" in evaluator.names)
    else:
        baseline = _Constant(targets, files)
    return {
        split: _measured(evaluator, baseline.kept(split)) if targets.size(split) else {} for split in ("val", "test")
    }


def _measured(evaluator: Evaluator, kept: dict[str, np.ndarray]) -> dict[str, float]:
    """A user's metric need not be defined where all scores are equal. It then has no baseline."""
    found = replace(evaluator, own={}).measure(kept)
    for name, function in evaluator.own.items():
        with suppress(ModelError), warnings.catch_warnings(action="ignore"):
            found |= replace(evaluator, own={name: function}).measure(kept)
    return {name: found[name] for name in evaluator.names if name in found}


class _Constant:
    """Gives every row the same scores: each class's or label's share of the training rows, or the mean."""

    def __init__(self, targets: Targets, files: LocalArrays) -> None:
        self._files, self._is_class, y = files, targets.kind == "class", files.map(target_file("train", "y"))
        if self._is_class:
            self._scores = np.bincount(y, minlength=len(targets.classes)) / len(y)
        elif targets.kind == "multilabel":
            self._scores = (y == 1).sum(axis=0) / np.maximum(1, (y >= 0).sum(axis=0))
        else:
            self._scores = y.mean(axis=0, dtype=np.float64)

    def kept(self, split: str) -> dict[str, np.ndarray]:
        y = self._files.map(target_file(split, "y"))
        kept = {"y": y, "scores": np.broadcast_to(self._scores, (len(y), len(self._scores)))}
        return kept | ({"predicted": np.full(len(y), self._scores.argmax())} if self._is_class else {})


class _Popularity:
    """Scores a link by its target's number of training links in that relation. An undirected link has two targets."""

    def __init__(self, manifest: Manifest, files: LocalArrays, schedule: Schedule, *, ranks: bool) -> None:
        targets, edges = manifest.targets, manifest.targets.edges
        assert edges is not None
        self._files, self._seeds, self._ranks = files, Seeds(manifest, files, schedule), ranks
        self._is_loop, nodes = targets.node_type == edges.target_type, manifest.node_types[edges.target_type].count
        self._counts = csr_array((len(edges.types), nodes), dtype=np.int64)
        """By relation and target."""
        for rows in _chunks(targets.size("train"), max(_COUNTED_AT_ONCE, nodes)):
            source, target, relation = (each[rows] for each in self._links("train"))
            back = np.array(edges.symmetric)[relation] & (source != target)
            ends = np.append(relation, relation[back]), np.append(target, source[back])
            self._counts += csr_array((np.ones(len(ends[0]), np.int64), ends), self._counts.shape)
        self._counts.sort_indices()
        self._relations = np.repeat(np.arange(len(edges.types)), np.diff(self._counts.indptr))
        self._keys = self._relations * nodes + self._counts.indices

    def kept(self, split: str) -> dict[str, np.ndarray]:
        (source, target, relation), parts = self._links(split), []
        for rows in _chunks(len(source), _AT_ONCE):
            negative = self._seeds.for_step(Step(split, 0), rows).negative
            assert negative is not None
            ends = np.column_stack([target[rows], negative])
            parts.append(np.where(ends < 0, -np.inf, self._of(relation[rows, None], ends)))
        scores = np.concatenate(parts)
        return {"scores": scores} | ({"rank": self._rank(source, target, relation)} if self._ranks else {})

    def _rank(self, source: np.ndarray, target: np.ndarray, relation: np.ndarray) -> np.ndarray:
        """Count the nodes ahead of each target, less those of them that the filtered ranking leaves out."""
        (relations, nodes), level = self._counts.shape, self._of(relation, target)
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
            ahead[rows] -= _ahead(asker, self._of(kinds[asker], known), query[rows] - chunk[0], level[rows])
        return np.asarray(1 + ahead)

    def _links(self, split: str) -> list[np.ndarray]:
        return [self._files.map(target_file(split, name)) for name in ("node", "target", "relation")]

    def _of(self, relation: np.ndarray, target: np.ndarray) -> np.ndarray:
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
