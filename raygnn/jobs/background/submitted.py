"""A run that is sent to a cluster through Ray's Jobs API."""

import json
import os
import re
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from ray.job_submission import JobStatus

import raygnn
from raygnn.jobs.background.channel import TAG_VARIABLE, latest, new_tag, split_log
from raygnn.jobs.background.dashboard import Dashboard
from raygnn.jobs.background.fetching import RemoteRun, fetch_run
from raygnn.jobs.background.objects import FILE, OBJECTS_VARIABLE, Objects
from raygnn.jobs.background.offer import result_checksum
from raygnn.jobs.background.upload import Upload
from raygnn.jobs.job import as_overrides, read_job
from raygnn.jobs.saved.run import Run
from raygnn.jobs.saved.trust import CallerContext
from raygnn.runs.folder.run_folder import model_folder, new_run_path, read_model_settings, read_result
from raygnn.spec.errors import InputError
from raygnn.spec.inputs import has_tables_in_memory
from raygnn.spec.job import JobSpec
from raygnn.spec.units import format_size
from raygnn.storage.folders import Location
from raygnn.telemetry.events import Event

_STOP_WAIT_S = 120  # Ray would kill a job 3 s after asking it to stop, before it has saved.


class SubmittedJob:
    """The caller's side of a Ray job that runs `raygnn run`. The constructor uploads its files and submits it."""

    def __init__(
        self, address: str, job: Any, overrides: Mapping[str, Any] | None, overwrite: bool, keys: Mapping[str, Any]
    ) -> None:
        """The job is validated on the cluster's head, since its paths and environment variables are the head's."""
        is_file = isinstance(job, str | os.PathLike)
        job = Path(job).expanduser().resolve() if is_file else job
        self._read_job = partial(read_job, job, dict(overrides or {}), keys)
        self._folders = (job.parent if is_file else Path.cwd(),)
        self._tag = new_tag()
        self._launch_error: str | None = None
        self._copy: Path | None = None
        job, keys, objects = Objects.taken_from(job, keys, self._folders)
        self._module = objects.module
        changes = as_overrides(keys) | dict(overrides or {})
        texts = {key: objects.as_yaml(value, key) for key, value in changes.items()}
        arguments = [f"{key}={text}" for key, text in texts.items()] + ["--overwrite"] * overwrite
        variables = {"RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_WAIT_S), TAG_VARIABLE: self._tag}
        with _job_file(job, objects) as file, tempfile.TemporaryDirectory() as folder:
            upload = Upload.of(file, {key: json.loads(text) for key, text in texts.items()}, *self._folders)
            self.name = new_run_path(re.sub(r"[^A-Za-z0-9_-]+", "-", upload.job_name)).name
            self._imports, self._code, sent = upload.imports, upload.copy_to(Path(folder)), str(upload)
            if objects:
                objects.write(path := Path(folder, FILE), upload.room)
                variables[OBJECTS_VARIABLE] = FILE
                sent += f", and the objects {objects} ({format_size(path.stat().st_size)})"
            self._dashboard = Dashboard(address)
            print(f"Sending to {self._dashboard.address}: {sent}", flush=True)
            self._dashboard.submit(
                entrypoint=shlex.join(["raygnn", "run", f"./{file.name}", *arguments]),
                submission_id=self.name,
                runtime_env={"working_dir": folder, "env_vars": variables},
                metadata={"name": upload.job_name, "raygnn": raygnn.__version__, TAG_VARIABLE: self._tag},
            )

    def log(self) -> str:
        return self._output()[0]

    def events(self) -> list[Event]:
        return self._output()[1]

    def exit_status(self) -> int | None:
        info = self._dashboard.ask(self._dashboard.client.get_job_info, self.name)
        if not info.status.is_terminal():
            return None
        self._launch_error = self._dashboard.launch_error(info)
        return 0 if info.status == JobStatus.SUCCEEDED else info.driver_exit_code or 1

    def interrupt(self) -> None:
        self._dashboard.ask(self._dashboard.client.stop_job, self.name)

    def open_run(self, path: Location, has_trained: bool) -> Run:
        """Open the run where it is, if this machine has that very run there. Otherwise fetch it."""
        events = latest(self.events())
        result = (events.get("finished") or events.get("unfinished") or {}).get("result")
        if result is not None and result_checksum(path) == result:
            return Run(path, CallerContext(self._module, self._folders, has_trained))
        if self._copy is None or not self._copy.exists():
            remote = RemoteRun.find(self._dashboard, self.name)
            fetch_run(self._dashboard, remote, remote.default_place)
            self._copy = remote.default_place
        is_trusted = has_trained and self._has_own_model(self._copy)
        return Run(self._copy, CallerContext(self._module, self._folders, is_trusted, read_job=self._read_job))

    def _has_own_model(self, run: Path) -> bool:
        """Tell whether a fetched run names a model that the job named, and holds no code but what was sent."""
        with suppress(InputError, KeyError, TypeError, AttributeError):
            settings = read_model_settings(model_folder(run, read_result(run)))
            return settings["import"] in self._imports and bool(settings["code"]["files"].items() <= self._code.items())
        return False

    def _output(self) -> tuple[str, list[Event]]:
        """Return the log and the events. If Ray could not run raygnn at all, its reason is added to both."""
        log, events = split_log(self._dashboard.ask(self._dashboard.client.get_job_logs, self.name), self._tag)
        if self._launch_error is None or any(event["event"] == "failed" for event in events):
            return log, events
        return f"{log}\nerror: {self._launch_error}\n", [*events, {"event": "failed", "error": self._launch_error}]


@contextmanager
def _job_file(job: Any, objects: Objects) -> Iterator[Path]:
    """Yield the job's file. A dict or a `JobSpec` is written to a temporary one."""
    if isinstance(job, Path):
        yield job
        return
    if isinstance(job, JobSpec):
        job = job.model_dump(by_alias=True) if has_tables_in_memory(job.graph, job.task) else job.to_dict()
    text = objects.as_yaml({} if job is None else job, "the job")
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "raygnn.yaml")).write_text(text, encoding="utf-8")
        yield file
