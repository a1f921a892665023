"""Finds what a user's `forward` does beside computing, since a trace would do that only once, or never."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raygnn.models.tracing.state import LIBRARIES, Snapshot
from raygnn.models.tracing.tracer import NotLayerwise

_PURE_MODULES = {
    *("abc", "builtins", "collections", "contextlib", "copy", "dataclasses", "enum", "functools", "itertools"),
    *("math", "numpy", "operator", "typing", "weakref", "weakrefset"),
}
_PURE_TYPES = Tensor, np.ndarray, dict, list, tuple, set, frozenset, str, int, float, range, slice, type
_IMPURE_BUILTINS = "print", "breakpoint", "input", "open"
_UNTRACED = (
    *(f"torch.{name}" for name in ("amp", "autograd", "cuda", "distributed", "profiler", "random", "serialization")),
    *("torch.utils.checkpoint", "torch.utils._contextlib", "torch.utils.tensorboard", "numpy.random", "numpy.lib._npy"),
)
"""Parts of libraries whose effects a trace does not record, such as `no_grad` and `autocast`."""


class _Stop(BaseException):
    """Ends the user's code before a call takes effect. `except Exception` does not catch it."""


def hook_tables(model: nn.Module) -> dict[tuple[str, str], dict[Any, Any]]:
    """Return every dict that holds hooks for forward or backward passes, by its module's name and its own."""
    owners = [*model.named_modules(prefix="self"), ("every module", torch.nn.modules.module)]
    return {
        (name, key): table
        for name, owner in owners
        for key, table in vars(owner).items()
        if key.endswith("_hooks") and isinstance(table, dict) and ("forward" in key or "backward" in key)
    }


@contextmanager
def without_effects(model: nn.Module) -> Iterator[Snapshot]:
    """Raise `NotLayerwise` if the user's code in the block would do anything but compute, such as print or count.

    Such a call is not made, and a changed variable is put back. The snapshot has the state that the code could read.
    """
    if hooked := next((name for (name, _), table in hook_tables(model).items() if table), None):
        raise NotLayerwise(f"{'it' if hooked == 'self' else hooked} has a hook")
    watcher, before, collects = _Watcher(snapshot := Snapshot(model)), sys.getprofile(), gc.isenabled()
    gc.disable()  # A finaliser would seem to be called by the code that it interrupts.
    sys.setprofile(watcher)
    try:
        yield snapshot
    except _Stop:
        pass
    finally:
        sys.setprofile(None)
        getattr(before, "enable", lambda: sys.setprofile(before))()  # cProfile's object cannot be set as a function.
        if collects:
            gc.enable()
        changed = snapshot.change()
        snapshot.restore()
    if watcher.called:
        raise NotLayerwise(f"its forward calls {watcher.called}")
    if changed:
        raise NotLayerwise(f"its forward changes {changed}")
    if snapshot.stream:
        raise NotLayerwise(f"its forward may advance {snapshot.stream}")


class _Watcher:
    """A profile function that sees each call that the user's code makes, just before it is made."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._is_users = snapshot, dict[CodeType, bool]()
        self._importing: FrameType | None = None
        self.called: str | None = None

    def __call__(self, frame: FrameType, event: str, arg: Any) -> None:
        if self._importing is not None:  # Only the first call imports, so what that does must not count.
            self._importing = None if event == "return" and frame is self._importing else self._importing
        elif event == "c_call" and self._runs_users_code(frame):
            self._check_built_in(arg)
        elif event == "call" and (caller := frame.f_back) is not None:
            if "importlib" in _module_of(frame):
                self._importing = frame
            elif frame.f_code is getattr(print, "__code__", None) and self._runs_users_code(caller):
                self._stop("print")  # Ray replaces it with a function of its own.
            elif self._runs_users_code(frame):
                if _module_of(caller).startswith(_UNTRACED):  # as by a decorator
                    self._stop(_module_of(caller))
            elif self._runs_users_code(caller) and not _is_pure(_module_of(frame)):
                self._stop(f"{_module_of(frame)}.{frame.f_code.co_qualname.partition('.')[0]}")

    def _runs_users_code(self, frame: FrameType) -> bool:
        code = frame.f_code
        if code not in self._is_users:
            self._is_users[code] = self._snapshot.is_users(_module_of(frame), code.co_filename)
            if self._is_users[code]:
                self._snapshot.add_globals(frame.f_globals, code.co_names)
        return self._is_users[code]

    def _check_built_in(self, function: Any) -> None:
        owner, name = getattr(function, "__self__", None), function.__name__
        if owner is None or isinstance(owner, ModuleType):
            module = function.__module__ or getattr(owner, "__name__", "")
            if not _is_pure(module) or (module == "builtins" and name in _IMPURE_BUILTINS):
                self._stop(f"{module}.{name}".removeprefix("builtins.").lstrip("_"))
        elif not (isinstance(owner, _PURE_TYPES) or _is_pure(type(owner).__module__)):
            self._stop(f"{type(owner).__name__}.{name}")
        elif isinstance(owner, type) and not (name == "__new__" or _is_pure(owner.__module__)):
            self._stop(f"{owner.__name__}.{name}")

    def _stop(self, called: str) -> None:
        self.called = called
        raise _Stop


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _is_pure(module: str) -> bool:
    package = module.partition(".")[0]
    return (package in LIBRARIES or package.lstrip("_") in _PURE_MODULES) and not module.startswith(_UNTRACED)
