"""Chooses between the Triton kernels and plain torch. A kernel is used only after it has matched on this device."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from raygnn.device_ops.with_torch import TorchOps

_log = logging.getLogger(__name__)
_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2}  # of the largest value, since sums are ordered differently
DTYPES = tuple(_TOLERANCE)
"""The types in which the kernels compute results."""


class DeviceOps:
    """The operations for one device: Triton's until one of them fails, and from then on torch's."""

    def __init__(self, triton: TorchOps | None, why_torch: str | None = None) -> None:
        self._triton, self._torch = triton, TorchOps()
        self.why_torch = why_torch
        """Why a device that could run Triton's kernels does not."""
        self._matched: set[tuple[Any, ...]] = set()

    @property
    def unchecked(self) -> TorchOps:
        """The operations for a caller that checks its results itself, and calls `give_up_triton` if they are wrong."""
        return self._triton or self._torch

    def give_up_triton(self, reason: str) -> bool:
        """Use plain torch from now on. Return whether that is a change."""
        had_triton, self._triton = self._triton is not None, None
        if had_triton:
            self.why_torch = reason
            _log.warning("A trainer uses torch operations, which are slower, in place of Triton kernels: %s", reason)
        return had_triton

    def call(self, operation: Callable[..., Tensor], first: Tensor, *rest: Any) -> Tensor:
        """Run a method of `TorchOps` that returns one tensor, and changes no argument but `first`.

        The first call for each dtype and width, which Triton compiles separately, runs both versions and compares them.
        """
        name = operation.__name__
        variant = (name, first.dtype, first.shape[1:], *map(_variant, rest))
        if self._triton is None or variant in self._matched:
            return getattr(self.unchecked, name)(first, *rest)
        changes_first, found = name.endswith("_"), None
        try:
            found = getattr(self._triton, name)(first.clone() if changes_first else first, *rest)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton needs a C compiler and a recent GPU, and fails in many ways without them.
            self.give_up_triton(f"{name} raised {type(error).__name__}: {error}")
        expected = operation(self._torch, first, *rest)
        if found is None or not expected.numel() or not expected.isfinite().all():
            return expected
        if not (found - expected).abs().max() <= _TOLERANCE[expected.dtype] * expected.abs().max():
            self.give_up_triton(f"{name} gave another result")
            return expected
        self._matched.add(variant)
        # This is what every later call will give, so that a result does not depend on when its trainer started.
        return first.copy_(found) if changes_first else found


def _variant(argument: Any) -> Any:
    """Return what a kernel is compiled for of an argument. That leaves out a tensor's length, and a random key."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.shape[1:]
    return None if isinstance(argument, int) and argument >= 2**32 else argument


_by_device: dict[torch.device, DeviceOps] = {}
_ON_CPU = DeviceOps(None)


def ops_for(device: torch.device) -> DeviceOps:
    """Return the operations for `device`. Triton comes with torch's CUDA builds for Linux, and runs only on GPUs."""
    if device.type == "cuda" and device not in _by_device:
        _by_device[device] = _load_triton()
    return _by_device.get(device, _ON_CPU)


def uses_numba(device: torch.device) -> bool:
    """Tell whether models on `device` use the Numba kernels, which are the fastest on a CPU."""
    return ops_for(device) is _ON_CPU


@contextmanager
def without_numba() -> Iterator[None]:
    """Have models on the CPU run as on a GPU without Triton, so that the memory of such a step can be measured."""
    cpu = torch.device("cpu")
    earlier, _by_device[cpu] = ops_for(cpu), DeviceOps(None)
    try:
        yield
    finally:
        _by_device[cpu] = earlier


def _load_triton() -> DeviceOps:
    if find_spec("triton") is None:
        return DeviceOps(None, "Triton is not installed")
    try:
        from raygnn.device_ops.with_triton import TritonOps
    except Exception as error:
        _log.warning("A trainer uses torch operations, which are slower, since Triton does not load: %s", error)
        return DeviceOps(None, f"Triton does not load: {error}")
    return DeviceOps(TritonOps())
