"""Multi-label classification of nodes or edges: each row has any number of the labels."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from raygnn.graph.format.manifest import Manifest
from raygnn.spec.errors import InputError, listing
from raygnn.storage.npy import in_blocks
from raygnn.tasks.base import CHECK_THE_LABELS, Baseline, BaseTask, DecoderConfig, MetricInputs, constant_baseline
from raygnn.tasks.baselines.labels import SeveralLabels
from raygnn.tasks.classes import given_weights
from raygnn.tasks.measures import AREAS, areas, macro_f1

if TYPE_CHECKING:
    from torch import Tensor, nn

    from raygnn.sampling.schedule.steps import Schedule
    from raygnn.spec.task import Task
    from raygnn.storage.local_copy import LocalArrays
    from raygnn.tasks.ranks import RankingMetrics

_LABELS_AT_ONCE = 2**22


class MultiLabel(BaseTask):
    """Binary cross-entropy on one logit per label. `y` has a column per label, of 1, 0, or -1 where it is unknown."""

    baseline_name = "the commonest class"
    needs_logits = True

    def check_options(self, options: "Task", schedule: "Schedule") -> None:
        if options.balance:
            raise InputError(
                "task.balance: rows have several labels, so they cannot be sampled by class. Use class_weights"
            )

    def check_labels(self) -> None:
        if set(self.targets.mean) <= {0, 1}:
            raise InputError(
                f"task: all training rows have the same labels, so there is nothing to learn. {CHECK_THE_LABELS}"
            )

    def positive_class(self, given: object) -> None:
        if given is not None:
            labels = listing(self.targets.classes)
            raise InputError(f"task.positive: is for two classes, and rows have several labels: {labels}. Remove it")

    def class_weights(self, options: "Task") -> list[float] | None:
        """Return the weight of each label's positive rows, which is PyTorch's `pos_weight`."""
        if options.class_weights is None:
            return None
        if options.class_weights == "balanced":
            return [(1 - share) / share if share else 1.0 for share in self.targets.mean]
        return given_weights(options.class_weights, self.targets)

    def metric_names(self, options: "Task") -> list[str]:
        return ["micro_f1", "macro_f1", *AREAS]

    def measure(self, inputs: MetricInputs) -> dict[str, float]:
        """Unknown labels are left out. The areas are means over the labels that have both values in the split."""
        y, scores = (inputs[name].reshape(len(inputs["y"]), -1) for name in ("y", "scores"))
        predicted = (scores > 0.5) & (y >= 0)
        hits, mentions = (predicted & (y == 1)).sum(axis=0), predicted.sum(axis=0) + (y == 1).sum(axis=0)
        found = {"micro_f1": 2 * int(hits.sum()) / max(1, int(mentions.sum())), "macro_f1": macro_f1(hits, mentions)}
        each = [areas(own[own >= 0], column[own >= 0]) for own, column in zip(y.T, scores.T, strict=True)]
        return found | {name: float(np.mean([one[name] for one in each if one])) for name in AREAS if any(each)}

    def baseline(
        self, manifest: Manifest, files: "LocalArrays", schedule: "Schedule", *, ranks: "RankingMetrics | None"
    ) -> Baseline:
        """Score each label by its share of the training rows in which it is known."""

        def shares(y: np.ndarray) -> np.ndarray:
            counts = np.zeros((2, y.shape[1]), np.int64)
            for block in in_blocks(y, max(1, _LABELS_AT_ONCE // y.shape[1])):
                counts += (block == 1).sum(axis=0), (block >= 0).sum(axis=0)
            return np.asarray(counts[0] / np.maximum(1, counts[1]))

        return constant_baseline(files, shares)

    def baseline_labels(self, options: "Task") -> SeveralLabels:
        weights = self.class_weights(options) or [1.0] * len(self.targets.mean)
        return SeveralLabels(np.array(self.targets.mean), np.array(weights, np.float32))

    def prediction_columns(self, scores: np.ndarray, positive: int | None) -> dict[str, Any]:
        """`prediction` lists the labels whose probability is above one half."""
        starts = np.append(0, np.cumsum((scores > 0.5).sum(axis=1))).astype(np.int32)
        names = pa.array(self.targets.classes).take(np.nonzero(scores > 0.5)[1])
        return {"prediction": pa.ListArray.from_arrays(starts, names), "scores": scores}

    def build_decoder(self, config: DecoderConfig, width: int) -> "nn.Module":
        from raygnn.models.decoders import label_decoder

        return label_decoder(self.targets.edges, width, self.output_width)

    def loss(self, out: "Tensor", y: "Tensor", weight: "Tensor | None", name: str | None) -> "Tensor":
        import torch.nn.functional as F

        out, y = self.loss_arguments(out, y)
        each = F.binary_cross_entropy_with_logits(out, y.clamp(min=0), pos_weight=weight, reduction="none")
        return (each * (y >= 0)).sum() / len(self.targets.classes)

    def loss_arguments(self, out: "Tensor", y: "Tensor") -> "tuple[Tensor, Tensor]":
        return out[:, : len(self.targets.classes)], y.float()

    def scores(self, out: "Tensor") -> "Tensor":
        return out[:, : len(self.targets.classes)].sigmoid()
