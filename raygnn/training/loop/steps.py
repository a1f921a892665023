"""The interface that sampled steps and whole-graph steps share, and the values that they take and return."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from torch import Tensor

from raygnn.embeddings.partitions import LearnedPartitions
from raygnn.models.batch import SeedBatch
from raygnn.models.networks import Encoded
from raygnn.sampling.schedule.seeds import SeedRows, Seeds
from raygnn.sampling.schedule.steps import Step
from raygnn.sampling.view import GraphView
from raygnn.storage.local_copy import LocalArrays
from raygnn.training.data.embeddings import LearnedInputs
from raygnn.training.waits import Check


@dataclass(frozen=True)
class PassResources:
    """The seeds' arrays, memory, disk and learned embeddings that a trainer may use during one generation."""

    targets: LocalArrays
    table_bytes: int
    """The host memory for a pass's tables. A negative value is how much the node lacks even without them."""
    folder: Path | None
    """Where tables go that do not fit in `table_bytes`."""
    note_work: Callable[[], object] = lambda: None
    """Called periodically while a pass makes progress, so that a long pass is not taken for a hang."""
    learned: LearnedPartitions | None = None


@dataclass(frozen=True)
class StepContext:
    """The graph, seeds and embeddings shared by a range of steps."""

    view: GraphView
    resources: PassResources
    seeds: Seeds
    learned: LearnedInputs
    check: Check

    def check_at_work(self) -> None:
        """Report progress, and raise a `Fault` if the step should be abandoned."""
        self.resources.note_work()
        self.check()


@dataclass(frozen=True)
class Outputs:
    """The model's outputs for some of a step's seeds, before the decoder."""

    seeds: SeedRows
    batch: SeedBatch
    encoded: Encoded
    embeddings: Tensor | None = None


@dataclass(frozen=True)
class Candidates:
    """This trainer's share of all the nodes that could be at one end of a link."""

    nodes: np.ndarray
    rows: Tensor


class Steps(Protocol):
    """What evaluation needs of `SampledSteps` and `PassSteps`."""

    def outputs(self, step: Step) -> Iterator[Outputs]:
        """Yield the model's outputs for this trainer's share of a step's seeds."""

    def candidates(self, step: Step, node_type: int) -> Candidates:
        """Return the outputs of all nodes of a type. This is called before the first step of a split that is ranked."""
