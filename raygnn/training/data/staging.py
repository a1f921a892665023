"""Copies batches from NumPy to the device, on a side stream, so that the copies overlap with computing."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from raygnn.telemetry.metering import Phase

_Name = TypeVar("_Name", bound=Hashable)
_HEADROOM = 1.125  # shards differ in size, so a buffer that must grow grows a little further
_ALIGNMENT = 16  # Triton compiles another kernel for an address that is not a multiple of this.


class Staging:
    """A staging area: the host buffers, pinned on CUDA, through which one batch at a time goes to the device."""

    def __init__(self, device: torch.device, *, side_stream: bool = True) -> None:
        """Without `side_stream`, the copies take their turn on the compute stream."""
        self.device, self._cuda, self._side_stream = device, device.type == "cuda", side_stream
        self.crosses_bus = device.type != "cpu"
        """Whether sending copies. If so, arrays go together and rows keep their stored dtype. A CPU shares memory."""
        self._queued: torch.cuda.Event | None = None
        self._buffers: dict[int, Tensor] = {}

    def matrix(self, slot: int, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return a host matrix to fill. The next call for `slot` returns the same memory."""
        self.finish()
        if slot not in self._buffers or len(self._buffers[slot]) < rows:
            self._buffers.pop(slot, None)
            self._buffers[slot] = torch.empty(int(rows * _HEADROOM), width, dtype=dtype, pin_memory=self._cuda)
        return self._buffers[slot][:rows]

    @contextmanager
    def loading(self) -> Iterator[None]:
        """The block in which to send and sample. Call `finish` or `join` before the results are used."""
        if not self._cuda:
            yield
        elif not self._side_stream:
            yield
            self._queued = _compute_stream(self.device).record_event()
        else:
            torch.cuda.set_device(self.device)  # Each thread starts on GPU 0, and would open a context there.
            with torch.cuda.stream(stream := _side_stream(self.device)):
                yield
                self._queued = stream.record_event()

    def finish(self) -> None:
        """Make this thread wait for the last `loading` block's work."""
        if self._queued is not None and not self._queued.query():
            with Phase("copy"):
                self._queued.synchronize()

    def join(self) -> None:
        """Make the compute stream wait for the last `loading` block's work. The host does not wait."""
        if self._queued is not None:
            _compute_stream(self.device).wait_event(self._queued)

    def hand_over(self, tensor: Tensor) -> Tensor:
        """Mark a tensor made in `loading` as used by the compute stream, so that its memory is not reused too early."""
        if self._cuda and self._side_stream:
            tensor.record_stream(_compute_stream(self.device))
        return tensor

    def send(self, values: np.ndarray | Tensor) -> Tensor:
        """Start copying `values` to the device, and return the tensor there."""
        tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.require(values, requirements="W"))
        if not self.crosses_bus:
            return tensor
        with Phase("copy"):
            return self.hand_over(
                (tensor.pin_memory() if self._cuda else tensor).to(self.device, non_blocking=True, copy=True)
            )

    def send_all(self, arrays: Mapping[_Name, np.ndarray | None]) -> dict[_Name, Tensor]:
        """Send those of `arrays` that are not None, in one copy."""
        given = {name: each for name, each in arrays.items() if each is not None}
        if not self.crosses_bus:
            return {name: self.send(each) for name, each in given.items()}
        spans, size = {}, 0
        for name, each in given.items():
            spans[name] = slice(size, size + each.nbytes)
            size += -(-each.nbytes // _ALIGNMENT) * _ALIGNMENT
        packed = torch.empty(size, dtype=torch.uint8, pin_memory=self._cuda)  # torch reuses it once it has been read
        raw = packed.numpy()
        for name, each in given.items():
            raw[spans[name]].view(each.dtype).reshape(each.shape)[...] = each
        sent = self.send(packed)
        return {
            name: sent[spans[name]].view(getattr(torch, each.dtype.name)).view(each.shape)
            for name, each in given.items()
        }


def to_host(tensor: Tensor) -> np.ndarray:
    """Wait for the current stream, and return a tensor's values."""
    return tensor.cpu().numpy()


def start_to_host(tensor: Tensor) -> Callable[[], list[Any]]:
    """Queue a copy of a small tensor. Return a function that waits for its values, and for no later kernel."""
    if not tensor.is_cuda:
        return tensor.tolist
    copy, arrived = tensor.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()

    def wait() -> list[Any]:
        arrived.synchronize()
        return copy.tolist()

    return wait


def as_stored(matrix: Tensor) -> np.ndarray:
    """View a host matrix as `FeatureReader.dense` fills it, with 16-bit values as `uint16` bits."""
    return matrix.numpy() if matrix.dtype == torch.float32 else matrix.view(torch.int16).numpy().view(np.uint16)


@cache
def _compute_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.default_stream(device)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the stream that all staging areas share. It has priority, since the host waits for its small kernels."""
    return torch.cuda.Stream(device, priority=-1)
