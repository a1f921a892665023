"""Statistical tests for label leakage: whether, on a sample of rows, a column gives the label away.

Labels are classes numbered from 0, with -1 where there is none, or floats, with NaN. Several labels are a matrix.
"""

import numpy as np
from scipy.sparse import csr_array
from scipy.special import gammaln

from raygnn.graph.format.chunks import FeatureChunk

SAMPLE = 4096
_EVIDENCE = np.log(1e3)  # Chance alone passes a test at most about once in this many times.
_ERRORS = 0.01  # The share of the rows outside the commonest class that a column may get wrong.
_ROWS_PER_VALUE, _LEAST_ROWS_PER_CLASS = 20, 4
_COLUMNS_AT_ONCE, _MOST_CODES = 512, 50


def determines(values: np.ndarray, y: np.ndarray) -> bool:
    """Tell whether a column of numbers, or of the codes of categories, gives a label away.

    That is so of a copy, a renaming, a threshold or a few ranges, and of a monotone function of a numeric label. The
    fit must be far beyond chance, so a unique id does not count, and nothing does in a tiny table.
    """
    if y.ndim == 2:
        return any(determines(values, each) for each in y.T)
    rows = sample_rows(y)
    values, y = values[rows].astype(np.float64), y[rows]
    is_there = ~np.isnan(values)
    if len(y) > np.count_nonzero(is_there) > len(y) / 2 and determines(values[is_there], y[is_there]):
        return True
    value, label = (np.unique(each, return_inverse=True)[1] for each in (values, y))
    if not (value.any() and label.any()):
        return False
    is_number = y.dtype.kind == "f"
    return (is_number and _is_monotone(value, label)) or _sorts_into_classes(value, label, is_number)


def gives_away(values: np.ndarray, y: np.ndarray) -> bool:
    """Tell whether the label follows from a column, or the column from the label, as a flag for one class does."""
    if y.ndim == 2:
        return any(gives_away(values, each) for each in y.T)
    is_there = ~np.isnan(values) & _is_known(y)
    distinct, codes = np.unique(values[is_there], return_inverse=True)
    return determines(values, y) or (len(distinct) <= _MOST_CODES and determines(y[is_there], codes))


def leaks_label(values: np.ndarray, label: np.ndarray) -> bool:
    """Like `gives_away`, for a column that raygnn would choose as a feature, and may as well leave out.

    A column that maps one-to-one to the classes counts even in a table that is too small to rule out chance.
    """
    is_there = ~np.isnan(values) & _is_known(label)
    pairs = np.column_stack([values, label])[is_there]
    distinct = np.unique(pairs, axis=0)
    is_renaming = all(len(np.unique(each)) == len(distinct) for each in distinct.T)
    is_copy = is_renaming and 1 < len(distinct) <= len(pairs) / _LEAST_ROWS_PER_CLASS
    return is_copy or gives_away(values, label) or gives_away(values[is_there], label[is_there])


def category_codes(one_hot: FeatureChunk) -> np.ndarray:
    """Return a number for each row that tells categories, and sets of them, apart. It is NaN where there is none."""
    codes = one_hot @ np.sqrt(np.arange(2, one_hot.shape[1] + 2))
    return np.where(codes, codes, np.nan)


def copies(x: FeatureChunk, y: np.ndarray) -> np.ndarray:
    """Return the columns of a sample that are a label itself: as it is, renumbered, rescaled or one-hot."""
    if y.ndim == 2:
        return np.unique(np.concatenate([copies(x, each) for each in y.T]))
    rows = np.flatnonzero(_is_known(y))
    rows = rows[np.argsort(y[rows], kind="stable")]
    _, starts, sizes = np.unique(y[rows], return_index=True, return_counts=True)
    if len(sizes) < 2 or gammaln(len(rows) + 1) - gammaln(sizes + 1).sum() < _EVIDENCE + np.log(x.shape[1]):
        return np.empty(0, np.int64)
    x = x[rows]
    columns = np.arange(x.shape[1])
    if isinstance(x, csr_array):  # A copy has an entry in every row of some class.
        columns = np.flatnonzero(np.bincount(x.indices, minlength=x.shape[1]) >= sizes.min())
        x = x.tocsc()
    is_copy, marked = np.zeros(len(columns), bool), np.full(len(columns), -1)
    for first in range(0, len(columns), _COLUMNS_AT_ONCE):
        span = slice(first, first + _COLUMNS_AT_ONCE)
        block = x[:, columns[span]]
        block = block if isinstance(block, np.ndarray) else block.toarray()
        block = np.where(2 * np.isnan(block).sum(axis=0) < len(rows), block, 0)  # A copy may lack some values.
        low, high = np.fmin.reduceat(block, starts), np.fmax.reduceat(block, starts)
        if y.dtype.kind == "f":
            is_copy[span] = (low[1:] > high[:-1]).all(axis=0) | (high[1:] < low[:-1]).all(axis=0)
            is_copy[span] &= (low == high).all(axis=0)
        else:
            ordered = np.sort(low, axis=0)
            is_copy[span] = (low == high).all(axis=0) & (ordered[1:] > ordered[:-1]).all(axis=0)
            is_copy[span] &= len(rows) >= 3 * len(sizes)
            is_on, is_off = (low == high) | (low > 0), high == low.min(axis=0)
            is_on &= (low > low.min(axis=0)) & (is_off.sum(axis=0) == len(sizes) - 1)
            # Row normalisation leaves a one-hot column's zeros, and standardisation leaves it two values.
            is_on &= (low == high) | (low.min(axis=0) == 0)
            marked[span] = np.where(is_on.any(axis=0), is_on.argmax(axis=0), -1)
    is_one_hot = len(np.unique(marked[marked >= 0])) >= len(sizes) - 1 and len(rows) >= 3 * len(sizes)
    return np.asarray(columns[is_copy | ((marked >= 0) & is_one_hot)])


def sample_rows(y: np.ndarray) -> np.ndarray:
    """Return about `SAMPLE` labelled rows in order, with as many of a rare class as there are."""
    rows = np.flatnonzero(_is_known(y) if y.ndim == 1 else _is_known(y).any(axis=1))
    if len(rows) <= SAMPLE:
        return rows
    label = y[rows] if y.ndim == 1 and y.dtype.kind != "f" else np.zeros(len(rows), np.int8)
    return np.sort(
        rows[np.argsort(label, kind="stable")[sample_places(np.unique(label, return_counts=True)[1], SAMPLE)]]
    )


def sample_places(sizes: np.ndarray, size: int, *, spread: bool = True) -> np.ndarray:
    """Choose about `size` of some rows that are sorted into classes of `sizes` rows, equally many from each class.

    They are `spread` over a class's rows, or else the first ones.
    """
    if sizes.sum() <= size:
        return np.arange(sizes.sum())
    each = max(size // len(sizes), 8)
    starts, sizes = (np.cumsum(sizes) - sizes)[: size // each], sizes[: size // each]
    steps = np.maximum(sizes / each, 1) if spread else np.ones(len(sizes))
    places = (steps[:, None] * np.arange(each)).astype(np.int64)
    return np.asarray((starts[:, None] + places)[places < sizes[:, None]])


def _is_known(y: np.ndarray) -> np.ndarray:
    return np.asarray(~np.isnan(y) if y.dtype.kind == "f" else y >= 0)


def _arrangements(codes: np.ndarray) -> float:
    """Return the logarithm of the number of different orders that the codes can stand in."""
    return float(gammaln(len(codes) + 1) - gammaln(np.unique(codes, return_counts=True)[1] + 1).sum())


def _is_monotone(value: np.ndarray, label: np.ndarray) -> bool:
    """Tell whether the label only rises, or only falls, with the value. Both are given as ranks.

    A flag that is set in only a few of the highest rows says too little to count.
    """
    if not any((np.diff(each[np.lexsort((each, value))]) >= 0).all() for each in (label, -label)):
        return False
    alone = _arrangements(value), _arrangements(label)
    shared = sum(alone) - _arrangements(value * len(label) + label)
    return shared >= max(_EVIDENCE, 0.9 * min(alone))


def _sorts_into_classes(value: np.ndarray, label: np.ndarray, is_number: bool) -> bool:
    """Tell whether a simple rule maps values to classes, with almost no errors.

    This is a test by description length: the rule must be much shorter than the list of the rows' classes.
    """
    rows, values, classes = len(label), int(value.max()) + 1, int(label.max()) + 1
    cells, counts = np.unique(value * classes + label, return_counts=True)
    order = np.lexsort((counts, cells // classes))
    commonest = order[np.flatnonzero(np.diff(cells[order] // classes, append=values))]
    errors = rows - int(counts[commonest].sum())
    if errors > _ERRORS * (rows - np.bincount(label).max()) or rows < classes * (_ROWS_PER_VALUE if is_number else 3):
        return False
    ranges, few = 1 + np.count_nonzero(np.diff(cells[commonest] % classes)), 2 * classes + 2
    lengths = [values * np.log(classes)] * (values <= max(few, rows / _ROWS_PER_VALUE))
    lengths += [ranges * np.log(classes) + (ranges - 1) * np.log(values)] * int(ranges <= few)
    return bool(_arrangements(label) - min(lengths, default=np.inf) - errors * np.log(rows * classes) >= _EVIDENCE)
