"""The learning rate's schedule. It is a pure function of the step's number, so it has no state to save or restore."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class RateSchedule:
    """`training.lr_schedule` and `training.warmup_steps`, with all lengths in steps."""

    name: str = "constant"
    warmup: int = 0
    length: int = 1
    """For `cosine` and `linear`, the steps until the decay ends, with the warm-up. For `step`, those between drops."""
    factor: float = 1
    """What the rate has been multiplied by after `length` steps."""

    @property
    def varies(self) -> bool:
        return self.name != "constant" or self.warmup > 0

    def at(self, step: int) -> float:
        """Return the multiple of the job's learning rate that a step uses. Steps count from 1."""
        warm = step / self.warmup if step < self.warmup else 1.0
        if self.name == "step":
            return warm * self.factor ** ((step - 1) // self.length)
        if self.name == "constant" or step <= self.warmup:
            return warm
        done = min(1, (step - 1 - self.warmup) / max(1, self.length - self.warmup))
        left = 1 - done if self.name == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.factor + (1 - self.factor) * left
