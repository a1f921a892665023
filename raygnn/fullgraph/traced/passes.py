"""One trainer's share of a pass over the whole graph, forward and backward.

Only the tables between stages must be kept. The backward pass recomputes each chunk of a stage, as activation
checkpointing does, unless there is spare memory for autograd's saved tensors.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from raygnn.fullgraph.aggregation.base import Gradients
from raygnn.fullgraph.exchange import DeviceRing, Ring
from raygnn.fullgraph.hybrid.dependencies import Dependencies
from raygnn.fullgraph.traced.inputs import Inputs
from raygnn.fullgraph.traced.layer import Layer
from raygnn.fullgraph.traced.stack import Stack
from raygnn.fullgraph.workspace import Workspace
from raygnn.sampling.neighbourhoods import Neighbourhoods
from raygnn.telemetry.metering import Phase

Loss = Callable[[Tensor, slice], Tensor]
"""Returns the loss of a chunk, from its outputs and its slice of `Pass.wanted`."""
_Saved = tuple[slice, list[Any], list[Tensor]]
_NONE: Mapping[int, _Saved] = {}
_BACKWARD_COPIES = 2


class Pass:
    """Runs a `Stack` to get the outputs of the nodes `wanted` from this trainer. All ranks must make the same calls."""

    def __init__(
        self, stack: Stack, dependencies: Dependencies, graph: Neighbourhoods, workspace: Workspace, ring: Ring
    ) -> None:
        self.stack, self._dependencies, self._graph = stack, dependencies, graph
        self._workspace, self._ring = workspace, ring
        self.wanted = dependencies.nodes[: dependencies.ends[-1]]
        self.seconds: defaultdict[tuple[str, int], float] | None = None
        """If set, it collects the time of each level's `vertex` and `edge` work."""
        self._inputs = Inputs(graph, dependencies.nodes, workspace)
        self._layers: dict[int, Layer] = {}
        self._repeats = False
        self.nodes = dependencies.nodes
        self.learned_gradient = torch.empty(0)
        """After `learn`: this trainer's share of the gradient of the learned embeddings of `nodes`, on the host."""
        self._saved: dict[int, dict[int, _Saved]] = {}
        """The autograd graphs of the levels that are not recomputed, by level and by each chunk's first row."""

    @torch.no_grad()
    def prepare(self) -> None:
        """Build every layer, for a pass that runs many times. Otherwise each is built when needed and freed after."""
        self._repeats = True
        self.stack.module.train(self.stack.training)
        if self.stack.is_first_constant:
            self._advance(0, key=0)
            self._layers[0].release()
        else:
            self._inputs.copy_features()
        for level in range(self.stack.depth):
            self._layer(level)
        if self.stack.training:
            self.learned_gradient = self._workspace.table(len(self.nodes), self.stack.learned_width, resident=False)

    def exchange_on_device(self, device_ring: DeviceRing) -> None:
        """Send messages from device to device, in the layers where they fit on all ranks.

        Call it once all passes are prepared, so that its buffers push no table off the device.
        """
        for layer in self._layers.values():
            self._workspace.device_exchanges += layer.exchange_on_device(device_ring)

    def use_spare_memory(self) -> None:
        """Choose levels whose activations are kept instead of recomputed. Call it once all passes are prepared."""
        workspace, stack = self._workspace, self.stack
        room = workspace.space.limit - workspace.space.used if workspace.device.type == "cpu" else workspace.device_room
        for level, widths in reversed(list(enumerate(stack.widths))):
            size = self._dependencies.ends[level] * stack.row_bytes[level]
            if (widths.message.learns or widths.own.learns) and size <= room:
                self._saved[level], room = {}, room - size

    @torch.no_grad()
    def outputs(self, key: int, out: Tensor | None = None) -> Tensor:
        """Return a row for each of `wanted`, on the host: in `out`, if that is given."""
        self._forward(key)
        depth = self.stack.depth
        out = self._workspace.table(len(self.wanted), self.stack.outputs, resident=False) if out is None else out
        with self._timing("vertex", depth):
            for span, (rows,) in self._chunks(depth, 1, lambda span: self._run(depth, span, key)[1]):
                out[span] = rows
        return out

    @torch.no_grad()
    def learn(self, key: int, loss: Loss, gradients: Gradients) -> None:
        """Add this trainer's share of the loss and its gradient to `gradients`. The ranks' shares sum to the whole."""
        with Phase("forward"):
            self._forward(key)
        with Phase("backward"):
            self.backward(key, loss, gradients)

    @torch.no_grad()
    def backward(self, key: int, loss: Loss | Tensor, gradients: Gradients) -> None:
        """Run the backward pass of the latest forward one, from a `Loss` or from the gradient of its `outputs`."""
        for level in reversed(range(self.stack.depth + 1)):
            if level < self.stack.depth:
                widths = self.stack.widths[level]
                if widths.total.learns:
                    with self._timing("edge", level + 1):
                        self._layers[level].backward(key, gradients)
                if not (widths.message.learns or widths.own.learns):
                    return
            with self._timing("vertex", level):
                self._stage_backward(level, key, loss, gradients)

    def _forward(self, key: int) -> None:
        self.stack.module.train(self.stack.training)
        self._saved = {} if self._workspace.halvings else {level: {} for level in self._saved}
        if self._repeats and self.stack.learned_width:
            with Phase("embeddings"):
                self._inputs.renew_learned()
        for level in range(self._repeats and self.stack.is_first_constant, self.stack.depth):
            self._advance(level, key)

    def _advance(self, level: int, key: int) -> None:
        """Compute the messages of `level`, and aggregate them."""
        layer, saved = self._layer(level), self._saved.get(level)

        def compute(span: slice) -> list[Tensor]:
            with torch.set_grad_enabled(saved is not None):
                inputs, outputs = self._run(level, span, key)
            if saved is not None:
                saved[span.start] = span, inputs, outputs
            return outputs

        with self._timing("vertex", level):
            for span, (messages, *own) in self._chunks(level, 1 if saved is None else _BACKWARD_COPIES, compute):
                layer.tables.messages[span] = messages
                if own:
                    layer.tables.own[span] = own[0]
        if not self._repeats:
            self._layers.pop(level - 1, None)
            self._workspace.drop_cache()
        with self._timing("edge", level + 1):
            layer.forward(key)
        if not self._repeats:
            layer.release()

    def _stage_backward(self, level: int, key: int, loss: Loss | Tensor, gradients: Gradients) -> None:
        stack, device, saved = self.stack, self._workspace.device, self._saved.get(level, {})

        @torch.enable_grad()
        def compute(span: slice) -> tuple[Any, ...]:
            inputs, outputs = saved.pop(span.start)[1:] if span.start in saved else self._run(level, span, key)
            above: list[Any] = [None]
            if level < stack.depth:
                tables = self._layers[level].tables
                above = [tables.message_gradient[span].to(device), tables.own_gradient[span].to(device)]
            elif isinstance(loss, Tensor):
                above = [loss[span].to(device)]
            else:
                outputs = [loss(outputs[0], span)]
            pairs = [(out, gradient) for out, gradient in zip(outputs, above, strict=False) if _learns(out)]
            leaves = [each for each in inputs if _learns(each)]
            found: Any = [None] * (len(leaves) + len(stack.parameters))
            if pairs:
                ends, starts = zip(*pairs, strict=True)
                found = torch.autograd.grad(ends, [*leaves, *stack.parameters], starts, allow_unused=True)
            return outputs[0].detach() if above[0] is None else None, found[: len(leaves)], found[len(leaves) :]

        below = [self.learned_gradient] * bool(stack.learned_width)
        if level:
            widths, tables = stack.widths[level - 1], self._layers[level - 1].tables
            has_own = widths.own.learns and widths.own.width > 0
            below = [tables.total] * widths.total.learns + [tables.own_gradient] * has_own
        for span, (value, of_inputs, of_parameters) in self._chunks(level, _BACKWARD_COPIES, compute, saved):
            gradients.add(stack.parameters, of_parameters)
            if value is not None:
                gradients.flat[-1:].add_(value)
            for table, gradient in zip(below, of_inputs, strict=True):
                table[span] = 0 if gradient is None else gradient[:, -table.shape[1] :]

    def _run(self, level: int, span: slice, key: int) -> tuple[list[Any], list[Tensor]]:
        inputs: list[Any]
        if level == 0:
            inputs = [self._inputs.features(span)]
            if self.stack.learned_width:
                inputs[0].requires_grad_(torch.is_grad_enabled())
        else:
            tables, widths = self._layers[level - 1].tables, self.stack.widths[level - 1]
            # Without `.data`, autograd would take a write to other rows of the table for an in-place change to these.
            inputs = [
                table[span].data.to(self._workspace.device).requires_grad_(column.learns and torch.is_grad_enabled())
                for table, column in ((tables.total, widths.total), (tables.own, widths.own))
            ]
        targets = level < self.stack.depth and span.start < self._dependencies.ends[level + 1]
        with self._workspace.precision():
            return inputs, self.stack.run(level, inputs, self._inputs.rows(span), key, targets=targets)

    def _chunks(
        self, level: int, copies: int, compute: Callable[[slice], Any], saved: Mapping[int, _Saved] = _NONE
    ) -> Iterator[tuple[slice, Any]]:
        """Run `compute` on a level's chunks. The next layer's targets come first, in chunks of their own."""
        each_bytes = copies * self.stack.row_bytes[level] + self._inputs.row_bytes * (level == 0)
        end, targets = [*self._dependencies.ends, 0][level : level + 2]

        def reach(start: int, size: int) -> int:
            """Follow the saved chunks' bounds. One that is retried in halves ends where the next saved one starts."""
            if start in saved:
                return int(saved[start][0].stop)
            return min(start + size // each_bytes, next(iter(saved), end))

        yield from self._workspace.in_chunks(0, targets, reach, compute)
        yield from self._workspace.in_chunks(targets, end, reach, compute)

    def _layer(self, level: int) -> Layer:
        if level not in self._layers:
            place = self._dependencies, self._graph, self._inputs.input_id, self._workspace, self._ring
            self._layers[level] = Layer(self.stack, level, *place, in_waves=self._repeats)
        return self._layers[level]

    @contextmanager
    def _timing(self, kind: str, level: int) -> Iterator[None]:
        def now() -> float:
            if self.seconds is not None and self._workspace.device.type == "cuda":
                torch.cuda.synchronize()
            return time.perf_counter()

        began = now()
        yield
        if self.seconds is not None:
            self.seconds[kind, level] += now() - began


def _learns(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and value.numel() > 0
