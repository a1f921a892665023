"""Decides when a checkpoint is due, and writes it in a background thread while training goes on."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass

from raygnn.runs.checkpoints.files import Checkpoint, Checkpoints, Tables
from raygnn.runs.checkpoints.states import SavedState
from raygnn.runs.history import History
from raygnn.spec.errors import Fault, RunError
from raygnn.spec.job import Checkpointing
from raygnn.telemetry.clock import Clock
from raygnn.telemetry.events import EventLog

_WRITE_PATIENCE_S, _FLUSH_PERIOD_S = 600, 0.1


@dataclass(frozen=True)
class Snapshot:
    """A trainer's state and the matching history, as the driver holds them."""

    history: History
    state: SavedState
    name: str = ""
    """The name of its checkpoint, if that is known to have been written."""


class Saver:
    """Writes checkpoints asynchronously. If they come faster than they can be written, only the newest is queued."""

    def __init__(
        self,
        checkpoints: Checkpoints,
        settings: Checkpointing,
        events: EventLog,
        resumed: Checkpoint | None,
        clock: Clock,
    ) -> None:
        self.checkpoints, self._settings, self._events, self._clock = checkpoints, settings, events, clock
        self.latest = Snapshot(History.from_dict(resumed.history), resumed.state, resumed.name) if resumed else None
        """What the run rolls back to if every trainer is lost.

        It may not be a checkpoint yet. With learned embeddings it always is, since that holds their tables.
        """
        self.written = self.latest.history if self.latest else History()
        self._asked_at = self._block_at = self._clock.now()
        self._waiting: tuple[History, Callable[[], SavedState], Tables | None] | None = None
        self._lock, self._idle = threading.Lock(), threading.Event()
        self._idle.set()

    def is_due(self, step: int | None) -> bool:
        """Return whether to save after `step`, which is None for validation. True restarts the `every_s` timer."""
        every_steps = self._settings.every_steps
        counted = step is not None and every_steps is not None and step % every_steps == 0
        if due := counted or self._clock.now() - self._asked_at >= self._settings.every_s:
            self._asked_at = self._clock.now()
        return due

    def hurry(self) -> None:
        """Make a checkpoint due after the next step."""
        self._asked_at = -math.inf

    def save(self, history: History, state: SavedState, tables: Tables | None = None) -> None:
        """Queue a checkpoint of a state that the driver already has."""
        self.latest = self.latest if tables else Snapshot(history.savable(), state)
        self.save_later(history, lambda: state, tables)

    def save_later(self, history: History, fetch: Callable[[], SavedState], tables: Tables | None = None) -> None:
        """Queue a checkpoint whose state the background thread gets by calling `fetch`."""
        with self._lock:
            self._waiting = history.savable(), fetch, tables
            if self._idle.is_set():
                self._idle.clear()
                self._clock.spawn(self._work, "raygnn-checkpoints")

    def flush(self, meanwhile: Callable[[], None] = lambda: None) -> bool:
        """Wait for the queued writes, calling `meanwhile` as it polls. Return False if they timed out.

        The timeout restarts with each block of a table, so a large table may take as long as it needs.
        """
        began = self._clock.now()
        while not self._clock.wait(self._idle, _FLUSH_PERIOD_S):
            meanwhile()
            if self._clock.now() - max(began, self._block_at) > _WRITE_PATIENCE_S:
                self._events.say(
                    f"Waited {_WRITE_PATIENCE_S} s for a checkpoint to be written. The previous one is kept."
                )
                return False
        return True

    def _work(self) -> None:
        while True:
            with self._lock:
                waiting, self._waiting = self._waiting, None
                if waiting is None:
                    self._idle.set()
                    return
            self._write(*waiting)

    def _write(self, history: History, fetch: Callable[[], SavedState], tables: Tables | None) -> None:
        def note_progress() -> None:
            self._block_at = self._clock.now()

        try:
            state = fetch()
            if not tables and (self.latest is None or history.position > self.latest.history.position):
                self.latest = Snapshot(history, state)
            if history.position > self.written.position:
                checkpoint = Checkpoint(history.steps, history.to_dict(), state)
                name = self.checkpoints.write(checkpoint, tables, note_progress)
                self.written, self.latest = history, Snapshot(history, state, name) if tables else self.latest
                self._events.emit("checkpoint", step=history.steps, name=name)
        except Fault:
            return  # Its trainer or a partition is lost, which the controller will find.
        except (OSError, RunError) as error:
            self._events.say(
                f"Could not write the checkpoint of step {history.steps}, so the previous one is kept: {error}"
            )
