"""`Record`: what a report reads from a run folder. The run may have finished, be under way, or have crashed."""

import json
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import yaml

from raygnn.runs.folder.result_file import status_for_resuming
from raygnn.runs.folder.run_folder import SPEC, read_result
from raygnn.spec.errors import without_secrets
from raygnn.storage.folders import Folder, Location
from raygnn.storage.locations import open_folder
from raygnn.telemetry.event_file import EVENTS, read_events
from raygnn.telemetry.events import Event

DAMAGE = LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError
"""The errors that come of using a run's files after they were edited or damaged."""
_SILENT_S, _FIRST_LINE_BYTES = 120, 4096


@dataclass(frozen=True)
class Record:
    """A run's `result.json`, `spec.yaml` and `events.jsonl`, parsed."""

    location: Location
    result: dict[str, Any]
    spec: dict[str, Any]
    events: list[Event]
    damaged: list[int]
    """The numbers of the lines that could not be parsed. An unfinished last line does not count."""
    is_unlocked: bool = False
    """Whether the status is `running`, and yet no process was seen to have the folder's lock."""

    @classmethod
    def read(cls, location: Location, *, briefly: bool = False) -> "Record":
        """Read a run folder. A run that has only just begun has neither a spec nor events yet.

        With `briefly`, only the first event is read of a run that has ended, since its result has the rest.
        """
        result, folder, spec, lines = read_result(location), open_folder(location), None, [b""]
        with folder.first_contact():
            if is_unlocked := result.get("status") == "running" and not folder.has_writer():
                result = read_result(location)  # It may have ended just now.
            with suppress(FileNotFoundError, yaml.YAMLError):
                spec = yaml.safe_load(folder.read(SPEC))
            with suppress(FileNotFoundError):
                is_enough = briefly and result.get("status") != "running"
                lines = [_first_line(folder)] if is_enough else read_events(folder).split(b"\n")
        events = [_parsed(line) for line in lines]
        damaged = [at for at, event in enumerate(events[:-1], 1) if event is None and lines[at - 1].strip()]
        spec = spec if isinstance(spec, dict) else {}
        return cls(location, result, spec, list(filter(None, events)), damaged, is_unlocked)

    @property
    def name(self) -> str:
        return str(self.spec.get("name", "run"))

    @property
    def started(self) -> float:
        """When the run first started, as Unix time, or 0 if it has no events."""
        return float(self.events[0]["time"]) if self.events else 0

    @property
    def state(self) -> str:
        """The recorded status, or `stopped` if a callback ended it, or `killed` if its driver died and left `running`.

        A shared disk may not show another machine's lock. There, a run counts as killed once it has long been silent.
        """
        status = status_for_resuming(self.result)
        if status != "running" or not self.is_unlocked:
            return status
        is_sure = isinstance(self.location, str) or self.result.get("host") == socket.gethostname()
        is_silent = not self.events or time.time() - self.events[-1]["time"] > _SILENT_S
        return "killed" if is_sure or is_silent else status

    @property
    def error(self) -> str:
        """The last line of a failed run's error."""
        return without_secrets("".join(str(self.result.get("error") or "").strip().splitlines()[-1:]))

    @property
    def status(self) -> str:
        """The state, with its cause."""
        cause = "the process that ran it has probably died" if self.state == "killed" else self.error
        return f"{self.state}: {cause}" if cause else self.state

    def setting(self, key: str) -> Any:
        """Return the spec's value at a dotted key, or None."""
        value: Any = self.spec
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return value

    def all(self, *kinds: str) -> list[Event]:
        return [event for event in self.events if event["event"] in kinds]

    def last(self, kind: str) -> Event:
        return next((event for event in reversed(self.events) if event["event"] == kind), {})

    @cached_property
    def steps(self) -> list[Event]:
        return _progress_of(self.all("step", "resumed", "rolled_back"), "step")

    @cached_property
    def epochs(self) -> list[Event]:
        return _progress_of(self.all("epoch", "step"), "epoch")

    @property
    def history(self) -> list[Event]:
        """The finished epochs: from the result if the run has ended, and otherwise from its events."""
        return list(self.result.get("epochs") or self.epochs)

    @cached_property
    def nodes(self) -> dict[str, dict[str, Any]]:
        """The latest plan of each cluster node, by its id."""
        return {node["id"]: node for event in self.all("planned") for node in event["nodes"]}

    def node_name(self, node_id: str) -> str:
        return str(self.nodes.get(node_id, {}).get("name", node_id[:6]))

    @cached_property
    def stages(self) -> dict[str, float]:
        """The seconds in each stage since the run last started or resumed. An unfinished epoch counts as training."""
        start = self.last("run_started").get("time")
        if start is None:
            return {}
        events, end = [event for event in self.events if event["time"] >= start], self.events[-1]["time"]
        planned, training, predicting = (
            next((event["time"] for event in events if event["event"] == kind), end)
            for kind in ("planned", "training_started", "trained")
        )
        validation = sum(event["val_s"] for event in events if event["event"] == "epoch")
        return {
            "graph and cluster setup": planned - start,
            "starting actors": training - planned,
            "training": max(0, predicting - training - validation),
            "validation": validation,
            "predicting": end - predicting,
        }


def _first_line(folder: Folder) -> bytes:
    with folder.open(EVENTS) as file:
        return file.read(_FIRST_LINE_BYTES).partition(b"\n")[0]


def _parsed(line: bytes) -> Event | None:
    with suppress(ValueError):
        event = json.loads(line)
        if isinstance(event, dict) and "event" in event and isinstance(event.get("time"), float | int):
            return event
    return None


def _progress_of(events: Iterable[Event], kind: str) -> list[Event]:
    """Return the `step` or `epoch` events, without those that a rollback or a resumption has undone.

    Events of other kinds only show where the run was at that moment.
    """
    kept: list[Event] = []
    for event in events:
        undone_from = event[kind] + (event["event"] in ("resumed", "rolled_back"))
        while kept and kept[-1][kind] >= undone_from:
            kept.pop()
        if event["event"] == kind:
            kept.append(event)
    return kept
