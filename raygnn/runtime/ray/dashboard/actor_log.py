"""The short log that each of raygnn's actors keeps, which the dashboard shows as its stderr."""

import functools
import inspect
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from raygnn.control.executor import StartTicket
from raygnn.control.node_agent import AgentReport, AgentSettings
from raygnn.planning.memory.footprint import NODE_AGENT
from raygnn.runtime.node.readings import process_usage, resident_bytes
from raygnn.runtime.ray import internals
from raygnn.sampling.schedule.steps import Step
from raygnn.spec.errors import without_secrets
from raygnn.spec.units import format_size, format_span
from raygnn.telemetry.clock import stamped

_LEAST_PERIOD_S, _MOST_PERIOD_S = 10, 600
_MOST_METHODS = 4


def _news(report: AgentReport) -> str:
    return "\n".join([*report.texts, *(f"Lost {each.name}: {each.cause}." for each in report.lost_processes)])


_MILESTONES: dict[str, Callable[..., str]] = {
    "join": lambda _, group, rank: f"Joined generation {group.generation} as rank {rank} of {group.trainers}.",
    "leave": lambda _: "Left its generation.",
    "enter": lambda _, name, pid: f"Admitted {name}, pid {pid}.",
    "report": _news,
}
"""By a method's name, a function of its result and arguments that returns the line that a call deserves."""


class ActorLog:
    """Writes milestones and failures as they happen, and now and then a line on the actor's calls and memory."""

    def __init__(self) -> None:
        self._reserved, self._began = 0, time.monotonic()
        self._calls, self._last_text = Counter[str](), ""
        self._running: dict[object, tuple[str, float]] = {}
        self._step: Step | None = None
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def begin(self, name: str, reserved: int) -> None:
        """Start the log of an actor that has `reserved` bytes. A process that is given new work begins again."""
        self._reserved, self._began, self._step = reserved, time.monotonic(), None
        self.write(f"This is {name}, pid {os.getpid()}.")
        if self._thread is None:
            self._thread = threading.Thread(target=self._keep_summarising, name="raygnn-actor-log", daemon=True)
            self._thread.start()

    def write(self, text: str) -> None:
        self._last_text = text
        with suppress(OSError):  # A full disk is no reason to fail a call.
            sys.stderr.write(internals.kept_from_driver(stamped(text)))
            sys.stderr.flush()

    def memory(self) -> str:
        """Return the actor's memory against its reservation, and why the dashboard shows more."""
        own, shared = _own_and_shared()
        return (
            f"Memory: {format_size(own)} of {format_size(self._reserved)} reserved. The dashboard's "
            f"{format_size(own + shared)} adds {format_size(shared)} of shared libraries and mapped files."
        )

    def summary(self) -> str:
        """Return what the actor has done since the last summary, and any call that is taking long."""
        with self._lock:
            calls, self._calls, running = self._calls, Counter(), list(self._running.values())
        done = ", ".join(f"{name} {count:,}" for name, count in calls.most_common(_MOST_METHODS))
        parts = [f"Calls: {done or 'none'}."]
        if (step := self._step) is not None:
            of = f"the {step.split} split" if step.epoch is None else f"epoch {step.epoch + 1}"
            parts.append(f"Last asked for batch {step.index + 1} of {of}.")
        name, since = min(running, key=lambda each: each[1], default=("", time.monotonic()))
        if (long_s := time.monotonic() - since) > 2 * _LEAST_PERIOD_S:
            parts.append(f"In {name} for {format_span(long_s)}.")
        return " ".join([*parts, self.memory()])

    @contextmanager
    def call(self, name: str, args: tuple[Any, ...]) -> Iterator[None]:
        """Count the call that the block makes, and log its error, unless the call before it had the same."""
        key = object()
        with self._lock:
            self._calls[name] += 1
            self._running[key] = name, time.monotonic()
        if args and isinstance(args[0], Step):
            self._step = args[0]
        try:
            yield
        except Exception as error:
            if (text := without_secrets(f"{name} failed: {error}")) != self._last_text:
                self.write(text)
            raise
        finally:
            with self._lock:
                del self._running[key]

    def _keep_summarising(self) -> None:
        while True:
            time.sleep(min(_MOST_PERIOD_S, max(_LEAST_PERIOD_S, (time.monotonic() - self._began) / 2)))
            self.write(self.summary())


@functools.cache
def actor_log() -> ActorLog:
    """Return this process's log. Ray pickles an actor's methods with their globals, so they must get it by a call."""
    return ActorLog()


def described(ticket: StartTicket) -> str:
    """Return a worker's `repr`, which Ray reads once. The dashboard shows it in the same row as the worker's RSS."""
    return f"{ticket.name}: {format_size(ticket.reserved)} reserved, besides {format_size(_own_and_shared()[1])} shared"


def begin_agents_log(settings: AgentSettings) -> None:
    actor_log().begin(f"the node agent on {settings.node_name}", NODE_AGENT)


@contextmanager
def logged_start(ticket: StartTicket) -> Iterator[None]:
    """Begin a worker's log, and tell there how the constructor that the block runs has ended."""
    log, began = actor_log(), time.monotonic()
    log.begin(ticket.name, ticket.reserved)
    with log.call("start", ()):
        yield
    log.write(f"Ready after {time.monotonic() - began:.1f} s. {log.memory()}")


def logged(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """Make an actor's method count in the log of the process that it runs in."""

    @functools.wraps(method)
    def log(self: object, *args: Any, **kwargs: Any) -> Any:
        with actor_log().call(name, args):
            return _noted(name, method(self, *args, **kwargs), args, kwargs)

    @functools.wraps(method)
    async def log_coroutine(self: object, *args: Any, **kwargs: Any) -> Any:
        with actor_log().call(name, args):
            return _noted(name, await method(self, *args, **kwargs), args, kwargs)

    return log_coroutine if inspect.iscoroutinefunction(method) else log


def _own_and_shared() -> tuple[int, int]:
    own = process_usage(os.getpid()).own
    return own, max(0, resident_bytes() - own)


def _noted(name: str, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name in _MILESTONES and (text := _MILESTONES[name](result, *args, *kwargs.values())):
        actor_log().write(text)
    return result
