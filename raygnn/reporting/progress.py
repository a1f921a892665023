"""The progress display: log lines with a progress bar on a terminal, and plain lines anywhere else."""

import sys
import time
from collections.abc import Callable
from typing import Self, cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from raygnn.runs.scores import metric_title
from raygnn.telemetry.events import Event

_QUIET_S = 15  # Without a bar, a progress line is printed this often at first.
_EPOCH_LINES = 20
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


class Display:
    """Prints a run's progress. Pass `show` to an `EventLog` as its listener."""

    def __init__(self) -> None:
        self._bar: Progress | None = None
        self._began = self._last_line_at = self._last_epoch_at = time.monotonic()
        self._epochs = self._steps = 0
        self._drawn_at = 0.0
        self._scoring: Event = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._stop_bar()

    def show(self, event: Event) -> None:
        match event["event"]:
            case "note":
                self._print(event["text"])
            case "scoring":
                self._scoring = event
            case "training_started":
                self._epochs, self._steps = event["epochs"], event["steps"]
                self._last_line_at = self._last_epoch_at = time.monotonic()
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
                self._last_epoch_at = time.monotonic()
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
        return is_round or epoch["epoch"] in (1, self._epochs) or self._is_long_since(self._last_epoch_at, 0.5)

    def _is_long_since(self, moment: float, share: float = 1) -> bool:
        """Return whether another line is due. The interval grows with the run's age, to keep its log short."""
        now = time.monotonic()
        return now - moment > share * max(_QUIET_S, (now - self._began) / 10)

    def _start_bar(self) -> None:
        if sys.stdout.isatty():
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
            self._bar.update(self._task, description=doing, completed=step, total=steps)
            if time.monotonic() - self._drawn_at > _REDRAW_S:
                self._bar.refresh()
                self._drawn_at = time.monotonic()
        elif self._is_long_since(self._last_line_at):
            self._print(f"step {step}/{steps}: {doing}")

    def _print(self, text: str) -> None:
        self._last_line_at = time.monotonic()
        if self._bar is None:
            print(text, flush=True)
        else:
            self._bar.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)
