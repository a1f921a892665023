"""Calls between processes: every wait has a deadline, and an error is reported once, by its first cause."""

import functools
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ParamSpec

import ray
from ray.exceptions import GetTimeoutError, OutOfMemoryError, RayError, RayTaskError

from raygnn.spec.errors import CollectiveError, InputError, RunError, listing

if TYPE_CHECKING:
    from raygnn.spec.job import Resources

_Arguments = ParamSpec("_Arguments")
_FIRST_CAUSE_PATIENCE_S = 5
_SIGNS_OF_A_KILL = ("SYSTEM_ERROR", "NODE_OUT_OF_MEMORY", "running low on memory")


class ActorLost(RunError):
    def __init__(self, name: str, cause: str, killed: bool) -> None:
        """`killed` says that its process was ended from outside, as Ray's monitor and the kernel do for memory."""
        super().__init__(name, cause, killed)
        self.name, self.cause, self.killed = name, cause, killed

    def __str__(self) -> str:
        return f"Lost {self.name}: {self.cause}"


@dataclass(frozen=True)
class Failure:
    """An error as a return value. Ray would print a raised one again for each call that nobody waits for."""

    error: Exception

    @classmethod
    def of(cls, error: BaseException, who: str = "An actor") -> "Failure":
        if isinstance(error, InputError | RunError):
            return cls(error)
        return cls(RunError(f"{who} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"))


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
    setting: str | None
    """Where the user can change it."""

    def passed(self, waiting_for: str) -> RunError:
        remedy = f". If that is to be expected, raise {self.setting}" if self.setting else ""
        return RunError(f"Waited {self.seconds:g} s for {waiting_for}{remedy}")


@dataclass(frozen=True)
class Deadlines:
    waiting: Deadline
    starting: Deadline
    rendezvous: Deadline
    stepping: Deadline

    @classmethod
    def of(cls, resources: "Resources") -> "Deadlines":
        keys = ("wait_timeout_s", "start_timeout_s", "rendezvous_timeout_s", "step_timeout_s")
        return cls(*(Deadline(getattr(resources, key), f"resources.{key}") for key in keys))


def answer(name: str, call: ray.ObjectRef, doing: str, deadline: Deadline) -> Any:
    """Return what the actor `name` answered."""
    try:
        value = ray.get(call, timeout=deadline.seconds)
    except GetTimeoutError:
        raise deadline.passed(f"{name} to {doing}") from None
    except RayTaskError as error:
        raise RunError(f"{name} failed to {doing}:\n{error.traceback_str.strip()}") from None
    except RayError as error:
        killed = isinstance(error, OutOfMemoryError) or any(sign in str(error) for sign in _SIGNS_OF_A_KILL)
        raise ActorLost(name, _cause(error), killed) from None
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
