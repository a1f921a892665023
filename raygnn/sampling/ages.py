"""Encode how old an edge is at its seed's time, for `model.edge_age` and `task.pair_history`."""

from dataclasses import dataclass

import numpy as np

from raygnn.graph.format.manifest import Manifest
from raygnn.graph.format.schema import TimeKind
from raygnn.graph.format.times import elapsed

AGE_WIDTH = 16


@dataclass(frozen=True)
class AgeEncoding:
    """Turns an age into `scale / (scale + age)` for each of `AGE_WIDTH` scales, which grow by a constant factor."""

    shortest: float
    longest: float
    kind: TimeKind
    end: float
    """The stored time of the graph's last edge. A seed without a time counts ages from then."""

    @classmethod
    def of(cls, manifest: Manifest) -> "AgeEncoding | None":
        """Return None unless sampling is temporal, and the store has the ranges of its times."""
        targets = manifest.targets
        if not (targets.time and targets.age_range and manifest.time_range):
            return None
        return cls(targets.age_range[0], targets.age_range[1], targets.time, manifest.time_range[1])

    def __call__(self, time: np.ndarray, before: np.ndarray) -> np.ndarray:
        """Return a float32 row for each edge, given its stored `time` and the time limit of its seed."""
        age = elapsed(time, np.where(before == np.inf, self.end, before), self.kind) / self.longest
        rates = np.geomspace(self.longest / self.shortest, 1, AGE_WIDTH, dtype=np.float32)
        encoded = np.minimum(age, 2.0**64).astype(np.float32)[:, None] * rates
        encoded += 1
        return np.reciprocal(encoded, out=encoded)
