"""Encode node pairs as integer keys, so that a sorted array of keys lists each source's targets together."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class PairCoding:
    """Packs (source, relation, target) into one int64 key, which sorts in that order."""

    relations: int
    targets: int
    """The number of nodes of the target type."""

    def key(self, source: np.ndarray, target: np.ndarray | int, relation: np.ndarray | int) -> np.ndarray:
        return np.asarray((source.astype(np.int64) * self.relations + relation) * self.targets + target)

    def spans(self, keys: np.ndarray, source: np.ndarray, relation: np.ndarray | int, scale: int = 1) -> np.ndarray:
        """Return a [2, sources] array: where each source's pairs start in the sorted `keys`, and their number.

        Pass a `scale` if `keys` are multiplied by it to make room for a flag, as the known links are by 2.
        """
        first = scale * self.key(source, 0, relation)
        starts = np.searchsorted(keys, first)
        return np.stack([starts, np.searchsorted(keys, first + scale * self.targets) - starts])
