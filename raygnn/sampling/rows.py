"""Copy rows of dense features, converting 16-bit values to float32 if the target is float32.

Until then, float16 and bfloat16 rows are sent and cached as `uint16` bits.
"""

import numpy as np

from raygnn.graph.compiled import kernel, read_only
from raygnn.graph.prefetch import prefetch

_LINE_BYTES = 64
_ROWS_AHEAD, _MOST_LINES = 8, 8  # After this many cache lines of a row, the CPU's own prefetcher takes over.


def stored(x: np.ndarray) -> np.ndarray:
    """View a 16-bit array as its `uint16` bits. Other arrays are returned unchanged."""
    return x.view(np.uint16) if x.itemsize == 2 else x


def stored_dtype(dtype: str) -> np.dtype:
    return np.dtype(np.float32 if dtype == "float32" else np.uint16)


def copy_rows(
    source: np.ndarray, source_rows: np.ndarray, target: np.ndarray, target_rows: np.ndarray, dtype: str = "float32"
) -> None:
    """Do `target[target_rows] = source[source_rows]` without a temporary array. `dtype` is the store's dtype."""
    source_rows, target_rows = (read_only(rows.astype(np.int64, copy=False)) for rows in (source_rows, target_rows))
    if source.dtype == target.dtype:
        _copy(read_only(source), source_rows, target, target_rows)
    else:
        _widen(read_only(source), source_rows, target, target.view(np.uint32), target_rows, dtype == "float16")


def addresses(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return where `table[rows]` lie in memory. They are valid for as long as `table` lives."""
    return np.asarray(table.ctypes.data + rows.astype(np.int64, copy=False) * table.strides[0])


def compile_rows() -> None:
    row, wide, narrow = np.zeros(1, np.int64), np.zeros((1, 1), np.float32), np.zeros((1, 1), np.uint16)
    for source, target in ((wide, wide), (narrow, narrow), (narrow, wide)):
        copy_rows(source, row, target, row)


@kernel
def fetch_row(table: np.ndarray, row: int) -> None:
    """Prefetch the start of a row into the CPU's cache."""
    width, per_line = table.shape[1], _LINE_BYTES // table.itemsize
    for column in range(0, min(width + per_line - 1, _MOST_LINES * per_line), per_line):
        prefetch(table, row * width + column)


@kernel
def _copy(source: np.ndarray, source_rows: np.ndarray, target: np.ndarray, target_rows: np.ndarray) -> None:
    for index in range(len(source_rows)):
        fetch_row(source, source_rows[min(index + _ROWS_AHEAD, len(source_rows) - 1)])
        row, into = np.uint64(source_rows[index]), np.uint64(target_rows[index])
        for column in range(source.shape[1]):
            target[into, column] = source[row, column]


@kernel
def _widen(
    source: np.ndarray,
    source_rows: np.ndarray,
    target: np.ndarray,
    bits: np.ndarray,
    target_rows: np.ndarray,
    is_float16: bool,
) -> None:
    """Copy 16-bit rows to float32 rows. `bits` is `target` viewed as `uint32`.

    A bfloat16 is the upper half of a float32. A finite float16, with its bits shifted into place, is a float32 whose
    exponent is 112 too low.
    """
    for index in range(len(source_rows)):
        fetch_row(source, source_rows[min(index + _ROWS_AHEAD, len(source_rows) - 1)])
        row, into = np.uint64(source_rows[index]), np.uint64(target_rows[index])
        if is_float16:
            for column in range(source.shape[1]):
                half = np.uint32(source[row, column])
                bits[into, column] = (half & 0x8000) << 16 | (half & 0x7FFF) << 13
            for column in range(source.shape[1]):
                target[into, column] *= np.float32(2.0**112)
        else:
            for column in range(source.shape[1]):
                bits[into, column] = np.uint32(source[row, column]) << 16
