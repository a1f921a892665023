"""The trivial baselines: the commonest class, the mean, and the popularity of a link's target.

Each is fitted on the training rows, and gives what a model would for the same validation and test rows.
"""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from raygnn.graph.manifest import Manifest, Targets
from raygnn.learning.metrics import Judge
from raygnn.learning.user_errors import ModelError
from raygnn.sampling.schedule import Schedule, Step
from raygnn.sampling.seeds import SeedRows, Seeds
from raygnn.storage.local_copy import LocalArrays

_AT_ONCE = 2**15  # links, or their sources


def baselines(manifest: Manifest, files: LocalArrays, schedule: Schedule, judge: Judge) -> dict[str, dict[str, float]]:
    """Return the metrics of `val` and `test`, without a loss. `files` are the manifest's `seed_files`."""
    seeds, targets = Seeds(manifest, files, schedule), manifest.targets
    train = _whole(seeds, targets, "train")
    if targets.kind == "link":
        baseline: _Popularity | _Constant = _Popularity(manifest, seeds, train, ranks="mrr" in judge.names)
    else:
        baseline = _Constant(targets, train)
    return {
        split: _measured(judge, baseline.kept(split, _whole(seeds, targets, split))) if targets.size(split) else {}
        for split in ("val", "test")
    }


def _whole(seeds: Seeds, targets: Targets, split: str) -> SeedRows:
    return seeds.take(split, np.arange(targets.size(split)))


def _measured(judge: Judge, kept: dict[str, np.ndarray]) -> dict[str, float]:
    """A user's metric need not be defined where all scores are equal. It then has no baseline."""
    found = replace(judge, own={}).measure(kept)
    for name, function in judge.own.items():
        with suppress(ModelError), warnings.catch_warnings(action="ignore"):
            found |= replace(judge, own={name: function}).measure(kept)
    return {name: found[name] for name in judge.names if name in found}


class _Constant:
    """Gives every row the same scores: each class's or label's share of the training rows, or the mean."""

    def __init__(self, targets: Targets, train: SeedRows) -> None:
        self._is_class, y = targets.kind == "class", train.y
        assert y is not None
        if self._is_class:
            self._scores = np.bincount(y, minlength=len(targets.classes)) / len(y)
        elif targets.kind == "multilabel":
            self._scores = (y == 1).sum(axis=0) / np.maximum(1, (y >= 0).sum(axis=0))
        else:
            self._scores = y.mean(axis=0, dtype=np.float64)

    def kept(self, split: str, rows: SeedRows) -> dict[str, np.ndarray]:
        y = rows.y
        assert y is not None
        kept = {"y": y, "scores": np.broadcast_to(self._scores, (len(y), len(self._scores)))}
        return kept | ({"predicted": np.full(len(y), self._scores.argmax())} if self._is_class else {})


class _Popularity:
    """Scores a link by its target's number of training links in that relation. An undirected link has two targets."""

    def __init__(self, manifest: Manifest, seeds: Seeds, train: SeedRows, *, ranks: bool) -> None:
        edges = manifest.targets.edges
        assert edges is not None and train.target is not None and train.relation is not None
        self._seeds, self._ranks, self._relations = seeds, ranks, len(edges.types)
        self._candidates = manifest.node_types[edges.target_type].count
        self._span = max(manifest.node_types[each].count for each in manifest.targets.node_types)
        self._is_loop = manifest.targets.node_type == edges.target_type
        back = np.array(edges.symmetric)[train.relation] & (train.node != train.target)
        ends = [self._key(train.relation, train.target), self._key(train.relation[back], train.node[back])]
        self._keys, self._counts = np.unique(np.concatenate(ends), return_counts=True)

    def kept(self, split: str, links: SeedRows) -> dict[str, np.ndarray]:
        scores = []
        for positions in _chunks(len(links.rows)):
            some = self._seeds.for_step(Step(split, 0), positions)
            assert some.target is not None and some.relation is not None and some.negative is not None
            targets = np.column_stack([some.target, some.negative])
            scores.append(np.where(targets < 0, -np.inf, self._of(some.relation[:, None], targets)))
        kept = {"scores": np.concatenate(scores)}
        return kept | ({"rank": self._rank(links, kept["scores"][:, 0].astype(np.int64))} if self._ranks else {})

    def _rank(self, links: SeedRows, level: np.ndarray) -> np.ndarray:
        """Count those ahead of each target among all nodes, less those among the nodes that ranking leaves out."""
        assert links.relation is not None
        relations = self._keys // self._span
        unlinked = self._candidates - np.bincount(relations, minlength=self._relations)
        ahead = _ahead(relations, self._counts, links.relation, level) + (level == 0) * unlinked[links.relation] / 2
        queries, query = np.unique(self._key(links.relation, links.node), return_inverse=True)
        order = np.argsort(query)
        ordered = query[order]
        for chunk in _chunks(len(queries)):
            relation, source = np.divmod(queries[chunk], self._span)
            asker, known = self._seeds.known_targets(source, relation, held_out=True)
            if self._is_loop:
                others = known != source[asker]
                asker, known = np.append(asker[others], np.arange(len(source))), np.append(known[others], source)
            rows = order[slice(*np.searchsorted(ordered, [chunk[0], chunk[-1] + 1]))]
            ahead[rows] -= _ahead(asker, self._of(relation[asker], known), query[rows] - chunk[0], level[rows])
        return np.asarray(1 + ahead)

    def _key(self, relation: np.ndarray, node: np.ndarray) -> np.ndarray:
        return relation.astype(np.int64) * self._span + node

    def _of(self, relation: np.ndarray, target: np.ndarray) -> np.ndarray:
        keys = self._key(relation, target)
        at = np.minimum(np.searchsorted(self._keys, keys), len(self._keys) - 1)
        return np.where(self._keys[at] == keys, self._counts[at], 0)


def _ahead(groups: np.ndarray, counts: np.ndarray, group: np.ndarray, level: np.ndarray) -> np.ndarray:
    """Return, for each `group` and `level`, how many of that group's `counts` are higher. An equal one is a half."""
    span = 1 + int(max(counts.max(initial=0), level.max()))
    ordered, first = np.sort(groups.astype(np.int64) * span + counts), group.astype(np.int64) * span
    lower, higher, end = (np.searchsorted(ordered, first + offset) for offset in (level, level + 1, span))
    return np.asarray(end - (lower + higher) / 2)


def _chunks(count: int) -> Iterator[np.ndarray]:
    return (np.arange(start, min(count, start + _AT_ONCE)) for start in range(0, count, _AT_ONCE))
