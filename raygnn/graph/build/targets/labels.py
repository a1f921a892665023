"""The labels of the seeds: their transform, their statistics, and samples of the training rows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from raygnn.graph.build.columns.scans import Table, block_of, block_spans, column, scan, scan_task
from raygnn.graph.build.targets.leaks import sample_places
from raygnn.graph.build.targets.splits import TRAIN
from raygnn.graph.compiled import offsets
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Outputs
from raygnn.graph.dataflow.shuffle import Columns, sort_by
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.format.manifest import Targets
from raygnn.spec.errors import InputError
from raygnn.spec.task import LabelType


def read_labels(steps: Steps, y: StoredArray, targets: Targets, origin: str) -> tuple[StoredArray, StoredArray]:
    """Return the labels after the targets' transform, and which rows have one."""
    transform = targets.transform
    pieces = scan(
        steps, "checking the labels", {"y": y}, 2 * y.row_bytes, _check, targets.has_numeric_labels, transform
    )
    if bad := [piece["bad"] for piece in pieces if piece["bad"]]:
        remedy = "Use log1p, which takes 0" if min(least for _, least in bad) > -1 else "Remove task.transform"
        raise InputError(f"task.transform: {origin} has the label {bad[0][0]:g}, which has no {transform}. {remedy}")
    return y if transform is None else column(pieces, "y"), column(pieces, "labelled")


class TrainingRows:
    """The rows of the training split, of which there is at least one. The driver knows how many each block has."""

    def __init__(self, steps: Steps, targets: Targets, rows: Table, split: StoredArray) -> None:
        """`rows` are the seeds' arrays, and as `given` their labels before any transform."""
        self._steps, self._targets, self._table = steps, targets, rows | {"split": split}
        self._spans, table = block_spans(self._table), {"y": rows["y"], "split": split}
        blocks = [block_of(table, start, stop) for start, stop in self._spans]
        row_bytes, classes = 16 + 5 * rows["y"].row_bytes, len(targets.classes)
        tasks = [scan_task(block, row_bytes, _statistics, targets.kind, classes) for block in blocks]
        self._pieces = steps.run("counting the labels", tasks)
        self._counts = self._stacked("counts")
        """The rows of each block and class. Unless a row has one class, all count as of one."""

    def with_statistics(self) -> Targets:
        """Return the targets with each class's share, or each number's mean and deviation."""
        targets, rows = self._targets, self._counts.sum()
        if targets.kind == "class":
            return replace(targets, mean=(self._counts.sum(axis=0) / rows).tolist())
        if targets.kind == "multilabel":
            ones, known = (self._stacked(name).sum(axis=0) for name in ("ones", "known"))
            return replace(targets, mean=(ones / np.maximum(1, known)).tolist())
        means, variances = self._stacked("mean"), self._stacked("variance")
        shares = self._counts[self._counts > 0][:, None] / rows
        mean = means[0] + (shares * (means - means[0])).sum(axis=0)
        scale = np.sqrt((shares * (variances + np.square(means - mean))).sum(axis=0))
        scale = np.where(scale, scale, scale.any())  # All zeros tell `Regression.check_labels` that no number varies.
        return replace(targets, mean=mean.tolist(), scale=scale.tolist())

    def sample(self, size: int, *, spread: bool = True) -> Columns:
        """Read the rows that `sample_rows` would choose among the training rows."""
        counts, sizes = self._counts, self._counts.sum(axis=0)
        places = sample_places(sizes[sizes > 0], size, spread=spread)
        starts = offsets(counts.T.reshape(-1))  # Class after class, and block after block within a class.
        cell = np.searchsorted(starts, places, "right") - 1
        label, block = np.divmod(cell, len(counts))
        within, tasks = (np.cumsum(counts, axis=1) - counts)[block, label] + places - starts[cell], []
        for at in np.unique(block):
            rows = block_of(self._table, *self._spans[at])
            tasks.append(scan_task(rows, 40, _sampled, counts.shape[1], within[block == at]))
        pieces = self._steps.run("sampling the training rows", tasks)
        return {name: column(pieces, name).read() for name in pieces[0]}

    def _stacked(self, name: str) -> np.ndarray:
        return np.stack([piece[name].read() for piece in self._pieces if name in piece])


def _check(columns: Columns, is_numeric: bool, transform: str | None) -> Outputs:
    y, result = columns["y"], {}
    if transform is not None:
        if (bad := y[y <= (0 if transform == "log" else -1)]).size:
            return {"bad": [float(bad[0]), float(bad.min())]}
        y = result["y"] = getattr(np, transform)(y)
    is_known = (~np.isnan(y) if is_numeric else y >= 0).reshape(len(y), -1 if len(y) else 1)
    return result | {"labelled": is_known.all(axis=1) if is_numeric else is_known.any(axis=1), "bad": None}


def _statistics(columns: Columns, kind: LabelType, classes: int) -> Outputs:
    y = columns["y"][columns["split"] == TRAIN]
    if kind == "class":
        return {"counts": np.bincount(y, minlength=classes)}
    result = {"counts": np.array([len(y)])}
    if kind == "multilabel":
        return result | {"ones": (y == 1).sum(axis=0), "known": (y >= 0).sum(axis=0)}
    if len(y):
        result |= {"mean": y.mean(axis=0, dtype=np.float64), "variance": y.var(axis=0, dtype=np.float64)}
    return result


def _sampled(columns: Columns, classes: int, places: Sequence[int]) -> Outputs:
    """Return the training rows that are at `places` once they are sorted by class."""
    order = {"row": np.flatnonzero(columns.pop("split") == TRAIN)}
    if classes > 1:
        sort_by(columns["y"][order["row"]], classes, order)
    rows = np.sort(order["row"][places])
    return {name: values[rows] for name, values in columns.items()}
