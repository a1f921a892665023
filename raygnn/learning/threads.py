"""Runs a Numba kernel on as many threads as torch has."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch


def in_parallel(function: Callable[..., None], args: Sequence[Any], shares: Sequence[tuple[int, int]]) -> None:
    """Call `function(*args, low, high)` for each share."""
    first, *rest = shares
    others = [_pool(torch.get_num_threads() - 1).submit(function, *args, *share) for share in rest]
    function(*args, *first)
    for other in others:
        other.result()


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "raygnn-kernel")
