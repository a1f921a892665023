"""Classification of nodes or edges, with one class for each row."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from raygnn.graph.format.manifest import Manifest
from raygnn.spec.errors import InputError, listing
from raygnn.storage.npy import in_blocks
from raygnn.tasks.base import CHECK_THE_LABELS, Baseline, BaseTask, DecoderConfig, MetricInputs, constant_baseline
from raygnn.tasks.baselines.labels import OneClass
from raygnn.tasks.classes import given_weights, positive_class
from raygnn.tasks.confusion import confusion_matrix
from raygnn.tasks.measures import AREAS, areas, macro_f1

if TYPE_CHECKING:
    from torch import Tensor, nn

    from raygnn.sampling.schedule.steps import Schedule
    from raygnn.spec.task import Task
    from raygnn.storage.local_copy import LocalArrays
    from raygnn.tasks.ranks import RankingMetrics

_RARE = 0.1  # A class with less than this share of the training rows is rare.


def _counts(y: np.ndarray, classes: int) -> np.ndarray:
    """Return `np.bincount`, without its copy of all of `y` as int64."""
    return sum((np.bincount(block, minlength=classes) for block in in_blocks(y)), np.zeros(classes, np.int64))


class Classification(BaseTask):
    """Cross-entropy on one logit per class. `y` holds class indices, and `targets.mean` each class's share."""

    baseline_name = "the commonest class"
    needs_logits = True

    def check_labels(self) -> None:
        if 1 in self.targets.mean:
            only = self.targets.classes[self.targets.mean.index(1)]
            raise InputError(
                f"task: every training label is {only!r}, and a model needs two classes or more. {CHECK_THE_LABELS}"
            )

    def positive_class(self, given: object) -> int | None:
        if len(classes := self.targets.classes) == 2:
            return positive_class(given, self.targets)
        if given is not None:
            raise InputError(
                f"task.positive: is for two classes, and there are {len(classes):,}: {listing(classes)}. Remove it"
            )
        return None

    def class_weights(self, options: "Task") -> list[float] | None:
        """Scale the weights to a mean of 1 over the training rows, so a step's loss is still divided by its seeds."""
        if options.class_weights is None:
            return None
        shares = self.targets.mean
        if options.class_weights == "balanced":
            weights = [1 / share if share else 1.0 for share in shares]
        else:
            weights = given_weights(options.class_weights, self.targets)
        if not (mean := sum(weight * share for weight, share in zip(weights, shares, strict=True))):
            raise InputError("task.class_weights: every class that there is to train on has the weight 0. Raise one")
        return [weight / mean for weight in weights]

    def metric_names(self, options: "Task") -> list[str]:
        binary = [*AREAS, "precision", "recall", "f1"] if len(self.targets.classes) == 2 else []
        return ["accuracy", "macro_f1", *binary]

    def preferred_metrics(self, options: "Task") -> list[str]:
        """If one of two classes is rare, accuracy favours an epoch that never predicts it, so other metrics go first.

        The loss is steadier than a ranking of a few rows. With `balance`, though, the validation loss is not the loss
        that training minimises.
        """
        positive, shares = self.positive_class(options.positive), self.targets.mean
        if positive is None or min(shares, default=1) >= _RARE:
            return []
        ranking = "average_precision" if shares[positive] < _RARE else "roc_auc"
        return [ranking] if options.balance else ["loss", ranking]

    def prepare(self, inputs: MetricInputs, positive: int | None) -> MetricInputs:
        """With two classes, the positive one becomes 1, and `scores` its probability."""
        if positive is None:
            return inputs
        binary = {name: (inputs[name] == positive).astype(inputs[name].dtype) for name in ("y", "predicted")}
        return {**inputs, **binary, "scores": inputs["scores"][:, positive]}

    def measure(self, inputs: MetricInputs) -> dict[str, float]:
        y, predicted = inputs["y"], inputs["predicted"]
        classes = 1 + int(max(y.max(), predicted.max()))
        mentions, hits = _counts(y, classes) + _counts(predicted, classes), _counts(y[y == predicted], classes)
        found = {"accuracy": int(hits.sum()) / len(y), "macro_f1": macro_f1(hits, mentions)}
        if "scores" not in inputs or inputs["scores"].ndim > 1 or not y.any():
            return found
        right, labelled, called = int((y & predicted).sum()), int(y.sum()), int(predicted.sum())
        found["precision"] = right / max(1, called)
        found["recall"] = right / labelled
        found["f1"] = 2 * right / (labelled + called)
        return found | areas(y, inputs["scores"])

    def confusion(self, shards: Sequence[MetricInputs]) -> dict[str, Any]:
        y, predicted = (np.concatenate([each[name] for each in shards]) for name in ("y", "predicted"))
        return confusion_matrix(y, predicted, self.targets.classes)

    def baseline(
        self, manifest: Manifest, files: "LocalArrays", schedule: "Schedule", *, ranks: "RankingMetrics | None"
    ) -> Baseline:
        """Score each class by its share of the training rows."""
        shares = constant_baseline(files, lambda y: _counts(y, len(self.targets.classes)) / len(y))

        def inputs(split: str) -> MetricInputs:
            found = shares(split)
            return {**found, "predicted": np.full(len(found["y"]), found["scores"][0].argmax(), np.int32)}

        return inputs

    def baseline_labels(self, options: "Task") -> OneClass:
        """The classes weigh as they do for the model, by `task.class_weights` and `task.balance`."""
        shares = np.array(self.targets.mean)
        weights = np.array(self.class_weights(options) or np.ones(len(shares)))
        if options.balance:
            weights /= np.where(shares, shares, 1)
        return OneClass(shares, (weights / (weights @ shares)).astype(np.float32))

    def prediction_columns(self, scores: np.ndarray, positive: int | None) -> dict[str, Any]:
        """`score` is the probability of the positive class, or without one that of the predicted class."""
        return {
            "prediction": pa.array(self.targets.classes).take(scores.argmax(axis=1)),
            "score": scores.max(axis=1) if positive is None else scores[:, positive],
            "scores": scores,
        }

    def build_decoder(self, config: DecoderConfig, width: int) -> "nn.Module":
        from raygnn.models.decoders import label_decoder

        return label_decoder(self.targets.edges, width, self.output_width)

    def loss(self, out: "Tensor", y: "Tensor", weight: "Tensor | None", name: str | None) -> "Tensor":
        import torch.nn.functional as F

        if weight is not None and out.shape[1] > len(weight):
            weight = F.pad(weight, (0, out.shape[1] - len(weight)))
        return F.cross_entropy(out, y.long(), weight, reduction="sum")

    def loss_arguments(self, out: "Tensor", y: "Tensor") -> "tuple[Tensor, Tensor]":
        return out, y.long()

    def example_labels(self, out: "Tensor") -> "Tensor":
        import torch

        return torch.arange(len(out)) // 3 % max(1, len(self.targets.classes))

    def scores(self, out: "Tensor") -> "Tensor":
        """Return probabilities. A user's model may have more outputs than there are classes: those are dropped."""
        return out[:, : len(self.targets.classes)].softmax(dim=1)

    def metric_inputs(self, out: "Tensor", y: "Tensor", *, all_scores: bool) -> "dict[str, Tensor]":
        """With more than two classes the built-in metrics need only the predicted class, which is far less to send."""
        scores = self.scores(out)
        inputs = {"y": y, "predicted": scores.argmax(dim=1).int()}
        return inputs | {"scores": scores} if all_scores or len(self.targets.classes) == 2 else inputs
