"""Records the memory that a function allocates, and extrapolates its peak to a larger input."""

import gc
import tracemalloc
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, cast

import torch

from raygnn.spec.units import KB

_LEAST_FIXED = 64 * KB  # Smaller blocks of two runs may be equal by chance.
_QUADRATIC = 1.5  # Memory is taken to grow with the square of the input if it has grown this much faster than that.


@dataclass(frozen=True)
class Allocations:
    """What one call allocated."""

    scale: float
    """The size of its input, as a share of the real one."""
    changes: list[int]
    """The bytes of each block that torch allocated, or freed if negative, in order."""
    other: int
    """The peak of NumPy's, Numba's and Python's memory."""

    @classmethod
    def of(cls, function: Callable[[], object], scale: float) -> "Allocations":
        """Call `function`, and record every block, including those that exist only inside one of torch's operations.

        This takes torch's legacy profiler, because the newer one writes to standard error and starts CUDA.
        """
        autograd, profiler = cast(Any, torch.autograd), cast(Any, torch._C._profiler)
        with ExitStack() as stack:
            if gc.isenabled():  # It would free older blocks, at no particular time.
                gc.disable()
                stack.callback(gc.enable)
            if not tracemalloc.is_tracing():
                tracemalloc.start()
                stack.callback(tracemalloc.stop)
            tracemalloc.reset_peak()
            before, only_memory = tracemalloc.get_traced_memory()[0], (False, True, False, False, False)
            config = autograd.ProfilerConfig(autograd.ProfilerState.CPU, *only_memory, profiler._ExperimentalConfig())
            autograd._enable_profiler_legacy(config)
            try:
                autograd._enable_record_function(False)
                function()
                other = tracemalloc.get_traced_memory()[1] - before
            finally:
                autograd._enable_record_function(True)
                threads = autograd._disable_profiler_legacy()
        sizes = (event.cpu_memory_usage() for events in threads for event in events if event.kind() == "memory_alloc")
        return cls(scale, _without_older_blocks(sizes), other)


@dataclass(frozen=True)
class Peak:
    """The most memory that is in use at once, in bytes."""

    fixed: int
    """The blocks whose size and number do not depend on the input, such as the weights' gradients."""
    growing: int
    largest: int
    """The largest of the growing blocks."""


def peak_at(scale: float, larger: Allocations, smaller: Allocations | None) -> Peak:
    """Return the peak for an input of `scale`, from calls on one or two smaller ones.

    The fixed and the growing blocks are followed apart. Together, a large gradient at the end of a small input's
    backward pass would hide the activations, which peak at its start. A chunk's scratch space is taken to grow,
    which errs on the safe side.
    """
    if smaller is None:
        ratio = scale / larger.scale
        return Peak(0, int(ratio * (_highest(larger.changes) + larger.other)), int(ratio * max([0, *larger.changes])))
    counts = Counter(smaller.changes)  # Chunks keep their size, and grow in number.
    fixed = {size for size, count in Counter(larger.changes).items() if size >= _LEAST_FIXED and count == counts[size]}
    before, after = (
        _highest(size for size in each.changes if abs(size) not in fixed) + each.other for each in (smaller, larger)
    )
    rate_before, rate = before / smaller.scale, after / larger.scale
    if before and rate > _QUADRATIC * rate_before:
        rate += (rate - rate_before) * (scale - larger.scale) / (larger.scale - smaller.scale)
    growing = scale * rate
    largest = max([0, *(size for size in larger.changes if size not in fixed)]) * growing / max(1, after)
    return Peak(_highest(size for size in larger.changes if abs(size) in fixed), int(growing), int(largest))


def _highest(changes: Iterable[int]) -> int:
    return max(accumulate(changes, initial=0))


def _without_older_blocks(changes: Iterable[int]) -> list[int]:
    """Leave out the freeing of blocks that were allocated before the record began."""
    live, kept = Counter[int](), []
    for size in changes:
        if size > 0 or live[-size]:
            live[abs(size)] += 1 if size > 0 else -1
            kept.append(size)
    return kept
