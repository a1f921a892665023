"""Assign rows to train, validation and test: as the input says, by random fractions, or by time."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from raygnn.graph.build.columns.grouping import by_key, first_equal
from raygnn.graph.build.columns.ordering import LARGEST_KEY, select
from raygnn.graph.build.columns.scans import Table, column, scan, total
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Outputs
from raygnn.graph.dataflow.shuffle import Columns
from raygnn.graph.dataflow.steps import Pieces, Steps
from raygnn.graph.dataflow.tasks import Block
from raygnn.graph.format.chunks import Array, Times
from raygnn.graph.format.manifest import SPLITS, Targets
from raygnn.graph.format.schema import TimeKind
from raygnn.graph.format.times import MOST, are_dates, convert, decode, encode
from raygnn.spec.errors import InputError, counted
from raygnn.spec.graph import Split

TRAIN, VAL, TEST, OTHER = range(len(SPLITS))
SPLITTING = "splitting the seeds"
_BY_PRECEDENCE = np.array([OTHER, TRAIN, VAL, TEST], np.int8)
_DEFAULT_FRACTIONS = {"link": (0.85, 0.05, 0.1)}
_SIGN = np.uint64(2**63)


def assign_splits(
    steps: Steps,
    labelled: StoredArray,
    given: StoredArray | None,
    times: Times | None,
    wanted: Split | None,
    *,
    keys: Callable[[int], Pieces],
    noun: str,
    origin: str,
    notes: list[str],
    y: StoredArray | None = None,
    repeats: int = 0,
) -> StoredArray:
    """Return each row's index into `SPLITS`. Fractions and times in the spec win over the `given` split.

    A random split sorts the rows by their `keys` for its seed, so that a row stays in its split when others are added
    or moved. It gives the training split two different labels, if `y` has two. `noun` and `origin` name a row and the
    input in messages, and notes for the user are appended to `notes`. Of the rows that are not `labelled`, `repeats`
    only repeat others, and messages do not count them.
    """
    table = {"labelled": labelled} | ({} if times is None else {"time": StoredArray.of(times.values)})
    seen = scan(steps, SPLITTING, table, 8, _extent)
    count, first, last = total(seen, "rows"), min(p["first"] for p in seen), max(p["last"] for p in seen)
    if not count:
        problem = "there are no edges to predict" if noun == "link" else f"no {noun} has a label"
        raise InputError(f"{origin}: {problem}, so there is nothing to learn from")
    is_by_time = wanted is not None and (wanted.by == "time" or wanted.starts)
    if times is not None and not is_by_time and noun in ("node", "row") and last - first == 0:
        times = None  # The labels are of one day, say.
    if is_default := wanted is None and given is None:
        fractions = _DEFAULT_FRACTIONS.get(noun, (0.6, 0.2, 0.2))
        wanted = Split(train=fractions[0], val=fractions[1], test=fractions[2])
        what, shares = "links" if noun == "link" else f"labelled {noun}s", "/".join(f"{100 * f:g}" for f in fractions)
        how = "" if times is None else " by time"
        notes.append(f"No split was given, so {what} were split {shares}{how}. graph.split changes that.")
    if wanted is None or wanted.column is not None:
        assert given is not None
        pieces = scan(steps, SPLITTING, {"labelled": labelled, "given": given}, 12, _as_given)
        if dropped := total(pieces, "dropped"):
            notes.append(f"Left out of their split for having no label: {counted(dropped, noun)}.")
        remedy = "Add some, or give fractions in graph.split"
        if wanted is not None and wanted.val and (sizes := _sizes(pieces))[TRAIN]:
            if sizes[VAL]:
                found = counted(sizes[VAL], f"validation {noun}")
                raise InputError(f"graph.split.val: {origin} has {found} already. Remove this key")
            own, share = column(pieces, "split"), Split(val=wanted.val, seed=wanted.seed, by=wanted.by)
            drawn = assign_splits(
                steps,
                own.map(_is_training, bool),
                None,
                times,
                share,
                keys=keys,
                noun=noun,
                origin=origin,
                notes=notes,
                y=y,
            )
            pieces = scan(steps, SPLITTING, {"given": own, "drawn": drawn}, 12, _with_validation)
    elif times is None and is_by_time:
        raise InputError(
            f"graph.split: the {noun}s of {origin} have no times to split by. Name their column with time, or split "
            "by random fractions"
        )
    elif times is None or wanted.by == "random":
        return _by_fractions(steps, labelled, count, wanted.fractions, keys(wanted.seed), y)
    else:
        ends, extent = _ends(wanted.fractions, count), np.array([first, last])
        starts = given_starts(wanted, times.kind) if wanted.starts else _starts(steps, table, count, ends, extent)
        pieces = scan(steps, SPLITTING, table, 20, _by_time, starts)
        span, sizes = " to ".join(map(str, decode(extent, times.kind))), _sizes(pieces)
        remedy = f"Their times run from {span}, and all are held out. Change graph.split"
        is_dated = wanted.val_from is not None, wanted.test_from is not None
        asked = np.diff(ends) > 0 if wanted.starts is None else is_dated
        empty = [
            SPLITS[code] for code, is_asked in zip((VAL, TEST), asked, strict=True) if is_asked and not sizes[code]
        ]
        if empty and sizes[TRAIN]:
            problem = f"the {empty[0]} split is empty. The {noun}s' times run from {span}"
            problem += "" if wanted.starts else ", and those of one time stay together"
            if not is_default:
                raise InputError(
                    f"graph.split: {problem}. Give val_from and test_from within those times, or only one of the two"
                )
            notes.append(f"By time, {problem}.")
    if not (sizes := _sizes(pieces))[TRAIN]:
        sizes[OTHER] -= repeats
        found = ", ".join(f"{name} {size:,}" for name, size in zip(SPLITS, sizes, strict=True))
        raise InputError(f"{origin}: the training split has no labelled {noun} ({found}). {remedy}")
    return column(pieces, "split")


def times_of(targets: Targets, rows: Table) -> Times | None:
    """Return the seeds' times, if they have any."""
    return targets.time and Times(rows["time"], targets.time)


def time_limits(steps: Steps, time: StoredArray, split: StoredArray) -> tuple[float, float]:
    """Return the time of the last training row, and that of the first validation or test row."""
    pieces = scan(steps, "comparing the splits' times", {"time": time, "split": split}, 12, _time_limits)
    return max(piece["trained"] for piece in pieces), min(piece["held_out"] for piece in pieces)


def given_split(own: Array | None, wanted: Split | None) -> StoredArray | None:
    """Return the input's `own` split, unless the job asks for fractions or times instead."""
    return StoredArray.of(own) if own is not None and (wanted is None or wanted.column is not None) else None


def is_held_out(split: np.ndarray) -> np.ndarray:
    return np.asarray((split == VAL) | (split == TEST))


def hold_out_together(split: np.ndarray, first: np.ndarray) -> np.ndarray:
    """Put all rows that have the same `first` row in one split: test if any row is, or else val, or else train."""
    precedence = np.zeros(len(first), np.int8)
    np.maximum.at(precedence, first, np.argsort(_BY_PRECEDENCE).astype(np.int8)[split])
    return np.asarray(_BY_PRECEDENCE[precedence[first]])


def following_first(steps: Steps, blocks: Sequence[Block[Columns]]) -> StoredArray:
    """Give each row the `split` of the first row that has its `key`."""
    return column(by_key(steps, SPLITTING, blocks, _split_of_first).rows, "split")


def note_moved(moved: int, is_stated: bool, notes: list[str]) -> None:
    """Add a note on how many rows changed their split. `is_stated` says that the job sets `graph.undirected`."""
    if moved:
        why = "The graph is undirected" if is_stated else "Every edge is listed in both directions"
        notes.append(
            f"{why}, so {counted(moved, 'row')} moved to the held-out split that has the same edge. "
            "graph.undirected: false keeps each direction in its own split."
        )


def _extent(columns: Columns) -> Outputs:
    time = columns["time"][columns["labelled"]] if "time" in columns else np.empty(0)
    first, last = float(time.min(initial=np.inf)), float(time.max(initial=-np.inf))
    return {"rows": int(np.count_nonzero(columns["labelled"])), "first": first, "last": last}


def _time_limits(columns: Columns) -> Outputs:
    time, split = columns["time"], columns["split"]
    trained, held_out = time[split == TRAIN].max(initial=-np.inf), time[is_held_out(split)].min(initial=np.inf)
    return {"trained": float(trained), "held_out": float(held_out)}


def _split_of_first(columns: Columns) -> Outputs:
    return {"split": columns["split"][first_equal(columns["key"])]}


def _with_sizes(labelled: np.ndarray, split: np.ndarray) -> dict[str, Any]:
    split = np.where(labelled, split, OTHER).astype(np.int8)
    return {"split": split, "sizes": np.bincount(split, minlength=len(SPLITS)).tolist()}


def _sizes(pieces: Pieces) -> np.ndarray:
    return np.asarray(np.sum([piece["sizes"] for piece in pieces], axis=0))


def _as_given(columns: Columns) -> Outputs:
    result = _with_sizes(columns["labelled"], columns["given"])
    return result | {"dropped": int(np.count_nonzero(result["split"] != columns["given"]))}


def _is_training(split: np.ndarray) -> np.ndarray:
    return np.asarray(split == TRAIN)


def _with_validation(columns: Columns) -> Outputs:
    split = np.where(columns["drawn"] == VAL, VAL, columns["given"])
    return _with_sizes(split != OTHER, split)


def _by_time(columns: Columns, starts: Sequence[float]) -> Outputs:
    return _with_sizes(columns["labelled"], np.searchsorted(starts, columns["time"], "right"))


def _ends(fractions: tuple[float, ...], rows: int) -> np.ndarray:
    """Return the row counts at which the training and the validation split end. Training gets at least one row."""
    return np.maximum(np.rint(np.cumsum(fractions) * rows).astype(np.int64), 1)


def _starts(steps: Steps, table: Table, count: int, ends: np.ndarray, extent: np.ndarray) -> list[float]:
    """Return the times at which the splits after training start. Rows of one time go to the later split."""
    keys, ranks = table["time"].map(_time_keys, np.uint64), ends[ends < count].tolist()
    low, high = _time_keys(extent).tolist()
    found = select(steps, SPLITTING, keys, table["labelled"], count, ranks, (low, high))
    bits = np.array([key for key, _ in found], np.uint64)
    times = np.where(bits >= _SIGN, bits ^ _SIGN, ~bits).view(np.float64)
    return [*times.tolist(), *[np.inf] * (len(ends) - len(ranks))]


def _time_keys(time: np.ndarray) -> np.ndarray:
    """Return unsigned integers that sort as the times do."""
    bits = (time + 0.0).view(np.uint64)
    return np.where(bits >= _SIGN, ~bits, bits ^ _SIGN)


def given_starts(wanted: Split, kind: TimeKind) -> list[float]:
    """Return `wanted.starts` as stored times, with every digit of a whole number."""
    starts = convert(np.array(wanted.starts), "date" if are_dates(kind) else "number", kind)
    for at, given in enumerate((wanted.test_from if wanted.val_from is None else wanted.val_from, wanted.test_from)):
        if kind == "int64" and re.fullmatch(r"-?\d{1,19}", str(given)) and abs(int(str(given))) < MOST:
            starts[at] = encode(np.array(int(str(given))))
    return list(starts.tolist())


def _by_fractions(
    steps: Steps, labelled: StoredArray, count: int, fractions: tuple[float, ...], keys: Pieces, y: StoredArray | None
) -> StoredArray:
    """Sort the rows by key, and cut them. A row's place in that order is the pair of its key and its number."""
    table = {"key": column(keys, "key"), "labelled": labelled, "row": StoredArray.arange(len(labelled))}
    ends, other = _ends(fractions, count), None
    if y is not None:
        firsts = sorted(
            each
            for p in scan(steps, SPLITTING, table | {"y": y}, 24 + y.row_bytes, _first_labels)
            for each in p["found"]
        )
        other = next(((key, row) for key, row, label in firsts if label != firsts[0][2]), None)
        ends = np.maximum(ends, 2) if other else ends
    lasts = select(steps, SPLITTING, table["key"], labelled, count, (ends[ends < count] - 1).tolist())
    lasts += [(LARGEST_KEY, len(labelled))] * (len(ends) - len(lasts))
    swapped = {}
    if other and other > lasts[TRAIN]:
        swapped = {other[1]: TRAIN, lasts[TRAIN][1]: sum(other > last for last in lasts)}
    pieces = scan(steps, SPLITTING, table, 8, _by_keys, lasts, swapped)
    steps.drop(keys)
    return column(pieces, "split")


def _first_labels(columns: Columns) -> Outputs:
    """Find the key, number and label of the first row by key, and of the first that has another label."""
    key, y, rows, found = columns["key"], columns["y"], np.flatnonzero(columns["labelled"]), list[Any]()
    while len(rows) and len(found) < 2:
        at = rows[key[rows].argmin()]
        found.append([int(key[at]), int(columns["row"][at]), y[at].tolist()])
        rows = rows[(y != y[at]).reshape(len(y), -1).any(axis=1)[rows]]
    return {"found": found}


def _by_keys(columns: Columns, lasts: Sequence[tuple[int, int]], swapped: dict[int, int]) -> Outputs:
    key, row, split = columns["key"], columns["row"], np.zeros(len(columns["key"]), np.int8)
    for last_key, last_row in lasts:
        split += (key > np.uint64(last_key)) | ((key == np.uint64(last_key)) & (row > last_row))
    split[~columns["labelled"]] = OTHER
    for at, code in swapped.items():
        split[row == at] = code
    return {"split": split}
