"""Labels and splits that are given as arrays."""

from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any

import numpy as np

from raygnn.graph.build.targets.splits import OTHER, TRAIN
from raygnn.graph.format.manifest import SPLITS
from raygnn.spec.errors import InputError, counted
from raygnn.spec.graph import MOST_CLASSES

_SPLIT_WORDS = (("train",), ("val", "valid"), ("test",))
_SPLIT_ARRAYS = [[f"{word}_{kind}" for word in words for kind in ("idx", "mask")] for words in _SPLIT_WORDS]
SPLIT_NAMES = [name for names in _SPLIT_ARRAYS for name in names]

Opener = Callable[[], Any]
"""A function that returns an array. It is called for each chunk, so that a mapped file's pages do not pile up."""
Arrays = Mapping[str, Opener]


def read_labels(
    y: np.ndarray, rows: int, where: str, regression: bool, notes: list[str]
) -> tuple[np.ndarray, list[Any]]:
    """Return `y` in the form of `Labels.y`, and its classes.

    A `y` with several columns is multi-target regression or, without `regression`, multi-label classification.
    """
    several = y.ndim == 2 and y.shape[1] > 1
    if y.ndim not in (1, 2) or len(y) != rows or y.dtype.kind not in "biuf" + "U" * (not regression and not several):
        what = "a number" if regression else "one class"
        raise InputError(f"{where} is {y.dtype} of shape {y.shape}. It must hold {what} for each of the {rows:,} rows")
    if regression:
        width = y.shape[1] if several else 1
        return as_numbers(y.reshape(rows, width), where), list(range(width))
    if y.dtype.kind in "if" and (y == -1).any() and (y == 1).any() and ((np.abs(y) == 1) | np.isnan(y)).all():
        notes.append("The labels are -1 and 1, so -1 is the negative class, and not a missing label.")
        y = np.where(y == -1, 0, y)
        if not several:
            return _classes(y, rows, where, notes)[0], [-1, 1]
    if several:
        return as_indicators(y, where), list(range(y.shape[1]))
    return _classes(y, rows, where, notes)


def check_negative_classes(y: np.ndarray, classes: list[Any], split: np.ndarray, where: str) -> None:
    """Refuse labels such as -1, 0, 1 if the given split includes the -1 rows: those may be a class or unlabelled."""
    if y.dtype.kind not in "if" or y.size != len(split) or classes[0] != 0 or classes[-1] == 0:
        return
    if count := int(np.count_nonzero((y.reshape(-1) == -classes[-1]) & (split != OTHER))):
        raise InputError(
            f"{where} is {-classes[-1]} in {counted(count, 'row')} of the splits, which may be a class or mean that "
            f"there is none. Add {classes[-1]} to every label if it is a class, or else take them out of the splits"
        )


def as_numbers(y: np.ndarray, where: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        numbers = y.astype(np.float32)
    if np.isinf(numbers).any():
        raise InputError(f"{where} holds {y[np.isinf(numbers)][0]}, which is too large. Scale it, or leave it empty")
    return numbers


def as_indicators(y: np.ndarray, where: str) -> np.ndarray:
    """Return multi-label rows as 0, 1 and -1. A negative number or NaN becomes -1, which means unknown."""
    is_known = y >= 0
    if (odd := y[is_known & (y != 0) & (y != 1)]).size:
        raise InputError(
            f"{where} has several labels in a row, and one is {odd[0]:g}. Each must be 0 or 1, unless the task is "
            "regression"
        )
    return np.where(is_known, y, np.int8(-1)).astype(np.int8)


def _classes(y: np.ndarray, nodes: int, origin: str, notes: list[str]) -> tuple[np.ndarray, list[Any]]:
    """Return each row's class index or -1, and the classes.

    Whole numbers below `MOST_CLASSES` are used as indices unchanged, so that a model's outputs mean what they do in
    PyG.
    """
    y = y.reshape(nodes)
    labelled = y != "" if y.dtype.kind == "U" else y >= 0
    known = y[labelled]
    if y.dtype.kind == "f" and (odd := known[~np.isfinite(known) | (known != np.floor(known))]).size:
        raise InputError(
            f"{origin} holds {odd[0]}, which is not a class. Use whole numbers or text, or a regression task"
        )
    if y.dtype.kind in "uf" and (largest := known.max(initial=0)).item() >= 2**63:
        raise InputError(f"{origin} holds {largest:.6g}, and a class must be below 2**63. Number the classes from 0")
    if len(known) < nodes:
        notes.append(f"Unlabelled (y is negative, NaN or empty): {counted(nodes - len(known), 'row')}.")
    if y.dtype.kind in "iuf":
        known = known.astype(np.int64)
    if known.dtype.kind == "i" and known.max(initial=0) < MOST_CLASSES:
        classes, index = np.arange(known.max(initial=0) + 1), known
    else:
        classes, index = np.unique(known, return_inverse=True)
    check_class_count(len(classes), f"{origin}")
    if 0 < 2 * (used := len(np.unique(index))) < len(classes):
        notes.append(f"y counts classes from 0, so there are {len(classes):,}, of which {used:,} occur.")
    result = np.full(nodes, -1, np.int32)
    result[labelled] = index
    return result, classes.tolist()


def check_class_count(count: int, where: str) -> None:
    if count > MOST_CLASSES:
        raise InputError(f"{where} has {count:,} classes, and the limit is {MOST_CLASSES:,}. Is it the label?")


def read_split(
    arrays: Arrays, rows: int, noun: str, column: str | None, origin: str, notes: list[str]
) -> np.ndarray | None:
    """Return each row's index into `SPLITS`, from mask or index arrays, or None if there are none.

    `column` chooses one split from masks that have several columns.
    """
    given = [[name for name in names if name in arrays] for names in _SPLIT_ARRAYS]
    masks = [arrays[name]() for names in given for name in names if _is_mask(name, arrays[name]())]
    width = min((mask.shape[1] for mask in masks if mask.ndim == 2 and mask.shape[1] > 1), default=1)
    if column is not None and not (any(given) and column in map(str, range(width))):
        choices = f"Give a number from 0 to {width - 1}" if width > 1 else "Remove the key"
        raise InputError(f"graph.split.column: the masks of {origin} have no column {column!r}. {choices}")
    if not any(given):
        return None
    if width > 1 and column is None:
        notes.append(f"The masks hold {width} splits. The first is used, and graph.split.column chooses another.")
    split = np.full(rows, OTHER, np.int8)
    for code, names in filter(itemgetter(1), enumerate(given)):
        members, *others = (_members(arrays[name](), name, rows, int(column or 0), origin, notes) for name in names)
        if not all(np.array_equal(members, each) for each in others):
            raise InputError(f"{origin}: {' and '.join(names)} differ. Keep one, or name the other in graph.ignore")
        if (taken := members[split[members] != OTHER]).size:
            raise InputError(
                f"{origin}: {names[0]} shares {counted(len(taken), noun)} with the {SPLITS[split[taken[0]]]} "
                f"split, such as {noun} {taken[0]}. Put each {noun} in one split, or give fractions in graph.split"
            )
        split[members] = code
    if not given[TRAIN]:
        notes.append("There is no train_mask or train_idx, so the rows that are in no other split train.")
        split[split == OTHER] = TRAIN
    return split


def _is_mask(name: str, array: np.ndarray) -> bool:
    return name.endswith("_mask") or array.dtype == bool


def _members(array: np.ndarray, name: str, rows: int, column: int, origin: str, notes: list[str]) -> np.ndarray:
    """Validate a mask or an index array, and return the sorted rows that it selects."""
    if array.size == 0:
        return np.empty(0, np.int64)
    if _is_mask(name, array):
        if array.ndim not in (1, 2) or len(array) != rows or not np.isin(array, (0, 1)).all():
            raise InputError(f"{origin}: {name} must be true or false for each of the {rows:,} rows")
        return np.flatnonzero(array if array.size == rows else array[:, column])
    if array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= rows:
        raise InputError(f"{origin}: {name} must hold integers from 0 to {rows - 1}")
    if array.size > max(array.shape, default=1):
        raise InputError(f"{origin}: {name} has the shape {array.shape}. Give the rows of one split, as a flat list")
    members = np.unique(array)
    if len(members) < array.size:
        notes.append(f"{name} lists some rows more than once. Each counts once.")
    return members
