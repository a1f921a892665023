"""Fit the range of ages that `sampling/ages.py` encodes. Nothing later than the last training seed counts."""

from dataclasses import replace

import numpy as np

from raygnn.graph.build.targets.rows import TargetRows
from raygnn.graph.build.targets.splits import time_limits
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.format.times import elapsed

_WIDEST_RATIO = 2**30  # of the longest age to the shortest: 34 years to a second


def with_age_range(steps: Steps, rows: TargetRows, time_range: list[float]) -> TargetRows:
    """Fill in `Targets.age_range`, given the times of the graph's first and last edge.

    It ends at the greatest age that a training seed can see. It begins at a second for dates, and at 1 for integers.
    """
    if not (time_range and (kind := rows.targets.time)):
        return rows
    trained, _ = time_limits(steps, rows.arrays["time"], rows.split)
    longest = float(elapsed(np.array(time_range[:1]), np.array([trained]), kind)[0]) if time_range[0] < trained else 1.0
    shortest = max(longest / _WIDEST_RATIO, 0.0 if kind == "number" else min(1.0, longest / 100))
    return replace(rows, targets=replace(rows.targets, age_range=[shortest, longest]))
