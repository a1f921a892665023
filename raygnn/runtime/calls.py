"""Calls between processes: every wait has a deadline, and an error is reported once, by its first cause."""

import functools
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ParamSpec

import ray
from ray.exceptions import GetTimeoutError, RayError

from raygnn.spec.errors import InputError, RunError, listing
from raygnn.training.messages import CollectiveError

_Arguments = ParamSpec("_Arguments")
_FIRST_CAUSE_PATIENCE_S = 5


class ActorLost(RunError):
    def __init__(self, name: str, cause: str) -> None:
        super().__init__(name, cause)
        self.name, self.cause = name, cause

    def __str__(self) -> str:
        return f"Lost {self.name}: {self.cause}"


@dataclass(frozen=True)
class Failure:
    """An error as a return value. Ray would print a raised one again for each call that nobody waits for."""

    error: Exception

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, InputError | RunError):
            return cls(error)
        return cls(RunError(f"An actor failed:\n{''.join(traceback.format_exception(error)).rstrip()}"))


def guarded(method: Callable[_Arguments, Any]) -> Callable[_Arguments, Any]:
    """Make an actor's method return a `Failure` where it would raise."""

    @functools.wraps(method)
    def guard(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Any:
        try:
            return method(*args, **kwargs)
        except Exception as error:
            return Failure.of(error)

    return guard


@dataclass(frozen=True)
class Deadline:
    seconds: float
    setting: str
    """Where the user can change it."""

    def passed(self, waiting_for: str) -> RunError:
        return RunError(
            f"Waited {self.seconds:g} s for {waiting_for}. If that is to be expected, raise {self.setting}"
        )


def answer(name: str, call: ray.ObjectRef, doing: str, deadline: Deadline) -> Any:
    """Return what the actor `name` answered."""
    try:
        value = ray.get(call, timeout=deadline.seconds)
    except GetTimeoutError:
        raise deadline.passed(f"{name} to {doing}") from None
    except RayError as error:
        raise ActorLost(name, _cause(error)) from None
    if isinstance(value, Failure):
        raise value.error from None
    return value


def answers(calls: Mapping[str, ray.ObjectRef], doing: str, deadline: Deadline) -> list[Any]:
    """Return each actor's answer, in order. Raise as soon as any has failed: the rest may be waiting for it."""
    pending, values = {call: name for name, call in calls.items()}, {}
    end, knock_on = time.monotonic() + deadline.seconds, None
    while pending:
        done, _ = ray.wait(list(pending), timeout=max(0, end - time.monotonic()))
        if not done:
            raise knock_on or deadline.passed(f"{listing(pending.values())} to {doing}")
        name = pending.pop(done[0])
        try:
            values[name] = answer(name, done[0], doing, deadline)
        except CollectiveError as error:
            knock_on, end = knock_on or error, min(end, time.monotonic() + _FIRST_CAUSE_PATIENCE_S)
    if knock_on is not None:
        raise knock_on
    return [values[name] for name in calls]


def _cause(error: RayError) -> str:
    """Leave out the lines in which Ray lists the actor's ids."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip() and not line.startswith("\t")]
    return " ".join(lines)[:1500]
