"""Runs a Numba kernel on as many threads as torch has."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

_pools: dict[int, ThreadPoolExecutor] = {}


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
