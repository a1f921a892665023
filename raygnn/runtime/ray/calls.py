"""`Future` and `Handle` for Ray's actors and tasks, and the translation of Ray's errors into raygnn's."""

import functools
import inspect
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast

import ray
from ray.exceptions import ActorUnavailableError, GetTimeoutError, OutOfMemoryError, RayError, RayTaskError

from raygnn.control.calls import Deadline, WorkerLost, reported
from raygnn.control.executor import NODE_ID
from raygnn.spec.errors import Fault, RunError
from raygnn.training.waits import CHECK_PERIOD_S, Check

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Worker = TypeVar("_Worker")
_FIRST_TRANSFER_S = 2
_SIGNS_OF_A_KILL = ("SYSTEM_ERROR", "NODE_OUT_OF_MEMORY", "running low on memory")
UNCOUNTED: dict[str, Any] = {"enable_task_events": False}
"""The option of `ray.remote` that keeps calls out of the dashboard's task counts. Ray's type hints lack it."""


@dataclass(frozen=True)
class Failure:
    """An error passed as a return value. Ray would print a raised one again for each call that nobody waits for."""

    error: Exception


def on_node(node_id: str) -> dict[str, Any]:
    """Return the options that run a task or an actor on a node, outside any placement group that the caller is in."""
    return {"label_selector": {NODE_ID: node_id}, "scheduling_strategy": "DEFAULT"}


def guarded(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a task or an actor's method return a `Failure` instead of raising, and pass on one that it is given."""

    @functools.wraps(function)
    def guard(*args: Any, **kwargs: Any) -> Any:
        for failure in (each for each in args if isinstance(each, Failure)):
            return failure
        try:
            return function(*args, **kwargs)
        except Exception as error:
            return Failure(reported(error, "An actor"))

    @functools.wraps(function)
    async def guard_coroutine(*args: Any, **kwargs: Any) -> Any:
        try:
            return await function(*args, **kwargs)
        except Exception as error:
            return Failure(reported(error, "An actor"))

    return guard_coroutine if inspect.iscoroutinefunction(function) else guard


@dataclass(frozen=True, eq=False)
class RayFuture(Generic[_Result]):
    """The `Future` of a call to a Ray actor or task."""

    worker: str
    ref: ray.ObjectRef

    def result(self, doing: str, deadline: Deadline, check: Check | None = None) -> _Result:
        try:
            value = ray.get(self.ref, timeout=deadline.seconds) if check is None else self._get(deadline.seconds, check)
        except GetTimeoutError:
            raise deadline.passed(f"{self.worker} to {doing}") from None
        except RayTaskError as error:
            if isinstance(error.cause, RayError):  # An argument was to come from an actor that is lost.
                raise Fault(f"{self.worker} did not get what it needed to {doing}: {_cause(error.cause)}") from None
            raise RunError(f"{self.worker} failed to {doing}:\n{str(error).strip()}") from None
        except RayError as error:
            killed = isinstance(error, OutOfMemoryError) or any(sign in str(error) for sign in _SIGNS_OF_A_KILL)
            raise WorkerLost(self.worker, _cause(error), killed) from None
        if isinstance(value, Failure):
            raise value.error from None
        return cast(_Result, value)

    def as_argument(self) -> _Result:
        """Return the object reference, which Ray replaces by its value when it is a call's argument."""
        return cast(_Result, self.ref)

    def _get(self, timeout_s: float, check: Check) -> object:
        """Wait for the value, and call `check` now and then.

        A timeout of `ray.get` cancels the transfer of a large value, so each attempt gets twice the time of the last.
        """
        end, attempt_s = time.monotonic() + timeout_s, _FIRST_TRANSFER_S
        while not ray.wait([self.ref], timeout=CHECK_PERIOD_S, fetch_local=False)[0] and time.monotonic() < end:
            check()
        while time.monotonic() + attempt_s < end:
            with suppress(GetTimeoutError):
                return ray.get(self.ref, timeout=attempt_s)
            check()
            attempt_s *= 2
        return ray.get(self.ref, timeout=max(0, end - time.monotonic()))


@dataclass(frozen=True, eq=False)
class RayHandle(Generic[_Worker]):
    """The `Handle` of a Ray actor."""

    name: str
    actor: Any

    def call(
        self,
        method: Callable[Concatenate[_Worker, _Arguments], _Result],
        /,
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> RayFuture[_Result]:
        return RayFuture(self.name, getattr(self.actor, method.__name__).remote(*args, **kwargs))

    def ping(self) -> RayFuture[object]:
        return RayFuture(self.name, self.actor.raygnn_ping.remote())


def finished(
    calls: Collection[RayFuture[_Result]], timeout_s: float = 0, *, for_all: bool = False
) -> list[RayFuture[_Result]]:
    """Return the calls that have ended, as soon as one has, or with `for_all`, all have."""
    refs = [call.ref for call in calls]
    if not refs:
        return []
    done = ray.wait(refs, num_returns=len(refs) if for_all else 1, timeout=timeout_s, fetch_local=False)[0]
    if done and len(refs) > 1 and not for_all:
        done = ray.wait(refs, num_returns=len(refs), timeout=0, fetch_local=False)[0]
    ended = set(done)
    return [call for call in calls if call.ref in ended]


def _cause(error: RayError) -> str:
    """Return Ray's message on one line, without the lines that list the actor's ids."""
    if isinstance(error, ActorUnavailableError):
        return f"It cannot be reached. {error}"
    lines = [line.strip() for line in str(error).splitlines() if line.strip() and not line.startswith("\t")]
    return " ".join(lines)[:1500]
