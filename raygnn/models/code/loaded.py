"""Finds the source text that an imported module was made from. The module's file may have been edited since."""

import ast
import marshal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import psutil

from raygnn.models.code.definitions import Definitions, instructions, nested
from raygnn.models.code.importing import TextLoader
from raygnn.models.code.sources import SourceFile, Sources, absolute_name, file_of
from raygnn.spec.errors import InputError

_START_UP_S = 0.02  # Python has imported none of the user's files by then.
_PYC_HEADER_BYTES = 16
_PLAIN = (ast.Constant, ast.Name, ast.Attribute, ast.BinOp, ast.UnaryOp, ast.Tuple, ast.List, ast.Dict)
_IN_PLACE = ("append", "extend", "update", "setdefault", "pop")
_verified: WeakKeyDictionary[ModuleType, tuple[Any, bytes]] = WeakKeyDictionary()  # Reloading replaces the spec.


class Outdated(InputError):
    """A module's file has changed since it was imported, so the source of the running code is unknown."""

    def __init__(self, file: SourceFile) -> None:
        super().__init__(
            f"{file.path} differs from the module {file.module} that this process imported, so raygnn cannot tell "
            "which code runs. Restart Python, or call importlib.reload on it and then on the modules that import it, "
            "and make the model again. If it still differs, delete its __pycache__, and assign to none of its constants"
        )


def conflicts_with_loaded(file: SourceFile) -> bool:
    """Tell whether `sys.modules` has a different module under this file's module name.

    That is a module from another file, or one that raygnn imported before this file was edited.
    """
    if (module := sys.modules.get(file.module)) is None:
        return False
    path, loader = file_of(module), vars(module).get("__loader__")
    if path is None or file.path is None or path.resolve() != file.path.resolve():
        return True
    return isinstance(loader, TextLoader) and loader.file.text != file.text


def as_running(sources: Sources, functions: Iterable[FunctionType] = ()) -> Sources:
    """Return `sources` with the text that each module was imported from. `functions` must come from that text too.

    Raises:
        Outdated: A file was edited after its import, and the earlier text is not available.
    """
    running = {name: replace(file, text=_running_text(file)) for name, file in sources.items()}
    edited = {name for name, file in running.items() if _may_be_edited(file)}
    reloadable = {name for name in edited if not isinstance(sys.modules[name].__loader__, TextLoader)}
    for name, file in running.items() if edited else ():
        module = sys.modules.get(name)
        if module is not None and any(_old_imports(module, file, lambda origin: origin in reloadable)):
            raise Outdated(file)
        if name in edited and not _defines(file, functions):
            raise Outdated(file)
    return running


def assigned_from_outside(sources: Sources) -> list[str]:
    """Return each `module.NAME` that code outside `sources` has set to another value than the module's file has."""
    modules = {
        name: sys.modules[name]
        for name, file in sources.items()
        if name in sys.modules and not conflicts_with_loaded(file)
    }
    trees = {name: ast.parse(sources[name].text) for name in modules}
    changed_inside = {name for tree in trees.values() for name in _changed_in_place(tree)}
    found = {
        f"{name}.{each}"
        for name, module in modules.items()
        for each in _other_values(trees[name], module)
        if each not in changed_inside
    }
    for name, module in modules.items():
        for alias, origin in _old_imports(module, sources[name], lambda origin: origin in modules):
            is_explained = f"{origin}.{alias.name}" in found or alias.name in changed_inside
            if not is_explained and alias.name in _bound_once(trees[origin]):
                found.add(f"{name}.{alias.asname or alias.name}")
    return sorted(found)


def _changed_in_place(tree: ast.Module) -> Iterator[str]:
    """Yield the last name in each `a.NAME = ...`, `NAME[...] = ...` and `NAME.append`, unless `a` is `self`."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ctx=ast.Store() | ast.Del()) if ast.unparse(node.value) != "self":
                yield node.attr
            case ast.Subscript(ctx=ast.Store() | ast.Del()):
                yield _last_name(node.value)
            case ast.Attribute() if node.attr in _IN_PLACE:
                yield _last_name(node.value)


def _last_name(expression: ast.expr) -> str:
    return ast.unparse(expression).partition("[")[0].rpartition(".")[2]


def _running_text(file: SourceFile) -> bytes:
    """Return the text that a module was imported from, or the file's text if it has not been imported."""
    if (module := sys.modules.get(file.module)) is None:
        return file.text
    if isinstance(loader := vars(module).get("__loader__"), TextLoader):
        return loader.file.text
    if module in _verified and _verified[module][0] is module.__spec__:
        return _verified[module][1]
    if _may_be_edited(file) and not _could_be_from(module, file):
        raise Outdated(file)
    _verified[module] = module.__spec__, file.text
    return file.text


def _may_be_edited(file: SourceFile) -> bool:
    """Tell whether a module's file has changed since this process started.

    Modules loaded by an import hook, such as pytest's, never count: the hook changes their bytecode, so they cannot be
    compared with a file.
    """
    loader = getattr(sys.modules.get(file.module), "__loader__", None)
    if file.path is None or type(loader) not in (SourceFileLoader, TextLoader):
        return False
    return file.path.stat().st_ctime > _process_start() + _START_UP_S


def _process_start() -> float:
    """Return this process's start time. psutil's can be up to 1 s early, since Linux rounds its boot time down."""
    lost = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time() if sys.platform == "linux" else 0
    return psutil.Process().create_time() + min(max(lost, 0), 1)


def _could_be_from(module: ModuleType, file: SourceFile) -> bool:
    """Tell whether a loaded module is consistent with a file's text.

    Python does not keep a module's source, so this compares what it does keep: the `.pyc`, the defined names, the
    functions' bytecode and the constants.
    """
    try:
        tree, code = ast.parse(file.text), _compiled(file)
    except (SyntaxError, ValueError):
        return False
    cached = None if sys.dont_write_bytecode else _cached_code(module)
    if cached is not None and instructions(cached) != instructions(code):
        return False
    names = {node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    deleted = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Del)}
    if not names - deleted <= vars(module).keys() or any(_old_imports(module, file, lambda origin: True)):
        return False
    # After a reload, functions that were deleted from the file are still in the module. Nothing calls them.
    current = [value for name, value in vars(module).items() if name in names]
    return _defines(file, Definitions.of(current).functions) and not any(_other_values(tree, module))


def _cached_code(module: ModuleType) -> CodeType | None:
    """Return the code in a module's `.pyc`: what the module ran, unless another process has imported it since."""
    with suppress(OSError, ValueError, EOFError, TypeError, KeyError):
        code: CodeType = marshal.loads(Path(vars(module)["__cached__"]).read_bytes()[_PYC_HEADER_BYTES:])
        return code
    return None


def _compiled(file: SourceFile) -> CodeType:
    return compile(file.text, str(file.path), "exec", dont_inherit=True)


def _defines(file: SourceFile, functions: Iterable[FunctionType]) -> bool:
    """Tell whether the file's text compiles to the bytecode of those `functions` that claim to come from it."""
    own = [each.__code__ for each in functions if each.__code__.co_filename == str(file.path)]
    return not own or set(map(instructions, own)) <= set(map(instructions, nested(_compiled(file))))


def _bound_once(tree: ast.Module) -> set[str]:
    """Return the names that a file binds exactly once and never changes in place."""
    counts = Counter[str]()
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name, ctx=ast.Store() | ast.Del()) | ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                counts[name] += 1
            case ast.alias():
                counts[node.asname or node.name] += 1
            case ast.Subscript(value=ast.Name(id=name), ctx=ast.Store() | ast.Del()):
                counts[name] += 1
            case ast.Attribute(value=ast.Name(id=name)) if node.attr in _IN_PLACE:
                counts[name] += 1
    return {name for name, count in counts.items() if count == 1}


def _other_values(tree: ast.Module, module: ModuleType) -> Iterator[str]:
    """Yield the constants, class attributes and functions whose value or defaults differ from the file's.

    Only expressions that can be evaluated without calling anything are compared.
    """
    names, once = vars(module), _bound_once(tree)

    def matches(expression: ast.expr, value: Any, if_a: type = object) -> bool:
        if isinstance(expression, ast.Call) and hasattr(type(value), "state_dict"):  # as in `ACT = nn.ReLU()`
            return matches(expression.func, type(value), if_a=type)
        parts = [part for part in ast.walk(expression) if isinstance(part, ast.expr)]
        is_empty = isinstance(expression, ast.List | ast.Dict) and len(parts) == 1  # to be filled by others
        if is_empty or not all(isinstance(x, _PLAIN) and (not isinstance(x, ast.Name) or x.id in once) for x in parts):
            return True
        with suppress(Exception):  # such as a name of the class's own, or a comparison of tensors
            written = eval(compile(ast.Expression(expression), "", "eval"), dict(names))
            return not isinstance(written, if_a) or _is_same(written, value)
        return True

    def check(body: list[ast.stmt], values: Any, is_class: bool) -> Iterator[tuple[str, bool]]:
        for node in body:
            match node:
                case (
                    ast.Assign(targets=[ast.Name(id=name)], value=value)
                    | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
                ):
                    if is_class and isinstance(values.get(name), int | float | str):
                        yield name, matches(value, values[name])
                    elif not is_class and name in once:
                        yield name, name in values and matches(value, values[name])
                case ast.ClassDef(name=name) if isinstance(values.get(name), type):
                    yield from check(node.body, vars(values[name]), True)
                case ast.FunctionDef(name=name) if is_class and name not in values:
                    yield name, name.startswith("__") and not name.endswith("__")  # Python renames those.
                case ast.FunctionDef(name=name, decorator_list=[]) if isinstance(values.get(name), FunctionType):
                    yield name, all(map(matches, node.args.defaults, values[name].__defaults__ or ()))

    return (name for name, is_same in check(tree.body, names, False) if not is_same)


def _old_imports(
    module: ModuleType, file: SourceFile, is_checked: Callable[[str], bool]
) -> Iterator[tuple[ast.alias, str]]:
    """Yield each `from origin import name` whose value differs from the origin's, as after a reload of only that."""
    tree = ast.parse(file.text)
    once, names = _bound_once(tree), vars(module)
    for node in (node for node in tree.body if isinstance(node, ast.ImportFrom)):
        origin = absolute_name("." * node.level + (node.module or ""), file.package)
        for alias in node.names if is_checked(origin) else ():
            is_old = origin not in sys.modules
            if not is_old and (name := alias.asname or alias.name) in once:
                with suppress(Exception):  # such as a comparison of tensors
                    is_old = not _is_same(names.get(name), getattr(sys.modules[origin], alias.name))
            if is_old:
                yield alias, origin


def _is_same(one: Any, other: Any) -> bool:
    """Compare two values. Functions and classes compare by code, since IPython's autoreload updates them in place."""
    if isinstance(one, FunctionType | type) and one is not other:
        names = {(getattr(each, "__module__", None), getattr(each, "__name__", None)) for each in (one, other)}
        return len(names) == 1 and Definitions.of(one).digest() == Definitions.of(other).digest()
    return one is other or bool(one == other) or repr(one) == repr(other)
