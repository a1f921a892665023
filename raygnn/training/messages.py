"""What the driver and a trainer tell each other. The driver reads these without importing torch."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from raygnn.embeddings.settings import LearnedSettings
from raygnn.fullgraph.hybrid.costs import Costs
from raygnn.fullgraph.hybrid.splitting import Split
from raygnn.graph.format.manifest import Manifest
from raygnn.models.config import ModelConfig, PickledCode
from raygnn.models.dims import ModelDims
from raygnn.sampling.schedule.steps import Schedule
from raygnn.tasks.metrics import MetricState
from raygnn.tasks.objective import Objective
from raygnn.telemetry.metering import Usage

if TYPE_CHECKING:
    from raygnn.spec.job import JobSpec

MOST_STEPS_QUEUED = 8


@dataclass(frozen=True)
class Rendezvous:
    place: str | tuple[str, int]
    """A file, or a host and port."""
    generation: int
    trainers: int
    timeout_s: float


@dataclass(frozen=True)
class TrainerSetup:
    manifest: Manifest
    schedule: Schedule
    model_config: ModelConfig
    dims: ModelDims
    objective: Objective
    learned: LearnedSettings
    lr: float
    weight_decay: float
    precision: str
    step_timeout_s: float
    wait_s: float
    """For other trainers, which may be in a long pass. The driver has deadlines of its own."""
    is_full_graph: bool
    remote_neighbors: str
    device_memory: str | None
    embeddings: bool = False
    """Whether a task on nodes writes them beside its scores."""

    @property
    def needs_weighted_degrees(self) -> bool:
        """Whether a built-in model multiplies messages by the edges' weights, so that degrees count them too."""
        return self.model_config.homogeneous is not None and self.schedule.weighs_messages

    @classmethod
    def of(
        cls,
        spec: "JobSpec",
        manifest: Manifest,
        schedule: Schedule,
        model_config: ModelConfig,
        own_loss: PickledCode | None = None,
    ) -> "TrainerSetup":
        training, resources = spec.training, spec.resources
        objective = Objective.of(spec.task, manifest.targets, own_loss)
        dims = ModelDims.of(manifest, spec.model, objective.task.output_width)
        return cls(
            manifest,
            schedule,
            model_config,
            dims,
            objective,
            LearnedSettings(dims.learned, training.embedding_lr or training.lr, spec.seed, training.epochs > 0),
            training.lr,
            training.weight_decay,
            training.precision,
            resources.step_timeout_s,
            max(resources.step_timeout_s, resources.start_timeout_s),
            training.is_full_graph,
            training.remote_neighbors,
            resources.device_memory,
        )


@dataclass(frozen=True)
class PassReport:
    split: Split
    costs: Costs
    """As this trainer measured them."""


@dataclass(frozen=True)
class StepReport:
    metric_states: list[MetricState]
    """In evaluation, one for each shard or chunk that this trainer took. In training, one for the whole step."""
    usage: Usage = field(default_factory=Usage)
    """Of a training step, since the end of the step before it."""


@dataclass(frozen=True)
class TrainerProgress:
    """How far a trainer's weights have come."""

    steps: int
    recent: list[MetricState]
    """Of its latest steps, the last one last. The driver may not have heard of them."""


@dataclass(frozen=True)
class TrainerFacts:
    """What only a trainer can know, since only it builds the model."""

    device: str
    precision: str
    message_passing_layers: int
    parameters: int
    width: int
