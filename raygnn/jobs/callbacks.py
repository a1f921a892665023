"""Checks a job's callbacks before it trains."""

import inspect
from typing import Any

from raygnn.runs.callbacks import Callback, name_of
from raygnn.spec.errors import InputError


def checked(callback: Any, key: str) -> Callback:
    """Return `callback`, or raise an `InputError` if calling it with an event could not work."""
    if isinstance(callback, type):
        raise InputError(f"{key} is the class {callback.__name__}. Pass an object of it, as in {callback.__name__}()")
    if not callable(callback):
        raise InputError(f"{key} is a {type(callback).__name__}. Give a function, or an object with __call__(event)")
    deferring = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    if any(is_kind(each) for is_kind in deferring for each in (callback, type(callback).__call__)):
        raise InputError(f"{key}: {name_of(callback)} is async or a generator, so it would not run. Use a plain def")
    try:
        inspect.signature(callback).bind({})
    except TypeError as error:
        raise InputError(f"{key}: {name_of(callback)} must take one argument, the event: {error}") from None
    except ValueError:
        pass  # Some built-in functions have no signature.
    return callback  # type: ignore[no-any-return]
