"""Takes a snapshot of the Python state that a module's `forward` can read, to tell later whether any has changed."""

import operator
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

LIBRARIES = frozenset({"torch", "torch_geometric", "torch_scatter", "torch_sparse", "pyg_lib", "einops", "raygnn"})
"""Packages whose code is known to keep no state that a trace would miss."""
_MOST_ITEMS = 1000  # Of a longer container, only the length is compared.
_PLAIN = int, float, str, bytes
_STREAMS = Iterator, torch.Generator, np.random.Generator, np.random.RandomState
_TABLES = "_modules", "_parameters", "_buffers"
_MISSING = object()


@dataclass(frozen=True)
class _Watched:
    """One container, object or namespace, with what it held."""

    name: str
    read: Callable[[], dict[Any, Any]]
    before: dict[Any, Any]
    restore: Callable[[dict[Any, Any]], None] | None

    def change(self) -> str | None:
        now, before = self.read(), self.before
        if now.keys() == before.keys() and all(map(operator.is_, now.values(), before.values())):
            return None
        for key in {**before, **now}:
            new, old = now.get(key, _MISSING), before.get(key, _MISSING)
            if new is not old and not (type(new) is type(old) and isinstance(new, _PLAIN) and new == old):
                return _joined(self.name, key)
        return None


class Snapshot:
    """The attributes of a module and its submodules, and what they hold. The values of parameters are left out."""

    def __init__(self, model: nn.Module) -> None:
        self._watched, self._seen = list[_Watched](), dict[int, Any]()
        self._packages = {_package(kind.__module__) for each in model.modules() for kind in type(each).__mro__}
        self.stream: str | None = None
        """The name of an iterator, file or random generator that was found. Their state cannot be compared."""
        self._add(model, "self")

    def is_users(self, module: str, file: str | None) -> bool:
        """Tell whether a Python module is the user's: it is not installed, or it has one of the model's classes."""
        package = _package(module)
        if package in LIBRARIES or package in sys.stdlib_module_names:
            return False
        return package in self._packages or "-packages/" not in (file or "")

    def add_globals(self, namespace: dict[str, Any], names: Collection[str], owner: str = "") -> None:
        """Include the global variables with these `names`, and any attributes of the user's modules among them."""
        names = [name for name in names if not self._is_library_function(namespace.get(name))]
        self._watch(owner, lambda: _some(namespace, names), partial(_put_back, namespace, names))
        for name, value in _some(namespace, names).items():
            is_own = isinstance(value, ModuleType) and self.is_users(value.__name__, vars(value).get("__file__"))
            if is_own and name not in owner.split("."):
                self.add_globals(vars(value), names, _joined(owner, name))

    def change(self) -> str | None:
        """Return the name of something that has changed since it was included, or None."""
        return next(filter(None, map(_Watched.change, self._watched)), None)

    def restore(self) -> None:
        """Undo the changes to attributes, global variables, lists and dicts."""
        for each in self._watched:
            if each.restore is not None and each.change():
                each.restore(each.before)

    def _watch(self, name: str, read: Callable[[], dict[Any, Any]], restore: Any = None) -> None:
        self._watched.append(watched := _Watched(name, read, read(), restore))
        for key, value in watched.before.items():
            self._add(value, _joined(name, key))

    def _add(self, value: Any, name: str) -> None:
        if value is None or isinstance(value, (*_PLAIN, nn.Parameter, ModuleType)) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, nn.Module):
            self._add_module(value, name)
        elif isinstance(value, Tensor):
            if not (value.is_inference() or nn.parameter.is_lazy(value)):
                self._watch(name, lambda: {0: value._version})
        elif isinstance(value, np.ndarray):
            self._watch(name, lambda: {0: value.flat[:_MOST_ITEMS].tobytes()})
        elif isinstance(value, dict | list | tuple | set | deque) and len(value) > _MOST_ITEMS:
            self._watch(name, lambda: {0: len(value)})
        elif isinstance(value, dict):
            self._watch(name, lambda: dict(value), lambda old: _put_back(value, [*old, *value], old))
        elif isinstance(value, list | tuple | set | deque):
            self._watch(name, lambda: dict(enumerate(value)), partial(_refill, value))
        elif isinstance(value, _STREAMS):
            self.stream = self.stream or name
        elif isinstance(value, MethodType | partial):
            self._add(
                (value.func, value.args) if isinstance(value, partial) else (value.__func__, value.__self__), name
            )
        elif isinstance(value, FunctionType):
            if not self._is_library_function(value) and (value.__closure__ or value.__defaults__):
                self._watch("", partial(_captured, value))
        elif isinstance(value, type):
            for kind in filter(self._is_users_class, value.__mro__):
                self._watch(kind.__name__, partial(_class_attributes, kind))
        elif isinstance(value, SimpleNamespace | Namespace) or self._is_users_class(type(value)):
            self._add((getattr(value, "__dict__", None), type(value)), name)

    def _add_module(self, module: nn.Module, name: str) -> None:
        """A library's module keeps its private attributes and buffers right itself, so they are left out."""
        own, is_users = vars(module), self._is_users_class(type(module))

        def names() -> list[str]:
            return [key for key in own if not (key.endswith("_hooks") or key in _TABLES if is_users else key[0] == "_")]

        self._watch(name, lambda: _some(own, names()), lambda old: _put_back(own, names(), old))
        for table in _TABLES if is_users else _TABLES[:2]:
            self._add(own[table], name)
        self._add(type(module), name)

    def _is_users_class(self, kind: type) -> bool:
        return self.is_users(kind.__module__, getattr(sys.modules.get(kind.__module__), "__file__", None))

    def _is_library_function(self, value: Any) -> bool:
        """These are left out because `torch.fx` replaces some of them while it traces."""
        return isinstance(value, FunctionType) and not self.is_users(value.__module__ or "", value.__code__.co_filename)


def _package(module: str) -> str:
    return module.partition(".")[0]


def _joined(name: str, key: Any) -> str:
    return f"{name}.{key}".removeprefix(".") if isinstance(key, str) else name


def _some(namespace: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: namespace[name] for name in names if name in namespace}


def _put_back(namespace: dict[Any, Any], names: Collection[Any], old: dict[Any, Any]) -> None:
    for name in set(names) - old.keys():
        namespace.pop(name, None)
    for name, value in old.items():
        namespace[name] = value


def _refill(container: Any, old: dict[int, Any]) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(old.values())


def _class_attributes(kind: type) -> dict[str, Any]:
    return {name: value for name, value in vars(kind).items() if not name.startswith("__")}


def _captured(function: FunctionType) -> dict[str, Any]:
    """Return the variables of a function's closure, and the defaults of its arguments."""
    found: dict[str, Any] = {function.__name__: function.__defaults__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            found[name] = cell.cell_contents
    return found
