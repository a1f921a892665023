"""Metrics over a whole split, however its seeds were shared out. The driver computes them, without torch."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from raygnn.graph.format.manifest import Targets
from raygnn.models.user.errors import users_code
from raygnn.spec.errors import InputError, listing
from raygnn.tasks.classes import positive_class

if TYPE_CHECKING:
    from raygnn.spec.task import Task

_Kept = Mapping[str, np.ndarray]
_LOWER_IS_BETTER = ("loss", "rmse", "mae")
_BY_SCORES = ("roc_auc", "average_precision")
_OF_TWO_CLASSES = (*_BY_SCORES, "precision", "recall", "f1")
_RARE = 0.1  # of the training rows


@dataclass(frozen=True)
class MetricState:
    seeds: int = 0
    loss: float = 0.0
    kept: tuple[_Kept, ...] = field(default=(), compare=False)
    """Of validation and test seeds: their `rows` in the split, and a few numbers for each."""

    def __add__(self, other: "MetricState") -> "MetricState":
        return MetricState(self.seeds + other.seeds, self.loss + other.loss, self.kept + other.kept)

    @property
    def mean_loss(self) -> float:
        return self.loss / max(1, self.seeds)


def merged(metric_states: Sequence[MetricState]) -> MetricState:
    """The sum of a step's shards, whatever their order."""
    losses = [metric_state.loss for metric_state in metric_states]
    loss = math.fsum(losses) if all(map(math.isfinite, losses)) else sum(losses)
    return MetricState(
        sum(metric_state.seeds for metric_state in metric_states),
        loss,
        tuple(each for metric_state in metric_states for each in metric_state.kept),
    )


@dataclass(frozen=True)
class Evaluator:
    kind: str
    names: list[str]
    """The first picks the best epoch."""
    minimize: bool
    own: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    positive: int | None = None
    """The index of the positive class, where there are two."""

    @classmethod
    def of(cls, task: "Task", targets: Targets, load: Callable[[str], Any]) -> "Evaluator":
        """`load` imports a user's function."""
        positive = positive_class(task.positive, targets)
        built_in = {
            "class": ["accuracy", "macro_f1", *(() if positive is None else _OF_TWO_CLASSES)],
            "multilabel": ["micro_f1", "macro_f1", *_BY_SCORES],
            "number": ["rmse", "mae", "r2"],
            "link": [
                *_BY_SCORES,
                *(["mrr", *(f"recall@{k}" for k in task.k)] if task.ranking and targets.can_rank else ()),
            ],
        }[targets.kind] + ["loss"]
        for name in (name for name in task.metric if ":" not in name and name not in built_in):
            raise InputError(
                f"task.metric: this task has no metric {name!r}. Choose from: {listing(built_in)}, or give your own "
                "as module:function"
            )
        own = {name: load(name) for name in task.metric if ":" in name}
        names = list(dict.fromkeys([*(task.metric or _for_a_rare_class(task, targets, positive)), *built_in]))
        return cls(targets.kind, names, task.minimize or names[0] in _LOWER_IS_BETTER, own, positive)

    @property
    def cutoffs(self) -> dict[str, int]:
        """The K of each `recall@K`."""
        return {name: int(name.partition("@")[2]) for name in self.names if name.startswith("recall@")}

    def metrics(self, metric_state: MetricState) -> dict[str, float]:
        """An empty split has none, and one that the split does not define is left out."""
        if not metric_state.seeds:
            return {}
        order = np.argsort(np.concatenate([each["rows"] for each in metric_state.kept]))
        kept = {
            name: np.concatenate([each[name] for each in metric_state.kept])[order] for name in metric_state.kept[0]
        }
        return self.measure(kept, metric_state.mean_loss)

    def measure(self, kept: _Kept, loss: float = math.nan) -> dict[str, float]:
        """`kept` has a whole split's rows, in their order."""
        kept = dict(kept)
        if self.kind == "link":
            is_there = kept["scores"] != -np.inf
            kept |= {"y": np.broadcast_to([1, 0], is_there.shape)[is_there], "scores": kept["scores"][is_there]}
        elif self.positive is not None:
            kept |= {name: (kept[name] == self.positive).astype(kept[name].dtype) for name in ("y", "predicted")}
            kept["scores"] = kept["scores"][:, self.positive]
        elif self.kind != "class" and kept["scores"].shape[1] == 1:
            kept |= {"y": kept["y"].ravel(), "scores": kept["scores"][:, 0]}
        found = {"loss": loss} | _MEASURES[self.kind](kept)
        if "rank" in kept:
            found["mrr"] = float(np.mean(1 / kept["rank"]))
            found |= {name: float(np.mean(kept["rank"] <= k)) for name, k in self.cutoffs.items()}
        for name, function in self.own.items():
            with users_code("metric"):
                found[name] = float(function(kept["y"].copy(), kept["scores"].copy()))
        return {name: found[name] for name in self.names if math.isfinite(found.get(name, math.nan))}

    def beats(self, val: Mapping[str, float], best: Mapping[str, float]) -> bool:
        """Compare validation by the first metric, then by loss. Without validation, the later epoch wins."""

        def worth(metrics: Mapping[str, float]) -> tuple[float, float]:
            value = metrics.get(self.names[0])
            return -math.inf if value is None else -value if self.minimize else value, -metrics["loss"]

        return not val or worth(val) > worth(best)


def _for_a_rare_class(task: "Task", targets: Targets, positive: int | None) -> list[str]:
    """Return the metrics to put before accuracy, which favours an epoch that never predicts a rare class.

    The loss is steadier than a ranking of a few rows. With `balance`, though, validation's is not the one minimised.
    """
    if positive is None or min(targets.mean, default=1) >= _RARE:
        return []
    ranking = "average_precision" if targets.mean[positive] < _RARE else "roc_auc"
    return [ranking] if task.balance else ["loss", ranking]


def _by_scores(y: np.ndarray, scores: np.ndarray) -> dict[str, float]:
    """Equal scores are one threshold."""
    level = np.unique(-scores, return_inverse=True)[1]
    hits, misses = np.bincount(level, y == 1), np.bincount(level, y == 0)
    if not (hits.sum() and misses.sum()):
        return {}
    found, taken = np.cumsum(hits), np.cumsum(hits + misses)
    return {
        "roc_auc": float((misses * (found - hits / 2)).sum() / (hits.sum() * misses.sum())),
        "average_precision": float((hits * found / taken).sum() / hits.sum()),
    }


def _macro_f1(hits: np.ndarray, mentions: np.ndarray) -> float:
    """`mentions` counts each class's labels and predictions together. A class with neither is left out."""
    return float(np.mean(2 * hits[mentions > 0] / mentions[mentions > 0])) if mentions.any() else math.nan


def _of_classes(kept: _Kept) -> dict[str, float]:
    y, predicted = kept["y"], kept["predicted"]
    mentions = np.bincount(np.concatenate([y, predicted]))
    hits = np.bincount(y[y == predicted], minlength=len(mentions))
    found = {"accuracy": int(hits.sum()) / len(y), "macro_f1": _macro_f1(hits, mentions)}
    if "scores" not in kept or kept["scores"].ndim > 1 or not y.any():
        return found
    right, labelled, called = int((y & predicted).sum()), int(y.sum()), int(predicted.sum())
    found |= {"precision": right / max(1, called), "recall": right / labelled, "f1": 2 * right / (labelled + called)}
    return found | _by_scores(y, kept["scores"])


def _of_several_labels(kept: _Kept) -> dict[str, float]:
    y, scores = (kept[name].reshape(len(kept["y"]), -1) for name in ("y", "scores"))
    predicted = (scores > 0.5) & (y >= 0)
    hits, mentions = (predicted & (y == 1)).sum(axis=0), predicted.sum(axis=0) + (y == 1).sum(axis=0)
    found = {"micro_f1": 2 * int(hits.sum()) / max(1, int(mentions.sum())), "macro_f1": _macro_f1(hits, mentions)}
    each = [_by_scores(own[own >= 0], column[own >= 0]) for own, column in zip(y.T, scores.T, strict=True)]
    return found | {name: float(np.mean([one[name] for one in each if one])) for name in _BY_SCORES if any(each)}


def _of_numbers(kept: _Kept) -> dict[str, float]:
    y = kept["y"].astype(np.float64)
    error, spread = kept["scores"] - y, y.var(axis=0)
    r2 = float(np.mean(1 - np.square(error).mean(axis=0) / spread)) if np.all(spread) else math.nan
    return {"rmse": float(np.sqrt(np.square(error).mean())), "mae": float(np.abs(error).mean()), "r2": r2}


_MEASURES: dict[str, Callable[[_Kept], dict[str, float]]] = {
    "class": _of_classes,
    "multilabel": _of_several_labels,
    "number": _of_numbers,
    "link": lambda kept: _by_scores(kept["y"], kept["scores"]),
}
