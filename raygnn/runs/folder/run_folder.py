"""The run folder: what it holds, and when a job may write to it. `docs/reference/formats.md` describes the format."""

import json
import os
import re
import shutil
import socket
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import yaml

from raygnn.models.config import TYPED_MODEL
from raygnn.runs.checkpoints.files import Checkpoint, Checkpoints
from raygnn.runs.checkpoints.states import SavedState, StateFile
from raygnn.runs.folder.output_folder import OutputFolder
from raygnn.runs.folder.result_file import (
    RESULT,
    RUN_FORMAT,
    RUN_VERSION,
    load_result,
    recorded_files,
    recorded_identity,
    status_for_resuming,
)
from raygnn.runs.folder.resuming import Identity, ResumeDecision, decide_resume
from raygnn.spec.errors import InputError, RunError, listing
from raygnn.storage import records, replacement
from raygnn.storage.atomic import draft_in
from raygnn.storage.failures import giving_up
from raygnn.storage.folders import Folder, LocalFolder, Location
from raygnn.storage.locations import open_folder
from raygnn.telemetry.event_file import EVENTS, EventFile, delete_parts
from raygnn.telemetry.events import EventLog

SPEC, PREDICTIONS, MODEL, CHECKPOINTS = "spec.yaml", "predictions", "model", "checkpoints"
WEIGHTS, MODEL_SETTINGS, REPORT = "model.safetensors", "model.json", "report.html"
UNFINISHED = "unfinished"
"""Until the run succeeds, this folder has what `model/` needs besides the weights, which the checkpoints have."""

_FIRST_TYPED_MODEL = "raygnn.learning.typed:TypedGNN"
"""How version 1 of model.json names `raygnn.TypedGNN`."""


def runs_folder() -> Path:
    """Return the folder for runs that have no `output`."""
    return Path.home() / "raygnn_runs"


def new_run_path(name: str) -> Path:
    """Return a new folder's path under `~/raygnn_runs`, for a job without an `output`."""
    stem = re.sub(r"[^\w.-]+", "-", name).strip(".-")[:48] or "run"
    return runs_folder() / f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"


def check_output(location: Location, key: str) -> None:
    """Refuse, before any work is done, a place where results could not be written or would not last."""
    if isinstance(location, str):
        folder = open_folder(location)
        with folder.first_contact(key):
            folder.names()
        return
    if "/runtime_resources/working_dir_files/" in f"{location}/":
        raise InputError(
            f"{key}: {location} is inside the submitted job's working folder, which Ray deletes. Give a URI, an "
            f"absolute path on the node where the job's driver runs, or {key}=null. raygnn fetch brings a run back"
        )
    nearest = next(path for path in (location, *location.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"{key}: {nearest} is not a folder. Choose another place")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"{key}: {nearest} is not writable. Choose another place")


def read_result(location: Location) -> dict[str, Any]:
    """Return a run's `result.json`. If the run was killed while it committed its results, complete that first."""
    folder = open_folder(location)
    with folder.first_contact():
        result = load_result(folder)
        if result.get("status") == "succeeded" or replacement.JOURNAL not in folder.names():
            return result
        with suppress(OSError, InputError, RunError), OutputFolder(location, EventLog(lambda _: None)) as output:
            output.recover()
        return load_result(folder)


def model_folder(location: Location, result: Mapping[str, Any]) -> Folder:
    """Return the folder of a run's `model.json`. If the run has not succeeded, `model/` may be an earlier run's."""
    return open_folder(location) / (MODEL if result["status"] == "succeeded" else UNFINISHED)


def read_model_settings(saved: Folder, *needed: str) -> dict[str, Any]:
    """Return a folder's `model.json`. Raise `InputError` if it is damaged, or lacks one of the `needed` keys."""
    with saved.first_contact():
        text = saved.read(MODEL_SETTINGS)
    settings = None
    with suppress(ValueError):
        settings = json.loads(text)
    if isinstance(settings, dict):
        records.check_version(saved / MODEL_SETTINGS, {"version": 1} | settings, RUN_VERSION)
        if settings.get("import") == _FIRST_TYPED_MODEL:
            settings["import"] = TYPED_MODEL
        if set(needed) <= settings.keys():
            return settings
    raise InputError(f"{saved / MODEL_SETTINGS} is damaged. Restore it, or run the job again with --overwrite")


class RunFolder(OutputFolder):
    """The output folder of a training job, locked for that job.

    Entering its `with` block inspects any earlier run, and decides whether to resume it. That run is not changed
    before `claim`.
    """

    def __init__(
        self,
        location: Location,
        job: Identity,
        *,
        overwrite: bool,
        events: EventLog,
        model_files: Mapping[str, bytes] | None = None,
    ) -> None:
        """`model_files` are saved beside the weights, by name."""
        super().__init__(location, events)
        self._identity, self._overwrite, self._decision = job, overwrite, ResumeDecision()
        self._event_file: EventFile | None = None
        self._model_files = model_files or {}
        self._files: list[str] = []
        self.text_models: Mapping[str, Path] = {}
        """Files to copy beside the final weights, by name."""

    def __enter__(self) -> Self:
        check_output(self.location, "output")
        try:
            if self._names() or (isinstance(self.location, Path) and self.location.exists()):
                self._decision = self._lock_and_decide()
        except BaseException:
            self._closing.close()
            raise
        return self

    @property
    def finished(self) -> bool:
        """Whether this job has already succeeded here, and is not to be run again."""
        return self._decision.finished

    @property
    def resumes(self) -> Identity | None:
        """The identity of the run that this job continues, if it does."""
        return self._decision.resumes

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self._decision.checkpoint

    @property
    def predictions(self) -> Location:
        """The staging folder for predictions. They are moved into place when the run succeeds."""
        return (self._staged / PREDICTIONS).location

    def start_afresh(self, reason: str) -> None:
        """Drop the checkpoint, or raise if `overwrite` is not set. `reason` says why it cannot be used."""
        if not self._overwrite:
            raise InputError(f"output: {reason}, or pass --overwrite (overwrite=True in Python) to start afresh")
        self._decision = ResumeDecision()

    def claim(self, spec: Mapping[str, Any], identity: Identity) -> None:
        """Mark the run as `running`, write its spec, and open its event file.

        `spec` has every default filled in, and `identity` has every `auto` resolved.
        """
        assert not self.finished
        if self._lock is None and self._lock_and_decide() != ResumeDecision():
            raise InputError(f"output: another run of this job has just used {self._folder}. Run the command again")
        replacement.check_links(self._folder, [*self._files, f"{MODEL}/{WEIGHTS}"])
        self._identity = identity
        self.confirm()
        if self.resumes is None:  # First, or a kill could leave another job's checkpoints under this one's name.
            self.checkpoints(keep=1).clear()
        self.write_result("running", host=socket.gethostname())
        self._folder.delete(REPORT)
        if self.resumes is None:
            delete_parts(self._folder)
            self._folder.delete(EVENTS)
        self._folder.write(SPEC, yaml.safe_dump(dict(spec), sort_keys=False, allow_unicode=True).encode())
        self._event_file = EventFile(self._folder, self._events, self.confirm)
        self._closing.callback(self._event_file.close)

    def describe_model(self, settings: Mapping[str, Any], **fields: Any) -> None:
        """Write what makes a model of a checkpoint, even if the driver is killed. `fields` go into result.json."""
        files = {f"{UNFINISHED}/{name}": data for name, data in self._description(settings).items()}
        replacement.check_names(self._folder, files, self._files)
        self._files = sorted({*self._files, *files})
        self.write_result("running", host=socket.gethostname(), **fields)
        for name, data in files.items():
            self._folder.write(name, data)

    def checkpoints(self, keep: int, assignment: str | None = None) -> Checkpoints:
        return Checkpoints(self._folder / CHECKPOINTS, keep, self._events.say, self.sync, assignment)

    def write_result(self, status: str, **fields: Any) -> None:
        """Record a run that has not succeeded."""
        self.confirm()
        self._folder.write(RESULT, self._result(status, fields, self._files))

    def succeed(self, **fields: Any) -> None:
        """Replace the earlier model, predictions and result with the new ones, atomically."""
        with giving_up(f"Could not put the results in {self._folder}"):
            if self._event_file is not None:  # Whoever waits for the result may read events.jsonl at once.
                with suppress(OSError):  # Closing the file tries again, and warns.
                    self._event_file.sync(whole=True)
            files = replacement.staged_files(self._staged)
            replacement.check_names(self._folder, files, self._files)
            self._files = sorted({*self._files, *files})  # in case the commit fails or is interrupted
            self._commit(RESULT, self._result("succeeded", fields, files), self._files)

    def write_model(
        self, weights: SavedState, settings: Mapping[str, Any], add: Callable[[Path], None] | None = None
    ) -> None:
        """Stage the model, which appears when the run succeeds. `add` writes more files to the folder it is given."""
        with giving_up(f"Could not write the model to {self._folder}"), draft_in(self._folder.drafts) as draft:
            self.confirm()
            if add is not None:
                add(draft)
            for name, data in {WEIGHTS: weights, **self._description(settings)}.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                data.copy_to(draft / name) if isinstance(data, StateFile) else (draft / name).write_bytes(data)
            for name, file in self.text_models.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, draft / name)
            for name in LocalFolder(draft).sizes():
                self._staged.take(f"{MODEL}/{name}", draft / name)

    def sync(self) -> None:
        """Confirm the lock, and flush the events to the folder."""
        self.confirm()
        if self._event_file is not None:
            self._event_file.sync()

    def _description(self, settings: Mapping[str, Any]) -> dict[str, bytes]:
        return {**self._model_files, MODEL_SETTINGS: records.encode({"version": RUN_VERSION, **settings})}

    def _result(self, status: str, fields: Mapping[str, Any], files: list[str]) -> bytes:
        header, identity = {"format": RUN_FORMAT, "version": RUN_VERSION, "status": status}, self._identity
        recorded = {"identity": identity.keys, "auto": identity.auto, "builder": identity.builder}
        return records.encode({**header, **fields, **recorded, "defaults": identity.defaults, "files": files})

    def _lock_and_decide(self) -> ResumeDecision:
        with giving_up(f"Could not use {self._folder}"):
            self.recover()
            if RESULT not in self._names():
                return ResumeDecision()
            result = load_result(self._folder)
            try:
                status, earlier = status_for_resuming(result), recorded_identity(result)
                self._files = recorded_files(self._folder, result)
            except (KeyError, TypeError, ValueError):
                raise InputError(f"output: {self._folder / RESULT} is damaged. Choose another output") from None
            latest = self.checkpoints(keep=1).latest
            return decide_resume(self._folder, status, earlier, self._identity, latest, overwrite=self._overwrite)

    def _names(self) -> list[str]:
        """List the folder. Raise if it has files but is not a run folder."""
        names = self._folder.visible_names()
        if names and RESULT not in names:
            raise InputError(
                f"output: {self._folder} is not a run folder, and holds {listing(names, 3)}. Choose a new one"
            )
        return names
