"""A run's score, and which runs' scores may be ranked against each other. The test split never decides a rank."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from raygnn.reporting.record import Record
from raygnn.runs.folder.resuming import INPUT
from raygnn.runs.scores import metric_title
from raygnn.spec.task import TASKS
from raygnn.tasks.registry import task_class

_WITH_NEGATIVES = [name for name, task in TASKS.items() if "negatives" in task.keys]  # `seed` draws them.


@dataclass(frozen=True)
class Score:
    """The validation metric that picked a run's best epoch."""

    metric: str
    title: str
    value: float
    minimize: bool
    is_final: bool
    """Whether training has ended. Otherwise the value is the best epoch's so far."""
    has_final_pass: bool
    """Whether the value is from the final pass. Otherwise it is `of_best_epoch`."""
    of_best_epoch: float
    """The value during training, where validation may sample."""
    basis: Mapping[str, str]
    """What two scores must agree in to be comparable, by the words for it."""
    loss: str
    """The settings that define the run's loss."""

    @classmethod
    def of(cls, record: Record) -> "Score | None":
        """Return None for a run without a validation split, or before its first epoch has ended."""
        result, identity = record.last("scoring") | record.result, record.result.get("identity", {})
        final = result.get("metrics", {}).get("val")
        if not (scores := [each["val"] for each in record.history if each["val"]] or ([final] if final else [])):
            return None
        metric = result.get("metric") or next(iter(scores[0]))
        metric = metric if any(metric in each for each in scores) else "loss"
        minimize = metric == "loss" or result.get("minimize", _minimized(metric, identity))
        best = float((min if minimize else max)(each[metric] for each in scores if metric in each))
        value, is_final = float((final or {}).get(metric, best)), bool(final) or record.state == "trained"
        title = metric_title(metric, result)
        loss = json.dumps([identity.get("task.loss"), identity.get("task.class_weights")], sort_keys=True)
        is_ranking = metric == "mrr" or metric.startswith("recall@")
        negatives = identity.get("seed") if identity.get("task.name") in _WITH_NEGATIVES and not is_ranking else None
        basis = {
            "data or split": [identity.get(INPUT, str(record.location)), result.get("builder", 1), negatives],
            "task": identity.get("task.name"),
            "metric": [title, minimize, loss if metric == "loss" else None],
        }
        as_text = {name: json.dumps(each, sort_keys=True) for name, each in basis.items()}
        return cls(metric, title, value, minimize, is_final, bool(final), best, as_text, loss)

    def __str__(self) -> str:
        return f"{self.title} {self.value:.4f}{'' if self.is_final else ' so far'}"

    def beats(self, other: "Score") -> bool:
        return self.value < other.value if self.minimize else self.value > other.value


def comparable_groups(scores: Sequence[Score | None]) -> list[dict[int, Score]]:
    """Group the scores that may be compared, by their positions. Within a group the best comes first.

    A search's trials end without a final pass. A group that has such a run is compared on its best epochs alone.
    """
    groups: dict[tuple[str, ...], dict[int, Score]] = {}
    for at, score in enumerate(scores):
        if score is not None:
            groups.setdefault(tuple(score.basis.values()), {})[at] = score
    for group in groups.values():
        if any(score.is_final and not score.has_final_pass for score in group.values()):
            group |= {at: replace(each, value=each.of_best_epoch, has_final_pass=False) for at, each in group.items()}

    def order(item: tuple[int, Score]) -> tuple[bool, float]:
        return not item[1].is_final, item[1].value if item[1].minimize else -item[1].value

    return [dict(sorted(group.items(), key=order)) for group in groups.values()]


def why_apart(groups: Sequence[Mapping[int, Score]]) -> str:
    """Name what the groups differ in, such as `the metric`."""
    bases = [next(iter(group.values())).basis for group in groups]
    return " and in ".join(f"the {name}" for name in bases[0] if len({basis[name] for basis in bases}) > 1)


def _minimized(metric: str, identity: Mapping[str, Any]) -> bool:
    """Tell whether lower is better, for a run that did not record it."""
    task = task_class(identity.get("task.name", ""))
    return bool(identity.get("task.minimize") or (task and metric in task.lower_is_better))
