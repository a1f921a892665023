"""The output of `raygnn predict`: Parquet files, beside files whose names make readers of Parquet pass over them."""

import re
from collections.abc import Mapping
from typing import Any

from raygnn.runs.destination import EMBEDDINGS
from raygnn.runs.event_file import EventFile
from raygnn.runs.events import EventLog
from raygnn.runs.folder import check_output
from raygnn.runs.holding import HeldFolder
from raygnn.spec.errors import InputError, listing
from raygnn.storage import records
from raygnn.storage.folders import Location

SCORING_FORMAT, SCORING_VERSION = "raygnn-predictions", 1
SUCCESS, SCORING_EVENTS = "_SUCCESS", "_events.jsonl"


class ScoringFolder(HeldFolder):
    def __init__(self, location: Location, *, overwrite: bool, events: EventLog) -> None:
        """Refuse at once what `claim` would."""
        super().__init__(location, events)
        self._overwrite = overwrite
        check_output(location, "output")
        self._earlier()

    def claim(self) -> None:
        """Remove earlier predictions, with the mark of their being whole first."""
        self._take_hold()
        for name in sorted(self._earlier(), key=lambda name: (name != SUCCESS, name == SCORING_EVENTS)):
            self._folder.delete(name)
        self._folder.write(SCORING_EVENTS, b"")
        self._closing.callback(EventFile(self._folder, self._events, self.confirm, SCORING_EVENTS).close)

    def complete(self, fields: Mapping[str, Any]) -> None:
        self.confirm()
        self._folder.write(SUCCESS, records.encode({"format": SCORING_FORMAT, "version": SCORING_VERSION, **fields}))

    def _earlier(self) -> list[str]:
        names = [name for name in self._folder.names() if not name.startswith(".")]
        ours = re.compile(rf"{SUCCESS}|{SCORING_EVENTS}|{EMBEDDINGS}|part-\d+\.parquet")
        if others := [name for name in names if SCORING_EVENTS not in names or not ours.fullmatch(name)]:
            raise InputError(f"output: {self._folder} holds {listing(others, 3)}. Choose an empty or new folder")
        if SUCCESS in names and not self._overwrite:
            raise InputError(
                f"output: {self._folder} holds finished predictions. Choose another folder, or pass --overwrite "
                "(overwrite=True in Python)"
            )
        return names
