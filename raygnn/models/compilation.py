"""Handles a user's module under `torch.compile`, whose wrapper would hide its layers and rename its weights."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

_Value = TypeVar("_Value")
_WRAPPED, _WAS_WRAPPED = "_orig_mod", "_raygnn_was_wrapped"

CompiledCalls = dict[nn.Module, Callable[..., Any]]
"""For each submodule that is compiled: the function that runs in place of its plain call."""


def unwrapped(module: Any) -> Any:
    """Return the module inside `torch.compile(module)`, or `module` itself if it is no such wrapper."""
    while isinstance(module, nn.Module) and _WRAPPED in module._modules:
        module = module._modules[_WRAPPED]
    return module


def compiled_in_place(module: nn.Module) -> nn.Module:
    """Replace each wrapper of `torch.compile`, at any depth, by its module, compiled as by `module.compile()`."""
    inner: nn.Module = unwrapped(module)
    if inner is not module:
        inner._compiled_call_impl = vars(module)["dynamo_ctx"](inner._call_impl)
        vars(inner)[_WAS_WRAPPED] = True
    for name, child in inner._modules.items():
        if child is not None and (plain := compiled_in_place(child)) is not child:
            inner._modules[name] = plain
    return inner


def was_wrapped(module: nn.Module) -> bool:
    """Tell whether `compiled_in_place` took this module out of a wrapper."""
    return _WAS_WRAPPED in vars(module)


def take_compiled_calls(module: nn.Module) -> CompiledCalls:
    """Undo `compile()` on `module` and its submodules. Return what `compiled` needs to apply it again."""
    calls = {each: vars(each).pop("_compiled_call_impl", None) for each in module.modules()}
    return {each: call for each, call in calls.items() if call is not None}


@contextmanager
def compiled(calls: CompiledCalls) -> Iterator[None]:
    for module, call in calls.items():
        module._compiled_call_impl = call
    try:
        yield
    finally:
        for module in calls:
            module._compiled_call_impl = None


@contextmanager
def eagerly() -> Iterator[None]:
    """Run functions that are decorated with `torch.compile` as they are written, and let `torch.fx` trace them."""
    if "torch._dynamo" not in sys.modules:  # Then nothing is compiled, and importing it takes seconds.
        yield
        return
    with torch.compiler.set_stance("force_eager"), torch._dynamo.config.patch(error_on_nested_fx_trace=False):
        yield


def with_plain_names(weights: Mapping[str, _Value]) -> dict[str, _Value]:
    """Remove the part that `torch.compile`'s wrapper adds to the names of weights, which raygnn 0.1 saved."""
    return {name.replace(f"{_WRAPPED}.", ""): value for name, value in weights.items()}
