"""How a job's weights are updated, as the driver tells its trainers. This needs no torch."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from raygnn.models.config import PickledCode
from raygnn.sampling.schedule.learning_rate import RateSchedule
from raygnn.spec.optimizer import Optimizer

if TYPE_CHECKING:
    from raygnn.spec.job import Training


@dataclass(frozen=True)
class OptimizerSettings:
    """The optimiser of the model's and the decoder's weights. Learned embeddings have `LearnedSettings`."""

    lr: float
    weight_decay: float = 0
    optimizer: Optimizer = field(default_factory=lambda: Optimizer.model_validate({}))
    own: PickledCode | None = None
    """The class or function that `optimizer` imports."""
    rates: RateSchedule = field(default_factory=RateSchedule)
    clip_norm: float | None = None

    @classmethod
    def of(cls, training: "Training", steps_in_epoch: int, own: PickledCode | None = None) -> "OptimizerSettings":
        if not training.epochs:  # A job that only predicts must not need the optimiser's code.
            return cls(training.lr)
        schedule, (epochs, factor) = training.lr_schedule, training.lr_schedule.resolved(training.epochs)
        rates = RateSchedule(schedule.name, training.warmup_steps, max(1, epochs * steps_in_epoch), factor)
        return cls(training.lr, training.weight_decay, training.optimizer, own, rates, training.clip_grad_norm)
