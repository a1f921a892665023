"""Numba kernels that rank a tile of scores while it is in the CPU's cache. `device_ops.ranking` documents them."""

import numpy as np
import torch
from torch import Tensor

from raygnn.device_ops.ranking import Tile
from raygnn.graph.compiled import kernel, summing_kernel
from raygnn.models.cpu import threads

_COUNTED, _SEARCHED = 256, 64  # So many scores are compared at once, and looked at one by one only if any is close.


def exact_dots(left: Tensor, right: Tensor) -> Tensor:
    out = torch.empty(len(left))
    _dots(left.contiguous().numpy(), right.contiguous().numpy(), out.numpy())
    return out


def count(tile: Tile, indptr: Tensor, level: Tensor, ahead: Tensor) -> None:
    threads.in_parallel(_count, [each.numpy() for each in (*tile, indptr, level, ahead)], _shares(tile))


def keep_best(tile: Tile, ids: Tensor, best: Tensor, best_ids: Tensor) -> None:
    threads.in_parallel(_keep_best, [each.numpy() for each in (*tile, ids, best, best_ids)], _shares(tile))


def compile_kernels() -> None:
    ones, ids = torch.ones(2, 2), torch.zeros(2, 2, dtype=torch.int64)
    tile = Tile(ones, ones[0], ones, ones)
    count(tile, torch.arange(3), exact_dots(ones, ones), ids)
    keep_best(tile, ids[0], torch.zeros(2, 2), ids.clone())


def _shares(tile: Tile) -> list[tuple[int, int]]:
    size = -(-len(tile.query) // torch.get_num_threads())
    return [(low, min(low + size, len(tile.query))) for low in range(0, len(tile.query), size)]


@summing_kernel
def _dot(left: np.ndarray, row: int, right: np.ndarray, other: int) -> np.float32:
    total = 0.0
    for column in range(left.shape[1]):
        total += np.float64(left[row, column]) * np.float64(right[other, column])
    return np.float32(total)


@kernel
def _dots(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(out)):
        out[row] = _dot(left, row, right, row)


@kernel
def _count(
    scores: np.ndarray,
    error: np.ndarray,
    query: np.ndarray,
    keys: np.ndarray,
    indptr: np.ndarray,
    level: np.ndarray,
    ahead: np.ndarray,
    low: int,
    high: int,
) -> None:
    for row in range(low, high):
        for link in range(indptr[row], indptr[row + 1]):
            least, most, above, tied = level[link] - error[row], level[link] + error[row], 0, 0
            for start in range(0, len(keys), _COUNTED):
                size, surely, maybe = min(_COUNTED, len(keys) - start), np.int32(0), np.int32(0)
                for step in range(size):  # The unsigned index and the narrow counts let it be vectorised.
                    score = scores[row, np.uint64(start + step)]
                    surely, maybe = np.int32(surely + (score > most)), np.int32(maybe + (score >= least))
                above += int(surely)
                if maybe > surely:
                    for column in range(start, start + size):
                        score = scores[row, np.uint64(column)]
                        if (score >= least) & (score <= most) & (score > -np.inf):
                            score = _dot(query, row, keys, column)
                            above, tied = above + (score > level[link]), tied + (score == level[link])
            ahead[link, 0] += above
            ahead[link, 1] += tied


@kernel
def _keep_best(
    scores: np.ndarray,
    error: np.ndarray,
    query: np.ndarray,
    keys: np.ndarray,
    ids: np.ndarray,
    best: np.ndarray,
    best_ids: np.ndarray,
    low: int,
    high: int,
) -> None:
    """Each row of `best` is a heap, with the worst first."""
    for row in range(low, high):
        least = best[row, 0] - error[row]
        for start in range(0, len(keys), _SEARCHED):
            size, maybe = min(_SEARCHED, len(keys) - start), np.int32(0)
            for step in range(size):
                maybe = np.int32(maybe + (scores[row, np.uint64(start + step)] >= least))
            if not maybe:
                continue
            for column in range(start, start + size):
                score = scores[row, np.uint64(column)]
                if score >= least and score > -np.inf:
                    score = _dot(query, row, keys, column)
                    if _is_worse(best[row, 0], best_ids[row, 0], score, ids[column]):
                        _replace_worst(best, best_ids, row, score, ids[column])
                        least = best[row, 0] - error[row]


@kernel
def _replace_worst(best: np.ndarray, ids: np.ndarray, row: int, score: np.float32, own: int) -> None:
    at, child, size = 0, 1, best.shape[1]
    while child < size:
        if child + 1 < size and _is_worse(best[row, child + 1], ids[row, child + 1], best[row, child], ids[row, child]):
            child += 1
        if not _is_worse(best[row, child], ids[row, child], score, own):
            break
        best[row, at], ids[row, at] = best[row, child], ids[row, child]
        at = child
        child = 2 * at + 1
    best[row, at], ids[row, at] = score, own


@kernel
def _is_worse(score: np.float32, own: int, other_score: np.float32, other: int) -> bool:
    return bool((score < other_score) | ((score == other_score) & (own > other)))
