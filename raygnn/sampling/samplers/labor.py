"""`training.sampling: labor`: uniform samples that share their sources, so a subgraph has fewer nodes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from raygnn.sampling.samplers.base import NeighborSampler

if TYPE_CHECKING:
    from raygnn.sampling.constrained import Choice, Rows


class Labor(NeighborSampler):
    shares_sources = True

    @property
    def runs_on_device(self) -> bool:
        return True

    def share_of_sources(self, fan_out: int, degree: float) -> float:
        # A target takes variates up to about `fan_out / degree`, and a hub up to an eighth. Twice that allows for
        # targets of lower degree.
        return min(1, 2 * max(fan_out / degree, 1 / 8)) if fan_out > 0 and degree > 0 else 1

    def choose(self, rows: Rows, weight: np.ndarray, streams: np.ndarray, fan_out: int, key: int) -> Choice:
        from raygnn.sampling import labor

        if fan_out <= 0:
            return super().choose(rows, weight, streams, fan_out, key)
        return labor.choose(rows, weight, streams, fan_out, key, self.hub_degree)


LABOR = Labor("labor")
