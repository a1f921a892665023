"""Finds the layers of a module with `forward(x, edge_index)`, and what lies between them, in its trace."""

from dataclasses import dataclass
from typing import Any

from torch import fx, nn
from torch_geometric.nn import Linear, MessagePassing

from raygnn.models.tracing.debugger import without_breakpoints
from raygnn.models.tracing.tracer import NotLayerwise, Trace, describe, trace


@dataclass(frozen=True)
class Call:
    """One call of a message-passing layer in the traced `forward`."""

    node: fx.Node
    layer: Any
    x: fx.Node
    arguments: dict[str, Any]


@dataclass(frozen=True)
class StackTrace:
    """A model's trace, with its message-passing calls and its dropouts picked out."""

    whole: Trace
    x: fx.Node
    edge_index: fx.Node
    steps: list[fx.Node]
    """Every operation that depends on `x`, in order."""
    calls: list[Call]
    dropouts: dict[fx.Node, float]
    out: fx.Node
    embedding: fx.Node
    """The input of the last linear or message-passing layer."""


def trace_stack(model: nn.Module) -> StackTrace:
    """Trace `model` in its current mode. Raise `NotLayerwise` if it is not a stack of message-passing layers."""
    whole = without_breakpoints(lambda: trace(model, lambda new_input: model(new_input("x"), new_input("edge_index"))))
    x, edge_index = whole.inputs.values()
    by_rows, calls, dropouts, embedding = {x: None}, [], {}, x
    for node in whole.operations:
        module = whole.module(node)
        if isinstance(module, MessagePassing):
            calls.append(_call(whole, node, by_rows, edge_index))
        elif edge_index in node.all_input_nodes:
            raise NotLayerwise(f"it uses edge_index outside a message-passing layer, in {describe(node)}")
        if by_rows.keys().isdisjoint(node.all_input_nodes):
            continue
        by_rows[node] = None
        if isinstance(module, MessagePassing | Linear | nn.Linear):
            embedding = next(each for each in node.all_input_nodes if each in by_rows)
        if (rate := whole.dropout_rate(node)) is not None:
            dropouts[node] = rate
    if not isinstance(out := whole.returned, fx.Node) or out not in by_rows:
        raise NotLayerwise("its forward does not return one tensor that depends on x")
    return StackTrace(whole, x, edge_index, list(by_rows)[1:], calls, dropouts, out, embedding)


def check_learnable(model: nn.Module) -> None:
    """Raise `NotLayerwise` if training would depend on the size of the chunks or the number of trainers."""
    for name, module in model.named_modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            raise NotLayerwise(
                f"{name} normalises over all nodes at once, where torch.nn.LayerNorm would do so for each"
            )
        if isinstance(module, MessagePassing) and any(map(_drops_out, module.modules())):
            raise NotLayerwise(
                f"{name} ({type(module).__name__}) has dropout inside it, which cannot be keyed by node as dropout "
                "between layers is"
            )


def _drops_out(module: nn.Module) -> bool:
    rate = module.p if isinstance(module, nn.modules.dropout._DropoutNd) else getattr(module, "dropout", 0)
    return any(rate) if isinstance(rate, list) else isinstance(rate, float) and rate > 0


def _call(whole: Trace, node: fx.Node, by_rows: dict[fx.Node, None], edge_index: fx.Node) -> Call:
    arguments = whole.layer_arguments(node)
    x, edges, *_ = *(arguments.pop(name) for name in list(arguments)[:2]), None, None
    inside: list[fx.Node] = []
    fx.node.map_arg(list(arguments.values()), inside.append)
    if not isinstance(x, fx.Node) or x not in by_rows or edges is not edge_index or inside:
        raise NotLayerwise(f"{describe(node)} is not called as layer(x, edge_index)")
    return Call(node, whole.module(node), x, arguments)
