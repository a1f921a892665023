"""What the driver, the planner and the trainers know of learned embeddings. It needs no Numba."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

BEST = -1
"""Stands for a step's number, and asks for the best epoch's embeddings."""
PLANES = 4  # for each node: the best epoch's embedding, the present one, and Adam's two moments

Gradients = Mapping[int, tuple[np.ndarray, np.ndarray]]
"""By node type: distinct nodes, and a row for each."""


@dataclass(frozen=True)
class LearnedSettings:
    widths: list[int]
    """By node type."""
    lr: float
    seed: int
    learns: bool
