"""Replays a network's forward and backward passes as two CUDA graphs, on padded batches.

Launching a small model's kernels one by one takes the host twice as long as the GPU needs to run them.
"""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from raygnn.device_ops.graphs import capture
from raygnn.models.batch import Batch
from raygnn.models.networks import Encoded, Network
from raygnn.spec.units import GB
from raygnn.telemetry import metering
from raygnn.training.data.device.padding import Padding, can_pad
from raygnn.training.data.staging import Staging

Autocast = Callable[[], AbstractContextManager[object]]

_log = logging.getLogger(__name__)
_MOST_SAVED = 1.5 * GB  # of activations. With more, the GPU is busy anyway, and the padding would only add to that.
_SAVED_SHARE = 0.04  # of the device's memory. The graphs keep about twice that, beside what other steps take.
_TOLERANCE = 0.05  # of the norm of the outputs and of the gradients, which allows for bf16


def capture_network(network: Network, example: Batch, autocast: Autocast, budget: int) -> "CapturedNetwork | None":
    """Capture a network that has a `replay_token`, for batches like `example`. Return None if it cannot gain.

    Nothing else may run on the device meanwhile.
    """
    if not can_pad(example):
        return None
    device, parameters = example.edges[0].source.device, [each for each in network.parameters() if each.requires_grad]
    try:
        before = _allocated(device)
        with autocast():
            out = network(example)[0]
        if not parameters or _allocated(device) - before > min(_MOST_SAVED, _SAVED_SHARE * budget):
            return None
        expected, captured = _with_gradients(out, parameters), CapturedNetwork(network, example, autocast)
        if not captured.takes(example) or not all(each.isfinite().all() for each in expected):
            return None
        found = _with_gradients(captured(example)[0][: len(out)], parameters)
        if all((one - other).norm() <= _TOLERANCE * other.norm() for one, other in zip(found, expected, strict=True)):
            return captured
        problem = "that gave another result"
    except Exception as error:  # If the model itself is at fault, its first step reports that.
        problem = f"capturing it raised {type(error).__name__}: {error}"
    _log.warning("A trainer runs its model without a CUDA graph, which is slower, since %s", problem)
    return None


class CapturedNetwork:
    """Stands for a network in training, for the batches that it `takes`. Each call's backward pass precedes the next.

    On a CPU nothing is captured, and each call runs the network on the padded batch.
    """

    def __init__(self, network: Network, example: Batch, autocast: Autocast) -> None:
        self._network, self._autocast, self._padding = network, autocast, Padding(example)
        self._module = _WithToken(network)
        self._device, self._all = example.edges[0].source.device, list(network.parameters())
        # DDP ties the parameters' autograd nodes to the compute stream, which a capture must not touch.
        named = self._module.named_parameters() if self._device.type == "cuda" else ()
        self._aliases: dict[str, Tensor] = {
            name: nn.Parameter(each.detach(), each.requires_grad) for name, each in named
        }
        self._parameters, self._inputs = (
            [each for each in given if each.requires_grad] for given in (self._all, self._aliases.values() or self._all)
        )
        self._gradients: Sequence[Tensor | None] = ()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._padding.fill(example)
        self._state = self._present_state() if self._capture() else None

    def takes(self, batch: Batch) -> bool:
        return self._state is not None and self._padding.takes(batch) and self._present_state() == self._state

    def __call__(self, batch: Batch) -> Encoded:
        """Return the network's outputs, with some more rows after the seeds'."""
        self._padding.fill(batch)
        metering.count(replayed_shards=1)
        return {0: _Replay.apply(self, *self._parameters)}

    def replay_forward(self) -> Tensor:
        (self._graphs[0].replay if self._graphs else self._forward)()
        return self._out.detach()

    def replay_backward(self, gradient: Tensor) -> list[Tensor | None]:
        """Return copies of the gradients, which autograd may keep as the parameters' own."""
        self._out_gradient.copy_(gradient)
        (self._graphs[1].replay if self._graphs else self._backward)()
        copies = iter(torch._foreach_mul([each for each in self._gradients if each is not None], 1))
        return [None if each is None else next(copies) for each in self._gradients]

    def _present_state(self) -> tuple[object, ...]:
        """An optimiser may give a parameter other memory, which the graphs would not read."""
        return self._network.replay_token(), *((each.data_ptr(), each.requires_grad) for each in self._all)

    def _capture(self) -> bool:
        """Rehearse, and capture unless the passes wait for the device or draw from torch's generator."""
        on_gpu, staging = self._device.type == "cuda", Staging(self._device)
        with _apart(staging), warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            state = _generator_state(self._device)
            self._forward()  # Triton compiles here, and its kernels are checked.
            self._out_gradient = torch.zeros_like(self._out)
            self._backward()
            with _warning_of_waits(on_gpu):
                warned.clear()
                self._forward()
                self._backward()
            is_hindered = any(word in str(each.message) for each in warned for word in ("synchroniz", "untrimmed"))
            if is_hindered or not torch.equal(state, _generator_state(self._device)):
                return False
            if on_gpu:
                forward = capture(self._forward)
                self._graphs = [forward, capture(self._backward, forward.pool())]
                torch.cuda.empty_cache()  # No other stream could use what the rehearsal has left.
        return True

    @torch.enable_grad()
    def _forward(self) -> None:
        with self._autocast():
            self._out, self._trace = torch.func.functional_call(self._module, self._aliases, (self._padding.padded(),))

    def _backward(self) -> None:
        with torch.autograd.set_multithreading_enabled(False):
            self._gradients = torch.autograd.grad(self._out, self._inputs, self._out_gradient, allow_unused=True)


class _WithToken(nn.Module):
    """Also returns the token under the aliases. That of a user's model is a trace, whose constants the graphs read."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: Batch) -> tuple[Tensor, object]:
        return self.network(batch)[0], self.network.replay_token()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, captured: CapturedNetwork, *parameters: Tensor) -> Tensor:
        ctx.captured = captured
        return captured.replay_forward()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, *ctx.captured.replay_backward(grads[0])


def _with_gradients(out: Tensor, parameters: list[nn.Parameter]) -> tuple[Tensor, Tensor]:
    """Return the outputs, and the gradients of an arbitrary weighted sum of them."""
    weights = torch.arange(out.numel(), device=out.device).cos().view_as(out).to(out.dtype)
    with torch.autograd.set_multithreading_enabled(False):
        gradients = torch.autograd.grad(out, parameters, weights, allow_unused=True, materialize_grads=True)
    return out.detach().float(), torch.cat([each.flatten().float() for each in gradients])


@contextmanager
def _apart(staging: Staging) -> Iterator[None]:
    """Run the block on the side stream, as a capture must, and with nothing queued before or after it."""
    wait = torch.cuda.synchronize if staging.device.type == "cuda" else torch.cpu.synchronize
    wait()
    try:
        with staging.loading():
            yield
    finally:
        wait()


@contextmanager
def _warning_of_waits(on_gpu: bool) -> Iterator[None]:
    if not on_gpu:
        yield
        return
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def _allocated(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


def _generator_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
