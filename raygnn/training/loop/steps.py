"""What a trainer asks of either way to take a step: on samples, or on the whole graph."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from torch import Tensor

from raygnn.models.batch import SeedBatch
from raygnn.models.networks import Encoded
from raygnn.sampling.schedule.seeds import SeedRows, Seeds
from raygnn.sampling.schedule.steps import Step
from raygnn.sampling.view import GraphView
from raygnn.storage.local_copy import LocalArrays
from raygnn.training.data.embeddings import LearnedInputs, LearnedPartitions
from raygnn.training.waits import Check


@dataclass(frozen=True)
class PassResources:
    """What a trainer has for its passes during one generation."""

    targets: LocalArrays
    table_bytes: int
    """Of the host's memory."""
    folder: Path | None
    """For the tables beyond that."""
    note_work: Callable[[], object] = lambda: None
    """Is called now and then while a pass gets further, so that it may take as long as it needs."""
    learned: LearnedPartitions | None = None


@dataclass(frozen=True)
class StepContext:
    """All that the steps of one agenda work with."""

    view: GraphView
    resources: PassResources
    seeds: Seeds
    learned: LearnedInputs
    check: Check

    def check_at_work(self) -> None:
        self.resources.note_work()
        self.check()


@dataclass(frozen=True)
class Outputs:
    seeds: SeedRows
    batch: SeedBatch
    encoded: Encoded
    embeddings: Tensor | None = None


@dataclass(frozen=True)
class Candidates:
    """This trainer's share of all the nodes that a link could lead to."""

    nodes: np.ndarray
    rows: Tensor


class Steps(Protocol):
    def outputs(self, step: Step) -> Iterator[Outputs]:
        """Yield this trainer's share."""

    def candidates(self, step: Step) -> Candidates:
        """They are asked for before the first step of a split whose links are ranked."""
