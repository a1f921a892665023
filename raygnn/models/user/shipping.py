"""Imports a user's model or function on the driver, and pickles it for nodes that do not have its code."""

import importlib
import inspect
import io
import marshal
import operator
import pickle
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import xxhash

from raygnn.models.code import importing
from raygnn.models.code.definitions import is_generated
from raygnn.models.code.loaded import as_running, assigned_from_outside, conflicts_with_loaded
from raygnn.models.code.running import RunningCode
from raygnn.models.code.sources import ModuleSearch, Sources, imported_by_functions
from raygnn.models.config import ModelConfig, PickledCode
from raygnn.models.dims import ModelDims
from raygnn.models.user.errors import users_code
from raygnn.spec.errors import InputError, listing, suggest
from raygnn.spec.loading.variables import texts_in
from raygnn.spec.model import DEFAULT_WIDTH
from raygnn.storage import fingerprints


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.code_files: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        """Keep the file name of code, which cloudpickle drops and tracebacks need."""
        if isinstance(value, CodeType):
            self.code_files.add(value.co_filename)
            return marshal.loads, (marshal.dumps(value),)
        # What `torch.compile` makes of a function cannot be pickled, but the function and the settings can.
        plain = vars(value).get("_torchdynamo_orig_callable") if isinstance(value, FunctionType) else None
        if plain and callable(compiler := inspect.getclosurevars(value).nonlocals.get("self")):
            return compiler, (plain,)
        return super().reducer_override(value)


def copied(given: Any, replace: Callable[[Any], Any] = lambda kept: kept) -> Any:
    """Copy a model within this process, with the same effect as sending it to another process.

    `copy.deepcopy` would leave a lambda that uses `self` bound to the original. Plain unpickling would bind the user's
    classes to a copy of their globals. So classes, Python modules and functions without a closure are not copied: they
    are shared with the original, or exchanged for what `replace` returns.
    """
    kept, buffer = list[Any](), io.BytesIO()

    class Pickler(_Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if isinstance(value, type | ModuleType) or (isinstance(value, FunctionType) and not value.__closure__):
                kept.append(replace(value))
                return len(kept) - 1
            return None

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: Any) -> Any:
            return kept[index]

    Pickler(buffer).dump(given)
    buffer.seek(0)
    return Unpickler(buffer).load()


def moved_to(given: Any, sources: Sources) -> Any:
    """Copy a model, replacing its classes and functions with those of the same names in `sources`."""
    package = importing.isolate(sources)

    def namesake(value: Any) -> Any:
        if getattr(value, "__module__", None) not in sources or "<" in value.__qualname__:
            return value
        return operator.attrgetter(value.__qualname__)(importlib.import_module(f"{package}.{value.__module__}"))

    with users_code():
        return copied(given, namesake)


def unpack(pickled_code: PickledCode) -> Any:
    """Return the class, function or model in `pickled_code`, and make the modules that it imports available.

    PyG looks up a layer's Python module by name when the layer is constructed. So in another process than the driver's,
    the user's modules get stand-ins in `sys.modules`.
    """
    late = imported_by_functions(pickled_code.sources)
    if pickled_code.original is not None:
        to_come = late | (pickled_code.sources.keys() - sys.modules.keys())
        importing.keep_serving({name: pickled_code.sources[name] for name in to_come}, first=False)
        return copied(pickled_code.original)
    importing.keep_serving(pickled_code.sources, first=True)
    for sources in pickled_code.isolated:
        importing.isolate(sources)
    buffer = io.BytesIO(pickled_code.pickled)
    given, imports = pickle.load(buffer), pickle.load(buffer)
    for name, names in imports.items():
        if name not in sys.modules and name not in late:
            sys.modules[name] = ModuleType(name)
            vars(sys.modules[name]).update(names, __path__=[])
    return given


@contextmanager
def script_as_imported() -> Iterator[None]:
    """Inside the block, importing the running script by its name does not run it again.

    PyG's `Sequential` imports the file that constructs it. A script without a main guard would start a second job.
    """
    name = Path(_script()).stem
    if is_added := bool(name) and name not in sys.modules:
        sys.modules[name] = sys.modules["__main__"]
    try:
        yield
    finally:
        if is_added:
            sys.modules.pop(name, None)


def _script() -> str:
    return getattr(sys.modules["__main__"], "__file__", None) or ""


def import_object(
    import_path: str, folders: tuple[Path, ...] = (), key: str = "model.import", what: str = "model"
) -> tuple[Any, str]:
    """Import `module:Name`, looking in `folders` and the current folder first. Return it, and its module's name.

    A module that raygnn imported before its file was edited, or from another folder, is not used again. `what`
    names the code, in case importing it raises.
    """
    module_name, _, name = import_path.partition(":")
    sources = ModuleSearch([*folders, Path.cwd()]).collect([module_name])
    is_isolated = module_name in sources and any(map(conflicts_with_loaded, sources.values()))
    if not is_isolated:
        as_running(sources)
    imported = f"{importing.isolate(sources)}.{module_name}" if is_isolated else module_name
    with _searching([*folders, Path.cwd()]) as searched, importing.serving(sources):
        with users_code(what):
            module = import_if_there(imported)
        if module is None:
            raise InputError(
                f"{key}: there is no module {module_name!r} in {' or '.join(searched)}, and none is "
                "installed. Put it beside the job file"
            )
    return find_in(module, name, key), imported


def find_in(module: ModuleType, name: str, key: str) -> Any:
    """Return the attribute `name` of a module, or raise an `InputError` about the job's `key`."""
    try:
        return operator.attrgetter(name)(module)
    except AttributeError:
        public = [each for each, value in vars(module).items() if callable(value) and not each.startswith("_")]
        raise InputError(
            f"{key}: {importing.plain_name(module.__name__)} has no {name!r}. {suggest(name, public)}"
        ) from None


class UserCode:
    """A user's function, class or model on the driver, with its source files and its pickle for the trainers."""

    _known: str | None = None  # the code's fingerprint, in a copy that has been sent to another process

    def __init__(
        self,
        given: Any,
        module: str,
        import_path: str,
        folders: tuple[Path, ...],
        key: str,
        code: RunningCode | None = None,
    ) -> None:
        """`module` is the one that `given` was taken from. `code` is its source, if that has been found already."""
        self.given, self._import_path, self._key = given, import_path, key
        self._own_modules = _modules_under([*folders, Path.cwd()])
        self.code = code or RunningCode.of(given, module, folders)
        pickled, self._used = self._pickle(self._own_modules)
        if self.code.isolated:  # Trainers import such modules from their source.
            pickled, _ = self._pickle([x for x in self._own_modules if not importing.isolated_package(x.__name__)])
        self.pickled_code = PickledCode(pickled, given, self.code.plain, self.code.isolated)

    def __getstate__(self) -> dict[str, Any]:
        """Another process may lack the user's files, so it gets the pickle, and the hash of their source."""
        return vars(self) | {"given": None, "_own_modules": [], "_used": [], "_known": self.code_fingerprint()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, given=unpack(state["pickled_code"]))

    def code_fingerprint(self) -> str:
        """Return a hash of the source of the modules that the code comes from."""
        if self._known is not None:
            return self._known
        return fingerprints.of_value([sorted(map(_source, self._used)), _source(inspect.getmodule(self.given))])

    def _pickle(self, modules: list[ModuleType]) -> tuple[bytes, list[ModuleType]]:
        """Pickle `given`, with any code from `modules` by value. Return the pickle and the modules that it used."""
        registered = cloudpickle.list_registry_pickle_by_value()
        added = [module for module in modules if module.__name__ not in registered]
        for module in added:
            cloudpickle.register_pickle_by_value(module)
        try:
            buffer = io.BytesIO()
            pickler = _Pickler(buffer)
            pickler.dump(self.given)
            own = [module for module in modules if not is_generated(module.__name__) and module.__name__ != "__main__"]
            used = [module for module in own if importing.compiled_name(module) in pickler.code_files]
            stand_ins = {module.__name__: _imported_names(module, own) for module in used}
            if (script := _script()) in pickler.code_files:
                stand_ins.setdefault(Path(script).stem, {})  # See `script_as_imported`.
            cloudpickle.dump(stand_ins, buffer)
            return buffer.getvalue(), used
        except Exception as error:
            raise InputError(
                f"{self._key}: {self._import_path} cannot be sent to the trainers: {error}. Remove open files, locks "
                "and the like from the module and from the globals that it uses"
            ) from None
        finally:
            for module in added:
                cloudpickle.unregister_pickle_by_value(module)


class UserModel(UserCode):
    """A user's model: a module object (`args` is None), or the class or function that `model.import` names."""

    def __init__(
        self,
        given: Any,
        module: str,
        import_path: str,
        args: dict[str, Any] | None,
        folders: tuple[Path, ...],
        code: RunningCode | None = None,
    ) -> None:
        self._args, self._sizes_wanted = args, [] if args is None else _check_arguments(given, import_path, args)
        code = code or RunningCode.of(given, module, folders, arguments=list(texts_in(args)))
        if args is not None and (names := assigned_from_outside(code.plain)):
            raise InputError(
                f"model: {listing(names, 5)} has been given another value than its file has, so the run could not "
                "build this model again. Pass the value in model.args, or pass the model as an object, or write the "
                "value in the file and restart Python"
            )
        super().__init__(given, module, import_path, folders, "model", code)

    def model_config(self, dims: ModelDims, by_type: bool = True) -> ModelConfig:
        """Return the model's config, with sizes such as `in_channels` filled in from the graph.

        With `by_type`, `in_channels` is a dict by node type, if the graph names its types.
        """
        widths = dict(zip(dims.node_types, dims.widths, strict=True))
        sizes = {
            "in_channels": widths if dims.is_named and by_type else dims.widths[0],
            "num_relations": max(dims.relations) + 1,
            "out_channels": dims.outputs or DEFAULT_WIDTH,
            "metadata": (dims.node_types, dims.edge_types),
        }
        args = None if self._args is None else {name: sizes[name] for name in self._sizes_wanted} | self._args
        return ModelConfig(self._import_path, args, pickled_code=self.pickled_code)

    def code_fingerprint(self) -> str:
        """Return a hash of the model's source and, for a module object, of its layers."""
        if self._args is not None or self._known is not None:
            return super().code_fingerprint()
        files, classes = sorted(map(_source, self._used)), sorted(map(_source, {type(x) for x in self.given.modules()}))
        return fingerprints.of_value([files, re.sub(r" at 0x\w+", "", repr(self.given)), classes])

    def fingerprint(self) -> str:
        """Return a hash of the model's code and, for a module object, of its weights."""
        if self._args is not None:
            return self.code_fingerprint()
        from raygnn.models.weights import copy_weights, to_bytes

        weights = xxhash.xxh3_128_hexdigest(to_bytes(copy_weights(self.given)))
        return fingerprints.of_value([self.code_fingerprint(), weights])


def _check_arguments(make: Any, import_path: str, args: dict[str, Any]) -> list[str]:
    """Check `model.args` against the constructor, and return the names of the arguments that raygnn fills in.

    Those are `in_channels`, `out_channels` and `metadata` if `make` takes them, and `num_relations` if it requires it.
    """
    if not callable(make):
        raise InputError(f"model.import: {import_path} is a {type(make).__name__}. Name a class or a function")
    signature = inspect.signature(make)
    wanted = [name for name in ("in_channels", "out_channels", "metadata") if name in signature.parameters]
    relations = signature.parameters.get("num_relations")
    wanted += [relations.name] if relations and relations.default is relations.empty else []
    try:
        signature.bind(**{**dict.fromkeys(wanted), **args})
    except TypeError as error:
        names = ", ".join(signature.parameters) or "no arguments"
        raise InputError(f"model.args: {error}. {import_path} takes {names}") from None
    return wanted


def import_if_there(name: str) -> ModuleType | None:
    """Import a module, or return None if it does not exist. A missing import inside the module still raises."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return None
        raise


@contextmanager
def _searching(folders: list[Path]) -> Iterator[list[str]]:
    """Put `folders` first on `sys.path` inside the block."""
    names = list(dict.fromkeys(map(str, folders)))
    sys.path[:0] = names
    importlib.invalidate_caches()
    try:
        yield names
    finally:
        for name in names:
            sys.path.remove(name)


def _modules_under(folders: list[Path]) -> list[ModuleType]:
    """Return the loaded modules that are the user's own files, and those that PyG generated for the user's layers."""
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    script_folder = [Path(sys.path[0]).resolve()] if sys.path and sys.path[0] else []
    roots = tuple(f"{folder}/" for folder in (*folders, *script_folder))
    own = []
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if not isinstance(file, str) or module.__name__ != name or name.partition(".")[0] == "raygnn":
            continue
        local = file.startswith(roots) and not file.startswith(installed) and "-packages/" not in file
        if file.endswith(".py") and (local or is_generated(name)):
            own.append(module)
    return own


def _imported_names(module: ModuleType, own: list[ModuleType]) -> dict[str, Any]:
    """Return a module's globals that are libraries or their types, which its type annotations may refer to."""

    def is_from_a_library(value: Any) -> bool:
        if isinstance(value, ModuleType):
            return value not in own
        is_type = isinstance(value, type) or type(value).__module__ in ("typing", "types")
        return is_type and sys.modules.get(getattr(value, "__module__", "")) not in own

    return {name: value for name, value in vars(module).items() if is_from_a_library(value)}


def _source(thing: Any) -> str:
    try:
        return inspect.getsource(thing)
    except (OSError, TypeError):
        # A notebook's classes have no source, though their methods have byte code.
        methods = [value.__code__ for value in vars(thing).values() if inspect.isfunction(value)]
        constants = [[c for c in code.co_consts if not inspect.iscode(c)] for code in methods]
        return repr([[(code.co_code, code.co_names) for code in methods], constants])
