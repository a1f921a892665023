"""Finds the user's source files that a module imports, by reading them. Nothing is imported."""

import ast
import hashlib
import importlib.machinery
import importlib.util
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from types import ModuleType

from raygnn.spec.errors import InputError

LIBRARIES = ("raygnn", "torch", "torch_geometric")
"""Never the user's own code, even when they are installed from a checkout."""
IMPORT_FUNCTIONS = ("import_module", "__import__")


@dataclass(frozen=True)
class SourceFile:
    """The text of one of the user's Python modules."""

    module: str
    is_package: bool
    text: bytes = field(repr=False)
    path: Path | None = None
    """Where the file is, or None for a copy from a run folder."""

    @property
    def name(self) -> str:
        """The file's path relative to the folder that it is imported from, such as `my/models.py`."""
        return self.module.replace(".", "/") + ("/__init__.py" if self.is_package else ".py")

    @property
    def package(self) -> str:
        return self.module if self.is_package else self.module.rpartition(".")[0]

    @cached_property
    def imports(self) -> list[tuple[str, bool]]:
        """The module names that the file may import, each with whether the import is inside a function.

        `a.*` stands for every module in the package `a`.
        """
        try:
            return list(_imports(ast.parse(self.text), self, False))
        except (SyntaxError, ValueError):  # Importing it will say so, with the line.
            return []


Sources = dict[str, SourceFile]
"""Source files by module name."""


def hashes(sources: Sources) -> dict[str, str]:
    """Return the SHA-256 of each file, by its name."""
    return {file.name: hashlib.sha256(file.text).hexdigest() for _, file in sorted(sources.items())}


def module_name(file_name: str) -> str:
    return file_name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def imported_by_functions(sources: Sources) -> set[str]:
    """Return the modules that are imported inside functions, and so perhaps not until the model runs."""
    late = {name for file in sources.values() for name, in_function in file.imports if in_function}
    return {name for name in sources if name in late or f"{name.rpartition('.')[0]}.*" in late}


def imports_by_name(sources: Sources) -> bool:
    """Tell whether the code imports a module whose name is known only when it runs."""
    return any(name == "*" for file in sources.values() for name, _ in file.imports)


def file_of(module: object) -> Path | None:
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return Path(file) if isinstance(file, str) else None


def is_installed(path: Path) -> bool:
    return str(path).startswith(_installation()) or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


@dataclass(frozen=True)
class ModuleSearch:
    """Finds the user's modules: in `folders`, or else wherever Python finds one that is not an installed package."""

    folders: Sequence[Path]
    only_folders: bool = False
    loaded_first: bool = False
    """Whether a module that this process has imported wins over one of the same name in `folders`."""
    allows: Callable[[Path], bool] = lambda path: True

    def collect(self, modules: Iterable[str]) -> Sources:
        """Read these modules, their packages and all that they import, as far as those are the user's own."""
        return {file.module: file for file in self.walk(modules)}

    def walk(self, modules: Iterable[str]) -> Iterator[SourceFile]:
        pending, seen = list(modules), {""}
        while pending:
            if (name := pending.pop()) in seen:
                continue
            seen.add(name)
            package, _, last = name.rpartition(".")
            pending.append(package)
            if last == "*":
                inside = (path for folder in self._locate(package)[1] for path in folder.glob("*"))
                pending += [f"{package}.{path.stem}" for path in inside if path.stem.isidentifier()]
            elif last not in ("__init__", "__main__") and (path := self._locate(name)[0]):
                yield (file := SourceFile(name, path.name == "__init__.py", _read(path), path))
                pending += [imported for imported, _ in file.imports]

    def _locate(self, name: str) -> tuple[Path | None, list[Path]]:
        """Return a module's file, and the folders of its submodules. A namespace package has only those."""
        package, _, last = name.rpartition(".")
        if not last or "/" in name or name.partition(".")[0] in LIBRARIES or name in sys.builtin_module_names:
            return None, []
        loaded = None if self.only_folders else file_of(sys.modules.get(name))
        if loaded and is_installed(loaded):
            return None, []
        folders = self._locate(package)[1] if package else self.folders
        files = [file for folder in folders for file in (folder / last / "__init__.py", folder / f"{last}.py")]
        namespace = [folder / last for folder in folders if (folder / last).is_dir()]
        if loaded:
            files.insert(0 if self.loaded_first else len(files), loaded)
        if not package and not self.only_folders and (spec := _find_top_level(name)):
            files += [Path(spec.origin)] if spec.origin and spec.has_location else []
            namespace += [Path(each) for each in spec.submodule_search_locations or () if not is_installed(Path(each))]
        for file in (file for file in files if file.is_file() and self.allows(file)):
            if file.suffix != ".py" or (is_installed(file) and not self.only_folders):
                return None, []
            return file, [file.parent] if file.name == "__init__.py" else []
        return None, namespace


def installed_folder(module: str) -> Path | None:
    """Return the folder from which an installed module would be imported, or None if it is not installed."""
    spec = _find_top_level(top := module.partition(".")[0])
    places = [] if spec is None else list(spec.submodule_search_locations or [spec.origin or ""])
    return next((Path(each).parent for each in places if top in LIBRARIES or is_installed(Path(each))), None)


def _find_top_level(name: str) -> importlib.machinery.ModuleSpec | None:
    with suppress(ImportError, ValueError):
        return importlib.util.find_spec(name)
    return None


@cache
def _installation() -> tuple[str, ...]:
    return tuple(f"{sysconfig.get_path(name)}/" for name in ("stdlib", "platstdlib", "purelib", "platlib"))


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. The job's code imports it") from None


def absolute_name(name: str, package: str) -> str:
    with suppress(ImportError):
        return importlib.util.resolve_name(name, package)
    return ""


def called_name(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _imports(node: ast.AST, file: SourceFile, in_function: bool) -> Iterator[tuple[str, bool]]:
    """Yield the entries of `SourceFile.imports`, skipping blocks under `__name__ == "__main__"` or `TYPE_CHECKING`."""
    names: list[str] = []
    children: Iterable[ast.AST] = ast.iter_child_nodes(node)
    match node:
        case ast.If(test=test) if ast.unparse(test).endswith(("__name__ == '__main__'", "TYPE_CHECKING")):
            children = children if isinstance(test, ast.UnaryOp | ast.BoolOp) else node.orelse
        case ast.Import():
            names = [alias.name for alias in node.names]
        case ast.ImportFrom():
            base = absolute_name("." * node.level + (node.module or ""), file.package)
            names = [base, *(f"{base}.{alias.name}" for alias in node.names if base and alias.name != "*")]
        case ast.Assign(targets=[ast.Name(id="__all__")], value=ast.List(elts=items) | ast.Tuple(elts=items)):
            names = [f"{file.module}.{_spelled(item, file)}" for item in items if isinstance(item, ast.Constant)]
        case ast.Call(args=[first, *_]) if called_name(node) in IMPORT_FUNCTIONS:
            known, unknown, _ = _spelled(first, file).partition("*")
            names = [absolute_name(known[: known.rfind(".") + 1] + "*" if unknown else known, file.package)]
    yield from ((name, in_function) for name in names)
    for child in children:
        yield from _imports(child, file, in_function or isinstance(node, ast.FunctionDef | ast.Lambda))


def _spelled(node: ast.AST, file: SourceFile) -> str:
    """Return the string that an expression evaluates to, with `*` for each part that is known only at run time."""
    match node:
        case ast.Constant(value=str(text)):
            return text
        case ast.Name(id="__name__" | "__package__" as name):
            return file.module if name == "__name__" else file.package
        case ast.FormattedValue():
            return _spelled(node.value, file)
        case ast.JoinedStr():
            return "".join(_spelled(part, file) for part in node.values)
        case ast.BinOp(op=ast.Add()):
            return _spelled(node.left, file) + _spelled(node.right, file)
    return "*"
