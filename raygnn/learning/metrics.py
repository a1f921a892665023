"""Metrics as sums, which merge exactly however the seeds were shared out. The driver uses them, without torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Tally:
    seeds: int
    loss: float
    correct: int = 0


def mean_loss(tallies: Sequence[Tally]) -> float:
    losses = [tally.loss for tally in tallies]
    total = math.fsum(losses) if all(map(math.isfinite, losses)) else sum(losses)
    return total / max(1, sum(tally.seeds for tally in tallies))


def metrics(tallies: Sequence[Tally]) -> dict[str, float]:
    """An empty split has no metrics."""
    seeds = sum(tally.seeds for tally in tallies)
    if seeds == 0:
        return {}
    return {"accuracy": sum(tally.correct for tally in tallies) / seeds, "loss": mean_loss(tallies)}


class BestEpoch:
    """The epoch with the best validation accuracy, then the lowest loss. Without validation, the latest."""

    def __init__(self, patience: int | None) -> None:
        self.epoch = 0
        self._score = (-math.inf, -math.inf)
        self._patience = patience

    def offer(self, epoch: int, val: dict[str, float]) -> bool:
        """Return whether `epoch` is the new best."""
        score = (val["accuracy"], -val["loss"]) if val else (epoch, 0)
        if score > self._score:
            self.epoch, self._score = epoch, score
        return self.epoch == epoch

    def out_of_patience(self, epoch: int) -> bool:
        return self._patience is not None and epoch - self.epoch >= self._patience
