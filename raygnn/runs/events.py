"""`events.jsonl`: a line for each thing that happens, flushed as it does."""

import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Event = dict[str, Any]


class EventLog:
    """Events that come before the run has a folder are held until `write_to`."""

    def __init__(self, listener: Callable[[Event], None]) -> None:
        self._listener = listener
        self._path: Path | None = None
        self._held: list[str] = []

    def write_to(self, path: Path) -> None:
        self._path = path
        self._flush()

    def emit(self, event: str, **fields: Any) -> None:
        record = {"time": time.time(), "event": event, **fields}
        # JSON has no NaN or infinity.
        valid = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
        self._held.append(json.dumps(valid, ensure_ascii=False) + "\n")
        self._flush()
        self._listener(record)

    def say(self, text: str) -> None:
        self.emit("note", text=text)

    def _flush(self) -> None:
        if self._path is not None:
            lines, self._held = self._held, []
            with self._path.open("a", encoding="utf-8") as file:
                file.writelines(lines)
