"""`.npy` files written and read a slice at a time, so that memory does not grow with them."""

import mmap
from collections.abc import Iterable, Iterator
from pathlib import Path
from tokenize import TokenError
from typing import BinaryIO

import numpy as np
from numpy.typing import DTypeLike

WINDOW_BYTES = 32 * 2**20


class NpyAppender:
    """Writes a `.npy` file by appending rows. It keeps no file open, so there can be thousands of these."""

    def __init__(self, path: Path, dtype: DTypeLike, row_shape: tuple[int, ...] = ()) -> None:
        self.path = path
        self.rows = 0
        self._dtype = np.dtype(dtype)
        self._row_shape = row_shape
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            self._write_header(file)

    def append(self, rows: np.ndarray) -> None:
        if len(rows) == 0:
            return
        assert rows.shape[1:] == self._row_shape
        self.rows += len(rows)
        with self.path.open("r+b") as file:
            self._write_header(file)
            file.seek(0, 2)
            file.write(np.ascontiguousarray(rows, self._dtype).data)

    def _write_header(self, file: BinaryIO) -> None:
        # NumPy pads the header so that its length stays the same as the first axis grows.
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": (self.rows, *self._row_shape)}
        np.lib.format.write_array_header_1_0(file, header)


def map_array(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        return map_open(file)


def map_open(file: BinaryIO) -> np.ndarray:
    """Map, read-only, the array that starts at the file's position. Pages stay resident until the result is dropped."""
    shape, fortran_order, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError(f"{file.name} holds Python objects")
    if 0 in shape:
        return np.empty(shape, dtype)
    return np.asarray(np.memmap(file, dtype, "r", file.tell(), shape, "F" if fortran_order else "C"))


def read_header(file: BinaryIO) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return the array's shape, whether it is in Fortran order, and its dtype."""
    old = np.lib.format.read_magic(file) == (1, 0)
    try:
        return (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)
    except (TokenError, SyntaxError, TypeError):
        raise ValueError("its header is damaged") from None


def in_windows(array: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Yield positions in `rows`, grouped so that each group reads one window of the mapped `array`.

    After each group the pages that were read are unmapped, so at most a window is ever resident.
    """
    return by_window(rows // rows_in_a_window(array), [array])


def rows_in_a_window(array: np.ndarray) -> int:
    return max(1, WINDOW_BYTES // max(1, array.strides[0]))


def by_window(windows: np.ndarray, mapped: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield the positions of each distinct number in `windows`, and unmap the pages of `mapped` after each."""
    if len(windows) == 0:
        return
    order = np.argsort(windows, kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(windows[order])) + 1):
        yield group
        for array in mapped:
            release_pages(array)


def in_blocks(array: np.ndarray, rows: int = 2**20, overlap: int = 0) -> Iterator[np.ndarray]:
    """Yield consecutive slices of a mapped array, and unmap each after use. Each has `overlap` rows of the next."""
    for start in range(0, len(array) - overlap, rows):
        yield array[start : start + rows + overlap]
        release_pages(array)


def take_in_windows(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `array[rows]` of a memory-mapped array, with at most one window of it resident at a time."""
    out = np.empty((len(rows), *array.shape[1:]), array.dtype)
    for group in in_windows(array, rows):
        out[group] = array[rows[group]]
    return out


def release_pages(array: np.ndarray) -> None:
    """Unmap the resident pages of a read-only mapped file. An array in memory is left alone."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap) and not array.flags.writeable:
        owner.madvise(mmap.MADV_DONTNEED)
