"""Ranks a search's trials by validation, and describes them."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from raygnn.runs.folder.search_folder import SearchRecord, TrialRecord
from raygnn.spec.errors import counted, excerpt

_MOST_ROWS = 30


def worth(record: SearchRecord, val: Mapping[str, float]) -> tuple[float, float]:
    """Return a sort key for an epoch, higher being better. The metric decides, and then the loss, as within a run."""
    value = val.get(record.metric)
    return -math.inf if value is None else -value if record.minimize else value, -val.get("loss", math.inf)


def best_val(record: SearchRecord, epochs: Sequence[Mapping[str, float]]) -> Mapping[str, float]:
    return max(epochs, key=lambda val: worth(record, val), default={})


def score(record: SearchRecord, trial: TrialRecord) -> float | None:
    """Return the metric of a trial's best epoch. A trial that failed has none."""
    return best_val(record, trial.val).get(record.metric) if trial.has_score else None


def ranked(record: SearchRecord) -> list[TrialRecord]:
    """Return the trials, the best first. The earlier of two equals comes first."""

    def key(trial: TrialRecord) -> tuple[float, float]:
        return worth(record, best_val(record, trial.val if trial.has_score else ()))

    return sorted(record.trials, key=key, reverse=True)


def settings(params: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={_shown(value)}" for key, value in params.items())


def ending(record: SearchRecord, trial: TrialRecord) -> str:
    """Return the line for a trial that has ended."""
    if not trial.has_score:
        lines = str(trial.error).strip().splitlines()
        return f"Trial {trial.number} failed: {excerpt(lines[-1] if lines[1:] else lines[0], 400)}"
    how = "stopped early" if trial.status == "stopped" else "finished"
    found = f"val {record.metric} {_number(score(record, trial))}"
    return f"Trial {trial.number} {how} after {counted(len(trial.val), 'epoch')}: {found}"


def table(record: SearchRecord) -> list[str]:
    """Return a table of the trials, the best first. It has validation scores only."""
    trials = ranked(record)
    keys = list(trials[0].params)
    rows = [["trial", *keys, "epochs", f"val {record.metric}", "status"]]
    for trial in trials[:_MOST_ROWS]:
        values = [excerpt(_shown(trial.params[key]), 40) for key in keys]
        status = "best" if trial.number == record.best else trial.status
        rows.append([str(trial.number), *values, str(len(trial.val)), _number(score(record, trial)), status])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    rest = len(trials) - _MOST_ROWS
    return lines + [f"And {counted(rest, 'worse trial')}, which search.json lists."] * (rest > 0)


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3g}"
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)
