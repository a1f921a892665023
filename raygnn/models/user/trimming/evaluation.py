"""Runs a `Program` on one subgraph, computing only the rows that its plan names."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, fx

from raygnn.models.linear_layer import LinearLayer
from raygnn.models.ops.dropout import Dropout
from raygnn.models.tracing.tracer import drop_rows
from raygnn.models.traits import NeededRows
from raygnn.models.user.trimming.layers import Deferred, LayerInputs, chained, computed, fused
from raygnn.models.user.trimming.program import LayerCall, Operation, Program
from raygnn.models.user.trimming.subgraph import Subgraph, dense, edge_index_of, first_rows


class Evaluation:
    """The results of a program's operations on one subgraph."""

    def __init__(
        self, program: Program, needed: Mapping[str, NeededRows], subgraph: Subgraph, dropout: type[Dropout] = Dropout
    ) -> None:
        self._program, self._needed, self._subgraph, self._dropout = program, needed, subgraph, dropout
        self.values: dict[fx.Node, Any] = {}

    def run(self) -> Any:
        """Return what `forward` would, with rows only for the seeds."""
        program, needed, values = self._program, self._needed, self.values
        values |= {node: self._subgraph.input(*place) for node, place in program.inputs.items() if node.name in needed}
        live = [(each, needed[each.node.name]) for each in program.operations if each.node.name in needed]
        last_reader = {node: each.node for each, rows in live for node, _ in program.reads(each, rows, needed)}
        fx.node.map_arg(program.returned, lambda node: last_reader.pop(node, node))
        for operation in program.operations:
            if (node := operation.node) in program.constants:
                values[node] = program.trace.evaluate(node, values.__getitem__)
            elif node.name in needed:
                out = self._with_row_axis(self.compute(operation, needed[node.name]), needed[node.name])
                values[node] = out if len(node.users) == 1 else computed(out)
                for finished in [each for each, reader in last_reader.items() if reader is node]:
                    del values[finished]
        return fx.node.map_arg(program.returned, partial(self._value, hops=0))

    def compute(self, operation: Operation, rows: NeededRows) -> Any:
        """Compute some rows of one operation's result from `values`. The result may be `Deferred`."""
        node, kind, rate = operation.node, operation.kind, operation.rate
        if operation.call is not None:
            return self._layer(operation, operation.call, rows)
        first, is_by_node = node.all_input_nodes[0], not rows.of_edges and rows.axis == 0
        waiting = value if isinstance(value := self.values.get(first), Deferred) else None
        if kind == "identity" or (kind == "dropout" and not rate):
            return waiting or self._rows(first, rows.hops)
        if kind == "relu" and waiting:
            return replace(waiting, relu=True)
        if kind == "dropout" and is_by_node:
            key = self._subgraph.batch.key_for("nodes", operation.number)
            dropout = self._dropout(rate, key, self._subgraph.ids(rows.type_index, rows.hops))
            if waiting and waiting.relu and waiting.dropout is None and rate < 1:
                return replace(waiting, dropout=dropout)
            return drop_rows(self._value(first, rows.hops), rate, partial(dropout.mask, slice(None)))
        if rows.method == "fused" and (count := self._subgraph.count(rows)):
            linear = LinearLayer(count, root=operation.module.weight, bias=operation.module.bias)
            return chained(waiting or self._rows(first, rows.hops), linear)
        out = self._program.trace.evaluate(node, partial(self._value, hops=rows.hops))
        is_matrix = is_by_node and isinstance(out, Tensor) and out.dim() == 2 and out.is_floating_point()
        return Deferred(out) if kind == "overwritable" and is_matrix else out

    def _with_row_axis(self, out: Any, rows: NeededRows) -> Any:
        """Put back the axis of a single row, which `squeeze()` removes though it would not on the whole subgraph."""
        is_lost = isinstance(out, Tensor) and self._subgraph.count(rows) == 1 and out.shape[rows.axis :][:1] != (1,)
        return out.unsqueeze(rows.axis) if is_lost else out

    def _rows(self, node: fx.Node, hops: int) -> Any:
        """Return an earlier result for the nodes within `hops`. Features stay in the form in which they were loaded."""
        if (rows := self._needed.get(node.name)) is None:
            if node in self._program.constants:
                return self.values[node]
            return self._program.trace.evaluate(node, partial(self._value, hops=hops))
        value = self.values[node] = computed(self.values[node])
        return first_rows(value, self._subgraph.count(replace(rows, hops=hops)), rows.axis)

    def _value(self, node: fx.Node, hops: int) -> Any:
        return dense(self._rows(node, hops))

    def _layer(self, operation: Operation, call: LayerCall, rows: NeededRows) -> Any:
        block, hops = self._subgraph.block(call.edge_type, rows.hops), rows.hops
        may_lack_nodes = not (block.targets if call.source is call.target else block.edges)
        if rows.method == "fused" and may_lack_nodes and block.neighbor_sum is None:
            rows = replace(rows, method="bipartite" if call.is_pair else "plain")

        def value(node: fx.Node) -> Any:
            if node in self._program.edge_types:
                return edge_index_of(block)
            return self._value(node, hops + self._program.further(operation, rows, node, self._needed.get(node.name)))

        if rows.method == "plain":
            return self._program.trace.evaluate(operation.node, value)[: block.targets]
        if rows.method == "bipartite":
            pair, node = (self._value(call.source, hops + 1), self._value(call.target, hops)), operation.node
            return operation.module(pair, *fx.node.map_arg(node.args[1:], value), **fx.node.map_arg(node.kwargs, value))

        def dropout(rate: float, shares: Tensor, ids: Tensor) -> Tensor:
            keyed = self._dropout(rate, self._subgraph.batch.key_for("edges", operation.number), ids)
            return drop_rows(shares, rate, partial(keyed.mask, slice(None)))

        target = None if call.target is call.source else self._rows(call.target, hops)
        source = self.values.get(call.source)
        inputs = LayerInputs(
            source if isinstance(source, Deferred) else self._rows(call.source, hops + 1),
            target,
            block,
            fx.node.map_arg(call.others.get("edge_weight"), value),
            partial(self._subgraph.block, call.edge_type, hops + 1),
            dropout,
        )
        return fused(operation.module, inputs)
