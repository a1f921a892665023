"""Numba kernels on a table of learned embeddings, which has the shape (nodes, planes, width).

All arithmetic is float32, in the order in which it is written. So any process on any node gets the same bits.
"""

import numpy as np

from raygnn.embeddings.settings import PLANES
from raygnn.graph.compiled import compile_once, kernel

BETAS, EPSILON = (0.9, 0.999), 1e-8


@kernel
def gather(table: np.ndarray, plane: int, rows: np.ndarray, out: np.ndarray) -> None:
    for at in range(len(rows)):
        source, target = table[rows[at], plane], out[at]
        for column in range(len(target)):
            target[column] = source[column]


@kernel
def sum_gradients(
    rows: np.ndarray, starts: np.ndarray, values: np.ndarray, at: int, found: np.ndarray, sums: np.ndarray
) -> tuple[int, int]:
    """Sum the gradients of each row, from position `at` of the sorted `rows` on, until `sums` is full.

    `starts` has where in `values` each gradient begins. The rows whose sum is not zero are written to `found`. Return
    the position to go on from, and how many rows were found.
    """
    count, width = 0, sums.shape[1]
    while at < len(rows) and count < len(sums):
        row, total = rows[at], sums[count]
        for column in range(width):
            total[column] = 0
        while at < len(rows) and rows[at] == row:
            part = values[starts[at] : starts[at] + width]
            for column in range(width):
                total[column] += part[column]
            at += 1
        for column in range(width):
            if total[column] != 0:
                found[count] = row
                count += 1
                break
    return at, count


@kernel
def clip_rows(gradients: np.ndarray, most: float) -> None:
    """Scale each row down to a norm of at most `most`, as `clip_grad_norm_` would if it were a model's only one."""
    for at in range(len(gradients)):
        gradient, squares = gradients[at], 0.0
        for column in range(len(gradient)):
            squares += np.float64(gradient[column]) ** 2
        scale = np.float32(most / (np.sqrt(squares) + 1e-6))
        if scale < 1:
            for column in range(len(gradient)):
                gradient[column] *= scale


@kernel
def save_rows(table: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """Copy the planes of `rows` that `adam` changes."""
    for at in range(len(rows)):
        for plane in range(1, PLANES):
            source, target = table[rows[at], plane], out[at, plane - 1]
            for column in range(len(target)):
                target[column] = source[column]


@kernel
def adam(table: np.ndarray, rows: np.ndarray, gradients: np.ndarray, rate: np.float32, decay: np.float32) -> None:
    """Update `rows` as torch's `SparseAdam` does. `rate` includes the bias correction."""
    to_mean, to_square, epsilon = np.float32(1 - BETAS[0]), np.float32(1 - BETAS[1]), np.float32(EPSILON)
    for at in range(len(rows)):
        value, mean, square, given = table[rows[at], 1], table[rows[at], 2], table[rows[at], 3], gradients[at]
        for column in range(len(value)):
            gradient = given[column] + decay * value[column]
            first = mean[column] + to_mean * (gradient - mean[column])
            second = square[column] + to_square * (gradient * gradient - square[column])
            # Numba's `/` checks for zero, which keeps the loop from being vectorised.
            value[column] -= np.divide(rate * first, np.sqrt(second) + epsilon)
            mean[column], square[column] = first, second


def compile_kernels() -> None:
    """Compile the kernels, or load them from Numba's cache."""
    table, rows, one = np.ones((1, PLANES, 1), np.float32), np.zeros(1, np.int64), np.ones((1, 1), np.float32)

    def call_each() -> None:
        gather(table, 0, rows, one)
        sum_gradients(rows, rows, np.ones(1, np.float32), 0, rows.copy(), one)
        clip_rows(one, 1.0)
        save_rows(table, rows, table.copy())
        adam(table, rows, one, np.float32(0), np.float32(0))

    compile_once(call_each)
