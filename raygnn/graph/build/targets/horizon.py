"""Leave out the labels whose horizon reaches into a later split, since they tell what happens there."""

import numpy as np

from raygnn.graph.build.columns.scans import column, scan, total
from raygnn.graph.build.targets.splits import OTHER, SPLITTING, TEST, TRAIN, VAL, given_starts
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Outputs
from raygnn.graph.dataflow.shuffle import Columns
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.format.chunks import Times
from raygnn.graph.format.manifest import SPLITS
from raygnn.graph.format.schema import TimeKind
from raygnn.graph.format.times import are_dates, elapsed
from raygnn.spec.errors import InputError, counted
from raygnn.spec.fields import duration
from raygnn.spec.graph import Split

_KEY = "task.labels.horizon"


def within_horizon(
    steps: Steps, split: StoredArray, times: Times | None, horizon: float | str, wanted: Split | None, notes: list[str]
) -> StoredArray:
    """Return `split` without the rows whose time plus `horizon` is later than the start of the next split.

    A split starts at the time that the job gives, or else at its first row.
    """
    if times is None:
        raise InputError(f"{_KEY}: the labels have no times. Name their column with task.labels.time")
    has_unit = str(horizon).strip()[-1].isalpha()
    if are_dates(times.kind) and not has_unit:
        raise InputError(f"{_KEY}: the labels' times are dates, so it needs a unit, as in {horizon} days")
    if has_unit and not are_dates(times.kind):
        raise InputError(f"{_KEY}: the labels' times are numbers, so give it as a number in their units")
    table = {"time": StoredArray.of(times.values), "split": split}
    if wanted is not None and wanted.starts:
        val, test = given_starts(wanted, times.kind)
    else:
        val, test = np.min([piece["first"] for piece in scan(steps, SPLITTING, table, 12, _firsts)], axis=0).tolist()
    pieces = scan(steps, SPLITTING, table, 32, _kept, [min(val, test), test], duration(horizon), times.kind)
    for name in SPLITS[:2]:
        if (dropped := total(pieces, f"{name} dropped")) == total(pieces, name) > 0:
            raise InputError(
                f"{_KEY}: every label of the {name} split reaches into a later one. Split by time, with splits that "
                "are longer than the horizon"
            )
        if dropped:
            notes.append(
                f"Left out of the {name} split, since their horizon crosses its end: {counted(dropped, 'row')}."
            )
    return column(pieces, "split")


def _firsts(columns: Columns) -> Outputs:
    return {"first": [float(columns["time"][columns["split"] == at].min(initial=np.inf)) for at in (VAL, TEST)]}


def _kept(columns: Columns, ends: list[float], horizon: float, kind: TimeKind) -> Outputs:
    split, counts = columns["split"].copy(), dict[str, int]()
    for at, end in zip((TRAIN, VAL), ends, strict=True):
        rows = np.flatnonzero(split == at)
        crossing = rows[elapsed(columns["time"][rows], np.array([end]), kind) < horizon]
        split[crossing] = OTHER
        counts |= {SPLITS[at]: len(rows), f"{SPLITS[at]} dropped": len(crossing)}
    return {"split": split, **counts}
