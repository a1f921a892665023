"""The run folder: what it holds, and when a job may write to it. `docs/formats.md` describes the format."""

import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from raygnn.spec.errors import InputError, listing
from raygnn.storage import atomic
from raygnn.storage.locks import try_lock

RUN_FORMAT, RUN_VERSION = "raygnn-run", 1
SPEC, EVENTS, RESULT, PREDICTIONS, MODEL = "spec.yaml", "events.jsonl", "result.json", "predictions", "model"
WEIGHTS, MODEL_SETTINGS = "model.safetensors", "model.json"


def new_run_path(name: str) -> Path:
    stem = re.sub(r"[^\w.-]+", "-", name).strip(".-")[:48] or "run"
    return Path.home() / "raygnn_runs" / f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"


def check_output(path: Path, key: str) -> None:
    """Refuse, before any work is done, a place where results could not be written or would not last."""
    if "/runtime_resources/working_dir_files/" in f"{path}/":
        raise InputError(
            f"{key}: {path} is inside the submitted job's working folder, which Ray deletes. Give an absolute "
            "path on the node where the job's driver runs"
        )
    nearest = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
    if not nearest.is_dir():
        raise InputError(f"{key}: {nearest} is not a folder. Choose another place")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"{key}: {nearest} is not writable. Choose another place")


def read_result(path: Path) -> dict[str, Any]:
    try:
        result = json.loads((path / RESULT).read_bytes())
    except (OSError, ValueError):
        result = None
    if not isinstance(result, dict) or result.get("format") != RUN_FORMAT:
        raise InputError(f"{path} is not a run folder: it has no {RESULT} written by raygnn. Check the path")
    if result.get("version") != RUN_VERSION:
        raise InputError(
            f"{path} has format version {result.get('version')}, and this raygnn reads version {RUN_VERSION}. "
            "Upgrade raygnn"
        )
    return result


class RunFolder:
    def __init__(self, path: Path, job: Mapping[str, Any], *, overwrite: bool) -> None:
        """`job` maps dotted keys to the values that tell this job from any other."""
        self.path, self._job, self._overwrite = path, job, overwrite

    def is_done(self) -> bool:
        """Tell whether this job has already succeeded here. Refuse a folder that holds anything else of worth."""
        if not self.path.exists():
            return False
        with self._locked():
            return self._holds_result()

    @contextmanager
    def claim(self, spec: Mapping[str, Any], resolved_job: Mapping[str, Any]) -> Iterator[None]:
        """Clear the folder of an earlier run, and hold it. `spec` has every default filled in."""
        self.path.mkdir(parents=True, exist_ok=True)
        with self._locked():
            if self._holds_result():
                raise InputError(f"output: another run of this job has just finished in {self.path}. See its result")
            self._identity = {"job": self._job, "resolved_job": resolved_job}
            self.write_result("running")
            (self.path / EVENTS).unlink(missing_ok=True)
            for folder in (PREDICTIONS, MODEL):
                shutil.rmtree(self.path / folder, ignore_errors=True)
            text = yaml.safe_dump(dict(spec), sort_keys=False, allow_unicode=True)
            atomic.write_text(self.path / SPEC, text.replace("${", "$${"))
            yield

    def write_result(self, status: str, **fields: Any) -> None:
        header = {"format": RUN_FORMAT, "version": RUN_VERSION, "status": status}
        atomic.write_json(self.path / RESULT, {**header, **fields, "identity": self._identity})

    def write_model(self, weights: bytes, settings: Mapping[str, Any]) -> None:
        with atomic.new_folder(self.path / MODEL) as draft:
            (draft / WEIGHTS).write_bytes(weights)
            atomic.write_json(draft / MODEL_SETTINGS, {"version": RUN_VERSION, **settings})

    @contextmanager
    def _locked(self) -> Iterator[None]:
        lock = try_lock(self.path)
        if lock is None:
            raise InputError(f"output: another run is writing to {self.path}. Wait for it, or choose another output")
        try:
            yield
        finally:
            lock.release()

    def _holds_result(self) -> bool:
        if not (self.path / RESULT).exists():
            if others := sorted(entry.name for entry in self.path.iterdir() if not entry.name.startswith(".")):
                raise InputError(
                    f"output: {self.path} is not a run folder, and holds {listing(others, 3)}. Choose a new one"
                )
            return False
        result = read_result(self.path)
        if result["status"] != "succeeded" or self._overwrite:
            return False
        # Keys that a later release adds are missing from an older run, and do not make it another job.
        differences = [
            [key for key, value in earlier.items() if self._job.get(key) != value]
            for earlier in result["identity"].values()
        ]
        if all(differences):
            raise InputError(
                f"output: {self.path} holds a finished run of another job, which differs in "
                f"{listing(sorted(differences, key=len)[0], 5)}. Choose another output, or pass --overwrite "
                "(overwrite=True in Python)"
            )
        return True
