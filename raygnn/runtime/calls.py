"""Calls between processes: every wait has a deadline, and an error is reported once, by its first cause."""

import functools
import math
import time
import traceback
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ParamSpec

import ray
from ray.exceptions import ActorUnavailableError, GetTimeoutError, OutOfMemoryError, RayError, RayTaskError

from raygnn.spec.errors import Fault, InputError, RunError, TimedOut, listing
from raygnn.training.messages import CHECK_PERIOD_S, Check

if TYPE_CHECKING:
    from raygnn.spec.job import Resources

_Arguments = ParamSpec("_Arguments")
_TENDING_PERIOD_S, _FIRST_TRANSFER_S = 0.1, 2
_SIGNS_OF_A_KILL = ("SYSTEM_ERROR", "NODE_OUT_OF_MEMORY", "running low on memory")


class ActorLost(Fault):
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

    def passed(self, waiting_for: str) -> TimedOut:
        remedy = f". If that is to be expected, raise {self.setting}" if self.setting else ""
        return TimedOut(f"Waited {self.seconds:g} s for {waiting_for}{remedy}")


@dataclass(frozen=True)
class Deadlines:
    waiting: Deadline
    starting: Deadline
    rendezvous: Deadline
    stepping: Deadline
    heartbeat: Deadline

    @classmethod
    def of(cls, resources: "Resources") -> "Deadlines":
        keys = ("wait_timeout_s", "start_timeout_s", "rendezvous_timeout_s", "step_timeout_s", "heartbeat_timeout_s")
        return cls(*(Deadline(getattr(resources, key), f"resources.{key}") for key in keys))


def answer(name: str, call: ray.ObjectRef, doing: str, deadline: Deadline, check: Check | None = None) -> Any:
    """Return what the actor `name` answered."""
    try:
        value = ray.get(call, timeout=deadline.seconds) if check is None else _get(call, deadline.seconds, check)
    except GetTimeoutError:
        raise deadline.passed(f"{name} to {doing}") from None
    except RayTaskError as error:
        if isinstance(error.cause, RayError):  # An argument was to come from an actor that is lost.
            raise Fault(f"{name} did not get what it needed to {doing}: {_cause(error.cause)}") from None
        raise RunError(f"{name} failed to {doing}:\n{error.traceback_str.strip()}") from None
    except RayError as error:
        killed = isinstance(error, OutOfMemoryError) or any(sign in str(error) for sign in _SIGNS_OF_A_KILL)
        raise ActorLost(name, _cause(error), killed) from None
    if isinstance(value, Failure):
        raise value.error from None
    return value


def answers(
    calls: Mapping[str, ray.ObjectRef],
    doing: str,
    deadline: Deadline,
    check: Check | None = None,
    idle_s: Callable[[], float] = lambda: math.inf,
) -> list[Any]:
    """Return each actor's answer, in order. Raise as soon as any has failed: the rest may be waiting for it.

    The deadline counts from the last sign of work, if `idle_s` tells of one.
    """
    pending, values = {call: name for name, call in calls.items()}, {}
    end = time.monotonic() + deadline.seconds
    while pending:
        if done := ray.wait(list(pending), timeout=_TENDING_PERIOD_S, fetch_local=False)[0]:
            name = pending.pop(done[0])
            values[name] = answer(name, done[0], doing, deadline, check)
        elif time.monotonic() > end and (end := deadline.seconds - idle_s() + time.monotonic()) < time.monotonic():
            raise deadline.passed(f"{listing(pending.values())} to {doing}")
        elif check is not None:
            check()
    return [values[name] for name in calls]


def finished(calls: Collection[ray.ObjectRef], timeout_s: float = 0) -> list[ray.ObjectRef]:
    """Return the calls that have ended, as soon as there is one."""
    if not calls or (timeout_s and not ray.wait(list(calls), timeout=timeout_s, fetch_local=False)[0]):
        return []
    return list(ray.wait(list(calls), num_returns=len(calls), timeout=0, fetch_local=False)[0])


def _get(call: ray.ObjectRef, timeout_s: float, check: Check) -> Any:
    """A timeout of `ray.get` cancels the transfer of a large answer, so each attempt gets twice the time."""
    end, attempt_s = time.monotonic() + timeout_s, _FIRST_TRANSFER_S
    while not ray.wait([call], timeout=CHECK_PERIOD_S, fetch_local=False)[0] and time.monotonic() < end:
        check()
    while time.monotonic() + attempt_s < end:
        with suppress(GetTimeoutError):
            return ray.get(call, timeout=attempt_s)
        check()
        attempt_s *= 2
    return ray.get(call, timeout=max(0, end - time.monotonic()))


def _cause(error: RayError) -> str:
    """Leave out the lines in which Ray lists the actor's ids."""
    if isinstance(error, ActorUnavailableError):
        return f"It cannot be reached. {error}"
    lines = [line.strip() for line in str(error).splitlines() if line.strip() and not line.startswith("\t")]
    return " ".join(lines)[:1500]
