"""What a search and the runner of its trials tell each other. This module imports no Ray."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from raygnn.runs.callbacks import Stop
from raygnn.storage.folders import Location
from raygnn.telemetry.events import Event


@dataclass(frozen=True)
class Outcome:
    """How a trial ended."""

    status: Literal["finished", "stopped", "failed", "lost"]
    val: list[dict[str, float]] = field(default_factory=list)
    """Each epoch's validation metrics."""
    error: str | None = None
    stop: Stop | None = None
    """Where one of the user's callbacks stopped the trial. The scheduler's stops do not count."""


class TrialJob(Protocol):
    """One trial's job, which can be pickled for another process."""

    def run(self, store: Location, output: Location, report: Callable[[Event], bool]) -> Outcome:
        """Train, and give each step's and epoch's event to `report`. It returns True to stop the trial."""


@dataclass(frozen=True)
class Request:
    """What Ray reserves for a trial's actor."""

    resources: Mapping[str, float]
    selector: Mapping[str, str]
    at_once: int
    """How many such trials may run at a time."""


@dataclass(frozen=True)
class Launch:
    """A trial that is ready to start."""

    number: int
    job: TrialJob
    request: Request


class Trials(Protocol):
    """A search, as the runner of its trials sees it."""

    def next_launch(self) -> Launch | None:
        """Return the next trial, or None if there is none for now."""

    @property
    def is_exhausted(self) -> bool:
        """Whether `next_launch` has returned the last trial."""

    def on_start(self, number: int) -> None: ...

    def on_events(self, number: int, events: Sequence[Event]) -> bool:
        """Take a trial's latest steps and epochs, and tell whether it is to stop."""

    def on_end(self, number: int, outcome: Outcome) -> None: ...
