"""`ScoringFolder`: the output folder of `raygnn predict`."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from raygnn.runs.folder.output_folder import OutputFolder
from raygnn.runs.folder.run_folder import check_output
from raygnn.runs.predictions.destination import PREDICTION_FILE
from raygnn.spec.errors import InputError, listing
from raygnn.storage import records, replacement
from raygnn.storage.failures import giving_up
from raygnn.storage.folders import Location
from raygnn.telemetry.event_file import EventFile, delete_parts
from raygnn.telemetry.events import EventLog

SCORING_FORMAT, SCORING_VERSION = "raygnn-predictions", 2
SUCCESS, SCORING_EVENTS = "_SUCCESS", "_events.jsonl"


class ScoringFolder(OutputFolder):
    """A folder of Parquet files. The names of its other files begin with `_`, so that Parquet readers skip them."""

    def __init__(self, location: Location, *, overwrite: bool, events: EventLog) -> None:
        """Check the folder now, so that an unusable one is refused before any work is done."""
        super().__init__(location, events)
        self._overwrite = overwrite
        check_output(location, "output")
        self._check()

    @property
    def predictions(self) -> Location:
        """The staging folder for predictions. `complete` moves them into place."""
        return self._staged.location

    def claim(self) -> None:
        """Take the lock, and open the event file. Earlier predictions stay until `complete`."""
        with giving_up(f"Could not write to {self._folder}"):
            self.recover()
            self._check()
            delete_parts(self._folder, SCORING_EVENTS)
            self._folder.write(SCORING_EVENTS, b"")
            self._closing.callback(EventFile(self._folder, self._events, self.confirm, SCORING_EVENTS).close)

    def complete(self, fields: Mapping[str, Any]) -> None:
        """Replace the earlier predictions with the staged ones, and write `_SUCCESS` with `fields`."""
        with giving_up(f"Could not put the predictions in {self._folder}"):
            files, earlier = replacement.staged_files(self._staged), self._earlier_files()
            replacement.check_names(self._folder, files, earlier)
            record = {"format": SCORING_FORMAT, "version": SCORING_VERSION, **fields, "files": files}
            self._commit(SUCCESS, records.encode(record), [SUCCESS, *earlier])

    def _earlier_files(self) -> list[str]:
        """Return the files of earlier predictions. Version 1 did not list them, so there they are found by name."""
        names, record = [name for name in self._folder.sizes() if re.fullmatch(PREDICTION_FILE, name)], None
        with suppress(FileNotFoundError):
            record = records.decode(self._folder.read(SUCCESS), SCORING_FORMAT)
        return [name for name in names if name in (record or {}).get("files", names)]

    def _check(self) -> None:
        names = self._folder.visible_names()
        if names and SCORING_EVENTS not in names:
            raise InputError(f"output: {self._folder} holds {listing(names, 3)}. Choose an empty or new folder")
        if SUCCESS in names and not self._overwrite:
            raise InputError(
                f"output: {self._folder} holds finished predictions. Choose another folder, or pass --overwrite "
                "(overwrite=True in Python)"
            )
