"""Pairs of nodes as single numbers, so that a sorted array of them lists each source's targets together."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class PairCoding:
    relations: int
    targets: int
    """How many nodes the targets' type has."""

    def key(self, source: np.ndarray, target: np.ndarray | int, relation: np.ndarray | int) -> np.ndarray:
        return np.asarray((source.astype(np.int64) * self.relations + relation) * self.targets + target)

    def spans(self, keys: np.ndarray, source: np.ndarray, relation: np.ndarray | int, scale: int = 1) -> np.ndarray:
        """Return where each source's pairs start in `keys`, and how many there are. Those are `scale` times ours."""
        first = scale * self.key(source, 0, relation)
        starts = np.searchsorted(keys, first)
        return np.stack([starts, np.searchsorted(keys, first + scale * self.targets) - starts])
