"""Calls to workers. They are typed, every wait has a deadline, and an error is reported once, by its first cause."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Concatenate, ParamSpec, Protocol, TypeVar

from raygnn.spec.errors import Fault, InputError, RunError, TimedOut
from raygnn.training.waits import Check

if TYPE_CHECKING:
    from raygnn.spec.job import Resources

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Value = TypeVar("_Value", covariant=True)
_Worker = TypeVar("_Worker", covariant=True)


class WorkerLost(Fault):
    def __init__(self, name: str, cause: str, killed: bool = False) -> None:
        """`killed` says that its process was ended from outside, as Ray's monitor and the kernel do for memory."""
        super().__init__(name, cause, killed)
        self.name, self.cause, self.killed = name, cause, killed

    def __str__(self) -> str:
        return f"Lost {self.name}: {self.cause}"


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


class Future(Protocol[_Value]):
    """A call that has been sent. It runs whether or not anyone waits for it."""

    @property
    def worker(self) -> str:
        """The name of the worker that was called."""

    def result(self, doing: str, deadline: Deadline, check: Check | None = None) -> _Value:
        """Wait for the value, and call `check` now and then. `doing` ends the message "Waited for WORKER to ...".

        Raises:
            WorkerLost: The worker ended before it answered.
            TimedOut: The deadline passed.
            InputError, RunError: The method raised, as `reported` words it.
        """

    def as_argument(self) -> _Value:
        """Stand for the value in a call to another worker, which gets it without a detour through the driver.

        If this call fails, that one is not made, and fails too.
        """


class Handle(Protocol[_Worker]):
    """A worker, as others reach it. It takes one caller's calls in order, and can be sent to other workers."""

    @property
    def name(self) -> str: ...

    def call(
        self,
        method: Callable[Concatenate[_Worker, _Arguments], _Result],
        /,
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> Future[_Result]:
        """Send a call, as in `trainer.call(Trainer.keep_as_best, epoch)`. Errors come from the future."""

    def ping(self) -> Future[object]:
        """Send a call that does nothing."""


def reported(error: BaseException, who: str) -> InputError | RunError:
    """Return a worker's error as its caller is to see it. Any but raygnn's own is a bug, and shows its traceback."""
    if isinstance(error, InputError | RunError):
        return error
    return RunError(f"{who} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")
