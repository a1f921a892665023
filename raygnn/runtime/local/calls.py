"""Calls to workers in this process. Each runs at once, on the caller's thread, so a debugger can stop inside it."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Concatenate, Generic, ParamSpec, TypeVar, cast

from raygnn.control.calls import Deadline, WorkerLost, reported
from raygnn.runtime.local.interrupts import Interrupts
from raygnn.training.waits import Check

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Worker = TypeVar("_Worker")


@dataclass(frozen=True, eq=False)
class Returned(Generic[_Result]):
    """The `Future` of a local call that has returned a value."""

    worker: str
    value: _Result

    def result(self, doing: str, deadline: Deadline, check: Check | None = None) -> _Result:
        return self.value

    def as_argument(self) -> _Result:
        return self.value


@dataclass(frozen=True, eq=False)
class Raised(Generic[_Result]):
    """The `Future` of a local call that has raised an error."""

    worker: str
    error: Exception

    def result(self, doing: str, deadline: Deadline, check: Check | None = None) -> _Result:
        raise self.error

    def as_argument(self) -> _Result:
        return cast(_Result, self)


class LocalHandle(Generic[_Worker]):
    """The `Handle` of a worker in this process."""

    def __init__(self, name: str, worker: _Worker | None, interrupts: Interrupts) -> None:
        """`worker` is None if its constructor has failed."""
        self.name, self._worker, self._interrupts = name, worker, interrupts
        self._is_intact = True
        self._lock = threading.RLock()

    def call(
        self,
        method: Callable[Concatenate[_Worker, _Arguments], _Result],
        /,
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> Returned[_Result] | Raised[_Result]:
        for failed in (each for each in args if isinstance(each, Raised)):
            return failed
        return self._run(lambda worker: getattr(worker, method.__name__)(*args, **kwargs))

    def ping(self) -> Returned[object] | Raised[object]:
        return self._run(lambda worker: None)

    def take_worker(self) -> _Worker | None:
        """Return the worker, once no call is running in it. Later calls find it lost."""
        with self._lock:
            worker, self._worker = self._worker, None
        return worker

    def _run(self, work: Callable[[_Worker], _Result]) -> Returned[_Result] | Raised[_Result]:
        with self._interrupts.deferred(on_force=self._mark_corrupt), self._lock:
            if self._worker is None or not self._is_intact:
                cause = "it was stopped" if self._is_intact else "it was interrupted in the middle of a call"
                return Raised(self.name, WorkerLost(self.name, cause))
            try:
                return Returned(self.name, work(self._worker))
            except Exception as error:
                return Raised(self.name, reported(error, self.name))

    def _mark_corrupt(self) -> None:
        """Fail all later calls. The worker's weights may be half updated, and must not reach a checkpoint."""
        self._is_intact = False
