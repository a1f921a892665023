"""The run folder: what it holds, and when a job may write to it. `docs/formats.md` describes the format."""

import json
import os
import re
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import yaml

from raygnn.runs.checkpoints import Checkpoint, Checkpoints
from raygnn.runs.event_file import EVENTS, EventFile
from raygnn.runs.events import EventLog
from raygnn.runs.holding import HeldFolder
from raygnn.runs.resuming import Verdict, judge
from raygnn.spec.errors import InputError, listing
from raygnn.storage import records
from raygnn.storage.folders import Folder, Location, open_folder

RUN_FORMAT, RUN_VERSION = "raygnn-run", 1
SPEC, RESULT, PREDICTIONS, MODEL, CHECKPOINTS = "spec.yaml", "result.json", "predictions", "model", "checkpoints"
WEIGHTS, MODEL_SETTINGS, REPORT = "model.safetensors", "model.json", "report.html"


def new_run_path(name: str) -> Path:
    stem = re.sub(r"[^\w.-]+", "-", name).strip(".-")[:48] or "run"
    return Path.home() / "raygnn_runs" / f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"


def check_output(location: Location, key: str) -> None:
    """Refuse, before any work is done, a place where results could not be written or would not last."""
    if isinstance(location, str):
        folder = open_folder(location)
        with folder.first_contact(key):
            folder.names()
        return
    if "/runtime_resources/working_dir_files/" in f"{location}/":
        raise InputError(
            f"{key}: {location} is inside the submitted job's working folder, which Ray deletes. Give a URI, or "
            "an absolute path on the node where the job's driver runs"
        )
    nearest = next(path for path in (location, *location.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"{key}: {nearest} is not a folder. Choose another place")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"{key}: {nearest} is not writable. Choose another place")


def read_result(location: Location) -> dict[str, Any]:
    folder = open_folder(location)
    with folder.first_contact():
        return _read_result(folder)


def _read_result(folder: Folder) -> dict[str, Any]:
    with suppress(FileNotFoundError):
        if result := records.decode(folder.read(RESULT), RUN_FORMAT):
            records.check_version(folder, result, RUN_VERSION)
            return result
    raise InputError(f"{folder} is not a run folder: it has no {RESULT} written by raygnn. Check the path")


def read_model_settings(location: Location, *needed: str) -> dict[str, Any]:
    saved = open_folder(location) / MODEL
    with saved.first_contact():
        text = saved.read(MODEL_SETTINGS)
    with suppress(ValueError):
        settings = json.loads(text)
        if isinstance(settings, dict) and set(needed) <= settings.keys():
            return settings
    raise InputError(f"{saved / MODEL_SETTINGS} is damaged. Restore it, or run the job again with --overwrite")


class RunFolder(HeldFolder):
    """One job's hold on its output. Entering looks at what is there, and nothing is changed before `claim`."""

    def __init__(
        self,
        location: Location,
        job: Mapping[str, Any],
        *,
        overwrite: bool,
        events: EventLog,
        model_files: Mapping[str, bytes] | None = None,
    ) -> None:
        """`job` maps dotted keys to the values that tell this job from any other. `auto` matches any value."""
        super().__init__(location, events)
        self._job, self._overwrite, self._verdict = job, overwrite, Verdict()
        self._event_file: EventFile | None = None
        self._model_files = model_files or {}

    def __enter__(self) -> Self:
        check_output(self.location, "output")
        try:
            if self._names() or (isinstance(self.location, Path) and self.location.exists()):
                self._verdict = self._lock_and_judge()
        except BaseException:
            self._closing.close()
            raise
        return self

    @property
    def finished(self) -> bool:
        """Whether this job has already succeeded here, and is not to be run again."""
        return self._verdict.finished

    @property
    def resumes(self) -> dict[str, Any] | None:
        """The identity of the run that this job continues, if it does."""
        return self._verdict.resumes

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self._verdict.checkpoint

    def claim(self, spec: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
        """Begin to write. `spec` has every default filled in, and `identity` is the job with no `auto` left."""
        assert not self.finished
        if self._hold is None and self._lock_and_judge() != Verdict():
            raise InputError(f"output: another run of this job has just used {self._folder}. Run the command again")
        self._identity = dict(identity)
        self.confirm()
        if self.resumes is None:  # First, or a kill could leave another job's checkpoints under this one's name.
            self._folder.delete(CHECKPOINTS)
        self.write_result("running")
        self._folder.delete(REPORT)
        if self.resumes is None:
            for name in (EVENTS, PREDICTIONS, MODEL):
                self._folder.delete(name)
        text = yaml.safe_dump(dict(spec), sort_keys=False, allow_unicode=True)
        self._folder.write(SPEC, text.replace("${", "$${").encode())
        self._event_file = EventFile(self._folder, self._events, self.confirm)
        self._closing.callback(self._event_file.close)

    def checkpoints(self, keep: int) -> Checkpoints:
        return Checkpoints(self._folder / CHECKPOINTS, keep, self._events.say, self.sync)

    def write_result(self, status: str, **fields: Any) -> None:
        header = {"format": RUN_FORMAT, "version": RUN_VERSION, "status": status}
        self.confirm()
        self._folder.write(RESULT, records.encode({**header, **fields, "identity": self._identity}))

    def write_model(
        self, weights: bytes, settings: Mapping[str, Any], add: Callable[[Path], None] | None = None
    ) -> None:
        """`add` puts further files in the draft."""
        self.confirm()
        with (self._folder / MODEL).rewritten() as draft:
            if add is not None:
                add(draft)
            for name, data in self._model_files.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).write_bytes(data)
            (draft / WEIGHTS).write_bytes(weights)
            (draft / MODEL_SETTINGS).write_bytes(records.encode({"version": RUN_VERSION, **settings}))

    def sync(self) -> None:
        """Bring the folder's events up to date."""
        self.confirm()
        if self._event_file is not None:
            self._event_file.sync()

    def _lock_and_judge(self) -> Verdict:
        self._take_hold()
        if RESULT not in self._names():
            return Verdict()
        latest = self.checkpoints(keep=1).latest
        return judge(self._folder, _read_result(self._folder), self._job, latest, overwrite=self._overwrite)

    def _names(self) -> list[str]:
        """List the folder, and refuse one of other files."""
        names = self._folder.names()
        if RESULT not in names and (others := [name for name in names if not name.startswith(".")]):
            raise InputError(
                f"output: {self._folder} is not a run folder, and holds {listing(others, 3)}. Choose a new one"
            )
        return names
