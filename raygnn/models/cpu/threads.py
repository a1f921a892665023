"""Divides rows into chunks that stay in the CPU's cache, and runs a Numba kernel on as many threads as torch has."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

_ROWS_FOR_A_THREAD = 1024
_pools: dict[int, ThreadPoolExecutor] = {}


def chunk_rows() -> int:
    return _ROWS_FOR_A_THREAD * torch.get_num_threads()


def chunks(rows: int) -> list[slice]:
    """Divide `rows` into chunks of `chunk_rows`. There is at least one, which is empty if there are no rows."""
    size = chunk_rows()
    return [slice(start, min(start + size, rows)) for start in range(0, max(rows, 1), size)]


def over_rows(function: Callable[..., None], args: Sequence[Any], rows: int) -> None:
    """Call `function(*args, low, high)` in parallel, on ranges that cover `rows`."""
    size = max(_ROWS_FOR_A_THREAD, -(-rows // torch.get_num_threads()))
    if rows > 0:
        in_parallel(function, args, [(low, min(low + size, rows)) for low in range(0, rows, size)])


def in_parallel(function: Callable[..., None], args: Sequence[Any], shares: Sequence[tuple[int, int]]) -> None:
    """Call `function(*args, low, high)` for each range in `shares`, in parallel, and wait for all of them."""
    first, *rest = shares
    others = [_pool(torch.get_num_threads() - 1).submit(function, *args, *share) for share in rest]
    function(*args, *first)
    for other in others:
        other.result()


def shut_down_pools() -> None:
    """Stop the worker threads. They start again when they are next needed."""
    while _pools:
        _pools.popitem()[1].shutdown()


def _pool(threads: int) -> ThreadPoolExecutor:
    if threads not in _pools:
        _pools[threads] = ThreadPoolExecutor(threads, "raygnn-kernel")
    return _pools[threads]
