"""Dropout as a function of a key and each row's id, so that it is the same on any worker and any device."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raygnn.device_ops.hashing import LANES, dropout_threshold
from raygnn.device_ops.selection import DTYPES, ops_for, uses_numba
from raygnn.device_ops.with_torch import TorchOps
from raygnn.graph.compiled import kernel, mix
from raygnn.models.cpu.threads import chunks


@dataclass(frozen=True)
class Dropout:
    """Dropout with probability `p`, for rows that have these `ids`."""

    p: float
    key: int | Tensor
    ids: Tensor

    @property
    def scale(self) -> float:
        return 1 / (1 - self.p)

    def mask(self, rows: slice, width: int) -> Tensor:
        return dropout_mask(self.ids[rows], width, self.p, self.key)

    def after_relu_(self, x: Tensor) -> None:
        """Apply a ReLU and then this to a contiguous matrix on a device, in place and unknown to autograd."""
        ops_for(x.device).call(TorchOps.relu_dropout_, x, self.ids[: x.shape[0]], self.p, self.key)


def relu_dropout_(x: Tensor, dropout: Dropout | None) -> Tensor:
    """Apply a ReLU and then any dropout to `x`, in place. No mask is kept for the backward pass."""
    return x.relu_() if dropout is None else _ReluDropout.apply(x, dropout)


class _ReluDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dropout: Dropout) -> Tensor:
        if uses_numba(x.device):
            for rows in chunks(len(x)):
                x[rows].relu_().mul_(dropout.mask(rows, x.shape[1]))
        elif x.is_contiguous() and x.dtype in DTYPES:
            dropout.after_relu_(x)
        else:
            x.relu_().mul_(dropout.mask(slice(0, len(x)), x.shape[1]))
        ctx.scale = dropout.scale
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        """An output is positive exactly where it passed both."""
        return torch.ops.aten.threshold_backward(grads[0], ctx.saved_tensors[0], 0).mul_(ctx.scale), None


def dropout_mask(ids: Tensor, width: int, p: float, key: int | Tensor) -> Tensor:
    """Return a mask with a row for each id. Each entry is 0 with probability `p`, and `1 / (1 - p)` otherwise."""
    if not uses_numba(ids.device):
        return ops_for(ids.device).call(TorchOps.dropout_mask, ids, width, p, key)
    mask = torch.empty(len(ids), width)
    _fill(ids.numpy(), int(key), dropout_threshold(p), np.float32(1 / (1 - p)), mask.numpy())
    return mask


def compile_dropout() -> None:
    dropout_mask(torch.zeros(1, dtype=torch.int64), 1, 0.5, key=0)


@kernel
def _fill(ids: np.ndarray, key: int, threshold: int, kept: np.float32, mask: np.ndarray) -> None:
    words = np.empty(-(-mask.shape[1] // LANES), np.uint64)
    lanes = words.view(np.int16)
    for row in range(len(ids)):
        stream = mix(np.uint64(key), ids[row])
        for word in range(len(words)):
            words[word] = mix(stream, word)
        for column in range(mask.shape[1]):
            mask[row, column] = kept * (lanes[column] >= threshold)
