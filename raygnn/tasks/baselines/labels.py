"""How the baselines treat each type of label: as NumPy versions of the tasks' losses and scores."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

_LEAST_SHARE = 1e-6


class Labels(ABC):
    """Converts between a task's labels, its scores, and a model's outputs. All three have a row for each seed."""

    mean: np.ndarray
    """The mean of `as_scores` over the training rows, which is the trivial baseline's guess."""

    @abstractmethod
    def as_scores(self, y: np.ndarray) -> np.ndarray:
        """Return the scores of a predictor that is sure of the labels `y`."""

    @abstractmethod
    def initial_outputs(self) -> np.ndarray:
        """Return the row of outputs that is best if the features tell nothing."""

    @abstractmethod
    def scores(self, out: np.ndarray) -> np.ndarray:
        """Convert a model's outputs to the task's scores."""

    @abstractmethod
    def loss(self, out: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return each row's loss."""

    @abstractmethod
    def gradient(self, out: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the gradient of each row's loss by its outputs."""

    def strata(self, y: np.ndarray) -> np.ndarray:
        """Return each row's stratum, a number below `len(mean)`. A sample takes equally many rows of each."""
        return np.zeros(len(y), np.intp)

    def metric_inputs(self, y: np.ndarray, scores: np.ndarray, *, all_scores: bool) -> dict[str, np.ndarray]:
        """Return what `BaseTask.metric_inputs` does for a model with these scores."""
        return {"y": y, "scores": scores}


@dataclass(frozen=True)
class OneClass(Labels):
    """Cross-entropy, with a weight for each class."""

    mean: np.ndarray
    weights: np.ndarray

    def as_scores(self, y: np.ndarray) -> np.ndarray:
        return np.asarray(y[:, None] == np.arange(len(self.mean)), np.float32)

    def initial_outputs(self) -> np.ndarray:
        return np.asarray(np.log(np.maximum(self.mean * self.weights, _LEAST_SHARE)))

    def scores(self, out: np.ndarray) -> np.ndarray:
        odds = np.exp(_below_the_largest(out))
        return np.asarray(odds / _row_sums(odds)[:, None])

    def loss(self, out: np.ndarray, y: np.ndarray) -> np.ndarray:
        out = _below_the_largest(out)
        return np.asarray(self.weights[y] * (np.log(_row_sums(np.exp(out))) - out[np.arange(len(y)), y]))

    def gradient(self, out: np.ndarray, y: np.ndarray) -> np.ndarray:
        error = self.scores(out)
        error[np.arange(len(y)), y] -= 1
        return np.asarray(error * self.weights[y, None])

    def strata(self, y: np.ndarray) -> np.ndarray:
        return y

    def metric_inputs(self, y: np.ndarray, scores: np.ndarray, *, all_scores: bool) -> dict[str, np.ndarray]:
        inputs = {"y": y, "predicted": scores.argmax(axis=1).astype(np.int32)}
        return inputs | {"scores": scores} if all_scores or len(self.mean) == 2 else inputs


@dataclass(frozen=True)
class SeveralLabels(Labels):
    """Binary cross-entropy on the labels that are known, with a weight for each label's positive rows."""

    mean: np.ndarray
    weights: np.ndarray

    def as_scores(self, y: np.ndarray) -> np.ndarray:
        return np.where(y < 0, self.mean, y).astype(np.float32)

    def initial_outputs(self) -> np.ndarray:
        share = np.clip(self.mean, _LEAST_SHARE, 1 - _LEAST_SHARE)
        return np.asarray(np.log(np.maximum(share * self.weights, _LEAST_SHARE) / (1 - share)))

    def scores(self, out: np.ndarray) -> np.ndarray:
        return np.asarray(1 / (1 + np.exp(np.minimum(-out, 60))))

    def loss(self, out: np.ndarray, y: np.ndarray) -> np.ndarray:
        wrong = np.where(y == 1, -out, out)
        return _row_sums((np.maximum(wrong, 0) + np.log1p(np.exp(-np.abs(out)))) * self._weight_of(y))

    def gradient(self, out: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.asarray((self.scores(out) - (y == 1)) * self._weight_of(y))

    def _weight_of(self, y: np.ndarray) -> np.ndarray:
        return np.asarray((y == 1) * self.weights + (y == 0))


@dataclass(frozen=True)
class Numbers(Labels):
    """Squared error, in units of each label's standard deviation, `scale`."""

    mean: np.ndarray
    scale: np.ndarray

    def as_scores(self, y: np.ndarray) -> np.ndarray:
        return y

    def initial_outputs(self) -> np.ndarray:
        return np.zeros(len(self.mean))

    def scores(self, out: np.ndarray) -> np.ndarray:
        return np.asarray(out * self.scale + self.mean)

    def loss(self, out: np.ndarray, y: np.ndarray) -> np.ndarray:
        return _row_sums(np.square(self.gradient(out, y))) / 2

    def gradient(self, out: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.asarray(out - (y - self.mean) / np.where(self.scale, self.scale, 1), np.float32)


def joined(blocks: Iterable[Mapping[str, np.ndarray]], rows: int) -> dict[str, np.ndarray]:
    """Concatenate the metric inputs of consecutive blocks of a split, without holding them twice."""
    whole, first = dict[str, np.ndarray](), 0
    for block in blocks:
        whole = whole or {name: np.empty((rows, *each.shape[1:]), each.dtype) for name, each in block.items()}
        for name, each in block.items():
            whole[name][first : first + len(each)] = each
        first += len(block["y"])
    return whole


def _below_the_largest(out: np.ndarray) -> np.ndarray:
    """Return the outputs less each row's largest. The floor keeps their exponentials from being slow denormals."""
    return np.asarray(np.maximum(out - out[np.arange(len(out)), out.argmax(axis=1), None], -60))


def _row_sums(values: np.ndarray) -> np.ndarray:
    """Return `values.sum(axis=1)`, which is several times slower on short rows."""
    return np.asarray(np.einsum("ij->i", values))
