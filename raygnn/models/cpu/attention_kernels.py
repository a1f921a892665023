"""The Numba kernels of attention. Edges are in CSR form, and `low` and `high` are a thread's range of targets."""

import numpy as np

from raygnn.graph.compiled import kernel, summing_kernel
from raygnn.models.cpu.pointers import TERMS_AHEAD, floats_at, halves_at, prefetch_row, widened


def compile_kernels(*, pairs: bool) -> None:
    """Compile the kernels of GAT or, with `pairs`, of GATv2."""
    index, rows, by_head = np.zeros(1, np.int32), np.zeros((0, 1), np.float32), np.zeros((0, 1, 1), np.float32)
    if pairs:
        given = index, index, by_head, by_head, by_head, np.float32(0), rows
        score_pairs(*given, 0, 0)
        score_pairs_gradient(*given, by_head, by_head, by_head, 0, 0)
    else:
        add_ends(index, index, rows, rows, rows, 0, 0)
        add_to_ends(index, index, rows, rows, rows)
    subtract_largest(index, rows, rows, 0, 0)
    normalise(index, rows, 0, 0)
    softmax_gradient(index, rows, rows, rows, 0, 0)
    dot_terms(index, np.zeros(0, np.int64), False, 0, by_head, rows, 0, 0, 0)


@kernel
def add_ends(
    indptr: np.ndarray,
    source: np.ndarray,
    as_source: np.ndarray,
    as_target: np.ndarray,
    score: np.ndarray,
    low: int,
    high: int,
) -> None:
    for row in range(low, high):
        for edge in range(indptr[row], indptr[row + 1]):
            for head in range(score.shape[1]):
                score[edge, head] = as_source[source[edge], head] + as_target[row, head]


@kernel
def add_to_ends(
    indptr: np.ndarray, source: np.ndarray, gradient: np.ndarray, of_source: np.ndarray, of_target: np.ndarray
) -> None:
    for row in range(len(indptr) - 1):
        for edge in range(indptr[row], indptr[row + 1]):
            for head in range(gradient.shape[1]):
                of_source[source[edge], head] += gradient[edge, head]
                of_target[row, head] += gradient[edge, head]


@summing_kernel
def score_pairs(
    indptr: np.ndarray,
    source: np.ndarray,
    h: np.ndarray,
    as_target: np.ndarray,
    att: np.ndarray,
    slope: np.float32,
    score: np.ndarray,
    low: int,
    high: int,
) -> None:
    for row in range(low, high):
        for edge in range(indptr[row], indptr[row + 1]):
            prefetch_row(h.ctypes.data + source[min(edge + TERMS_AHEAD, len(source) - 1)] * h.strides[0], h.strides[0])
            node = source[edge]
            for head in range(h.shape[1]):
                total = np.float32(0)
                for column in range(h.shape[2]):
                    pair = h[node, head, column] + as_target[row, head, column]
                    total += att[0, head, column] * (pair if pair > 0 else slope * pair)
                score[edge, head] = total


@kernel
def score_pairs_gradient(
    indptr: np.ndarray,
    source: np.ndarray,
    h: np.ndarray,
    as_target: np.ndarray,
    att: np.ndarray,
    slope: np.float32,
    gradient: np.ndarray,
    of_h: np.ndarray,
    of_target: np.ndarray,
    of_att: np.ndarray,
    first_head: int,
    end_head: int,
) -> None:
    """Add to the three gradients. That of `att` is summed for each target first, which keeps its rounding small."""
    of_pair, of_row = np.empty(h.shape[2], np.float32), np.empty(h.shape[1:], np.float32)
    for row in range(len(indptr) - 1):
        of_row[:] = 0
        for edge in range(indptr[row], indptr[row + 1]):
            ahead = source[min(edge + TERMS_AHEAD, len(source) - 1)] * h.strides[0] + first_head * h.strides[1]
            prefetch_row(h.ctypes.data + ahead, h.strides[0])
            prefetch_row(of_h.ctypes.data + ahead, h.strides[0])
            node = source[edge]
            for head in range(first_head, end_head):
                steep, flat = gradient[edge, head], slope * gradient[edge, head]
                for column in range(h.shape[2]):
                    pair = h[node, head, column] + as_target[row, head, column]
                    factor = steep if pair > 0 else flat
                    of_pair[column] = factor * att[0, head, column]
                    of_row[head, column] += factor * pair
                for column in range(h.shape[2]):
                    of_h[node, head, column] += of_pair[column]
                    of_target[row, head, column] += of_pair[column]
        for head in range(first_head, end_head):
            for column in range(h.shape[2]):
                of_att[0, head, column] += of_row[head, column]


@kernel
def subtract_largest(indptr: np.ndarray, score: np.ndarray, out: np.ndarray, low: int, high: int) -> None:
    for row in range(low, high):
        for head in range(score.shape[1]):
            largest = np.float32(-np.inf)
            for edge in range(indptr[row], indptr[row + 1]):
                largest = max(largest, score[edge, head])
            for edge in range(indptr[row], indptr[row + 1]):
                out[edge, head] = score[edge, head] - largest


@kernel
def normalise(indptr: np.ndarray, share: np.ndarray, low: int, high: int) -> None:
    for row in range(low, high):
        for head in range(share.shape[1]):
            total = np.float32(0)
            for edge in range(indptr[row], indptr[row + 1]):
                total += share[edge, head]
            for edge in range(indptr[row], indptr[row + 1]):
                share[edge, head] /= total


@kernel
def softmax_gradient(
    indptr: np.ndarray, share: np.ndarray, gradient: np.ndarray, out: np.ndarray, low: int, high: int
) -> None:
    for row in range(low, high):
        for head in range(share.shape[1]):
            mean = np.float32(0)
            for edge in range(indptr[row], indptr[row + 1]):
                mean += share[edge, head] * gradient[edge, head]
            for edge in range(indptr[row], indptr[row + 1]):
                out[edge, head] = share[edge, head] * (gradient[edge, head] - mean)


@summing_kernel
def dot_terms(
    indptr: np.ndarray,
    address: np.ndarray,
    is_bfloat16: bool,
    head_bytes: int,
    rows: np.ndarray,
    out: np.ndarray,
    first: int,
    low: int,
    high: int,
) -> None:
    """Fill `out` with the dot product of each term of a `RowSums` and its target's row. `rows[0]` is target `first`."""
    heads, width = rows.shape[1:]
    for row in range(low, high):
        for term in range(indptr[first + row], indptr[first + row + 1]):
            prefetch_row(address[min(term + TERMS_AHEAD, len(address) - 1)], (heads - 1) * head_bytes + 4 * width)
            for head in range(heads):
                total, start = np.float32(0), address[term] + head * head_bytes
                if is_bfloat16:
                    for column in range(width):
                        total += rows[row, head, column] * widened(halves_at(start)[column])
                else:
                    for column in range(width):
                        total += rows[row, head, column] * floats_at(start)[column]
                out[term, head] = total
