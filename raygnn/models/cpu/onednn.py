"""Matrix products of one chunk of rows on a CPU, by oneDNN where that is faster.

torch multiplies float32 with MKL, which leaves AVX-512 unused on AMD's processors. oneDNN is as fast elsewhere, and
adds the bias and the ReLU for nothing. It generates and keeps code for each new shape, so a shorter chunk goes to MKL
or, in bfloat16, is padded to one of a few lengths.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from raygnn.models.cpu.threads import chunk_rows

_PADDED_LENGTHS = 4


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, relu: bool = False) -> Tensor:
    """Return `x Wᵀ + b`, through a ReLU if asked. All three have one dtype."""
    if _is_for_onednn(x, weight):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "relu" if relu else "none", [], "")
    with torch.autocast("cpu", enabled=False):
        out = F.linear(x, weight, bias) if x.dtype == torch.float32 else F.linear(_padded(x), weight, bias)[: len(x)]
    return out.relu_() if relu else out


def add_weight_gradient(total: Tensor, x: Tensor, gradient: Tensor) -> None:
    """Add `xᵀ gradient` to `total`, which is float32. That is the transposed gradient of `linear`'s weight."""
    if x.dtype != total.dtype:
        total.add_(_padded(x).t() @ _padded(gradient))  # torch gives bfloat16 to oneDNN itself, without transposing.
    elif not _is_for_onednn(x, gradient):
        total.addmm_(x.t(), gradient)
    elif x.shape[1] <= gradient.shape[1]:  # The first operand is copied to transpose it, so it is the narrower.
        total.add_(torch.ops.mkldnn._linear_pointwise(x.t(), gradient.t(), None, "none", [], ""))
    else:
        total.add_(torch.ops.mkldnn._linear_pointwise(gradient.t(), x.t(), None, "none", [], "").t())


def _padded(x: Tensor) -> Tensor:
    missing = -x.shape[0] % (chunk_rows() // _PADDED_LENGTHS)
    return F.pad(x, (0, 0, 0, missing)) if missing else x


def _is_for_onednn(x: Tensor, other: Tensor) -> bool:
    return x.shape[0] == chunk_rows() and x.numel() > 0 and other.numel() > 0 and _supports(x.dtype)


@cache
def _supports(dtype: torch.dtype) -> bool:
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return bool(has_both and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()))
