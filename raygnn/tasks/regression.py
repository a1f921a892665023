"""Regression on nodes or edges, of one number or several for each row."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from raygnn.graph.format.manifest import Manifest
from raygnn.spec.errors import InputError
from raygnn.tasks.base import CHECK_THE_LABELS, Baseline, BaseTask, DecoderConfig, MetricInputs, constant_baseline
from raygnn.tasks.baselines.labels import Numbers

if TYPE_CHECKING:
    from torch import Tensor, nn

    from raygnn.sampling.schedule.steps import Schedule
    from raygnn.spec.task import Task
    from raygnn.storage.local_copy import LocalArrays
    from raygnn.tasks.ranks import RankingMetrics

_INVERSES: dict[str | None, Any] = {"log": np.exp, "log1p": np.expm1, None: np.asarray}


class Regression(BaseTask):
    """Squared error, in units of each label's standard deviation.

    `y` has a column per label, after any `task.transform`. `targets.classes` has the columns' names.
    """

    baseline_name = "the mean"
    lower_is_better = ("rmse", "mae")

    def check_labels(self) -> None:
        if not any(self.targets.scale):
            raise InputError(
                f"task: every training label is the same number, so there is nothing to learn. {CHECK_THE_LABELS}"
            )

    def metric_names(self, options: "Task") -> list[str]:
        return ["rmse", "mae", "r2"]

    def measure(self, inputs: MetricInputs) -> dict[str, float]:
        y = inputs["y"].astype(np.float64)
        error, spread = inputs["scores"] - y, y.var(axis=0)
        r2 = float(np.mean(1 - np.square(error).mean(axis=0) / spread)) if np.all(spread) else math.nan
        return {"rmse": float(np.sqrt(np.square(error).mean())), "mae": float(np.abs(error).mean()), "r2": r2}

    def baseline(
        self, manifest: Manifest, files: "LocalArrays", schedule: "Schedule", *, ranks: "RankingMetrics | None"
    ) -> Baseline:
        return constant_baseline(files, lambda y: y.mean(axis=0, dtype=np.float64))

    def baseline_labels(self, options: "Task") -> Numbers:
        return Numbers(np.array(self.targets.mean), np.array(self.targets.scale))

    def prediction_columns(self, scores: np.ndarray, positive: int | None) -> dict[str, Any]:
        """Undo `task.transform`, so that predictions are in the labels' own units."""
        numbers = _INVERSES[self.targets.transform](scores.astype(np.float64))
        return {"prediction": numbers[:, 0] if numbers.shape[1] == 1 else numbers}

    def build_decoder(self, config: DecoderConfig, width: int) -> "nn.Module":
        from raygnn.models.decoders import Rescale, label_decoder

        rescale = Rescale(self.targets.mean, self.targets.scale)
        return label_decoder(self.targets.edges, width, self.output_width, rescale)

    def loss(self, out: "Tensor", y: "Tensor", weight: "Tensor | None", name: str | None) -> "Tensor":
        return ((out - y) / out.new_tensor(self.targets.scale)).square().sum() / len(self.targets.classes)

    def loss_arguments(self, out: "Tensor", y: "Tensor") -> "tuple[Tensor, Tensor]":
        return out.squeeze(1), y.squeeze(1)

    def scores(self, out: "Tensor") -> "Tensor":
        return out
