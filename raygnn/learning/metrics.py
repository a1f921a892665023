"""Metrics as sums, which merge exactly however the seeds were shared out. The driver uses them, without torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Tally:
    seeds: int = 0
    loss: float = 0.0
    correct: int = 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.seeds + other.seeds, self.loss + other.loss, self.correct + other.correct)

    @property
    def mean_loss(self) -> float:
        return self.loss / max(1, self.seeds)

    def metrics(self) -> dict[str, float]:
        """An empty split has none."""
        return {"accuracy": self.correct / self.seeds, "loss": self.mean_loss} if self.seeds else {}


def merged(tallies: Sequence[Tally]) -> Tally:
    """The sum of a step's shards, whatever their order."""
    losses = [tally.loss for tally in tallies]
    loss = math.fsum(losses) if all(map(math.isfinite, losses)) else sum(losses)
    return Tally(sum(tally.seeds for tally in tallies), loss, sum(tally.correct for tally in tallies))


def beats(val: Mapping[str, float], best: Mapping[str, float]) -> bool:
    """Compare validation by accuracy, then by loss. Without validation, the later epoch wins."""
    return not val or (val["accuracy"], -val["loss"]) > (best["accuracy"], -best["loss"])
