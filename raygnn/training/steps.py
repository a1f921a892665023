"""What a trainer asks of either way to take a step: on samples, or on the whole graph."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from raygnn.sampling.schedule import Step


@dataclass
class Work:
    """What a step has taken so far."""

    remote_bytes: int = 0
    compute_s: float = 0.0

    @contextmanager
    def computing(self) -> Iterator[None]:
        began = time.thread_time()
        yield
        self.compute_s += time.thread_time() - began


@dataclass(frozen=True)
class Outputs:
    rows: np.ndarray
    """In the step's split."""
    y: Tensor
    out: Tensor
    embeddings: Tensor | None


class Steps(Protocol):
    def find_gradient(self, step: Step, work: Work) -> list[float]:
        """Leave the whole step's gradient in each `grad`, and return sums that make up its loss."""

    def outputs(self, step: Step, work: Work) -> Iterator[Outputs]:
        """Yield this trainer's share."""
