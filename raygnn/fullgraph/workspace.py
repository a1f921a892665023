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

from raygnn.device_ops.errors import is_out_of_memory
from raygnn.sampling.features.reader import FeatureReader
from raygnn.spec.errors import NoRoom
from raygnn.spec.units import format_size
from raygnn.storage.space import Space

_Result = TypeVar("_Result")
_CHECK_PERIOD_S = 1.0


@dataclass
class Workspace:
    """A trainer's memory for a pass. It allocates the tables, and runs work in chunks of about `chunk_bytes`."""

    device: torch.device
    space: Space
    chunk_bytes: int
    device_room: int = 0
    """Bytes still free for tables on the device. Other tables go to `space`: host memory, then disk."""
    most_bytes: int | None = None
    """The limit for work that cannot be split, such as one node's. It is set where no allocator enforces one."""
    bf16: bool = False
    on_check: Callable[[], None] = lambda: None
    cached: FeatureReader | None = None
    """The reader that sampled training used. Its cache takes some of `space` until the features have been read."""
    chunks: int = 0
    halvings: int = 0
    device_exchanges: int = 0
    """How many layers send their messages from device to device."""
    _cache_bytes: int = 0
    _checked_at: float = field(default_factory=time.monotonic)

    def check(self) -> None:
        """Raise if the pass has been cancelled. It calls `on_check` at most once a second."""
        if time.monotonic() - self._checked_at > _CHECK_PERIOD_S:
            self.on_check()
            self._checked_at = time.monotonic()

    def keep_cache(self, reader: FeatureReader) -> None:
        """Keep as much of a reader's cache as `space` has room for. None is kept if tables cannot make way for it."""
        reader.limit_cache(min(reader.cache_bytes, self.space.limit * self.space.can_spill))
        self.cached, self._cache_bytes = reader, reader.cache_bytes
        self.space.used += self._cache_bytes

    def drop_cache(self) -> None:
        if self.cached is not None:
            self.cached.limit_cache(0)
            self.space.used -= self._cache_bytes
            self.cached = None

    def precision(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    def placed(self, size: int, make: Callable[[bool], _Result]) -> _Result:
        """Return `make(True)` if `size` bytes fit on the device, and otherwise `make(False)`, for the host."""
        if max(1, size) <= self.device_room:
            with suppress(torch.OutOfMemoryError):
                return make(True)
            self.device_room = 0
        return make(False)

    def table(self, rows: int, width: int, resident: bool) -> Tensor:
        """Allocate a table of zeros, on the device if it is to be `resident`."""
        if resident:
            return self._counted(torch.zeros(rows, width, device=self.device))
        return torch.from_numpy(self.space.zeros((rows, width), np.float32))

    def keep(self, array: np.ndarray, resident: bool) -> Tensor:
        """Return `array` as a tensor, on the device if it is to be `resident`."""
        return self._counted(torch.from_numpy(array).to(self.device)) if resident else torch.from_numpy(array)

    def by_size(
        self, start: int, stop: int, each_bytes: int, compute: Callable[[slice], _Result]
    ) -> Iterator[tuple[slice, _Result]]:
        """Like `in_chunks`, for items that all take `each_bytes`."""
        return self.in_chunks(start, stop, lambda first, size: first + size // max(1, each_bytes), compute)

    def in_chunks(
        self, start: int, stop: int, reach: Callable[[int, int], int], compute: Callable[[slice], _Result]
    ) -> Iterator[tuple[slice, _Result]]:
        """Split a range into chunks, and yield each chunk's slice with its result of `compute`.

        `reach(start, size)` returns where a chunk of `size` bytes ends. `compute` must have no side effects, since
        after an out-of-memory error it is called again with chunks of half the size.
        """
        while start < stop:
            self.check()
            span = slice(start, min(stop, max(start + 1, reach(start, self.chunk_bytes))))
            try:
                results = [compute(span)]
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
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
        """Subtract the tensor from `device_room` until it is freed."""

        def give_back(size: int) -> None:
            self.device_room += size

        self.device_room -= tensor.nbytes
        weakref.finalize(tensor, give_back, tensor.nbytes)
        return tensor
