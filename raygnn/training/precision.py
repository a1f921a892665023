"""Which `training.precision` a device can compute in, and torch's process-wide setting for float32 products."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch

_AMPERE = 8  # The first compute capability whose tensor cores take bfloat16 and TF32.
MATMUL_BACKENDS: tuple[Any, ...] = torch.backends.cuda.matmul, cast(Any, torch.backends.mkldnn).matmul


def use_precision(wanted: str, device: torch.device) -> str:
    """Set this process up for `wanted`, or for `fp32` if the device has no instructions for it. Return which."""
    precision = wanted if has_instructions(wanted, device) else "fp32"
    if device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    return precision


def has_instructions(precision: str, device: torch.device) -> bool:
    """Tell whether the hardware multiplies in `precision`. Emulated bfloat16 is many times slower than float32."""
    if precision == "fp32":
        return True
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= _AMPERE
    if precision == "tf32":
        return False
    if platform.machine() in ("aarch64", "arm64"):
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


@contextmanager
def full_float32() -> Iterator[None]:
    """Multiply float32 matrices in full precision inside the block, and then restore torch's settings.

    torch has one setting for all backends and one for each. It refuses to read the first while they disagree, so the
    others are saved and cleared before it is read.
    """
    for_each = [backend.fp32_precision for backend in MATMUL_BACKENDS]
    for backend in MATMUL_BACKENDS:
        backend.fp32_precision = "ieee"
    for_all = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(for_all)
        for backend, value in zip(MATMUL_BACKENDS, for_each, strict=True):
            backend.fp32_precision = "none"  # It follows `torch.backends.fp32_precision` again, if it did before.
            if backend.fp32_precision != value:
                backend.fp32_precision = value
