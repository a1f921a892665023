"""A search's folder: `search.json`, and a run folder for each trial. `docs/reference/formats.md` has the format."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from raygnn.runs.callbacks import Stop
from raygnn.runs.checkpoints.files import Checkpoints
from raygnn.runs.folder.lock import LockedFolder
from raygnn.runs.folder.output_folder import OutputFolder
from raygnn.runs.folder.result_file import RESULT, SEARCH, TRIALS, load_result, recorded_files
from raygnn.runs.folder.run_folder import CHECKPOINTS, REPORT, SPEC, check_output
from raygnn.spec.errors import InputError, listing
from raygnn.storage import records
from raygnn.storage.failures import giving_up
from raygnn.storage.folders import Folder, Location
from raygnn.telemetry.event_file import EVENTS, delete_parts

SEARCH_FORMAT, SEARCH_VERSION = "raygnn-search", 1


@dataclass
class TrialRecord:
    """One trial's settings, and how far it has come."""

    number: int
    params: dict[str, Any]
    status: Literal["unfinished", "finished", "stopped", "failed", "lost"] = "unfinished"
    """`failed` is for a cause in the trial's own settings, and `lost` for one in the cluster or a disk."""
    val: list[dict[str, float]] = field(default_factory=list)
    """Each epoch's validation metrics."""
    error: str | None = None
    stop: Stop | None = None
    """Where one of the user's callbacks stopped the trial, which then trains no further even if it is the best."""

    @property
    def has_score(self) -> bool:
        return self.status in ("finished", "stopped") and bool(self.val)


@dataclass
class SearchRecord:
    """What `search.json` holds."""

    identity: dict[str, Any]
    """The keys of the job's identity and of the search's own settings. Only a search with the same ones resumes it."""
    partitions: int
    metric: str
    minimize: bool
    trials: list[TrialRecord] = field(default_factory=list)
    best: int | None = None
    """The number of the best trial, once its run has succeeded."""


_SCHEMA = records.Schema(
    {
        SearchRecord: "metric minimize best trials identity partitions",
        TrialRecord: "number params status val error stop",
        Stop: "callback step",
    }
)


def trial_name(number: int) -> str:
    """Return the path of a trial's run folder within the search's."""
    return f"{TRIALS}/{number:03}"


class SearchFolder(LockedFolder):
    """The output folder of a search. It is locked from the start if it exists, and otherwise by the first `save`."""

    earlier: SearchRecord | None = None
    """The search that the folder holds already."""

    def __enter__(self) -> Self:
        check_output(self.location, "output")
        try:
            if self._names():
                self._take_lock()
                self.earlier = self._read()
        except BaseException:
            self._closing.close()
            raise
        return self

    def trial(self, number: int) -> Location:
        return (self._folder / trial_name(number)).location

    def has_run(self, number: int) -> bool:
        with self._folder.first_contact("output"):
            return RESULT in (self._folder / trial_name(number)).names()

    def save(self, record: SearchRecord) -> None:
        with giving_up(f"Could not write to {self.location}"):
            if self._lock is None:
                self._take_lock()
                if self._names():
                    raise InputError(f"output: another search has just used {self.location}. Run the command again")
            self.confirm()
            header = {"format": SEARCH_FORMAT, "version": SEARCH_VERSION}
            self._folder.write(SEARCH, records.encode(header | _SCHEMA.dump(record)))

    def remove_trials(self, record: SearchRecord) -> None:
        """Delete what raygnn wrote for a search's trials. Other files stay."""
        with giving_up(f"Could not remove the earlier search from {self.location}"):
            for trial in record.trials:
                self.confirm()
                run = self._folder / trial_name(trial.number)
                if self.has_run(trial.number):
                    with OutputFolder(run.location, self._events) as locked:
                        locked.recover()
                        _remove_run(run)
                if isinstance(run.location, Path):
                    with suppress(OSError):
                        run.location.rmdir()

    def _names(self) -> list[str]:
        """List the folder. Raise if it has files but is not a search's."""
        names = self._folder.visible_names()
        if names and SEARCH not in names:
            raise InputError(
                f"output: {self.location} is not a search's folder, and holds {listing(names, 3)}. Choose a new one"
            )
        return names

    def _read(self) -> SearchRecord:
        with self._folder.first_contact("output"):
            values = records.decode(self._folder.read(SEARCH), SEARCH_FORMAT)
        if values is not None:
            records.check_version(self._folder / SEARCH, values, SEARCH_VERSION)
            with suppress(ValueError):
                record = _SCHEMA.load(SearchRecord, values)
                numbers = [trial.number for trial in record.trials]
                is_alike = len({frozenset(trial.params) for trial in record.trials}) <= 1
                if is_alike and numbers == list(range(1, len(numbers) + 1)) and record.best in (None, *numbers):
                    return record
        raise InputError(f"output: {self._folder / SEARCH} is damaged, or not raygnn's. Choose another output")


def _remove_run(run: Folder) -> None:
    files = recorded_files(run, load_result(run))
    Checkpoints(run / CHECKPOINTS, 1, lambda _: None).clear()
    delete_parts(run)
    for name in (*filter(run.contains, files), EVENTS, REPORT, SPEC, RESULT):
        run.delete(name)
    if isinstance(run.location, Path):
        with suppress(OSError):
            (run.location / CHECKPOINTS).rmdir()
