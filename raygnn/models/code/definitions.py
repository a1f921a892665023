"""Finds the user's functions and classes that an object depends on, by inspecting it in memory.

This also works for code from a notebook, which has no source file.
"""

import ast
import dis
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from raygnn.models.code.importing import isolated_package, plain_name
from raygnn.models.code.sources import LIBRARIES, absolute_name, file_of, is_installed
from raygnn.storage import fingerprints

_GENERATED = ("_propagate", "_edge_updater")  # modules that PyG writes for each MessagePassing class
_WITHOUT_EFFECT = ("NOP", "PUSH_NULL", "EXTENDED_ARG", "RESUME", "PRECALL")


@dataclass(frozen=True)
class Definitions:
    """The user's functions that a model, loss or metric depends on, and the modules involved."""

    functions: list[FunctionType]
    modules: set[str]
    """The modules that define the functions and classes, and those that the functions refer to or import."""

    @classmethod
    def of(cls, given: Any, *, is_built: bool = False) -> "Definitions":
        """Walk everything that `given` refers to, and collect the user's code among it.

        With `is_built`, names that only an `__init__` uses are left out: the constructor has already run, so redefining
        them no longer changes the object.
        """
        found, pending, seen = cls([], set()), [given], {}
        while pending:
            if id(value := pending.pop()) in seen:
                continue
            seen[id(value)] = value
            if isinstance(value, ModuleType):
                found.modules.update([value.__name__] * is_user_module(value.__name__))
            elif not isinstance(value, type | FunctionType):
                pending += _parts(value)
            elif is_user_module(value.__module__):
                found.modules.add(value.__module__)
                if isinstance(value, type):
                    pending += [*value.__bases__, *vars(value).values()]
                else:
                    pending.append(vars(value).get("__wrapped__"))
                    if is_user_module(value.__globals__.get("__name__")):  # not a library decorator's wrapper
                        found.functions.append(value)
                        found.modules.update(_operands(value.__code__, "IMPORT_NAME"))
                        pending += [] if is_built and value.__name__ == "__init__" else _used_by(value)
        in_script = [each for each in found.functions if each.__module__ == "__main__"]
        names = {name for each in in_script for name in _operands(each.__code__, "LOAD_GLOBAL")}
        found.modules.update(_imported_by_script(in_script[0].__globals__, names) if in_script else ())
        return found

    def digest(self) -> str:
        """Hash the functions' bytecode. The hash depends on the Python version, but not on files or line numbers."""
        return fingerprints.of_value(sorted({instructions(function.__code__) for function in self.functions}))


def is_generated(module: str) -> bool:
    """Tell whether PyG generated this module, as it does for each `MessagePassing` class and `Sequential` object."""
    return "_Sequential_" in module or (module.endswith(_GENERATED) and not module.startswith("torch_geometric."))


def is_user_module(module: str | None) -> bool:
    """Tell whether a module is the user's own file, script or notebook, and not a library."""
    if not module or is_generated(module):
        return False
    if module == "__main__" or isolated_package(module):
        return True
    top = module.partition(".")[0]
    file = file_of(sys.modules.get(module)) or file_of(sys.modules.get(top))
    return top not in LIBRARIES and (not is_installed(file) if file else top not in sys.stdlib_module_names)


def nested(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object and, recursively, those of the functions and classes that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def instructions(code: CodeType) -> str:
    """Return a function's bytecode as text that can be compared.

    The text leaves out line numbers, and the optimisations that Python makes in a file but not in a notebook's cell.
    """
    kept = [each for each in dis.get_instructions(code) if each.opname not in _WITHOUT_EFFECT]

    def operand(each: dis.Instruction) -> Any:
        if each.opcode in dis.hasjrel:
            return sum(other.offset < each.argval for other in kept)
        if isinstance(each.argval, CodeType):
            return instructions(each.argval)
        if each.opname == "KW_NAMES":
            return code.co_consts[each.arg or 0]
        if each.opname == "IMPORT_NAME":
            return plain_name(each.argval)
        return sorted(map(repr, each.argval)) if isinstance(each.argval, frozenset) else each.argval

    steps = [(each.opname.replace("LOAD_METHOD", "LOAD_ATTR"), operand(each)) for each in kept]
    return repr((code.co_name, code.co_varnames[: code.co_argcount], steps))


def _operands(code: CodeType, operation: str) -> list[str]:
    return [each.argval for part in nested(code) for each in dis.get_instructions(part) if each.opname == operation]


def _imported_by_script(script: dict[str, Any], names: set[str]) -> Iterator[str]:
    """Yield the modules from which a script or a notebook's cells import the globals in `names`.

    The import statements are parsed, because an imported constant does not record which module it came from.
    """
    texts = list(script.get("_ih", ()))  # IPython's history
    with suppress(OSError, KeyError, TypeError):
        texts.append(Path(script["__file__"]).read_bytes())
    for text in texts:
        with suppress(SyntaxError, ValueError):
            for node in ast.walk(ast.parse(text)):
                if isinstance(node, ast.Import):
                    yield from (x.name for x in node.names if (x.asname or x.name.partition(".")[0]) in names)
                elif isinstance(node, ast.ImportFrom):
                    origin = absolute_name("." * node.level + (node.module or ""), script.get("__package__") or "")
                    offered = getattr(sys.modules.get(origin), "__dict__", {})
                    bound = offered if node.names[0].name == "*" else [x.asname or x.name for x in node.names]
                    yield from [origin] * (not names.isdisjoint(bound))


def _used_by(function: FunctionType) -> list[Any]:
    """Return the functions, classes and modules among a function's globals, its closure's values and its defaults.

    Other global objects are left out, because in a script they are data and other models.
    """
    used = [function.__globals__.get(name) for name in _operands(function.__code__, "LOAD_GLOBAL")]
    used += [item for each in used if isinstance(each, dict) and len(each) < 1000 for item in each.values()]
    used = [each for each in used if isinstance(each, type | FunctionType | ModuleType | partial)]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            used.append(cell.cell_contents)
    return [*used, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def _parts(value: Any) -> list[Any]:
    """Return the values inside a container, a wrapper or an object that may lead to more of the user's code."""
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [each for each in items if not isinstance(each, int | float | str)]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType | staticmethod | classmethod):
        return [value.__func__, getattr(value, "__self__", None)]
    if isinstance(value, property):
        return [value.fget]
    is_layer = hasattr(type(value), "state_dict")
    return [type(value), getattr(value, "__dict__", None)] if is_layer or is_user_module(type(value).__module__) else []
