"""One trainer's copy of the model under DDP, whose gradient is the sum over all of a step's shards.

DDP buckets the gradients, and passes each bucket to a communication hook as the backward pass completes it. The hook
starts the all-reduce on the current generation's group. DDP itself is given a group of one rank, so it outlives every
generation and starts no collective of its own that could hang on a lost peer.
"""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from raygnn.device_ops.selection import uses_numba
from raygnn.models.batch import Batch
from raygnn.models.user.errors import users_code
from raygnn.planning.memory.footprint import MOST_PARAMETERS_IN_FLOAT64
from raygnn.telemetry.metering import Phase
from raygnn.training.data.staging import start_to_host
from raygnn.training.distributed.group import Group

_OWN_BUFFERS: dict[str, Any] = {"forward_sync_buffers" if torch.__version__ >= "2.13" else "broadcast_buffers": False}


def _group_of_one() -> dist.ProcessGroup:
    """Return a process group of one rank. It is not registered with torch, whose default group may be the user's."""
    store, kind, gloo = dist.HashStore(), dist.ProcessGroup.BackendType.GLOO, cast(Any, dist.ProcessGroupGloo)
    options = gloo._Options()
    options._devices, options._threads = [gloo.create_device(hostname="127.0.0.1")], 1
    group, backend = dist.ProcessGroup(store, 0, 1), gloo(store, 0, 1, options)
    group._set_default_backend(kind)
    for device in ("cpu", "cuda"):
        group._register_backend(torch.device(device), kind, backend)
    return group


class _Reaching(torch.autograd.Function):
    """Passes a loss through. Its backward pass also reaches the parameters that the loss does not."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters
        return loss.view_as(loss)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        # Autograd leaves any stride on a dimension of size 1, and DDP warns of that. Zeros to add to set the strides.
        return *grads, *(torch.zeros_like(each) if 1 in each.shape else None for each in ctx.parameters)


class _Objective(nn.Module):
    """The module that DDP wraps. It returns a batch's loss."""

    def __init__(self, network: nn.Module, loss: Callable[[Batch], Tensor], device: torch.device) -> None:
        super().__init__()
        self.network, self._loss = network, loss
        self.trainable = [each for each in network.parameters() if each.requires_grad]
        if not self.trainable:  # Only embeddings are learned. DDP needs a parameter, and the losses need its bucket.
            self.placeholder = nn.Parameter(torch.zeros(1, device=device))
            self.trainable = [self.placeholder]

    def forward(self, batch: Batch | None) -> Tensor:
        """Return the loss, or a zero, as a function of every parameter, since DDP waits for a gradient of each."""
        if batch is None:
            return torch.cat([each.view(-1)[:0].float() for each in self.trainable]).sum()
        return _Reaching.apply(self._loss(batch), *self.trainable)


class Replica:
    """Computes a step's gradient: call `open`, then `add` for each of this trainer's shards, then `close`.

    A step that is abandoned needs no clean-up, unless its backward pass raised.
    """

    def __init__(self, network: nn.Module, loss: Callable[[Batch], Tensor], shards: int, device: torch.device) -> None:
        self._parameters = (objective := _Objective(network, loss, device)).trainable
        small = sum(parameter.numel() for parameter in self._parameters) <= MOST_PARAMETERS_IN_FLOAT64
        self._sum_dtype = torch.float64 if shards > 2 and small else torch.float32
        # Copying gradients to DDP's buckets takes a launch for each, but saves memory, which a large model needs.
        self._may_skip_buckets = small and not uses_numba(device)
        self._losses = torch.zeros(shards, device=self._parameters[0].device)
        self._wrap(objective)

    def abandon_backward(self) -> None:
        """Start afresh after a backward pass that may have stopped half-way, which DDP does not survive."""
        self._ddp._remove_autograd_hooks()
        self._wrap(self._ddp.module)

    @torch.enable_grad()
    def _wrap(self, objective: nn.Module) -> None:
        self._ddp = DistributedDataParallel(
            objective, process_group=_group_of_one(), init_sync=False, gradient_as_bucket_view=True, **_OWN_BUFFERS
        )
        # DDP holds the hook's state where Python's collector cannot see it, so a strong reference would never be freed.
        self._ddp.register_comm_hook(weakref.proxy(self), Replica._start_sum)
        # DDP lays its buckets out anew, once, in the order of its first gradients. Let that be the same everywhere.
        for _ in range(2):
            self.open(None, 1)
            self.add(None, last=True)
        self._ddp.zero_grad()

    def open(self, group: Group | None, denominator: int) -> None:
        """Begin a step, whose loss is divided by `denominator` and whose gradients are summed over `group`."""
        self._group, self._denominator = group, denominator
        self._carried: dict[Tensor, Tensor] = {}
        self._sums: list[tuple[list[Tensor], Tensor, Callable[[], None]]] = []
        self._own_losses: Callable[[], list[float]] | None = None
        """Returns a lone trainer's losses. With no sum to make, it need not wait for its GPU's backward pass."""
        self._losses.zero_()

    def add(self, batch: Batch | None, *, last: bool) -> None:
        """Add a shard's gradient to this trainer's sum. A trainer without shards adds None."""
        is_alone = self._group is not None and self._group.size == 1
        is_whole = last and is_alone and not self._carried and self._may_skip_buckets
        with nullcontext() if last and not is_whole else self._ddp.no_sync():
            with Phase("forward"):
                for parameter in self._parameters:  # `zero_grad` would walk every module, which a short step feels.
                    parameter.grad = None
                loss = self._ddp(batch)
                if batch is not None:
                    self._losses[batch.shard] = loss.detach()
                if last and is_alone:
                    self._own_losses = start_to_host(self._losses)
            with Phase("backward"):
                # Autograd's own thread for a GPU would have to be woken, and then to win the GIL for each function.
                with users_code(), torch.autograd.set_multithreading_enabled(False):
                    (loss / self._denominator).backward()
                if is_whole or not last:
                    self._complete_gradients()
                if not last:
                    self._carry()

    def _complete_gradients(self) -> None:
        """Give every parameter a gradient of its own, as DDP's buckets do. Autograd may give several the same one."""
        seen = set[int]()
        for parameter in self._parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            elif parameter.grad.data_ptr() in seen:
                parameter.grad = parameter.grad.clone()
            seen.add(parameter.grad.data_ptr())

    def _carry(self) -> None:
        for parameter in self._parameters:
            assert parameter.grad is not None
            if parameter in self._carried:
                self._carried[parameter].add_(parameter.grad)
            else:
                self._carried[parameter] = parameter.grad.to(self._sum_dtype)

    def close(self) -> list[float]:
        """Leave the sum over all ranks in each `grad`, and return the summed loss of every shard of the step."""
        losses = self._losses
        for parameters, total, wait in self._sums:
            wait()
            sizes = [parameter.numel() for parameter in parameters]
            *parts, losses = total.split([*sizes, len(total) - sum(sizes)])
            summed = [part.view_as(parameter) for parameter, part in zip(parameters, parts, strict=True)]
            torch._foreach_copy_([cast(Tensor, parameter.grad) for parameter in parameters], summed)
        self._carried, self._sums = {}, []
        return (self._own_losses or losses.tolist)()

    def _start_sum(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        """DDP's hook: all-reduce a bucket. The losses go with the last, so any surviving rank has them all."""
        buffer, parameters = bucket.buffer(), bucket.parameters()
        if self._group is not None and (self._group.size > 1 or self._carried):  # Otherwise the bucket is the sum.
            dtype, losses = torch.promote_types(buffer.dtype, self._sum_dtype), self._losses
            total = buffer.new_empty(len(buffer) + len(losses) * bucket.is_last(), dtype=dtype)
            total[: len(buffer)], total[len(buffer) :] = buffer, losses[: len(total) - len(buffer)]
            if self._carried:
                total[: len(buffer)] += torch.cat([self._carried[parameter].view(-1) for parameter in parameters])
            self._sums.append((parameters, total, self._group.start_sum(total)))
        unchanged: torch.futures.Future[Tensor] = torch.futures.Future()
        unchanged.set_result(buffer)
        return unchanged


def average_buffers(module: nn.Module, weight: float, group: Group, device: torch.device) -> None:
    """Give every rank the same running statistics, weighted by the seeds that each has seen."""
    buffers = [buffer for buffer in module.buffers() if not nn.parameter.is_lazy(buffer) and buffer.is_floating_point()]
    if not buffers or group.size == 1:
        return
    flat = torch.cat([*(buffer.double().flatten() for buffer in buffers), torch.ones(1, device=device)])
    flat = flat * weight if weight else torch.zeros_like(flat)
    group.start_sum(flat)()
    for buffer, total in zip(buffers, flat[:-1].split([buffer.numel() for buffer in buffers]), strict=True):
        buffer.copy_((total / flat[-1]).view_as(buffer))
