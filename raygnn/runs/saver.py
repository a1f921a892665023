"""Decides when a checkpoint is due, and writes it on a thread of its own, so that training goes on."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from raygnn.runs.checkpoints import Checkpoint, Checkpoints
from raygnn.runs.events import EventLog
from raygnn.runs.history import History
from raygnn.spec.errors import Fault, RunError
from raygnn.spec.job import Checkpointing

_WRITE_PATIENCE_S = 600


@dataclass(frozen=True)
class Snapshot:
    history: History
    state: bytes


class Saver:
    """Where checkpoints come faster than they can be written, only the newest waits."""

    def __init__(
        self, checkpoints: Checkpoints, settings: Checkpointing, events: EventLog, resumed: Checkpoint | None
    ) -> None:
        self._checkpoints, self._settings, self._events = checkpoints, settings, events
        self.latest = Snapshot(History.from_dict(resumed.history), resumed.state) if resumed else None
        """What the run falls back on if every trainer is lost. It need not have been written."""
        self.written = self.latest.history if self.latest else History()
        self._asked_at = time.monotonic()
        self._waiting: tuple[History, Callable[[], bytes]] | None = None
        self._lock, self._idle = threading.Lock(), threading.Event()
        self._idle.set()

    def is_due(self, step: int | None) -> bool:
        """Tell whether to save after a step, which has a number if it learns. A yes starts the clock again."""
        every_steps = self._settings.every_steps
        counted = step is not None and every_steps is not None and step % every_steps == 0
        if due := counted or time.monotonic() - self._asked_at >= self._settings.every_s:
            self._asked_at = time.monotonic()
        return due

    def hurry(self) -> None:
        """Make a checkpoint due after the next step."""
        self._asked_at = -math.inf

    def save(self, history: History, state: bytes) -> None:
        self.latest = Snapshot(history, state)
        self.save_later(history, lambda: state)

    def save_later(self, history: History, fetch: Callable[[], bytes]) -> None:
        with self._lock:
            self._waiting = history, fetch
            if self._idle.is_set():
                self._idle.clear()
                threading.Thread(target=self._work, name="raygnn-checkpoints", daemon=True).start()

    def flush(self) -> None:
        if not self._idle.wait(_WRITE_PATIENCE_S):
            self._events.say(f"Waited {_WRITE_PATIENCE_S} s for a checkpoint to be written. The one before it stands.")

    def _work(self) -> None:
        while True:
            with self._lock:
                waiting, self._waiting = self._waiting, None
                if waiting is None:
                    self._idle.set()
                    return
            self._write(*waiting)

    def _write(self, history: History, fetch: Callable[[], bytes]) -> None:
        try:
            state = fetch()
            if self.latest is None or history.position > self.latest.history.position:
                self.latest = Snapshot(history, state)
            if history.position > self.written.position:
                name = self._checkpoints.write(Checkpoint(history.steps, history.to_dict(), state))
                self.written = history
                self._events.emit("checkpoint", step=history.steps, name=name)
        except Fault:
            return  # Its trainer is lost, which the controller will find.
        except (OSError, RunError) as error:
            self._events.say(
                f"Could not write the checkpoint of step {history.steps}, so the one before it stands: {error}"
            )
