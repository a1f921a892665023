"""Batch norm's running statistics, kept the same on every trainer however many there are."""

import torch
from torch import nn

from raygnn.training.distributed.group import Group


class RunningStatistics:
    """Every shard updates them from where the last step left them. The step's are the mean of its shards'."""

    def __init__(self, module: nn.Module) -> None:
        norms = [layer for layer in module.modules() if isinstance(layer, nn.modules.batchnorm._NormBase)]
        self._buffers = [each for norm in norms for each in norm.buffers() if not nn.parameter.is_lazy(each)]

    def __bool__(self) -> bool:
        return bool(self._buffers)

    def open(self) -> None:
        self._before = self._read()
        self._total = torch.zeros_like(self._before)

    def add_shard(self, seeds: int) -> None:
        """Keep what a shard has made of them, and put them back. So a step that is given up leaves no trace."""
        self._total += seeds * self._read()
        self._write(self._before)

    def close(self, group: Group, seeds: int) -> None:
        """`seeds` are those of the whole step."""
        group.start_sum(self._total)()
        self._write(self._total / seeds)

    def _read(self) -> torch.Tensor:
        return torch.cat([buffer.double().flatten() for buffer in self._buffers])

    def _write(self, values: torch.Tensor) -> None:
        for buffer, part in zip(self._buffers, values.split([each.numel() for each in self._buffers]), strict=True):
            buffer.copy_((part if buffer.is_floating_point() else part.round()).view_as(buffer))
