"""Imports the callbacks that a job names, and checks every callback before the job trains."""

import inspect
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

from raygnn.runs.callbacks import HOOKS, Callback, name_of
from raygnn.spec.errors import InputError
from raygnn.spec.job import JobSpec, NamedCallback
from raygnn.spec.loading.variables import changing_text
from raygnn.telemetry.events import Event


def split_callbacks(values: Mapping[str, Any]) -> tuple[dict[str, Any], tuple[Callback, ...]]:
    """Take the objects out of `values["callbacks"]`. Return the rest, for the spec, and the objects, checked."""
    rest = dict(values)
    given = rest.pop("callbacks", None)
    given = [] if given is None else given if isinstance(given, list | tuple) else [given]

    def is_named(each: Any) -> bool:
        return isinstance(each, str | Mapping | NamedCallback) and not callable(each)

    if named := list(filter(is_named, given)):
        rest["callbacks"] = named
    return rest, tuple(_checked(each, f"callbacks[{at}]") for at, each in enumerate(given) if not is_named(each))


def named_callbacks(spec: JobSpec, folders: tuple[Path, ...]) -> Iterator[Callback]:
    """Import and build the callbacks of a job file. Only a job that trains may call this."""
    for at, named in enumerate(spec.callbacks):
        from raygnn.models.code.importing import keep_serving
        from raygnn.models.code.sources import ModuleSearch
        from raygnn.models.user.errors import users_code
        from raygnn.models.user.shipping import import_object

        key, path, args = f"callbacks.{at}", named.import_path, changing_text(named.args, str)
        found, _ = import_object(path, folders, f"{key}.import", "callback")
        # For the modules beside it that it imports only when it is called.
        keep_serving(ModuleSearch([*folders, Path.cwd()]).collect([path.partition(":")[0]]), first=False)
        if not callable(found):
            raise InputError(f"{key}.import: {path} is a {type(found).__name__}. Name a class or a function")
        event: list[Event] = [{}] * _takes_event(found, args)
        if problem := _mismatch(found, *event, **args):
            names = ", ".join(inspect.signature(found).parameters) or "no arguments"
            raise InputError(f"{key}.args: {problem}. {path} takes {names}")
        if event:
            callback = _checked(partial(found, **args) if args else found, key)
            yield _refusing_makers(callback, key) if inspect.isfunction(found) else callback
        else:
            with users_code("callback"):
                made = found(**args)
            if not callable(made) and not isinstance(found, type):
                raise InputError(f"{key}.import: {path} must take the event, or else return a callback")
            yield _checked(made, key)


def _takes_event(found: Any, args: Mapping[str, Any]) -> bool:
    """Tell whether what a job names is a callback itself, and not a class or a function that builds one."""
    if isinstance(found, type):
        return False
    if _mismatch(found, **args) and not _mismatch(found, {}, **args):
        return True
    try:
        return list(inspect.signature(found).parameters)[:1] == ["event"]
    except ValueError:
        return True


def _refusing_makers(function: Callback, key: str) -> Callback:
    """A function that builds a callback, and lacks one of its `args`, looks like a callback until it returns."""

    def callback(event: Event) -> Any:
        if callable(answer := function(event)):
            raise InputError(f"{key}.args: it returned a callback, so it took the event for an argument. Give that one")
        return answer

    callback.__name__ = name_of(function)
    return callback


def _checked(callback: Any, key: str) -> Callback:
    """Return `callback`, or raise an `InputError` if calling it with an event could not work."""
    if isinstance(callback, type):
        raise InputError(f"{key} is the class {callback.__name__}. Pass an object of it, as in {callback.__name__}()")
    if not callable(callback):
        raise InputError(f"{key} is a {type(callback).__name__}. Give a function, or an object with __call__(event)")
    name, deferring = (
        name_of(callback),
        (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction),
    )
    hooks = [(getattr(callback, hook), f"{name}.{hook}", "run") for hook in HOOKS if hasattr(callback, hook)]
    for function, title, argument in [(callback, name, "event"), *hooks]:
        if problem := _mismatch(function, None):
            raise InputError(f"{key}: {title} must take one argument, the {argument}: {problem}")
        if any(is_kind(each) for is_kind in deferring for each in (function, type(function).__call__)):
            raise InputError(f"{key}: {title} is async or a generator, so calling it does nothing. Use a plain def")
    return cast(Callback, callback)


def _mismatch(function: Any, /, *args: Any, **kwargs: Any) -> str | None:
    """Return why `function` does not take these arguments, or None."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        return str(error)
    except ValueError:
        pass  # Some built-in functions have no signature.
    return None
