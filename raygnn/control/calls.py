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
    """A worker has died, or can no longer be reached."""

    def __init__(self, name: str, cause: str, killed: bool = False) -> None:
        """`killed` says that its process was killed, as Ray's memory monitor and the kernel's OOM killer do."""
        super().__init__(name, cause, killed)
        self.name, self.cause, self.killed = name, cause, killed

    def __str__(self) -> str:
        return f"Lost {self.name}: {self.cause}"


@dataclass(frozen=True)
class Deadline:
    """A timeout, with the setting to name when it expires."""

    seconds: float
    setting: str | None
    """The setting by which the user can change it, if there is one."""

    def passed(self, waiting_for: str) -> TimedOut:
        """Return the error to raise when the timeout has expired."""
        remedy = f". If that is to be expected, raise {self.setting}" if self.setting else ""
        return TimedOut(f"Waited {self.seconds:g} s for {waiting_for}{remedy}")


@dataclass(frozen=True)
class Deadlines:
    """A job's timeouts, from its `resources`."""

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
        """Return a placeholder to pass to another worker's call, which gets the value without the driver's help.

        If this call fails, that one is not made, and fails too.
        """


class Handle(Protocol[_Worker]):
    """A reference to a worker, like Ray's actor handle.

    It can be sent to others, and one caller's calls run in order.
    """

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
    """Return the error to raise in a worker's caller. Any but raygnn's own is a bug, and gets its traceback."""
    if isinstance(error, InputError | RunError):
        return error
    return RunError(f"{who} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")
