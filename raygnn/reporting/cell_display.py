"""A run's progress as one output of a notebook's cell, which is drawn again as the run goes on."""

import time

from IPython.display import HTML, DisplayHandle

from raygnn.reporting.markup import fragment, tag
from raygnn.reporting.page import curves
from raygnn.reporting.progress import Display
from raygnn.telemetry.events import Event

_PERIOD_S, _MOST_STEPS_KEPT = 0.5, 2000


class CellDisplay(Display):
    def __init__(self) -> None:
        super().__init__()
        self._handle = DisplayHandle()
        self._handle.display(HTML(""))
        self._lines: list[str] = []
        self._kept: dict[str, list[Event]] = {"step": [], "epoch": []}
        self._progress: tuple[str, int, int] | None = None
        self._drawn_at, self._stride = 0.0, 1

    def __exit__(self, *error: object) -> None:
        """A finished run shows its own curves."""
        self._progress = None
        if error[0] is None:
            self._kept = {"step": [], "epoch": []}
        self._draw()

    def show(self, event: Event) -> None:
        if event["event"] == "epoch" or (event["event"] == "step" and event["step"] % self._stride == 0):
            self._kept[event["event"]].append(event)
        if len(self._kept["step"]) > _MOST_STEPS_KEPT:
            self._kept["step"], self._stride = self._kept["step"][::2], 2 * self._stride
        if event["event"] != "epoch":
            super().show(event)

    def _start_bar(self) -> None:
        return

    def _advance(self, doing: str, step: int, steps: int) -> None:
        self._progress = doing, step, steps
        if time.monotonic() - self._drawn_at > _PERIOD_S:
            self._draw()

    def _print(self, text: str) -> None:
        self._lines.append(text)
        self._draw()

    def _draw(self) -> None:
        parts = [tag("pre", "\n".join(self._lines))]
        if self._progress is not None:
            doing, step, steps = self._progress
            parts += [tag("p", f"{doing}: {step:,} of {steps:,}"), tag("progress", value=step, max=steps)]
        self._handle.update(HTML(fragment([*parts, curves(self._kept["step"], self._kept["epoch"], self._scoring)])))
        self._drawn_at = time.monotonic()
