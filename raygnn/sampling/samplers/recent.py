"""`training.sampling: recent`: take each node's latest edges."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from raygnn.sampling.samplers.base import NeighborSampler

if TYPE_CHECKING:
    from raygnn.sampling.constrained import Choice, Rows


class Recent(NeighborSampler):
    column = "time"
    bias = "training takes the most recent neighbours"

    def choose(self, rows: Rows, weight: np.ndarray, streams: np.ndarray, fan_out: int, key: int) -> Choice:
        from raygnn.sampling import constrained

        return constrained.choose(rows, weight, streams, fan_out, key, constrained.RECENT)


RECENT = Recent("recent")
