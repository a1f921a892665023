"""The messages between the driver and a trainer. The driver reads these without importing torch."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from raygnn.embeddings.settings import LearnedSettings
from raygnn.fullgraph.hybrid.costs import Costs
from raygnn.fullgraph.hybrid.splitting import Split
from raygnn.graph.format.manifest import Manifest
from raygnn.models.config import ModelConfig, PickledCode
from raygnn.models.dims import ModelDims
from raygnn.sampling.pair_history import WIDTH_PER_TYPE, history_types
from raygnn.sampling.schedule.steps import Schedule
from raygnn.spec.errors import InputError, RunError
from raygnn.tasks.base import MetricInputs
from raygnn.tasks.metrics import MetricState
from raygnn.tasks.objective import Objective
from raygnn.telemetry.metering import RangeUsage, Usage
from raygnn.training.optimizer_settings import OptimizerSettings

if TYPE_CHECKING:
    from raygnn.spec.job import JobSpec

MOST_STEPS_IN_RANGE, MOST_RANGES_QUEUED = 256, 2
MOST_STEPS_QUEUED = MOST_RANGES_QUEUED * MOST_STEPS_IN_RANGE
"""How far a trainer can be ahead of the driver, and so how many losses it keeps."""

Packed = bytes | np.ndarray | Path
"""Tensors in the safetensors format: as bytes, as an array that Ray passes on without copies, or as a local file."""


@dataclass(frozen=True)
class Rendezvous:
    """What the trainers need to form a process group. Each new group of a job is a new *generation*."""

    place: str | tuple[str, int]
    """Where the ranks find each other: a file, or a host and port."""
    generation: int
    trainers: int
    timeout_s: float


@dataclass(frozen=True)
class TrainerSetup:
    """Everything that a trainer needs to know of its job. It is the same for all ranks."""

    manifest: Manifest
    schedule: Schedule
    model_config: ModelConfig
    dims: ModelDims
    objective: Objective
    learned: LearnedSettings
    optimization: OptimizerSettings
    precision: str
    step_timeout_s: float
    wait_s: float
    """How long to wait for other trainers, which may be in a long pass. The driver has deadlines of its own."""
    is_full_graph: bool
    remote_neighbors: str
    device_memory: str | None
    graph_on: str
    """The job's `resources.graph_on`. Under `auto`, a trainer may go back to the host's samplers."""
    embeddings: bool = False
    """Whether a task on nodes writes the nodes' embeddings beside their scores."""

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
        own_optimizer: PickledCode | None = None,
    ) -> "TrainerSetup":
        training, resources = spec.training, spec.resources
        objective = Objective.of(spec.task, manifest.targets, own_loss)
        if spec.task.pair_history:
            width = WIDTH_PER_TYPE * len(history_types(manifest))
            objective = replace(objective, decoder=replace(objective.decoder, history_width=width))
        dims = ModelDims.of(manifest, spec.model, objective.task.output_width)
        optimization = OptimizerSettings.of(training, schedule.count("train"), own_optimizer)
        return cls(
            manifest,
            schedule,
            model_config,
            dims,
            objective,
            LearnedSettings(
                dims.learned,
                training.embedding_lr or training.lr,
                spec.seed,
                training.epochs > 0,
                training.embedding_weight_decay,
                optimization.rates,
                optimization.clip_norm,
            ),
            optimization,
            training.precision,
            resources.step_timeout_s,
            max(resources.step_timeout_s, resources.start_timeout_s),
            training.is_full_graph,
            training.remote_neighbors,
            resources.device_memory,
            resources.graph_on,
        )


@dataclass(frozen=True)
class PassReport:
    """A trainer's plan for a pass over the whole graph: which neighbours it caches, and which it communicates."""

    split: Split
    costs: Costs
    """The costs that this trainer measured, and based the plan on."""


@dataclass(frozen=True)
class StepReport:
    """A trainer's result for one step."""

    metric_states: list[MetricState]
    """In evaluation, one for each shard or chunk that this trainer took. In training, one for the whole step."""
    usage: Usage = field(default_factory=Usage)
    """The time and traffic of a training step, counted from the end of the step before it."""


@dataclass(frozen=True)
class RangeReport:
    """A trainer's result for consecutive steps of one split."""

    metric_states: list[list[MetricState]] = field(default_factory=list)
    """Those of each step's `StepReport`, without their metric inputs."""
    kept: tuple[MetricInputs, ...] = ()
    """The metric inputs of all the steps."""
    seconds: list[float] = field(default_factory=list)
    """The time that each step took."""
    timings: RangeUsage = field(default_factory=RangeUsage)

    @property
    def usage(self) -> Usage:
        return self.timings.total

    def add(self, metric_states: list[MetricState], seconds: float, usage: Usage) -> None:
        self.metric_states.append(metric_states)
        self.seconds.append(seconds)
        self.timings.add(usage)


class RangeFailed(RunError):
    """A training step has raised `error`, which ends the run. `report` has the steps of its range before it."""

    def __init__(self, error: InputError | RunError, report: RangeReport) -> None:
        super().__init__(error, report)
        self.error, self.report = error, report

    def __str__(self) -> str:
        return str(self.error)


@dataclass(frozen=True)
class TrainerProgress:
    """How many optimiser steps a trainer has applied to its weights."""

    steps: int
    recent: list[MetricState]
    """The losses of its latest steps, oldest first. After a failure, the driver may not have received them."""


@dataclass(frozen=True)
class KernelReport:
    """The code that a trainer's steps have really used, which may be less than the plan allowed."""

    graph_on: str
    triton: list[str]
    """The names of the Triton kernels in use."""
    why_torch: str | None
    """Why a GPU uses torch's operations instead."""


@dataclass(frozen=True)
class TrainerFacts:
    """What a trainer reports once it has built the model: the device and precision in use, and the model's size."""

    device: str
    precision: str
    message_passing_layers: int
    parameters: int
    width: int
    weights: int
    """The bytes of the model's `state_dict`, which has its frozen parameters and its buffers too."""
