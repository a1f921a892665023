"""What a job minimises and keeps for its metrics, in plain values. `tasks.py` turns it into tensors' work."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from raygnn.graph.format.manifest import Targets
from raygnn.models.config import PickledCode
from raygnn.spec.errors import InputError
from raygnn.tasks.classes import find_class

if TYPE_CHECKING:
    from raygnn.spec.task import Task


@dataclass(frozen=True)
class Objective:
    targets: Targets
    class_weights: list[float] | None = None
    """Of each class, or with several labels of each one's positives."""
    decoder: str = "dot"
    loss: str | None = None
    own_loss: PickledCode | None = None
    keeps_scores: bool = False
    """Whether a metric needs every class's score."""
    ranks: Literal["never", "at the end", "always"] = "never"
    top_k: int = 0

    @classmethod
    def of(cls, task: "Task", targets: Targets, own_loss: PickledCode | None = None) -> "Objective":
        ranks: Literal["never", "at the end", "always"] = (
            "at the end" if task.is_link and task.ranking and targets.can_rank else "never"
        )
        if ranks != "never" and any(name == "mrr" or name.startswith("recall@") for name in task.metric):
            ranks = "always"
        keeps_scores = len(targets.classes) == 2 or any(":" in name for name in task.metric)
        return cls(targets, _class_weights(task, targets), task.decoder, task.loss, own_loss, keeps_scores, ranks)


def _class_weights(task: "Task", targets: Targets) -> list[float] | None:
    """They are scaled to a mean of 1 over the training rows, so that a step's loss is still divided by its seeds."""
    shares = targets.mean
    if task.class_weights is None:
        return None
    if task.class_weights == "balanced":
        weights = [(1 - share * (targets.kind == "multilabel")) / share if share else 1.0 for share in shares]
    else:
        given = {find_class(name, targets, "task.class_weights"): each for name, each in task.class_weights.items()}
        if len(given) < len(task.class_weights):
            raise InputError("task.class_weights: two of its names are the same class. Keep one")
        weights = [given.get(at, 1.0) for at in range(len(targets.classes))]
    if targets.kind == "multilabel":
        return weights
    if not (mean := sum(weight * share for weight, share in zip(weights, shares, strict=True))):
        raise InputError("task.class_weights: every class that there is to train on has the weight 0. Raise one")
    return [weight / mean for weight in weights]
