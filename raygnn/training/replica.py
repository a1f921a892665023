"""One rank's copy of the model under DDP, whose gradient is the sum over all of a step's shards."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from raygnn.learning.batch import Batch
from raygnn.learning.user_errors import users_code
from raygnn.spec.errors import CollectiveError

# Summing shards in float64 makes the result independent of which rank took which. It doubles the all-reduce,
# so large models go without, and two shards do not need it: a + b is b + a.
MOST_PARAMETERS_IN_FLOAT64 = 4_000_000


class _Objective(nn.Module):
    def __init__(self, network: nn.Module, loss: Callable[[Batch], Tensor]) -> None:
        super().__init__()
        self.network, self._loss = network, loss

    def forward(self, batch: Batch | None) -> Tensor:
        """DDP waits for a gradient of every parameter. Those that the loss does not reach get zeros."""
        zeros = torch.cat([p.view(-1)[:0].float() for p in self.network.parameters() if p.requires_grad]).sum()
        return zeros if batch is None else self._loss(batch) + zeros


class Replica:
    def __init__(self, network: nn.Module, loss: Callable[[Batch], Tensor], shards: int) -> None:
        self._parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        small = sum(parameter.numel() for parameter in self._parameters) <= MOST_PARAMETERS_IN_FLOAT64
        self._sum_dtype = torch.float64 if shards > 2 and small else torch.float32
        self._carried: dict[Tensor, Tensor] = {}
        self._failure: Exception | None = None
        self._ddp = DistributedDataParallel(_Objective(network, loss), forward_sync_buffers=False)
        self._ddp.register_comm_hook(None, self._all_reduce)

    def add(self, batch: Batch, denominator: int) -> Tensor:
        """Add a shard's gradient to this rank's sum, and return the shard's summed loss."""
        with self._ddp.no_sync():
            loss = self._backward(batch, denominator)
        for parameter in self._parameters:
            assert parameter.grad is not None
            if parameter in self._carried:
                self._carried[parameter].add_(parameter.grad)
            else:
                self._carried[parameter] = parameter.grad.to(self._sum_dtype)
        return loss

    def finish(self, batch: Batch | None, denominator: int) -> Tensor:
        """Add this rank's last shard, if it has any, and leave the sum over all ranks in each `grad`."""
        loss = self._backward(batch, denominator)
        self._carried.clear()
        if self._failure is not None:
            raise CollectiveError(f"The all-reduce of the gradients failed: {self._failure}")
        return loss

    def _backward(self, batch: Batch | None, denominator: int) -> Tensor:
        self._ddp.zero_grad()
        loss = self._ddp(batch)
        with users_code():
            (loss / denominator).backward()
        return loss.detach()

    def _all_reduce(self, state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        """Errors are kept for `finish`. Raised inside `backward`, they would look like the model's."""
        buffer = bucket.buffer()
        total = buffer.to(torch.promote_types(buffer.dtype, self._sum_dtype))
        if self._carried:
            total += torch.cat([self._carried[parameter].view(-1) for parameter in bucket.parameters()])

        def store(done: Any) -> Tensor:
            try:
                done.value()
            except Exception as error:
                self._failure = error
            return buffer.copy_(total)

        work: Any = dist.all_reduce(total, async_op=True)
        return work.get_future().then(store)


def average_buffers(module: nn.Module, weight: float, device: torch.device) -> None:
    """Give every rank the same running statistics, weighted by the seeds that each has seen."""
    buffers = [buffer for buffer in module.buffers() if not nn.parameter.is_lazy(buffer) and buffer.is_floating_point()]
    if not buffers or dist.get_world_size() == 1:
        return
    flat = torch.cat([*(buffer.double().flatten() for buffer in buffers), torch.ones(1, device=device)])
    flat = flat * weight if weight else torch.zeros_like(flat)
    try:
        dist.all_reduce(flat)
    except RuntimeError as error:
        raise CollectiveError(f"The all-reduce of the model's buffers failed: {error}") from None
    for buffer, total in zip(buffers, flat[:-1].split([buffer.numel() for buffer in buffers]), strict=True):
        buffer.copy_((total / flat[-1]).view_as(buffer))
