"""Dropout as a function of a key and each row's id, so that it is the same on any worker and any device."""

import numpy as np
import torch
from torch import Tensor

from raygnn.graph import compiled
from raygnn.graph.compiled import kernel, mix

_LANES, _LANE_BITS = 4, 16  # one 64-bit random number decides four columns


def dropout_mask(ids: Tensor, width: int, p: float, key: int) -> Tensor:
    """Return a mask with a row for each id. Each entry is 0 with probability `p`, and `1 / (1 - p)` otherwise."""
    if ids.device.type != "cpu":
        return mask_with_torch(ids, width, p, key)
    mask = torch.empty(len(ids), width)
    _fill(ids.numpy(), key, _threshold(p), np.float32(1 / (1 - p)), mask.numpy())
    return mask


def compile_kernel() -> None:
    dropout_mask(torch.zeros(1, dtype=torch.int64), 1, 0.5, key=0)


def mask_with_torch(ids: Tensor, width: int, p: float, key: int) -> Tensor:
    """Compute the mask with torch operations, on any device. It equals the Numba kernel's to the last bit."""
    words = torch.arange(-(-width // _LANES), device=ids.device)
    lanes = _mix(_mix(key, ids)[:, None], words).view(torch.int16)[:, :width]
    return (lanes >= _threshold(p)).float().mul_(1 / (1 - p))


def _threshold(p: float) -> int:
    """Return the int16 below which a uniform 16-bit random number falls with probability `p`."""
    return min(round(p * 2**_LANE_BITS), 2**_LANE_BITS - 1) - 2 ** (_LANE_BITS - 1)


def _mix(key: Tensor | int, counter: Tensor) -> Tensor:
    """Compute the hash `compiled.mix` in int64, since torch has no arithmetic for uint64."""

    def signed(constant: int) -> int:
        return constant - 2**64 if constant >= 2**63 else constant

    def folded(bits: Tensor, shift: int) -> Tensor:
        return bits ^ ((bits >> shift) & ((1 << (64 - shift)) - 1))

    bits = key + (counter + 1) * signed(compiled.GOLDEN)
    for shift, multiplier in compiled.MIX_ROUNDS:
        bits = folded(bits, shift) * signed(multiplier)
    return folded(bits, compiled.MIX_LAST_SHIFT)


@kernel
def _fill(ids: np.ndarray, key: int, threshold: int, kept: np.float32, mask: np.ndarray) -> None:
    words = np.empty(-(-mask.shape[1] // _LANES), np.uint64)
    lanes = words.view(np.int16)
    for row in range(len(ids)):
        stream = mix(np.uint64(key), ids[row])
        for word in range(len(words)):
            words[word] = mix(stream, word)
        for column in range(mask.shape[1]):
            mask[row, column] = kept * (lanes[column] >= threshold)
