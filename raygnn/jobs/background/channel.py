"""How a background run's events reach the `Running` that started it.

The run sends a line of JSON for each of these events:

- `run_folder`, with the `path` that it has begun to train in;
- `finished`, with the `path` of the results, which an earlier run of the same job may have left, and the checksum of
  their `result`.json;
- `unfinished`, with the same fields, if it stopped or failed after `run_folder`;
- `failed`, with the `error` message.

A child process writes them to a file that it shares with its parent. For a Ray job, the log is the only output that the
Jobs API serves, and the caller may have no access to the run folder. So there each line goes into the log after a
random tag, which the caller chose for this job alone. What the user's code prints cannot be mistaken for an event, and
the log in Ray's dashboard is only two or three lines longer.
"""

import json
import os
import re
import secrets
import traceback
from contextlib import suppress
from typing import Any, Self

from raygnn.spec.errors import InputError, RunError, without_secrets
from raygnn.telemetry.events import Event

TAG_VARIABLE = "RAYGNN_EVENT_TAG"
"""The environment variable that gives a Ray job its tag."""


class EventSender:
    """The run's end of the channel. An exception that leaves its `with` block is sent as `failed`."""

    def __init__(self, descriptor: int, tag: str = "") -> None:
        self._descriptor, self._prefix = descriptor, _prefix(tag) if tag else ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, InputError | RunError | OSError):
            self.send("failed", error=str(error))
        elif isinstance(error, Exception):
            self.send("failed", error=without_secrets("".join(traceback.format_exception_only(error))))

    def send(self, event: str, **fields: Any) -> None:
        """Write the line in one system call, so that no other thread's output can land inside it."""
        with suppress(OSError):  # A full disk is no reason to stop the run.
            os.write(self._descriptor, f"{self._prefix}{json.dumps({'event': event, **fields})}\n".encode())


def new_tag() -> str:
    return secrets.token_hex(8)


def parse_events(text: str) -> list[Event]:
    """Return the events of some lines of JSON. A line that is cut off is left out."""
    events = []
    for line in text.split("\n"):
        with suppress(ValueError):
            events.append(json.loads(line))
    return events


def latest(events: list[Event]) -> dict[str, Event]:
    """Return the latest event of each kind."""
    return {event["event"]: event for event in events}


def split_log(log: str, tag: str) -> tuple[str, list[Event]]:
    """Separate a Ray job's log into what the run printed and the events that it sent."""
    # An event may begin in the middle of a line, after a print without a newline.
    tagged = re.compile(rf"{re.escape(_prefix(tag))}([^\n]*)\n?")
    return tagged.sub("", log), parse_events("\n".join(tagged.findall(log)))


def _prefix(tag: str) -> str:
    return f"[raygnn event {tag}] "
