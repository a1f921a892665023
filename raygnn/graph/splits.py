"""Which labelled nodes train, validate and test."""

import numpy as np

from raygnn.graph.chunks import Labels
from raygnn.graph.manifest import SPLITS
from raygnn.spec.errors import InputError, counted
from raygnn.spec.graph import Split

TRAIN, VAL, TEST, OTHER = range(len(SPLITS))
DEFAULT_FRACTIONS = (0.6, 0.2, 0.2)


def assign_splits(labels: Labels, wanted: Split | None, notes: list[str]) -> np.ndarray:
    """Return each node's index into `SPLITS`. Fractions in the spec win over the input's own split."""
    labelled = labels.y >= 0
    if not labels.are_read:
        return np.full(len(labelled), OTHER, np.int8)
    if not labelled.any():
        raise InputError(f"{labels.origin}: no node has a label, so there is nothing to learn from")
    if wanted is not None and wanted.column is None:
        return _by_fractions(labelled, wanted.fractions, wanted.seed)
    if labels.split is None:
        notes.append("No split was given, so labelled nodes were split 60/20/20. graph.split changes that.")
        return _by_fractions(labelled, DEFAULT_FRACTIONS, seed=0)
    split = np.where(labelled, labels.split, OTHER).astype(np.int8)
    if dropped := np.count_nonzero(split != labels.split):
        notes.append(f"Left out of their split for having no label: {counted(int(dropped), 'node')}.")
    if not (split == TRAIN).any():
        raise InputError(
            f"{labels.origin}: the training split has no labelled node. Add some, or give fractions in graph.split"
        )
    return split


def _by_fractions(labelled: np.ndarray, fractions: tuple[float, ...], seed: int) -> np.ndarray:
    # Unlike Generator.permutation, a bit generator's raw stream is the same in every NumPy release.
    nodes = np.flatnonzero(labelled)
    nodes = nodes[np.argsort(np.random.PCG64(seed).random_raw(len(nodes)), kind="stable")]
    ends = np.maximum(np.rint(np.cumsum(fractions) * len(nodes)).astype(np.int64), 1)
    split = np.full(len(labelled), OTHER, np.int8)
    for code, members in zip((TRAIN, VAL, TEST), np.split(nodes, ends), strict=False):
        split[members] = code
    return split
