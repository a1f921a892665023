"""Records a module's `forward` with `torch.fx`, and evaluates the recorded operations one at a time."""

import inspect
import operator
import pickle
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch_geometric.nn import MLP, MessagePassing
from torch_geometric.utils._trim_to_layer import TrimToLayer

from raygnn.models.compilation import eagerly

DROPOUTS = F.dropout, torch.dropout
NewInput = Callable[[str], Any]
"""Returns a stand-in for one input tensor, given a name for it."""


class NotLayerwise(Exception):
    """A model cannot run layer by layer, on only some of a graph's nodes at a time. The message says why."""


@dataclass(frozen=True)
class Trace:
    """A model's `forward` as `torch.fx` nodes. A message-passing layer or a simple library module is one node."""

    root: nn.Module
    inputs: dict[str, fx.Node]
    operations: list[fx.Node]
    """Every node but the inputs, in order."""
    returned: Any
    """What `forward` returns, with nodes in place of tensors."""

    def module(self, node: fx.Node) -> Any:
        """Return the submodule that `node` calls, or None if it calls none."""
        return self.root.get_submodule(str(node.target)) if node.op == "call_module" else None

    def layer_arguments(self, node: fx.Node) -> dict[str, Any]:
        """Return the arguments with which `node` calls its submodule, by name and in the signature's order."""
        return dict(inspect.signature(self.module(node).forward).bind(*node.args, **node.kwargs).arguments)

    def dropout_rate(self, node: fx.Node) -> float | None:
        """Return the rate in effect if `node` is a dropout, and otherwise None."""
        if isinstance(module := self.module(node), nn.Dropout):
            return module.p * module.training
        if node.target not in DROPOUTS:
            return None
        settings = dict(zip(("input", "p", "training"), node.args, strict=False)) | dict(node.kwargs)
        rate: Any = settings.get("p", 0.5)
        if isinstance(rate, fx.Node):
            raise NotLayerwise("its rate of dropout is a tensor")
        return float(rate if settings.get("training", settings.get("train", True)) else 0)

    def evaluate(self, node: fx.Node, value_of: Callable[[fx.Node], Any]) -> Any:
        """Run one operation. `value_of` supplies the results of the nodes that it takes."""
        args: Any = fx.node.map_arg(node.args, value_of)
        kwargs: Any = fx.node.map_arg(node.kwargs, value_of)
        if node.op == "call_method":
            return getattr(args[0], str(node.target))(*args[1:], **kwargs)
        found: Any = node.target if node.op == "call_function" else operator.attrgetter(str(node.target))(self.root)
        return found if node.op == "get_attr" else found(*args, **kwargs)


class _Root(nn.Module):
    """Holds the model while it is traced. Tracing stores its constants here, and not on the user's module."""

    def __init__(self, model: nn.Module, call: Callable[[], Any]) -> None:
        super().__init__()
        self.model, self._call = model, call

    def forward(self) -> Any:
        return self._call()


class _Tracer(fx.Tracer):
    """Treats message-passing layers and simple library modules as single operations."""

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        if isinstance(module, MessagePassing):
            return True
        is_from_a_library = type(module).__module__.startswith(("torch.nn", "torch_geometric."))
        holds_steps = any(
            isinstance(each, MessagePassing | MLP | nn.Sequential | TrimToLayer) for each in module.modules()
        )
        return is_from_a_library and not holds_steps


def trace(model: nn.Module, call: Callable[[NewInput], Any]) -> Trace:
    """Trace `model` in its current mode, or raise `NotLayerwise`. `call` calls it, on inputs that it asks for."""
    tracer, buffers = _Tracer(), [(buffer, buffer.clone()) for buffer in model.buffers()]
    root = _Root(model, lambda: call(lambda name: tracer.create_proxy("placeholder", name, (), {})))
    states = random_states()
    try:
        with eagerly():
            *nodes, output = tracer.trace(root).nodes
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise NotLayerwise(f"its forward depends on the graph's values or size ({cause})") from None
    finally:
        changed = [buffer.copy_(before) for buffer, before in buffers if not torch.equal(buffer, before)]
    if changed and model.training:
        raise NotLayerwise("its forward changes a buffer")
    if random_states() != states:
        raise NotLayerwise("its forward draws random numbers other than by dropout")
    inputs = {str(node.target): node for node in nodes if node.op == "placeholder"}
    found = Trace(root, inputs, [node for node in nodes if node.op != "placeholder"], output.args[0])
    if any(found.dropout_rate(node) and not node.users for node in found.operations):
        raise NotLayerwise("it drops out in place without using the result, as x = dropout(x) would")
    return found


def dropout_input(node: fx.Node) -> Any:
    """Return the node whose result the dropout `node` is applied to."""
    return node.args[0] if node.args else node.kwargs["input"]


def drop_rows(x: Tensor, p: float, mask: Callable[[int], Tensor]) -> Tensor:
    """Apply dropout at the rate `p`. `mask` returns a mask of some width, with a row for each of `x`."""
    if not 0 < p < 1:
        return x * 0 if p else x
    return x * mask(x.shape[1:].numel()).view(x.shape).to(x.dtype)


def describe(node: fx.Node) -> str:
    """Name an operation for a message: a submodule by its path, and a function by its name."""
    return getattr(node.target, "__name__", str(node.target)).removeprefix("model.")


def random_states() -> list[Any]:
    """Return the states of the global random generators of torch, Python and NumPy."""
    return [torch.get_rng_state().tolist(), random.getstate(), pickle.dumps(np.random.get_state())]
