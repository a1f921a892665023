"""The progress display of a Jupyter notebook."""

import time

from IPython.display import HTML, DisplayHandle

from raygnn.reporting.page import curves
from raygnn.reporting.progress import Display
from raygnn.reporting.status.line import SEPARATOR
from raygnn.reporting.templating import render
from raygnn.telemetry.events import Event

_PERIOD_S, _MOST_STEPS_KEPT = 0.5, 2000


class CellDisplay(Display):
    """Shows the log, a progress bar and the curves in one output of the cell, and redraws it as the run goes on."""

    def __init__(self) -> None:
        super().__init__()
        self._is_log = False
        self._handle = DisplayHandle()
        self._handle.display(HTML(""))
        self._lines: list[str] = []
        self._kept: dict[str, list[Event]] = {"step": [], "epoch": []}
        self._progress: tuple[str, int, int] | None = None
        self._drawn_at, self._stride = 0.0, 1

    def __exit__(self, *error: object) -> None:
        """Remove the bar. After a success remove the curves too, since the returned `Run` shows them."""
        super().__exit__(*error)
        self._progress = None
        if error[0] is None:
            self._kept = {"step": [], "epoch": []}
        self._draw()

    def show(self, event: Event) -> None:
        if event["event"] == "epoch" or (event["event"] == "step" and event["step"] % self._stride == 0):
            self._kept[event["event"]].append(event)
        if len(self._kept["step"]) > _MOST_STEPS_KEPT:
            self._kept["step"], self._stride = self._kept["step"][::2], 2 * self._stride
        super().show(event)

    def _gets_a_line(self, epoch: Event) -> bool:
        return False

    def _show_status(self, line: str) -> None:
        """The status is under the bar, so a redraw shows it."""
        self._draw()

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
        charts = curves(self._kept["step"], self._kept["epoch"], self._scoring)
        log, status = "\n".join(self._lines), SEPARATOR.join(self._status.details(self._now()))
        html = render("progress.html", log=log, progress=self._progress, status=status, curves=charts)
        self._handle.update(HTML(html))
        self._drawn_at, self._shown_at = time.monotonic(), self._now()
