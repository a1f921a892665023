"""`Program`: the trace of a user's module as a job calls it, with each operation's kind and arguments picked out."""

import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import fx, nn
from torch_geometric import nn as pyg

from raygnn.models.dims import ModelDims
from raygnn.models.tracing.effects import hook_tables, without_effects
from raygnn.models.tracing.tracer import NewInput, NotLayerwise, describe, trace
from raygnn.models.traits import Call, NeededRows, Part
from raygnn.models.user.calling import arguments, types_given
from raygnn.models.user.trimming.layers import LINEARS, can_fuse, reads_sources_edges

Kind = Literal["layer", "linear", "relu", "dropout", "identity", "overwritable", "other"]
"""An `overwritable` operation returns a new tensor, which its backward pass does not read."""

_KINDS: dict[Any, Kind] = {
    **dict.fromkeys(LINEARS, "linear"),
    **dict.fromkeys((nn.ReLU, F.relu, F.relu_, torch.relu, "relu", "relu_"), "relu"),
    **dict.fromkeys((nn.LayerNorm, pyg.LayerNorm, F.layer_norm, operator.add), "overwritable"),
    nn.Identity: "identity",
}
_MOVES = "to", "long", "contiguous"  # These leave an `edge_index` as it is given.
_LIBRARIES = {"torch", "torch_geometric", "builtins", "_operator", "math"}
_MOST_COMPARED = 1000  # values of a buffer


@dataclass(frozen=True)
class LayerCall:
    """The arguments of a message-passing layer."""

    source: fx.Node
    target: fx.Node
    is_pair: bool
    """Whether the model passes the sources and the targets as a tuple."""
    edge_type: int
    others: dict[str, Any]
    """Its arguments beside those and `edge_index`, unless they are None."""
    can_fuse: bool


@dataclass(frozen=True)
class Operation:
    """One traced operation."""

    node: fx.Node
    module: Any
    kind: Kind
    number: int = 0
    """Its place among the dropouts, or among the layers. The key of its dropout follows from this."""
    rate: float = 0
    call: LayerCall | None = None

    @property
    def name(self) -> str:
        """A name for messages."""
        return describe(self.node) + ("" if self.module is None else f" ({type(self.module).__name__})")


class Program:
    """A module's `forward` in its current mode. The constructor raises `NotLayerwise` if that cannot be traced."""

    def __init__(self, module: nn.Module, call: Call, dims: ModelDims) -> None:
        if "adj_t" in call.parts:
            raise NotLayerwise("it takes a sparse adj_t and not an edge_index")
        given: dict[fx.Node, tuple[Part, int]] = {}

        def forward(new_input: NewInput) -> Any:
            def stand_in(part: Part, type_index: int) -> Any:
                given[(proxy := new_input(f"{part}_{type_index}")).node] = part, type_index
                return proxy

            def value_of(part: Part) -> Any:
                if not call.by_type:
                    return stand_in(part, 0)
                return {name: stand_in(part, at) for at, name in types_given(part, call, dims).items()}

            args, kwargs = arguments(call, value_of)
            return module(*args, **kwargs)

        with without_effects(module) as self._state:
            self.trace = trace(module, forward)
        self._hooks = list(hook_tables(module).values())
        # A trace freezes what is computed from buffers alone. Loading weights or averaging running statistics may
        # change those without a sign that the snapshot would see, so evaluation compares their values.
        self._buffers = [] if module.training else [(each, _first_values(each)) for each in module.buffers()]
        self.inputs = {node: place for node, place in given.items() if place[0] != "edge_index"}
        self.edge_types = {node: at for node, (part, at) in given.items() if part == "edge_index"}
        """The index of the edge type, for each node that is an `edge_index`."""
        self.operations: list[Operation] = []
        self.constants = dict[fx.Node, None]()
        """The operations that depend on no input, such as those on parameters."""
        for node in self.trace.operations:
            if node.op == "call_method" and node.target in _MOVES and node.all_input_nodes[0] in self.edge_types:
                self.edge_types[node] = self.edge_types[node.all_input_nodes[0]]
                continue
            if all(each in self.constants for each in node.all_input_nodes):
                self.constants[node] = None
            self.operations.append(self._operation(node))
        returned, wanted = self.trace.returned, [dims.node_types[each] for each in dims.wanted]
        self.returned = {name: returned.get(name) for name in wanted} if isinstance(returned, dict) else returned
        """The node of the output, or a dict of those for the node types that the task needs."""

    @property
    def outline(self) -> tuple[str, ...]:
        """Describe each operation, apart from arguments that may differ between steps or trainers, such as rates."""

        def shown(value: Any) -> Any:
            return value if isinstance(value, fx.Node | int | None) else type(value).__name__

        lines = (
            f"{each.node} = {each.name} {fx.node.map_aggregate((each.node.args, each.node.kwargs), shown)} "
            f"{_settings(each)} {each.call and each.call.can_fuse}"
            for each in self.operations
        )
        return *lines, str(self.returned)

    @cached_property
    def is_library_code(self) -> bool:
        """Whether running it calls none of the user's own code, and only such layers as are fused."""
        modules = [each.module for each in self.operations if each.module is not None]
        parts: list[Any] = [type(part) for module in modules for part in module.modules()]
        parts += [each.node.target for each in self.operations if each.node.op == "call_function"]
        packages = {str(getattr(each, "__module__", None)).partition(".")[0] for each in parts}
        return packages <= _LIBRARIES and all(each.call.can_fuse for each in self.operations if each.call)

    @property
    def is_current(self) -> bool:
        """Whether the module, and all else that its `forward` reads, is as it was when it was traced."""
        if any(self._hooks) or self._state.change() is not None:
            return False
        return all(torch.equal(_first_values(each), before) for each, before in self._buffers)

    def reads(
        self, operation: Operation, rows: NeededRows, known: Mapping[str, NeededRows]
    ) -> Iterator[tuple[fx.Node, int]]:
        """Yield each result with rows that `operation` reads to compute `rows`, and the hops within which it does.

        `known` has every such result. Sizes and the like have no rows, and are computed from the rows that are read.
        """

        def through(node: fx.Node, hops: int) -> Iterator[tuple[fx.Node, int]]:
            if node.name in known:
                yield node, hops
            elif node not in self.constants and node not in self.edge_types:
                for earlier in node.all_input_nodes:
                    yield from through(earlier, hops)

        for node in operation.node.all_input_nodes:
            yield from through(node, rows.hops + self.further(operation, rows, node, known.get(node.name)))

    def further(self, operation: Operation, rows: NeededRows, node: fx.Node, its: NeededRows | None) -> int:
        """Return how many hops further than `rows` an operation reads its input `node`, which has `its` rows."""
        call = operation.call
        if call is None or (node is call.target and node is not call.source):
            return 0
        if its is not None and its.of_edges:
            return int(rows.method == "fused" and reads_sources_edges(operation.module))
        return 1

    def _operation(self, node: fx.Node) -> Operation:
        module, edges = self.trace.module(node), [each for each in node.all_input_nodes if each in self.edge_types]
        operation = Operation(node, module, _KINDS.get(node.target if module is None else type(module), "other"))
        if isinstance(module, pyg.MessagePassing):
            operation = replace(operation, kind="layer", call=self._layer_call(operation, edges))
        elif edges:
            raise NotLayerwise(f"it uses edge_index outside a message-passing layer, in {describe(node)}")
        elif node not in self.constants and (rate := self.trace.dropout_rate(node)) is not None:
            operation = replace(operation, kind="dropout", rate=rate)
        return replace(operation, number=sum(each.kind == operation.kind for each in self.operations))

    def _layer_call(self, operation: Operation, edges: list[fx.Node]) -> LayerCall:
        (_, x), *rest = self.trace.layer_arguments(operation.node).items()
        ends = x if isinstance(x, tuple | list) else (x, x)
        if len(edges) != 1 or len(ends) != 2 or not all(isinstance(each, fx.Node) for each in ends):
            raise NotLayerwise(f"{operation.name} is not called as layer(x, edge_index)")
        others = {name: value for name, value in rest if value is not None and value is not edges[0]}
        is_fused = can_fuse(operation.module, list(others))
        return LayerCall(ends[0], ends[1], ends is x, self.edge_types[edges[0]], others, is_fused)


def _settings(operation: Operation) -> list[tuple[str, Any]]:
    """Return the attributes that may decide whether a submodule mixes nodes, since a trace does not look inside it.

    Of a float, such as a temperature, only whether it is zero counts. A device differs from the driver's.
    """
    modules = [] if operation.module is None or operation.kind == "dropout" else operation.module.modules()
    return [
        (name, bool(value) if isinstance(value, float) else value)
        for module in modules
        for name, value in sorted(vars(module).items())
        if isinstance(value, int | float | str) and not name.startswith("_") and name != "device"
    ]


def _first_values(buffer: torch.Tensor) -> torch.Tensor:
    return buffer.detach().flatten()[:_MOST_COMPARED].nan_to_num()
