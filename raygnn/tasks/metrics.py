"""Compute a split's metrics from the pieces that trainers send. The driver does this, without torch."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from raygnn.graph.format.manifest import Manifest, Targets
from raygnn.models.user.errors import ModelError, users_code
from raygnn.spec.errors import InputError, listing
from raygnn.tasks.base import Baseline, BaseTask, MetricInputs
from raygnn.tasks.ranks import RankingMetrics
from raygnn.tasks.registry import task_for

if TYPE_CHECKING:
    from raygnn.sampling.schedule.steps import Schedule
    from raygnn.spec.task import Task
    from raygnn.storage.local_copy import LocalArrays


@dataclass(frozen=True)
class MetricState:
    """The running totals of some seeds: their number, the sum of their losses, and their metric inputs."""

    seeds: int = 0
    loss: float = 0.0
    kept: tuple[MetricInputs, ...] = field(default=(), compare=False)
    """The metric inputs of each validation or test shard, with `rows`, the seeds' indices in the split."""

    def __add__(self, other: "MetricState") -> "MetricState":
        return MetricState(self.seeds + other.seeds, self.loss + other.loss, self.kept + other.kept)

    @property
    def mean_loss(self) -> float:
        return self.loss / max(1, self.seeds)


def merged(states: Sequence[MetricState]) -> MetricState:
    """Add up the states of a step's shards. The loss is rounded once, so their order does not matter."""
    losses = [state.loss for state in states]
    loss = math.fsum(losses) if all(map(math.isfinite, losses)) else sum(losses)
    return MetricState(
        sum(state.seeds for state in states), loss, tuple(each for state in states for each in state.kept)
    )


@dataclass(frozen=True)
class Evaluator:
    """Computes a job's metrics, the task's and the user's own, and compares epochs by them."""

    task: BaseTask
    names: list[str]
    """The metrics to report. The first picks the best epoch."""
    minimize: bool
    """Whether a lower value of the first metric is better."""
    own: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """The user's metric functions, by import path."""
    positive: int | None = None
    """The index of the positive class, where there are two."""
    ranking: RankingMetrics | None = None

    @classmethod
    def of(cls, options: "Task", targets: Targets, load: Callable[[str], Any]) -> "Evaluator":
        """Build the evaluator for a job's `task` section. `load` imports a user's function."""
        task = task_for(options.name, targets)
        positive, built_in = task.positive_class(options.positive), [*task.metric_names(options), "loss"]
        for name in (name for name in options.metric if ":" not in name and name not in built_in):
            raise InputError(
                f"task.metric: this task has no metric {name!r}. Choose from: {listing(built_in)}, or give your own "
                "as module:function"
            )
        own = {name: load(name) for name in options.metric if ":" in name}
        names = list(dict.fromkeys([*(options.metric or task.preferred_metrics(options)), *built_in]))
        minimize = options.minimize or names[0] in ("loss", *task.lower_is_better)
        return cls(
            task, names, minimize, own, positive, RankingMetrics.of(options, targets) if task.ranks_nodes else None
        )

    def metrics(self, state: MetricState) -> dict[str, float]:
        """Return a split's metrics. An empty split has none, and one that the labels do not define is left out."""
        if not state.seeds:
            return {}
        order, names = (
            np.argsort(np.concatenate([each["rows"] for each in state.kept])),
            state.kept[0].keys() - {"rows"},
        )
        inputs = {name: np.concatenate([each[name] for each in state.kept])[order] for name in names}
        del order
        return self._measure(inputs, state.mean_loss)

    def baselines(self, manifest: Manifest, files: "LocalArrays", schedule: "Schedule") -> dict[str, dict[str, float]]:
        """Return the `val` and `test` metrics of the task's baseline. `files` are its `baseline_files`."""
        return self.of_baseline(self.task.baseline(manifest, files, schedule, ranks=self.ranking))

    def of_baseline(self, baseline: Baseline) -> dict[str, dict[str, float]]:
        """Return any baseline's `val` and `test` metrics."""
        sizes = {split: self.task.targets.size(split) for split in ("val", "test")}
        return {split: self._measure_baseline(baseline(split)) if size else {} for split, size in sizes.items()}

    def beats(self, val: Mapping[str, float], best: Mapping[str, float]) -> bool:
        """Tell whether an epoch's validation metrics are better than the best so far.

        The first metric decides, and then the loss. Without a validation split, the later epoch wins.
        """

        def worth(metrics: Mapping[str, float]) -> tuple[float, float]:
            value = metrics.get(self.names[0])
            return -math.inf if value is None else -value if self.minimize else value, -metrics["loss"]

        return not val or worth(val) > worth(best)

    def _measure(self, inputs: MetricInputs, loss: float = math.nan) -> dict[str, float]:
        """`inputs` has all rows of a split, in their order."""
        inputs = self.task.prepare(inputs, self.positive)
        found = {"loss": loss} | self.task.measure(inputs)
        if self.ranking is not None and "ahead" in inputs:
            found |= self.ranking.measure(inputs)
        for name, function in self.own.items():
            y = inputs["y"].astype(np.int64) if inputs["y"].dtype == bool else inputs["y"].copy()
            with users_code("metric"):
                found[name] = float(function(y, inputs["scores"].copy()))
        return {name: found[name] for name in self.names if math.isfinite(found.get(name, math.nan))}

    def _measure_baseline(self, inputs: MetricInputs) -> dict[str, float]:
        """A user's metric may fail where all scores are equal. It then has no baseline, and neither has the loss."""
        found = replace(self, own={})._measure(inputs)
        for name, function in self.own.items():
            with suppress(ModelError), warnings.catch_warnings(action="ignore"):
                found |= replace(self, own={name: function}, ranking=None)._measure(inputs)
        return {name: found[name] for name in self.names if name in found}
