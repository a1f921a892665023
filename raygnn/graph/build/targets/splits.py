"""Assign rows to train, validation and test: as the input says, by random fractions, or by time."""

import re
from collections.abc import Callable

import numpy as np

from raygnn.graph.compiled import mixed
from raygnn.graph.format.chunks import Times
from raygnn.graph.format.manifest import SPLITS, Targets
from raygnn.graph.format.schema import TimeKind
from raygnn.graph.format.times import MOST, are_dates, convert, decode, encode
from raygnn.spec.errors import InputError, counted
from raygnn.spec.graph import Split

TRAIN, VAL, TEST, OTHER = range(len(SPLITS))
_BY_PRECEDENCE = np.array([OTHER, TRAIN, VAL, TEST], np.int8)
_DEFAULT_FRACTIONS = {"link": (0.85, 0.05, 0.1)}


def assign_splits(
    labelled: np.ndarray,
    given: np.ndarray | None,
    times: Times | None,
    wanted: Split | None,
    *,
    keys: Callable[[], np.ndarray],
    noun: str,
    origin: str,
    notes: list[str],
    y: np.ndarray | None = None,
) -> np.ndarray:
    """Return each row's index into `SPLITS`. Fractions and times in the spec win over the `given` split.

    A random split sorts the rows by their `keys`, so that a row stays in its split when others are added or moved. It
    gives the training split two different labels, if `y` has two. `noun` and `origin` name a row and the input in
    messages, and notes for the user are appended to `notes`.
    """
    if not labelled.any():
        problem = "there are no edges to predict" if noun == "link" else f"no {noun} has a label"
        raise InputError(f"{origin}: {problem}, so there is nothing to learn from")
    is_by_time = wanted is not None and (wanted.by == "time" or wanted.starts)
    if times is not None and not is_by_time and noun in ("node", "row") and np.ptp(times.values[labelled]) == 0:
        times = None  # The labels are of one day, say.
    if is_default := wanted is None and given is None:
        fractions = _DEFAULT_FRACTIONS.get(noun, (0.6, 0.2, 0.2))
        wanted = Split(train=fractions[0], val=fractions[1], test=fractions[2])
        what, shares = "links" if noun == "link" else f"labelled {noun}s", "/".join(f"{100 * f:g}" for f in fractions)
        how = "" if times is None else " by time"
        notes.append(f"No split was given, so {what} were split {shares}{how}. graph.split changes that.")
    if wanted is None or wanted.column is not None:
        assert given is not None
        split = np.where(labelled, given, OTHER).astype(np.int8)
        if dropped := np.count_nonzero(split != given):
            notes.append(f"Left out of their split for having no label: {counted(int(dropped), noun)}.")
        remedy = "Add some, or give fractions in graph.split"
    elif times is None and is_by_time:
        raise InputError(
            f"graph.split: the {noun}s of {origin} have no times to split by. Name their column with time, or split "
            "by random fractions"
        )
    elif times is None or wanted.by == "random":
        return _by_fractions(labelled, wanted.fractions, mixed(mixed(wanted.seed, np.zeros(1)), keys()), y)
    else:
        time = times.values
        starts = _given_starts(wanted, times.kind) if wanted.starts else _starts(time[labelled], wanted.fractions)
        split = np.where(labelled, np.searchsorted(starts, time, "right"), OTHER).astype(np.int8)
        span = " to ".join(map(str, decode(np.sort(time[labelled])[[0, -1]], times.kind)))
        remedy = f"Their times run from {span}, and all are held out. Change graph.split"
        sizes = np.diff(_ends(wanted.fractions, int(labelled.sum())))
        asked = sizes > 0 if wanted.starts is None else (wanted.val_from is not None, wanted.test_from is not None)
        empty = [SPLITS[code] for code, is_asked in zip((VAL, TEST), asked, strict=True) if is_asked > (code in split)]
        if empty and TRAIN in split:
            problem = f"the {empty[0]} split is empty. The {noun}s' times run from {span}"
            problem += "" if wanted.starts else ", and those of one time stay together"
            if not is_default:
                raise InputError(
                    f"graph.split: {problem}. Give val_from and test_from within those times, or only one of the two"
                )
            notes.append(f"By time, {problem}.")
    if not (split == TRAIN).any():
        found = ", ".join(f"{name} {count:,}" for name, count in zip(SPLITS, np.bincount(split, None, 4), strict=True))
        raise InputError(f"{origin}: the training split has no labelled {noun} ({found}). {remedy}")
    return split


def times_of(rows: np.ndarray | slice, targets: Targets, arrays: dict[str, np.ndarray]) -> Times | None:
    """Return the times of some seeds, if seeds have times."""
    return targets.time and Times(arrays["time"][rows], targets.time)


def given_split(own: np.ndarray | None, wanted: Split | None) -> np.ndarray | None:
    """Return the input's `own` split, unless the job asks for fractions or times instead."""
    return own if wanted is None or wanted.column is not None else None


def hold_out_together(split: np.ndarray, group: np.ndarray) -> np.ndarray:
    """Put all rows of a group in one split: test if any row is, or else val, or else train."""
    precedence = np.zeros(group.max(initial=-1) + 1, np.int64)
    np.maximum.at(precedence, group, np.argsort(_BY_PRECEDENCE)[split])
    return np.asarray(_BY_PRECEDENCE[precedence[group]])


def note_moved(before: np.ndarray, after: np.ndarray, is_stated: bool, notes: list[str]) -> None:
    """Add a note on how many rows changed their split. `is_stated` says that the job sets `graph.undirected`."""
    if moved := int(np.count_nonzero((before != after) & (before != OTHER))):
        why = "The graph is undirected" if is_stated else "Every edge is listed in both directions"
        notes.append(
            f"{why}, so {counted(moved, 'row')} moved to the held-out split that has the same edge. "
            "graph.undirected: false keeps each direction in its own split."
        )


def groups_of(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Group rows by key. Return each group's first row, in ascending order, and each row's group number."""
    _, first, group = np.unique(keys, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return first[order], np.argsort(order)[group]


def _ends(fractions: tuple[float, ...], rows: int) -> np.ndarray:
    """Return the row counts at which the training and the validation split end. Training gets at least one row."""
    return np.maximum(np.rint(np.cumsum(fractions) * rows).astype(np.int64), 1)


def _starts(time: np.ndarray, fractions: tuple[float, ...]) -> list[float]:
    """Return the times at which the validation and the test split start. Rows of one time go to the later split."""
    ordered = np.append(np.sort(time), np.inf)
    return list(ordered[_ends(fractions, len(time))].tolist())


def _given_starts(wanted: Split, kind: TimeKind) -> list[float]:
    """Return `wanted.starts` as stored times, with every digit of a whole number."""
    starts = convert(np.array(wanted.starts), "date" if are_dates(kind) else "number", kind)
    for at, given in enumerate((wanted.test_from if wanted.val_from is None else wanted.val_from, wanted.test_from)):
        if kind == "int64" and re.fullmatch(r"-?\d{1,19}", str(given)) and abs(int(str(given))) < MOST:
            starts[at] = encode(np.array(int(str(given))))
    return list(starts.tolist())


def _by_fractions(
    labelled: np.ndarray, fractions: tuple[float, ...], keys: np.ndarray, y: np.ndarray | None
) -> np.ndarray:
    rows = np.flatnonzero(labelled)
    rows = rows[np.argsort(keys[rows], kind="stable")]
    split, ends = np.full(len(labelled), OTHER, np.int8), _ends(fractions, len(rows))
    if y is not None and (other := int((y != y[rows[0]]).reshape(len(y), -1).any(axis=1)[rows].argmax())):
        ends = np.maximum(ends, 2)
        if other >= ends[0]:
            rows[[ends[0] - 1, other]] = rows[[other, ends[0] - 1]]
    for code, members in zip((TRAIN, VAL, TEST), np.split(rows, ends), strict=False):
        split[members] = code
    return split
