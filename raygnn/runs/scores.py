"""Describe a run's metrics in words, each beside its baseline. Runs of raygnn 0.1 recorded no baselines."""

from collections.abc import Mapping
from typing import Any

from raygnn.spec.errors import counted
from raygnn.spec.task import TASKS
from raygnn.tasks.ranks import leading
from raygnn.tasks.registry import task_class

_Result = Mapping[str, Any]
_INFERENCE = {"layerwise": "with all neighbours", "sampled": "by sampling"}


def describe_metrics(result: _Result) -> str:
    """Return one line with each split's main metrics.

    Those are the metric that picks the best epoch, the first that has a baseline, and for two classes both accuracy and
    average precision. For two classes the loss is left out. Where links were ranked, two ranking metrics come first.
    """
    parts = []
    for split, scores in result["metrics"].items():
        baseline, names = result.get("baselines", {}).get(split, {}), [*leading(scores), *list(scores)[:1]]
        names += [name for name in scores if name in baseline][:1]
        if result.get("positive") is not None:
            names = [name for name in (*names, "accuracy", "average_precision") if name in scores and name != "loss"]
        shown = [
            f"{metric_title(name, result)} {scores[name]:.4f}"
            + (f" (baseline {baseline[name]:.4f})" if name in baseline else "")
            for name in dict.fromkeys(names)
        ]
        parts += [f"{split} {' and '.join(shown)}"] if shown else []
    return ", ".join(parts) or "no validation or test seeds"


def metric_title(name: str, result: _Result) -> str:
    """Return a metric's name, with the positive class or the label's transform that it refers to."""
    if result.get("transform"):
        return f"{name} of {result['transform']}(label)"
    if result.get("positive") is not None and name in ("average_precision", "precision", "recall", "f1"):
        return f"{name} of {result['positive']!r}"
    return name


def closing_lines(result: _Result) -> list[str]:
    """Return a finished run's result, and how it was measured."""
    which = f"Best epoch {result['best_epoch']}" if result["best_epoch"] else "Stopped in the first epoch"
    lines = [f"{which}: {describe_metrics(result)}"]
    if "baselines" in result and any(result["metrics"].values()) and (task := task_class(result["task"])):
        noun = TASKS[result["task"]].seed_noun
        sizes = [
            counted(size, f"{split} {noun}") for split in ("val", "test") if (size := result["split_sizes"][split])
        ]
        note = task.metrics_note and f" {task.metrics_note}"
        how = f" {_INFERENCE[result['inference']]}" if result["inference"] in _INFERENCE else ""
        lines.append(f"Scored{how} on {' and '.join(sizes)}.{note} The baseline is {task.baseline_name}.")
    return lines
