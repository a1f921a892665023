"""Helpers to build a throw-away copy of a user's model in little memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_LARGE, _MOST_FILLED = 2**24, 2**16  # values
_FACTORIES = torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn
_FILLS = {"normal_", "uniform_", "kaiming_uniform_", "constant_", "fill_", "zero_"}


def is_large(values: Tensor) -> bool:
    """Tell whether a tensor is too large for a trial to fill it or to find its gradient."""
    return values.numel() >= _LARGE


class SparingMemory(TorchFunctionMode):
    """A torch mode that skips initialising large tensors. They stay zeros, which take no memory until written."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES and "out" not in kwargs:
            like = func(*args, **kwargs | {"device": "meta", "pin_memory": False})
            if is_large(like):
                zeros = torch.from_numpy(np.zeros(like.nbytes, np.uint8)).view(like.dtype).view(like.shape)
                return zeros.requires_grad_(like.requires_grad)
        elif getattr(func, "__name__", "") in _FILLS:
            target = args[0] if args else kwargs.get("tensor")
            if isinstance(target, Tensor) and is_large(target):
                return target
        return func(*args, **kwargs)


@torch.no_grad()
def replace_zeros(module: nn.Module) -> None:
    """Randomise the start of each parameter that is near zero there, since it would hide whatever it multiplies."""
    for parameter in module.parameters():
        if not nn.parameter.is_lazy(parameter) and parameter.is_floating_point() and parameter.is_contiguous():
            first = parameter.view(-1)[:_MOST_FILLED]
            if not (first.abs() > 1e-3).any():
                first.uniform_(0.05, 0.3)
