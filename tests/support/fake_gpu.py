"""Lets code run on fake CUDA tensors under a CPU build of torch."""

import torch
from torch.overrides import TorchFunctionMode

aten = torch.ops.aten


def _get(tensor, index):
    index, dim = index if isinstance(index, tuple) else (index,), 0
    for at, each in enumerate(index):
        if each is ...:
            dim = tensor.dim() - sum(later is not None for later in index[at + 1 :]) - 1
        elif each is None:
            tensor = tensor.unsqueeze(dim)
        elif isinstance(each, slice):
            tensor = aten.slice(tensor, dim, each.start, each.stop)
        elif isinstance(each, int):
            tensor, dim = tensor.select(dim, each), dim - 1
        else:
            tensor = tensor.index_select(dim, each)
        dim += 1
    return tensor


def _set(tensor, index, value):
    assert value.device == tensor.device
    aten.copy_(_get(tensor, index), value)


_OPERATORS = {
    torch.Tensor.__getitem__: _get,
    torch.Tensor.__setitem__: _set,
    torch.Tensor.__invert__: aten.bitwise_not,
    torch.Tensor.contiguous: aten.contiguous,
    torch.Tensor.copy_: aten.copy_,
}


class Indexing(TorchFunctionMode):
    """A CPU build of torch refuses `[]` and a few methods on a fake GPU, so this calls the operators behind them."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return _OPERATORS.get(function, function)(*args, **kwargs or {})
