"""Where a pass keeps its tables, and how it cuts work into chunks that fit the device."""

import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from raygnn.spec.errors import NoRoom
from raygnn.spec.units import format_size
from raygnn.storage.space import Space

_Result = TypeVar("_Result")
_CHECK_PERIOD_S = 1.0


@dataclass
class Workspace:
    device: torch.device
    space: Space
    chunk_bytes: int
    device_room: int = 0
    """Bytes of tables that may stay on the device. The others are in `space`."""
    most_bytes: int | None = None
    """What work that cannot be cut may take, where no allocator would refuse it."""
    bf16: bool = False
    on_check: Callable[[], None] = lambda: None
    chunks: int = 0
    halvings: int = 0
    _checked_at: float = field(default_factory=time.monotonic)

    def check(self) -> None:
        """Raise if the pass is no longer wanted."""
        if time.monotonic() - self._checked_at > _CHECK_PERIOD_S:
            self.on_check()
            self._checked_at = time.monotonic()

    def precision(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    def placed(self, size: int, make: Callable[[bool], _Result]) -> _Result:
        """`make` is told whether what it makes, of `size` bytes, is to stay on the device."""
        if 0 < size <= self.device_room:
            with suppress(torch.OutOfMemoryError):
                return make(True)
            self.device_room = 0
        return make(False)

    def table(self, rows: int, width: int, resident: bool) -> Tensor:
        if resident:
            return self._counted(torch.zeros(rows, width, device=self.device))
        return torch.from_numpy(self.space.zeros((rows, width), np.float32))

    def keep(self, array: np.ndarray, resident: bool) -> Tensor:
        return self._counted(torch.from_numpy(array).to(self.device)) if resident else torch.from_numpy(array)

    def by_size(
        self, start: int, stop: int, each_bytes: int, compute: Callable[[slice], _Result]
    ) -> Iterator[tuple[slice, _Result]]:
        return self.in_chunks(start, stop, lambda first, size: first + size // max(1, each_bytes), compute)

    def in_chunks(
        self, start: int, stop: int, reach: Callable[[int, int], int], compute: Callable[[slice], _Result]
    ) -> Iterator[tuple[slice, _Result]]:
        """`reach` says where a chunk ends, from its start and its bytes.

        `compute` must change nothing, since a chunk for which memory runs out is done again in halves.
        """
        while start < stop:
            self.check()
            span = slice(start, min(stop, max(start + 1, reach(start, self.chunk_bytes))))
            try:
                results = [compute(span)]
            except (MemoryError, RuntimeError) as error:
                if not _is_out_of_memory(error):
                    raise
                if span.stop == start + 1:
                    raise NoRoom(
                        f"The device {self.device} has no memory left for the work of a single node, which took more "
                        f"than {format_size(self.chunk_bytes)}. Free it of other programs, or raise "
                        "resources.device_memory"
                    ) from None
                self.chunk_bytes, self.halvings = self.chunk_bytes // 2, self.halvings + 1
                continue
            self.chunks, start = self.chunks + 1, span.stop
            yield span, results.pop()

    def _counted(self, tensor: Tensor) -> Tensor:
        def give_back(size: int) -> None:
            self.device_room += size

        self.device_room -= tensor.nbytes
        weakref.finalize(tensor, give_back, tensor.nbytes)
        return tensor


def _is_out_of_memory(error: Exception) -> bool:
    """Only CUDA's allocator has an error class of its own."""
    signs = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)
