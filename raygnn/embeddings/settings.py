"""The settings of learned embeddings, apart from their table so that importing them does not import Numba."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from raygnn.sampling.schedule.learning_rate import RateSchedule

BEST = -1
"""Passed in place of a step's number, to ask for the best epoch's embeddings."""
PLANES = 4  # for each node: the best epoch's embedding, the present one, and Adam's two moments
MEMORY_NAME = "raygnn-embeddings"
"""What `/proc` calls the shared memory of a partition's embeddings."""

Gradients = Mapping[int, tuple[np.ndarray, np.ndarray]]
"""The embeddings' gradients by node type: distinct node ids, and a row for each."""


@dataclass(frozen=True)
class LearnedSettings:
    """What a partition needs to create and train its embeddings. A job that only predicts has `learns` false."""

    widths: list[int]
    """The embeddings' width for each node type, or 0 for a type that has none."""
    lr: float
    seed: int
    learns: bool
    weight_decay: float = 0
    """Times a row that a step touches, it is added to that row's gradient."""
    rates: RateSchedule = RateSchedule()  # noqa: RUF009 - it is frozen
    clip_norm: float | None = None
    """The largest norm of one row's gradient."""


def shared_file(partition: int) -> str:
    """Return the name of a partition's embeddings among its `LocalArrays`."""
    return f"parts/{partition}/learned"


@dataclass(frozen=True)
class UploadStatus:
    """How far a partition has come with writing its snapshot to a bucket."""

    sent: int = 0
    checksums: Mapping[str, str] | None = None
    """Each file's hash by its URI, once all are written."""
    problem: str | None = None
    """Why it has failed, if it has."""
