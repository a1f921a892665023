"""Finds the layers of a module with `forward(x, edge_index)`, and what lies between them, with `torch.fx`."""

import inspect
import pickle
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch_geometric.nn import MLP, Linear, MessagePassing


class NotLayerwise(Exception):
    """A model cannot run layer by layer. The message says why."""


@dataclass(frozen=True)
class Call:
    """One call of a message-passing layer in the traced `forward`."""

    node: fx.Node
    layer: Any
    x: fx.Node
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Trace:
    """A model's `forward` as `torch.fx` nodes, with its message-passing calls and its dropouts picked out."""

    root: nn.Module
    x: fx.Node
    edge_index: fx.Node
    steps: list[fx.Node]
    """Every operation that depends on `x`, in order."""
    calls: list[Call]
    dropouts: dict[fx.Node, float]
    out: fx.Node
    embedding: fx.Node
    """The input of the last linear or message-passing layer."""


class _Root(nn.Module):
    """Calls a model with only `x` and `edge_index`. Tracing stores its constants here, and not on the user's module."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, edge_index: Tensor) -> Any:
        return self.model(x, edge_index)


class _Tracer(fx.Tracer):
    """Treats message-passing layers and simple library modules as single operations."""

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        if isinstance(module, MessagePassing):
            return True
        is_from_a_library = type(module).__module__.startswith(("torch.nn", "torch_geometric."))
        holds_steps = any(isinstance(each, MessagePassing | MLP | nn.Sequential) for each in module.modules())
        return is_from_a_library and not holds_steps


def trace(model: nn.Module) -> Trace:
    """Trace `model` in its current mode. Raise `NotLayerwise` if it is not a stack of message-passing layers."""
    root, buffers = _Root(model), [(buffer, buffer.clone()) for buffer in model.buffers()]
    states = _random_states()
    try:
        x, edge_index, *nodes, output = _Tracer().trace(root).nodes
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise NotLayerwise(f"its forward depends on the graph's values or size ({cause})") from None
    finally:
        changed = [buffer.copy_(before) for buffer, before in buffers if not torch.equal(buffer, before)]
    if changed and model.training:
        raise NotLayerwise("its forward changes a buffer")
    if _random_states() != states:
        raise NotLayerwise("its forward draws random numbers other than by dropout")

    by_rows, calls, dropouts, embedding = {x: None}, [], {}, x
    for node in nodes:
        module = root.get_submodule(str(node.target)) if node.op == "call_module" else None
        if isinstance(module, MessagePassing):
            calls.append(_call(node, module, by_rows, edge_index))
        elif edge_index in node.all_input_nodes:
            raise NotLayerwise(f"it uses edge_index outside a message-passing layer, in {describe(node)}")
        if by_rows.keys().isdisjoint(node.all_input_nodes):
            continue
        by_rows[node] = None
        if isinstance(module, MessagePassing | Linear | nn.Linear):
            embedding = next(each for each in node.all_input_nodes if each in by_rows)
        if isinstance(module, nn.Dropout):
            dropouts[node] = module.p * module.training
        elif node.target is F.dropout:
            settings = inspect.signature(F.dropout).bind(*node.args, **node.kwargs).arguments
            dropouts[node] = settings.get("p", 0.5) * settings.get("training", True)
    if any(rate and not node.users for node, rate in dropouts.items()):
        raise NotLayerwise("it drops out in place without using the result, as x = dropout(x) would")
    if not isinstance(out := output.args[0], fx.Node) or out not in by_rows:
        raise NotLayerwise("its forward does not return one tensor that depends on x")
    return Trace(root, x, edge_index, list(by_rows)[1:], calls, dropouts, out, embedding)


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


def describe(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target)).removeprefix("model.")


def _random_states() -> list[Any]:
    return [torch.get_rng_state().tolist(), random.getstate(), pickle.dumps(np.random.get_state())]


def _drops_out(module: nn.Module) -> bool:
    rate = module.p if isinstance(module, nn.modules.dropout._DropoutNd) else getattr(module, "dropout", 0)
    return any(rate) if isinstance(rate, list) else isinstance(rate, float) and rate > 0


def _call(node: fx.Node, layer: Any, by_rows: dict[fx.Node, None], edge_index: fx.Node) -> Call:
    arguments = dict(inspect.signature(layer.forward).bind(*node.args, **node.kwargs).arguments)
    x, edges, *_ = *(arguments.pop(name) for name in list(arguments)[:2]), None, None
    inside: list[fx.Node] = []
    fx.node.map_arg(list(arguments.values()), inside.append)
    if not isinstance(x, fx.Node) or x not in by_rows or edges is not edge_index or inside:
        raise NotLayerwise(f"{describe(node)} is not called as layer(x, edge_index)")
    return Call(node, layer, x, arguments)
