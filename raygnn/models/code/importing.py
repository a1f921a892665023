"""Imports modules from source text that has been read already, so that what runs is exactly what was hashed.

Modules can also be *isolated*: imported inside a generated package, `raygnn_code_HASH`. That lets one process use
several versions of the same module, such as the user's current file and a run folder's copy of it.
"""

import ast
import importlib.util
import linecache
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType

from raygnn.models.code.sources import IMPORT_FUNCTIONS, SourceFile, Sources, called_name, hashes
from raygnn.storage import fingerprints

_PREFIX = "raygnn_code_"
_isolated: dict[str, Sources] = {}  # by the name of the package that holds them


class TextLoader(SourceFileLoader):
    """An import loader that compiles the text of a `SourceFile`.

    It never uses a `.pyc`, because Python treats one as current after an edit that leaves the file's size, and its
    modification time in seconds, unchanged.
    """

    def __init__(self, name: str, path: str, file: SourceFile) -> None:
        super().__init__(name, path)
        self.file = file

    def get_source(self, fullname: str) -> str:
        return importlib.util.decode_source(self.file.text)

    def get_code(self, fullname: str | None) -> CodeType:
        if (package := isolated_package(self.name)) is None:
            return compile(self.file.text, self.path, "exec", dont_inherit=True)
        name, text = f"{self.name}.py", self.get_source(self.name)
        lines = [f"{line}\n" for line in text.removesuffix("\n").split("\n")] if text else []
        linecache.cache[name] = len(text), None, lines, name
        tree = _Redirect(package).visit(ast.parse(self.file.text, name))
        return compile(ast.fix_missing_locations(tree), name, "exec", dont_inherit=True)


class _Finder:
    """A finder for `sys.meta_path` that serves `sources`, inside `package` if one is given."""

    def __init__(self, sources: Sources, package: str = "") -> None:
        self._package = package
        self.files = {f"{package}.{name}" if package else name: file for name, file in sources.items()}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        file = self.files.get(name)
        if file is None and not any(each.startswith(f"{name}.") for each in self.files):
            return None
        here = None if self._package else PathFinder.find_spec(name, path)
        if file is None:
            return here or ModuleSpec(name, None, is_package=True)
        # On another node the file may lie elsewhere, beside data that it reads.
        is_elsewhere = here is not None and here.has_location and not (file.path and file.path.exists())
        origin = str(here.origin if here and is_elsewhere else file.path or f"{name}.py")
        folders = [origin.rpartition("/")[0]] * ("/" in origin) if file.is_package else None
        loader = TextLoader(name, origin, file)
        return importlib.util.spec_from_file_location(name, origin, loader=loader, submodule_search_locations=folders)


_FIRST, _LAST = _Finder({}), _Finder({})


@contextmanager
def serving(sources: Sources) -> Iterator[None]:
    """Inside the block, importing one of these modules runs the text in `sources`."""
    sys.meta_path.insert(0, finder := _Finder(sources))
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


def keep_serving(sources: Sources, *, first: bool) -> None:
    """Serve imports from `sources` from now on, for models that import inside their functions.

    With `first`, `sources` take priority over `sys.path`. Otherwise they are only a fallback.
    """
    finder = _FIRST if first else _LAST
    finder.files |= sources
    if sources and finder not in sys.meta_path:
        sys.meta_path.insert(0 if first else len(sys.meta_path), finder)


def stop_serving() -> None:
    """Undo every `keep_serving` and `isolate`, in a process that is to run another job's code."""
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _Finder)]
    _FIRST.files, _LAST.files = {}, {}
    _isolated.clear()


def isolate(sources: Sources) -> str:
    """Make `sources` importable inside a package of their own, and return its name.

    They import each other there, so they neither hide the process's modules of the same names nor see them.
    """
    paths = {name: file.path for name, file in sources.items()}
    package = _PREFIX + fingerprints.of_value([hashes(sources), paths])[:12]
    if package not in _isolated:
        _isolated[package] = dict(sources)
        sys.meta_path.insert(0, _Finder(sources, package))
    return package


def isolated_package(module: str) -> str | None:
    """Return the package from `isolate` that contains this module, or None for an ordinary module."""
    return package if (package := module.partition(".")[0]) in _isolated else None


def isolated_sources(package: str) -> Sources:
    return _isolated[package]


def plain_name(module: str) -> str:
    """A module's name without the package that isolates it."""
    return module.partition(".")[2] if isolated_package(module) else module


def compiled_name(module: ModuleType) -> str | None:
    """Return the file name that a module's code objects carry.

    For an isolated module that is the module's full name, because PyG's `Sequential` imports its caller by file name.
    """
    return f"{module.__name__}.py" if isolated_package(module.__name__) else module.__file__


def redirected(package: str, name: str) -> str:
    """Return the name under which code in an isolated `package` must import the module `name`."""
    is_inside = any(each.partition(".")[0] == name.partition(".")[0] for each in _isolated[package])
    return f"{package}.{name}" if is_inside else name


class _Redirect(ast.NodeTransformer):
    """Rewrites absolute imports of isolated modules, so that they import from the isolating package."""

    def __init__(self, package: str) -> None:
        self._package = package

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        statements: list[ast.stmt] = []
        for alias in node.names:
            name, top = redirected(self._package, alias.name), alias.name.partition(".")[0]
            statements.append(ast.Import([ast.alias(name, alias.asname or (None if name == alias.name else top))]))
            if name != alias.name and alias.asname is None:  # `import a.b` binds `a`.
                statements.append(ast.Import([ast.alias(f"{self._package}.{top}", top)]))
        return [ast.copy_location(each, node) for each in statements]

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.ImportFrom:
        if node.module and not node.level:
            node.module = redirected(self._package, node.module)
        return node

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        if called_name(node) in IMPORT_FUNCTIONS and node.args:
            function = ast.parse(f"__import__({__name__!r}, fromlist=['_']).redirected", mode="eval").body
            node.args[0] = ast.Call(function, [ast.Constant(self._package), node.args[0]], [])
        return node
