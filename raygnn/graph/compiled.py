"""Helpers for Numba kernels: compiling and caching them, stateless random numbers, and arrays of indices."""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event

from raygnn.storage.locks import taking_turns

_Function = TypeVar("_Function", bound=Callable[..., object])

# The constants of SplitMix64 (Steele, Lea and Flood, 2014).
GOLDEN = 0x9E3779B97F4A7C15
MIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
MIX_LAST_SHIFT = 31
_COMPILE_PATIENCE_S = 120


def kernel(function: _Function) -> _Function:
    """Decorate a function to be compiled on first use, to run without the GIL, and to be cached on disk if possible."""
    return _compiled(function)


def summing_kernel(function: _Function) -> _Function:
    """As `kernel`, but the compiler may reorder a sum of floats, without which it cannot vectorise a dot product."""
    return _compiled(function, fastmath={"reassoc"})


def _compiled(function: _Function, **options: Any) -> _Function:
    try:
        return cast(_Function, numba.njit(cache=True, nogil=True, **options)(function))
    except RuntimeError:
        return cast(_Function, numba.njit(nogil=True, **options)(function))


class _NotOnDisk(BaseException):
    """A kernel is not in Numba's cache. As a `BaseException`, it passes any `except Exception` on its way up."""


class _RefuseToCompile(event.Listener):
    """Raises `_NotOnDisk` when Numba starts to compile in this thread."""

    def __init__(self) -> None:
        self._thread = threading.current_thread()

    def on_start(self, started: event.Event) -> None:
        if threading.current_thread() is self._thread:
            raise _NotOnDisk

    def on_end(self, ended: event.Event) -> None:
        return


def compile_once(call_kernels: Callable[[], object]) -> None:
    """Load the kernels that `call_kernels` uses, by calling it. It may be interrupted and called again.

    If a kernel is not cached on disk, a node's processes take a lock, so that one compiles it and the others load it.
    """
    with suppress(_NotOnDisk), event.install_listener("numba:compile", _RefuseToCompile()):
        call_kernels()
        return
    with taking_turns(Path(__file__), _COMPILE_PATIENCE_S):
        call_kernels()


def read_only(array: np.ndarray) -> np.ndarray:
    """Return a contiguous read-only view, so that a kernel needs only one compiled version.

    Numba compiles separately for writable and read-only arrays, and mapped files and Ray give the latter.
    """
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


@kernel
def mix(key: np.uint64, counter: int) -> np.uint64:
    """Return the `counter`-th random number of the stream `key`. It can be the key of another stream."""
    bits = np.uint64(key) + (np.uint64(counter) + np.uint64(1)) * np.uint64(GOLDEN)
    bits = (bits ^ (bits >> np.uint64(MIX_ROUNDS[0][0]))) * np.uint64(MIX_ROUNDS[0][1])
    bits = (bits ^ (bits >> np.uint64(MIX_ROUNDS[1][0]))) * np.uint64(MIX_ROUNDS[1][1])
    return bits ^ (bits >> np.uint64(MIX_LAST_SHIFT))


def mixed(keys: np.ndarray | int, counters: np.ndarray) -> np.ndarray:
    """Return `mix` of whole arrays, with NumPy's broadcasting."""
    bits = np.asarray(keys).astype(np.uint64) + (counters.astype(np.uint64) + np.uint64(1)) * np.uint64(GOLDEN)
    for shift, multiplier in MIX_ROUNDS:
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(multiplier)
    return np.asarray(bits ^ (bits >> np.uint64(MIX_LAST_SHIFT)))


def is_among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Return `np.isin(values, ordered)` for a sorted array `ordered`."""
    if len(ordered) == 0:
        return np.zeros(values.shape, bool)
    return np.asarray(ordered[np.minimum(np.searchsorted(ordered, values), len(ordered) - 1)] == values)


def offsets(counts: np.ndarray) -> np.ndarray:
    """Return the running sum of `counts`, from 0: the `indptr` of rows that long."""
    result = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=result[1:])
    return result


def bounded_spans(indptr: np.ndarray, most: int) -> Iterator[slice]:
    """Divide the rows of `indptr` into slices with at most `most` entries each. A longer row is a slice alone."""
    start = 0
    while start < len(indptr) - 1:
        stop = max(start + 1, int(np.searchsorted(indptr, indptr[start] + most, "right")) - 1)
        yield slice(start, stop)
        start = stop


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return `arange(start, start + count)` for each pair, joined."""
    starts, counts = (read_only(array.astype(np.int64, copy=False)) for array in (starts, counts))
    positions = np.empty(counts.sum(), np.int64)
    _fill_ranges(starts, counts, positions)
    return positions


@kernel
def _fill_ranges(starts: np.ndarray, counts: np.ndarray, positions: np.ndarray) -> None:
    filled = 0
    for row in range(len(starts)):
        for step in range(counts[row]):
            positions[filled + step] = starts[row] + step
        filled += counts[row]


@kernel
def reverse_edges(
    indptr: np.ndarray,
    source: np.ndarray,
    values: np.ndarray,
    low: int,
    bounds: np.ndarray,
    target: np.ndarray,
    moved: np.ndarray,
) -> None:
    """Transpose a CSR matrix: fill `target` with the edges' targets, grouped by source.

    Sources are counted from `low`. `bounds` must be zeros, two more than there are sources. `bounds[:-1]` becomes the
    new `indptr`. Unless `values` is empty, it has one for each edge, and `moved` gets them in the new order.
    """
    for node in source:
        bounds[node - low + 2] += 1
    for node in range(2, len(bounds)):
        bounds[node] += bounds[node - 1]
    for row in range(len(indptr) - 1):
        for edge in range(indptr[row], indptr[row + 1]):
            cursor = source[edge] - low + 1
            target[bounds[cursor]] = row
            if len(values):
                moved[bounds[cursor]] = values[edge]
            bounds[cursor] += 1


def id_dtype(count: int) -> np.dtype:
    return np.dtype(np.int32 if count < 2**31 else np.int64)


def group_by(keys: np.ndarray, groups: int) -> list[np.ndarray]:
    """Return, for each key below `groups`, the positions that hold it, in order."""
    order = np.argsort(keys.astype(np.uint16), kind="stable")
    return np.split(order, np.cumsum(np.bincount(keys, minlength=groups))[:-1])
