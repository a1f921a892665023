"""`Callbacks`: gives each committed step and epoch to the user's functions, and notes when one stops the run."""

import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from raygnn.spec.errors import RunError
from raygnn.telemetry.events import Event

Callback = Callable[[Event], Any]
ON_START, ON_END = HOOKS = "on_start", "on_end"
"""The methods that a callback may have besides. Each is called once, with the `Run`."""


class CallbackFailed(RunError):
    """A callback has raised `error`. The message has the user's traceback."""

    def __init__(self, callback: Callback, when: str, error: Exception) -> None:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("raygnn."):
            frames = frames.tb_next
        lines = traceback.format_exception(type(error), error, frames)
        super().__init__(f"The callback {name_of(callback)} failed {when}:\n{''.join(lines).rstrip()}")
        self.callback, self.error = callback, error

    def __reduce__(self) -> tuple[Any, ...]:
        """Reach another process, as from a Ray task, as a plain `RunError`. The callback may not be picklable."""
        return RunError, (str(self),)


@dataclass(frozen=True)
class Stop:
    """A callback's request to train no further than `step`."""

    callback: str
    step: int


class Callbacks:
    """Calls a run's callbacks in order, each with its own copy of the event."""

    def __init__(self, callbacks: Sequence[Callback] = (), stop: Stop | None = None) -> None:
        self._callbacks = callbacks
        self.stop = stop
        """Set by the first callback that returns True or raises, unless one did so before the run resumed."""
        self.failure: CallbackFailed | None = None
        self._started: list[Callback] = []
        self._latest = {"step": 0, "epoch": 0}
        self._due, self._is_postponed = deque[tuple[Callback, Event, int]](), False

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    def start(self, open_run: Callable[[], object]) -> None:
        """Call each `on_start`, and raise `CallbackFailed` at the first that raises."""
        for callback in self._callbacks:
            if failure := _call_hook(callback, ON_START, open_run):
                raise failure
            self._started.append(callback)

    def end(self, open_run: Callable[[], object]) -> list[CallbackFailed]:
        """Call the `on_end` of every callback that has started, and return the failures."""
        started, self._started = self._started, []
        return [failure for callback in started if (failure := _call_hook(callback, ON_END, open_run))]

    def give(self, events: Iterable[Event], steps: int) -> None:
        """Call the callbacks with `step` and `epoch` events, unless they had those before the run was rolled back.

        `steps` is the number of optimiser updates so far.
        """
        for event in events:
            if event[kind := event["event"]] > self._latest[kind]:
                self._latest[kind] = event[kind]
                self._due.extend((callback, event, steps) for callback in self._callbacks)
        while self._due and not self._is_postponed:  # What an interrupt leaves here is given on the way out.
            callback, event, steps = self._due.popleft()
            if self._asks_to_stop(callback, event):
                self.stop = self.stop or Stop(name_of(callback), steps)

    @contextmanager
    def postponed(self) -> Iterator[None]:
        """Hold the events back until the block ends, so that no callback can keep an interrupted run from saving."""
        self._is_postponed = True
        yield
        self._is_postponed = False
        with suppress(KeyboardInterrupt, SystemExit):  # The run is ending already.
            self.give((), 0)

    def _asks_to_stop(self, callback: Callback, event: Event) -> bool:
        try:
            answer = callback(deepcopy(event))
        except Exception as error:
            self.failure = self.failure or CallbackFailed(
                callback, f"at {event['event']} {event[event['event']]}", error
            )
            return True
        # NumPy and torch have their own True. Other values do not count, since a lambda may return one by accident.
        return (answer.item() if getattr(answer, "ndim", None) == 0 else answer) is True


def _call_hook(callback: Callback, hook: str, open_run: Callable[[], object]) -> CallbackFailed | None:
    if hasattr(callback, hook):
        run = open_run()
        try:
            getattr(callback, hook)(run)
        except Exception as error:
            return CallbackFailed(callback, f"in {hook}", error)
    return None


def name_of(callback: object) -> str:
    """Return a function's name, or an object's class's. A `repr` could show secrets."""
    callback = getattr(callback, "func", callback)  # of a functools.partial
    return str(getattr(callback, "__name__", type(callback).__name__))
