"""The nodes that a schedule goes through, split by split, and their labels."""

import numpy as np

from raygnn.graph.manifest import SPLITS, target_file
from raygnn.sampling.schedule import Schedule
from raygnn.storage.local_copy import LocalArrays


class Seeds:
    def __init__(self, targets: LocalArrays, schedule: Schedule) -> None:
        self._schedule, self._only = schedule, schedule.only
        self._y = {split: targets.map(target_file(split, "y")) for split in SPLITS}
        self._nodes = {split: targets.map(target_file(split, "node")) for split in SPLITS}
        if self._only is not None:
            self._nodes = {split: nodes[self._only[split]] for split, nodes in self._nodes.items()}

    def nodes(self, split: str) -> np.ndarray:
        """Global ids, in input order."""
        return self._nodes[split]

    def rows_and_labels(self, split: str, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`positions` are in `nodes`. A job that only predicts has no labels: its model's classes may be others."""
        rows = positions if self._only is None else self._only[split][positions]
        return rows, self._y[split][rows] if self._schedule.epochs else np.full(len(rows), -1, np.int32)
