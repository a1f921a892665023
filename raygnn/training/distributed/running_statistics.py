"""Batch norm's running statistics, kept the same on every trainer however many there are."""

import torch
from torch import nn

from raygnn.training.distributed.group import Group


class RunningStatistics:
    """Makes batch norm's buffers after a step the mean, weighted by seeds, of what each shard alone would make them.

    Call `open`, then `add_shard` after each shard's forward pass, then `close`.
    """

    def __init__(self, module: nn.Module) -> None:
        norms = [layer for layer in module.modules() if isinstance(layer, nn.modules.batchnorm._NormBase)]
        self._buffers = [each for norm in norms for each in norm.buffers() if not nn.parameter.is_lazy(each)]

    def __bool__(self) -> bool:
        return bool(self._buffers)

    def open(self) -> None:
        self._before = self._read()
        self._total = torch.zeros_like(self._before)

    def add_shard(self, seeds: int) -> None:
        """Record a shard's update of the buffers, and restore them. So an abandoned step leaves no trace."""
        self._total += seeds * self._read()
        self._write(self._before)

    def close(self, group: Group, seeds: int) -> None:
        """All-reduce the updates, and write their mean to the buffers. `seeds` is the whole step's number."""
        group.start_sum(self._total)()
        self._write(self._total / seeds)

    def _read(self) -> torch.Tensor:
        return torch.cat([buffer.double().flatten() for buffer in self._buffers])

    def _write(self, values: torch.Tensor) -> None:
        for buffer, part in zip(self._buffers, values.split([each.numel() for each in self._buffers]), strict=True):
            buffer.copy_((part if buffer.is_floating_point() else part.round()).view_as(buffer))
