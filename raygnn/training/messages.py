"""What the driver and a trainer tell each other. The driver reads these without importing torch."""

from dataclasses import dataclass

from raygnn.graph.manifest import Manifest
from raygnn.learning.metrics import Tally
from raygnn.learning.recipe import Recipe
from raygnn.sampling.schedule import Schedule


@dataclass(frozen=True)
class Rendezvous:
    place: str | tuple[str, int]
    """A file, or a host and port."""
    trainers: int
    timeout_s: float


@dataclass(frozen=True)
class TrainerSetup:
    manifest: Manifest
    schedule: Schedule
    recipe: Recipe
    lr: float
    weight_decay: float
    precision: str
    step_timeout_s: float


@dataclass(frozen=True)
class StepReport:
    tallies: list[Tally]
    """One for each shard that this trainer took."""
    remote_bytes: int


@dataclass(frozen=True)
class TrainerFacts:
    """What only a trainer can know, since only it builds the model."""

    device: str
    message_passing_layers: int
    parameters: int
    width: int
