"""A linear model and an MLP, trained by Adam in NumPy for a number of steps that follows from the data's size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from raygnn.tasks.baselines.feature_rows import Matrix
from raygnn.tasks.baselines.labels import Labels

_HIDDEN, _BATCH = 64, 256
_RATES = {0: 0.03, _HIDDEN: 0.01}
"""The models that are tried: each one's learning rate, by its number of hidden units."""
_LARGE_ROW = 20.0
"""A step of Adam moves the outputs by the sum of a row's magnitudes, so the rate falls where that is above this."""
_INITIAL_DEVIATION = 0.3  # of a hidden unit's input
_LEAST_STEPS, _MOST_STEPS = 25, 2000
_PATIENCE = 2  # validations
_WORK, _WORK_PER_ROW = 3e9, 2e5
"""Each model's budget, in the units of `_steps`, of which a core does about 3e10 in a second."""


@dataclass(frozen=True)
class Examples:
    """A sample of a split's rows. `weight` has a mean of 1, and undoes the unequal chances of being in the sample."""

    x: Matrix
    y: np.ndarray
    weight: np.ndarray

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: np.ndarray | slice) -> "Examples":
        return Examples(self.x[rows], self.y[rows], self.weight[rows])


class Mlp:
    """A linear function of the features, plus one of `hidden` ReLU units. All parameters are views of `flat`."""

    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        self.shape, both = (inputs, hidden, outputs), hidden + outputs
        self.flat = np.zeros((inputs + 1) * both + hidden * outputs, np.float32)
        self.first = self.flat[: inputs * both].reshape(inputs, both)
        """The weights into the hidden units, and beside them those straight into the outputs."""
        self.bias = self.flat[inputs * both : (inputs + 1) * both]
        self.second = self.flat[(inputs + 1) * both :].reshape(hidden, outputs)

    def __call__(self, x: Matrix) -> np.ndarray:
        return self.forward(x)[1]

    def forward(self, x: Matrix) -> tuple[np.ndarray, np.ndarray]:
        """Return the hidden units' values, and the outputs."""
        z, hidden = x @ self.first, len(self.second)
        z += self.bias
        h = np.maximum(z[:, :hidden], 0)
        return h, z[:, hidden:] + h @ self.second if hidden else z

    def differentiate(self, batch: Examples, labels: Labels, into: "Mlp") -> None:
        """Write the gradient of the batch's mean loss to the parameters of `into`."""
        h, out = self.forward(batch.x)
        error = labels.gradient(out, batch.y) * (batch.weight[:, None] / len(batch))
        if len(self.second):
            np.matmul(h.T, error, out=into.second)
            error = np.hstack([(error @ self.second.T) * (h > 0), error])
        into.first[:] = batch.x.T @ error
        np.einsum("ij->j", error, out=into.bias)


def best_model(train: Examples, val: Examples | None, labels: Labels, seed: int) -> Mlp:
    """Train a linear model and an MLP, and return whichever had the lowest validation loss, as it was then.

    Without validation rows, a fifth of the training rows take their place.
    """
    random = np.random.default_rng(seed)
    train = train.take(random.permutation(len(train)))
    if val is None:
        held = len(train) // 5
        train, val = train.take(slice(held, None)), train.take(slice(held or None))
    batches = [train.take(slice(*ends)) for ends in _cuts(len(train))]
    tried = [_trained(_initial(train, hidden, labels, random), batches, val, labels) for hidden in _RATES]
    return min(tried, key=lambda each: each[0])[1]


def _cuts(rows: int) -> Iterator[tuple[int, int]]:
    count = -(-rows // _BATCH)
    return ((at * rows // count, (at + 1) * rows // count) for at in range(count))


def _initial(train: Examples, hidden: int, labels: Labels, random: np.random.Generator) -> Mlp:
    """Return a model whose outputs are the trivial baseline's."""
    model = Mlp(train.x.shape[1], hidden, len(labels.mean))
    model.bias[hidden:] = labels.initial_outputs()
    if hidden:
        values = train.x.ravel() if isinstance(train.x, np.ndarray) else train.x.data
        norm = math.sqrt(max(1.0, float(np.einsum("i,i", values, values)) / len(train)))
        model.first[:, :hidden] = random.standard_normal((len(model.first), hidden), np.float32)
        model.first *= _INITIAL_DEVIATION / norm
    return model


class _Adam:
    """Adam on a vector. The moments are kept as plain decaying sums, which saves passes over them."""

    _BETAS = 0.9, 0.99

    def __init__(self, weights: np.ndarray, rate: float) -> None:
        self._weights, self._rate, self._steps = weights, rate, 0
        self._sums, self._squares = np.zeros_like(weights), np.zeros_like(weights)

    def step(self, gradient: np.ndarray) -> None:
        """Update the weights. This overwrites `gradient`."""
        self._steps += 1
        first, second = ((1 - beta) / (1 - beta**self._steps) for beta in self._BETAS)
        self._sums *= self._BETAS[0]
        self._sums += gradient
        self._squares *= self._BETAS[1]
        self._squares += np.square(gradient, out=gradient)
        change = np.sqrt(self._squares, out=gradient)
        change += 1e-6
        np.divide(self._sums, change, out=change)
        change *= self._rate * first / math.sqrt(second)
        self._weights -= change


def _trained(model: Mlp, batches: list[Examples], val: Examples, labels: Labels) -> tuple[float, Mlp]:
    """Return the lowest validation loss, and the model that had it.

    Validations get rarer as training goes on. Each is of the mean weights since the last, which have less noise.
    """
    gradient, mean, best = (Mlp(*model.shape) for _ in range(3))
    row_size, rows = float(abs(batches[0].x).sum()) / len(batches[0]), sum(map(len, batches))
    adam = _Adam(model.flat, _RATES[len(model.second)] / math.sqrt(max(1, row_size / _LARGE_ROW)))
    best.flat[:] = model.flat
    lowest, waited, validated, steps = _loss(best, val, labels), 0, 0, _steps(model, batches)
    for step in range(1, steps + 1):
        model.differentiate(batches[step % len(batches)], labels, gradient)
        gradient.first += model.first / rows  # The L2 penalty that is usual for logistic regression.
        adam.step(gradient.flat)
        mean.flat += model.flat
        if step - validated > max(4, validated // 2) or step == steps:
            mean.flat /= step - validated
            waited += 1
            if (loss := _loss(mean, val, labels)) < lowest:
                lowest, waited, best.flat[:] = loss, 0, mean.flat
            if waited >= _PATIENCE and step >= _LEAST_STEPS:
                break
            validated, mean.flat[:] = step, 0
    return lowest, best


def _steps(model: Mlp, batches: list[Examples]) -> int:
    """Return how many steps the budget allows. Work is counted in the time of a dense product's multiply-adds."""
    x, (_, hidden, outputs), rows = batches[0].x, model.shape, sum(map(len, batches))
    values = x.size if isinstance(x, np.ndarray) else 8 * x.nnz
    step = 2 * values * (hidden + outputs) + x.shape[0] * (3 * hidden * outputs + 100 * hidden + 200 * outputs)
    step += 80 * len(model.flat) + 3e6
    return int(min(max((_WORK + _WORK_PER_ROW * rows) / step, _LEAST_STEPS), _MOST_STEPS, _LEAST_STEPS + rows // 2))


def _loss(model: Mlp, examples: Examples, labels: Labels) -> float:
    return float(np.mean(labels.loss(model(examples.x), examples.y) * examples.weight, dtype=np.float64))
