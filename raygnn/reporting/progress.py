"""The progress display: lines and a bar on a terminal, and anywhere else a log with times and status lines."""

import math
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Self, cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from raygnn.reporting.status.line import RunStatus
from raygnn.runs.scores import metric_title
from raygnn.telemetry.clock import stamped
from raygnn.telemetry.events import Event

_LEAST_STATUS_S, _MOST_STATUS_S = 10, 60  # between two status lines, in a young run and in an old one
_NEWS_SHARE = 0.2  # When something goes wrong or comes right, a line may follow after this share of that time.
_NAME_AGAIN_S = 600
_CHECK_S, _MOST_SILENT_S = 1, 30
_EPOCH_LINES, _QUIET_S = 20, 7.5
_REDRAW_S = 0.25


class _BreakpointHook:
    """A `sys.breakpointhook` that runs `before`, and then the hook that it replaced."""

    def __init__(self, before: Callable[[], None]) -> None:
        self._before, self.replaced = before, sys.breakpointhook

    @property
    def __call__(self) -> Callable[..., object]:
        """This is a property since a method would be on the stack, and pdb would stop there, not in the user's code."""
        self._before()
        return self.replaced


def _is_debugging() -> bool:
    """Tell whether some thread waits at a debugger's prompt, which a line would be printed over."""
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    return any(frame.f_code.co_qualname == "Pdb.interaction" for frame in frames)


class Display:
    """Prints a run's progress. Pass `show` to an `EventLog` as its listener."""

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._bar: Progress | None = None
        self._now, self._is_log = now, not sys.stdout.isatty()
        self._began = self._shown_at = self._last_status_at = self._last_epoch_at = now()
        self._status, self._troubles, self._has_told_speed = RunStatus(now()), set[str](), False
        self._named_at: dict[object, float] = {}  # when each straggler was last explained
        self._lock, self._ended = threading.RLock(), threading.Event()
        self._epochs = self._steps = 0
        self._drawn_at = 0.0
        self._scoring: Event = {}

    def __enter__(self) -> Self:
        """Status lines come from a thread too, so that they go on while the run sends no events."""
        threading.Thread(target=self._keep_checking, name="raygnn-status", daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._ended.set()
        self._stop_bar()

    def show(self, event: Event) -> None:
        with self._lock:
            self._status.record(event, self._now())
            self._show(event)
            if event["event"] in ("timing", "paused", "memory"):
                self.check()

    def check(self) -> None:
        """Name a new straggler, and show the status if that is due or there is news."""
        with self._lock:
            now, status = self._now(), self._status
            period_s = min(_MOST_STATUS_S, max(_LEAST_STATUS_S, (now - self._began) / 10))
            if self._ended.is_set() or now - self._last_status_at < _NEWS_SHARE * period_s:
                return
            straggler, troubles = status.recent.straggler(now), status.troubles(now)
            key = straggler and (straggler.name, straggler.is_paused)
            if straggler and now - self._named_at.get(key, -math.inf) > _NAME_AGAIN_S:
                self._named_at[key] = now
                self._print(f"Straggler: {status.place_of(straggler.name)} {straggler.evidence}.")
            is_due = now - self._last_status_at >= period_s or (status.recent.is_warm and not self._has_told_speed)
            if troubles != self._troubles or (is_due and self._wants_periodic_lines):
                self._last_status_at, self._troubles = now, troubles
                self._has_told_speed |= status.recent.is_warm
                self._show_status(status.line(now))

    @property
    def _wants_periodic_lines(self) -> bool:
        """A terminal has the bar, until a debugger takes it away or it stands still."""
        return self._is_log or (self._bar is None and self._steps > 0) or self._is_silent

    @property
    def _is_silent(self) -> bool:
        return self._now() - self._shown_at > _MOST_SILENT_S

    def _show_status(self, line: str) -> None:
        self._print(line)

    def _keep_checking(self) -> None:
        while not self._ended.wait(_CHECK_S):
            with suppress(OSError):  # The log's disk may be full.
                if self._is_log or (self._is_silent and not _is_debugging()):
                    self.check()

    def _show(self, event: Event) -> None:
        match event["event"]:
            case "note":
                self._print(event["text"])
            case "scoring":
                self._scoring = event
            case "training_started":
                self._epochs, self._steps = event["epochs"], event["steps"]
                self._last_epoch_at = self._now()
                self._start_bar()
            case "step":
                self._advance(
                    f"epoch {event['epoch']}/{self._epochs}, loss {event['loss']:.4f}",
                    event["step"],
                    self._steps,
                )
            case "predicting":
                if event["step"] == 0:
                    self._start_bar()
                self._advance("predicting", event["step"], event["steps"])
            case "epoch" if self._gets_a_line(event):
                self._last_epoch_at = self._now()
                val = self._validation(event)
                count = f"{event['epoch']:>{len(str(self._epochs))}}/{self._epochs}"
                self._print(f"epoch {count}  loss {event['loss']:.4f}{val}  {event['train_s']:.2f} s")

    def _validation(self, epoch: Event) -> str:
        """Return the part of an epoch's line with the metric that picks the best epoch."""
        if not epoch["val"]:
            return ""
        name, value = next(iter(epoch["val"].items()))
        how = " (sampled)" if self._scoring.get("sampled_validation") else ""
        return f"  val {metric_title(name, self._scoring)} {value:.4f}{how}"

    def _gets_a_line(self, epoch: Event) -> bool:
        """Return whether to print this epoch. If there are many short ones, only about 20 are printed."""
        is_round = epoch["epoch"] % max(1, -(-self._epochs // _EPOCH_LINES)) == 0
        now = self._now()
        is_long_since = now - self._last_epoch_at > max(_QUIET_S, (now - self._began) / 20)
        return is_round or epoch["epoch"] in (1, self._epochs) or is_long_since

    def _start_bar(self) -> None:
        if not self._is_log:
            columns = (
                TextColumn("{task.description}"),
                BarColumn(),
                MofNCompleteColumn(),
                TimeRemainingColumn(),
            )
            # No thread redraws it, since that would write over a debugger's prompt.
            self._bar = Progress(*columns, console=Console(), transient=True, auto_refresh=False)
            self._task = self._bar.add_task("starting", total=self._steps)
            self._bar.start()
            sys.breakpointhook = cast(Callable[..., object], _BreakpointHook(self._stop_bar))

    def _stop_bar(self) -> None:
        """Remove the bar, at the end of the run or when a debugger needs the terminal. Plain lines follow."""
        if self._bar is not None:
            self._bar.stop()
            self._bar = None
        if isinstance(hook := cast(object, sys.breakpointhook), _BreakpointHook):
            sys.breakpointhook = hook.replaced

    def _advance(self, doing: str, step: int, steps: int) -> None:
        if self._bar is not None:
            self._shown_at = self._now()
            self._bar.update(self._task, description=doing, completed=step, total=steps)
            if self._now() - self._drawn_at > _REDRAW_S:
                self._bar.refresh()
                self._drawn_at = self._now()

    def _print(self, text: str) -> None:
        self._shown_at = self._now()
        if self._bar is None:
            print(f"{stamped(text) if self._is_log else text}\n", end="", flush=True)
        else:
            self._bar.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)
