"""The arithmetic of feature scaling and imputation. It computes in float64, and returns float32."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, fields, replace
from typing import TypeAlias

import numpy as np
from scipy.sparse import csr_array

from raygnn.graph.build.features import SPARSE_FROM_WIDTH, SPARSE_UP_TO_DENSITY
from raygnn.graph.format.chunks import FeatureChunk, as_dense
from raygnn.graph.format.schema import FeatureGroup, Rule

MarkedRows: TypeAlias = tuple[FeatureChunk, np.ndarray]
"""A chunk of feature rows, and a mask of the training rows among them."""

# A vector feature or a sparse table whose values are within this range trains well without scaling.
_SMALL, _LARGE = 1e-3, 10


@dataclass(frozen=True)
class _Statistics:
    """Statistics of the finite values in each column. Those of two chunks are combined with `+`."""

    count: np.ndarray
    mean: np.ndarray
    squares: np.ndarray
    """The sum of the squared distances from the mean."""
    low: np.ndarray
    high: np.ndarray
    nonzero: np.ndarray
    ones: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "_Statistics":
        known = np.isfinite(values)
        count = known.sum(axis=0)
        mean = values.sum(axis=0, where=known) / np.maximum(count, 1)
        return cls(
            count,
            mean,
            np.square(values - mean).sum(axis=0, where=known),
            values.min(axis=0, initial=np.inf, where=known),
            values.max(axis=0, initial=-np.inf, where=known),
            count - (values == 0).sum(axis=0),
            (values == 1).sum(axis=0),
        )

    def __add__(self, other: "_Statistics") -> "_Statistics":
        share, step = other.count / np.maximum(self.count + other.count, 1), other.mean - self.mean
        return _Statistics(
            self.count + other.count,
            self.mean + step * share,
            self.squares + (other.squares + np.square(step) * self.count * share),
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
            self.nonzero + other.nonzero,
            self.ones + other.ones,
        )

    def where(self, columns: np.ndarray, other: "_Statistics") -> "_Statistics":
        """Return these statistics for the marked `columns`, and those of `other` for the rest."""
        return _Statistics(*(np.where(columns, getattr(self, f.name), getattr(other, f.name)) for f in fields(self)))

    @property
    def deviation(self) -> np.ndarray:
        return np.where(self.high > self.low, np.sqrt(self.squares / np.maximum(self.count, 1)), 0)

    @property
    def size(self) -> np.ndarray:
        """The root mean square of the values that are not zero."""
        return np.asarray(np.sqrt((self.squares + self.count * np.square(self.mean)) / np.maximum(self.nonzero, 1)))


def needs_fitting(groups: Sequence[FeatureGroup]) -> bool:
    return any(group.rule is not None and not group.rule.shift for group in groups)


def summarise(chunks: Iterable[MarkedRows], groups: Sequence[FeatureGroup]) -> np.ndarray:
    """Return the statistics of some rows for `fitted`, as one array: those of the training rows, and of the others."""
    training = others = _nothing(groups)
    for chunk, is_training in chunks:
        values = _logged(groups, _ruled(groups, chunk)[1])
        training += _Statistics.of(values[is_training])
        others += _Statistics.of(values[~is_training])
    return np.array([astuple(training), astuple(others)], np.float64)


def fitted(groups: list[FeatureGroup], summaries: Iterable[np.ndarray]) -> list[FeatureGroup]:
    """Return the groups with their rules fitted. A default rule that would change nothing is dropped."""
    if not needs_fitting(groups):
        return groups
    ruled = [group for group in groups if group.rule]
    training = others = _nothing(groups)
    for of_training, of_others in summaries:
        training, others = training + _Statistics(*of_training), others + _Statistics(*of_others)
    every = training + others
    training = every.where(training.count == 0, training)  # Nothing can be learned from such a column.
    mean, varies, result, start = training.mean, training.high > training.low, [], 0
    by_scale = {
        None: (0 * mean, 1 + 0 * mean),
        "minmax": (np.where(training.count, training.low, 0), 1 / np.where(varies, training.high - training.low, 1)),
        "auto": _by_default(ruled, training, every),
    }
    standard = mean, 1 / np.where(varies, training.deviation, 1)
    for group in groups:
        if (rule := group.rule) is not None:
            span = slice(start, start := start + group.width)
            scale = "auto" if group.dates and rule.scale == "standard" else rule.scale
            shift, factor = (each[span] for each in by_scale.get(scale, standard))
            fill = (
                mean[span] if rule.missing in (None, "mean") else _logged([group], np.full(group.width, rule.missing))
            )
            if rule.scale == "auto":
                rule = replace(rule, scale="standard" if shift.any() or (factor != 1).any() else None)
            whole = replace(rule, fill=fill.tolist(), shift=shift.tolist(), factor=factor.tolist())
            group = replace(group, rule=None if rule == Rule() else whole)
        result.append(group)
    return result


def _nothing(groups: Sequence[FeatureGroup]) -> _Statistics:
    return _Statistics.of(np.empty((0, sum(group.width for group in groups if group.rule))))


def _by_default(groups: list[FeatureGroup], training: _Statistics, every: _Statistics) -> tuple[np.ndarray, np.ndarray]:
    """Return the shift and the factor of `scale: auto`, which standardises each column unless that would harm it.

    Columns of zeros and ones are not scaled, and neither is a vector feature of moderate values. A wide, sparse table
    is not shifted, so that its zeros stay zeros. A column that hardly varies in the training rows is fitted on all
    rows, since its other values would otherwise become huge.
    """
    is_flat = training.deviation < _SMALL * np.maximum(1, np.abs(training.mean))
    is_flat |= training.nonzero < SPARSE_UP_TO_DENSITY * training.count
    seen = every.where(is_flat & (every.deviation > _LARGE * training.deviation), training)
    deviation, size, is_zeros = seen.deviation, seen.size, 2 * every.nonzero < every.count
    is_sparse = is_zeros & (np.count_nonzero(is_zeros) >= SPARSE_FROM_WIDTH // 2)
    is_sparse &= sum(group.width for group in groups) >= SPARSE_FROM_WIDTH
    stays, start = (every.nonzero == every.ones) | (is_sparse & (size <= _LARGE)), 0
    for group in groups:
        span = slice(start, start := start + group.width)
        stays[span] |= group.width > 1 and size[span].max() <= _LARGE and np.median(deviation[span]) >= _SMALL
    spread = np.where(is_sparse, size, deviation)
    return np.where(stays | is_sparse, 0, seen.mean), 1 / np.where(stays | (spread == 0), 1, spread)


def applied(groups: Sequence[FeatureGroup], chunk: FeatureChunk) -> FeatureChunk:
    """Apply the groups' fitted rules to a chunk, and return it in float32."""
    if not (rules := [(group.rule, group.width) for group in groups if group.rule]):
        return chunk.astype(np.float32) if chunk.dtype == np.float64 else chunk
    columns, values = _ruled(groups, chunk)
    fill = np.concatenate([np.full(width, np.nan) if rule.missing is None else rule.fill for rule, width in rules])
    shift, factor = np.concatenate([[rule.shift, rule.factor] for rule, _ in rules], axis=1)
    with np.errstate(over="ignore"):
        values = ((np.where(np.isnan(values), fill, _logged(groups, values)) - shift) * factor).astype(np.float32)
    chunk = chunk.astype(np.float32)
    if not isinstance(chunk, csr_array):
        chunk[:, columns] = values
        return chunk
    others, width = np.setdiff1d(np.arange(chunk.shape[1]), columns), chunk.shape[1]
    rest = csr_array((np.ones(len(others), np.float32), (others, others)), shape=(width, width))
    back = csr_array(
        (np.ones(len(columns), np.float32), (np.arange(len(columns)), columns)), shape=(len(columns), width)
    )
    return chunk @ rest + csr_array(values) @ back


def _ruled(groups: Sequence[FeatureGroup], chunk: FeatureChunk) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns that have a rule, and their values."""
    columns = np.flatnonzero(np.repeat([group.rule is not None for group in groups], [group.width for group in groups]))
    return columns, as_dense(chunk[:, columns]).astype(np.float64, copy=False)


def _logged(groups: Sequence[FeatureGroup], values: np.ndarray) -> np.ndarray:
    """Apply a signed `log1p` to the columns whose scale is `log`."""
    is_log = np.repeat([g.rule.scale == "log" for g in groups if g.rule], [g.width for g in groups if g.rule])
    return np.where(is_log, np.sign(values) * np.log1p(np.abs(values)), values) if is_log.any() else values
