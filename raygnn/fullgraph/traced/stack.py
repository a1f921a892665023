"""A traced model as stages that work node by node, with an aggregation over edges between each and the next.

Stage `l` finishes layer `l`, runs whatever follows it, and makes the messages of layer `l + 1`. So a hidden embedding
is never stored. Values that skip a layer, as in a residual connection, are appended to the target's `own` values.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch_geometric.nn import MessagePassing

from raygnn.fullgraph.convolutions import convolution
from raygnn.fullgraph.traced.tracing import trace_stack
from raygnn.models.batch import Features, SparseFeatures
from raygnn.models.ops.convolution import Rows, Summing
from raygnn.models.ops.dropout import dropout_mask
from raygnn.models.tracing.tracer import NotLayerwise, describe, drop_rows, dropout_input
from raygnn.sampling.kernels import derive_key


@dataclass(frozen=True)
class Column:
    """The width of one of a layer's tables, and whether it needs a gradient."""

    width: int
    learns: bool
    """Whether it depends on a parameter, and so needs a gradient."""


@dataclass(frozen=True)
class Widths:
    """Describes a layer's three tables, which `aggregation.base.Tables` explains."""

    message: Column
    own: Column
    total: Column


class Stack:
    """A model split into stages. It is traced in the module's current mode, training or evaluation, and stays in it."""

    def __init__(
        self,
        module: nn.Module,
        x: Features,
        rows: Rows,
        *,
        repeated: bool,
        embeddings: bool = False,
        learned_width: int = 0,
    ) -> None:
        """Trace `module`, and measure its widths on `x` and `rows`, which describe a few nodes.

        `repeated` says that many passes will run. If the first layer sums dense features, it then does so only once.
        It cannot if the last `learned_width` columns of `x` are learned embeddings, which need a gradient.
        """
        self.learned_width = learned_width
        self.module, self.training, self._trace = module, module.training, trace_stack(module)
        self.parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        calls, self._outputs = self._trace.calls, [self._trace.out, *[self._trace.embedding] * embeddings]
        self.convolutions = [convolution(call.layer, call.arguments) for call in calls]
        self.depth = len(calls)
        self._numbers = {node: number for number, node in enumerate(self._trace.dropouts)}
        self._split_into_stages()

        first = self.convolutions[0] if calls and not self._segments[0] else None
        commutes = isinstance(first, Summing) and first.linear is not None
        self.is_first_constant = repeated and isinstance(first, Summing) and isinstance(x, Tensor) and not learned_width
        self._takes_sparse = first is not None and (commutes or first.projects_first) and not self._carried[0]
        if first is not None and (self.is_first_constant or (self._takes_sparse and not isinstance(x, Tensor))):
            first.projects_first = not self.is_first_constant

        self._shapes: dict[fx.Node, torch.Size] = {}
        self._own_widths: dict[int, int] = {}
        self.widths: list[Widths] = []
        self.row_bytes = [0] * (self.depth + 1)
        """The memory that each stage needs for one row while it runs."""
        self._measure(x, rows)

    def run(self, level: int, inputs: Sequence[Any], rows: Rows, key: int, *, targets: bool) -> list[Tensor]:
        """Run one stage on a chunk. `inputs` has the features, or the previous layer's totals and own values.

        Return the next layer's messages, and its own values too if the chunk's nodes are `targets`. The last stage
        returns the outputs, followed in the same row by the embeddings if those were asked for.
        """
        values = self._enter(level, inputs, rows)
        for node in self._segments[level]:
            values[node] = self._evaluate(node, values, rows, key)
        if not self.row_bytes[level]:
            self._record_sizes(level, values, len(rows.degree))
        if level == self.depth:
            return [_joined([values[node] for node in self._outputs])]
        step, x = self.convolutions[level], values[self._trace.calls[level].x]
        message = step.message(x, rows).float()
        if not targets:
            return [message]
        own = step.own(x, message)
        self._own_widths[level] = own.shape[1]
        return [message, _joined([own, *(values[node] for node in self._carried[level])])]

    def run_whole(self, x: Tensor, edge_index: Tensor, rows: Rows, key: int) -> Tensor:
        """Run the model on a whole graph with PyG's own layers and the dropout of `run`, as a reference."""
        values: dict[fx.Node, Any] = {self._trace.x: x.clone(), self._trace.edge_index: edge_index}
        for node in self._trace.steps:
            values[node] = self._evaluate(node, values, rows, key)
        return _joined([values[node] for node in self._outputs])

    def _split_into_stages(self) -> None:
        """Assign each traced operation to a stage, and find the values that must be carried past each layer."""
        calls = [call.node for call in self._trace.calls]
        self._segments: list[list[fx.Node]] = [[] for _ in range(self.depth + 1)]
        made, last_used, level = {self._trace.x: 0}, dict[fx.Node, int](), 0
        for node in self._trace.steps:
            last_used |= dict.fromkeys(node.all_input_nodes, level)
            if node in calls:
                level += 1
            else:
                self._segments[level].append(node)
            made[node] = level
        last_used |= dict.fromkeys(self._outputs, level)
        self._carried = [
            [node for node, at in made.items() if at <= level < last_used.get(node, 0)] for level in range(self.depth)
        ]

    def _enter(self, level: int, inputs: Sequence[Any], rows: Rows) -> dict[fx.Node, Any]:
        """Return the values with which a stage starts. Views of tables are copied, as user code may work in place."""
        if level == 0:
            (x,) = inputs
            if isinstance(x, SparseFeatures):
                return {self._trace.x: x if self._takes_sparse else x.to_dense()}
            return {self._trace.x: x.clone() if self._segments[0] else x}
        (total, own), carried = inputs, self._carried[level - 1]
        own, *parts = own.split([self._own_widths[level - 1], *(self._shapes[node].numel() for node in carried)], dim=1)
        values = {
            node: part.reshape(-1, *self._shapes[node]).clone() for node, part in zip(carried, parts, strict=True)
        }
        return values | {self._trace.calls[level - 1].node: self.convolutions[level - 1].update(total, own, rows)}

    def _evaluate(self, node: fx.Node, values: dict[fx.Node, Any], rows: Rows, key: int) -> Any:
        def value(of: fx.Node) -> Any:
            return values[of] if of in values else self._evaluate(of, values, rows, key)

        if (p := self._trace.dropouts.get(node)) is None:
            return self._trace.whole.evaluate(node, value)
        own_key = derive_key(key, "nodes", self._numbers[node])
        return drop_rows(value(dropout_input(node)), p, lambda width: dropout_mask(rows.input_id, width, p, own_key))

    def _record_sizes(self, level: int, values: dict[fx.Node, Any], count: int) -> None:
        for node in self._carried[level] if level < self.depth else self._outputs:
            value = values[node]
            if not isinstance(value, Tensor) or not value.is_floating_point() or value.shape[:1] != (count,):
                raise NotLayerwise(
                    f"{describe(node)} is needed after a layer, and is not a row of numbers for each node"
                )
            self._shapes[node] = value.shape[1:]
        held = sum(value.numel() for value in values.values() if isinstance(value, Tensor)) // count
        self.row_bytes[level] = 4 * (held + 8)

    @torch.enable_grad()
    def _measure(self, x: Features, rows: Rows) -> None:
        """Run each stage once, as if every node had only itself as a neighbour."""
        inputs: list[Any] = [x.detach().requires_grad_(self.learned_width > 0) if isinstance(x, Tensor) else x]
        loops = torch.arange(len(rows.degree), device=rows.degree.device).expand(2, -1)
        for level in range(self.depth + 1):
            with _widths_inside(self.module) as inner:
                outputs = self.run(level, inputs, rows, 0, targets=True)
            self.row_bytes[level] += 4 * sum(inner) // len(rows.degree)
            self.row_bytes[level] += 8 * sum(each.shape[1] for each in (*inputs, *outputs) if isinstance(each, Tensor))
            if level < self.depth:
                step, (message, own) = self.convolutions[level], outputs
                aggregate = partial(step.layer, message, loops, **step.arguments)
                inputs = [aggregate().float() if step.aggregation == "opaque" else message, own]
                columns = (Column(each.shape[1], each.requires_grad) for each in (message, own, inputs[0]))
                self.widths.append(Widths(*columns))
        self.classes, self.outputs = self._shapes[self._trace.out].numel(), outputs[0].shape[1]


@contextmanager
def _widths_inside(module: nn.Module) -> Iterator[list[int]]:
    """Collect the sizes of what the networks inside message-passing layers return."""
    sizes: list[int] = []

    def note(_: nn.Module, args: Any, out: Any) -> None:
        sizes.append(out.numel() if isinstance(out, Tensor) else 0)

    with ExitStack() as hooks:
        for layer in (each for each in module.modules() if isinstance(each, MessagePassing)):
            for inner in layer.modules():
                hooks.enter_context(inner.register_forward_hook(note))
        yield sizes


def _joined(tensors: list[Tensor]) -> Tensor:
    flat = [each.reshape(len(each), each.shape[1:].numel()).float() for each in tensors]
    return flat[0] if len(flat) == 1 else torch.cat(flat, dim=1)
