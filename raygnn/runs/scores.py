"""Describe a run's metrics in words, each beside its baseline. Runs of raygnn 0.1 recorded no baselines."""

from collections.abc import Mapping
from typing import Any

from raygnn.spec.errors import counted
from raygnn.spec.task import TASKS
from raygnn.tasks.ranks import leading
from raygnn.tasks.registry import task_class

_Result = Mapping[str, Any]
STRONGER_BASELINES = {"features": "a model of the features alone", "repeat": "repeating the past"}
"""What each is called, by its key in the result's `baselines`."""
_DIGITS = 4  # Scores that are printed alike count as equal.
_INFERENCE = {"layerwise": "with all neighbours", "sampled": "by sampling"}


def describe_metrics(result: _Result) -> str:
    """Return one line with each split's main metrics."""
    parts = []
    for split, scores in result["metrics"].items():
        baseline = result.get("baselines", {}).get(split, {})
        shown = [
            f"{metric_title(name, result)} {scores[name]:.4f}"
            + (f" (baseline {baseline[name]:.4f})" if name in baseline else "")
            for name in _main_metrics(result, split)
        ]
        parts += [f"{split} {' and '.join(shown)}"] if shown else []
    return ", ".join(parts) or "no validation or test seeds"


def _main_metrics(result: _Result, split: str) -> list[str]:
    """Return the metric that picks the best epoch, and the first that has a baseline.

    Two classes also get accuracy and average precision, and not the loss. Where links were ranked, two ranking metrics
    come first.
    """
    scores, baseline = result["metrics"][split], result.get("baselines", {}).get(split, {})
    names = [*leading(scores), *list(scores)[:1], *[name for name in scores if name in baseline][:1]]
    if result.get("positive") is not None:
        names = [name for name in (*names, "accuracy", "average_precision") if name in scores and name != "loss"]
    return list(dict.fromkeys(names))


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
        lines += [*_stronger_baseline_lines(result), *defeat_lines(result)]
    return lines


def defeat_lines(result: _Result) -> list[str]:
    """Return a sentence for each baseline that the model does not beat, on either split."""
    if "baselines" not in result or not (task := task_class(result["task"])):
        return []
    lines, baselines = [], result["baselines"]
    others = {title: baselines[key] for key, title in STRONGER_BASELINES.items() if key in baselines}
    for title, baseline in ({task.baseline_name: baselines} | others).items():
        lost, tied = list[str](), list[str]()
        for split, scores in result["metrics"].items():
            for name in (name for name in _deciding_metrics(result, split) if name in baseline[split]):
                own, other = round(scores[name], _DIGITS), round(baseline[split][name], _DIGITS)
                minimize = result["minimize"] if name == result["metric"] else name in task.lower_is_better
                if own == other:
                    tied.append(f"{split} {metric_title(name, result)} ({own:.4f})")
                elif (own > other) == minimize:
                    lost.append(f"{split} {metric_title(name, result)} ({own:.4f} against {other:.4f})")
        if lost or tied:
            lines.append(f"The GNN {'loses to' if lost else 'only ties with'} {title} on {' and '.join(lost or tied)}.")
    return lines


def _deciding_metrics(result: _Result, split: str) -> list[str]:
    """Return the first main metric whose direction is known, and the one that picks the best epoch."""
    picks = [result["metric"]] * (result["metric"] in result["metrics"][split])
    known = [name for name in _main_metrics(result, split) if name != "loss" and (":" not in name or name in picks)]
    return list(dict.fromkeys([*known[:1], *picks]))


def _stronger_baseline_lines(result: _Result) -> list[str]:
    lines = []
    for key, title in STRONGER_BASELINES.items():
        parts = []
        for split, scores in result["baselines"].get(key, {}).items():
            names = [name for name in _main_metrics(result, split) if name in scores]
            shown = " and ".join(f"{metric_title(name, result)} {scores[name]:.4f}" for name in names)
            parts += [f"{split} {shown}"] if names else []
        lines += [f"{title.capitalize()} has {', '.join(parts)}."] if parts else []
    return lines
