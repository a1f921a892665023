"""A run that is sent to a cluster through Ray's Jobs API."""

import json
import logging
import os
import re
import shlex
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import requests
from ray.exceptions import AuthenticationError
from ray.job_submission import JobStatus, JobSubmissionClient

from raygnn.jobs.background.channel import TAG_VARIABLE, new_tag, split_log
from raygnn.jobs.background.upload import Upload
from raygnn.jobs.job import as_overrides
from raygnn.jobs.saved.run import Run
from raygnn.jobs.saved.trust import CallerContext
from raygnn.runs.folder.run_folder import new_run_path
from raygnn.runtime.ray.cluster import environment
from raygnn.spec.errors import InputError, RunError
from raygnn.spec.job import JobSpec
from raygnn.storage.folders import Location
from raygnn.telemetry.events import Event

_Result = TypeVar("_Result")
_CONNECT_S, _ANSWER_S, _OUTAGE_S = 10, 120, 60
_STOP_WAIT_S = 120  # Ray would kill a job 3 s after asking it to stop, before it has saved.


class _Client(JobSubmissionClient):
    def _do_request(self, *args: Any, **kwargs: Any) -> Any:
        """Add a timeout, which Ray's client does not set."""
        return super()._do_request(*args, **{"timeout": (_CONNECT_S, _ANSWER_S), **kwargs})


class SubmittedJob:
    """The caller's side of a Ray job that runs `raygnn run`. The constructor uploads its files and submits it."""

    def __init__(
        self, address: str, job: Any, overrides: Mapping[str, Any] | None, overwrite: bool, keys: Mapping[str, Any]
    ) -> None:
        """The job is validated on the cluster's head, since its paths and environment variables are the head's."""
        self._address, self._credentials = without_credentials(address), _credentials(address)
        if not re.fullmatch(r"https?://\S+", address):
            raise InputError(
                f"cluster: give the address of a Ray dashboard, like http://127.0.0.1:8265, not {self._address}"
            )
        if re.search(r"[/?#\[\]\\]", self._credentials):
            raise InputError(f"cluster: percent-encode the user and the password for {self._address}, as in %2F for /")
        self._tag = new_tag()
        self._launch_error: str | None = None
        variables = {"RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_WAIT_S), TAG_VARIABLE: self._tag}
        changes = as_overrides(keys) | dict(overrides or {})
        texts = {key: _as_yaml(value, key) for key, value in changes.items()}
        arguments = [f"{key}={text}" for key, text in texts.items()] + ["--overwrite"] * overwrite
        with _job_file(job) as file, tempfile.TemporaryDirectory() as folder, self._explaining_errors():
            self._folders = (file.parent,) if isinstance(job, str | os.PathLike) else ()
            upload = Upload.of(file, {key: json.loads(text) for key, text in texts.items()}, alone=not self._folders)
            self.name = new_run_path(re.sub(r"[^A-Za-z0-9_-]+", "-", upload.job_name)).name
            with environment({"RAY_API_SERVER_ADDRESS": address}):  # Ray prefers any variable to its argument.
                self._client = _Client(address)
            for logger in ("ray.dashboard.modules.dashboard_sdk", "ray._private.runtime_env.packaging"):
                logging.getLogger(logger).setLevel(logging.WARNING)
            upload.copy_to(Path(folder))
            print(f"Sending to {self._address}: {upload}", flush=True)
            self._client.submit_job(
                entrypoint=shlex.join(["raygnn", "run", f"./{file.name}", *arguments]),
                submission_id=self.name,
                runtime_env={"working_dir": folder, "env_vars": variables},
            )

    def log(self) -> str:
        return self._output()[0]

    def events(self) -> list[Event]:
        return self._output()[1]

    def exit_status(self) -> int | None:
        info = self._ask(self._client.get_job_info)
        if not info.status.is_terminal():
            return None
        if info.status == JobStatus.FAILED and info.driver_exit_code in (None, 127):
            remedy = "Install raygnn on every node" if info.driver_exit_code else str(info.message).strip()
            self._launch_error = f"{self._address} could not run the job. {remedy}"
        return 0 if info.status == JobStatus.SUCCEEDED else info.driver_exit_code or 1

    def interrupt(self) -> None:
        self._ask(self._client.stop_job)

    def open_run(self, path: Location, has_trained: bool) -> Run:
        if isinstance(path, Path) and not path.exists():
            raise InputError(
                f"{self.name} has succeeded, and its results are in {path} on the cluster's head. Copy that folder "
                "here for raygnn.load_run, or give the job a bucket as its output"
            )
        return Run(path, CallerContext(folders=self._folders, trusts_code=has_trained))

    def _output(self) -> tuple[str, list[Event]]:
        """Return the log and the events. If Ray could not run raygnn at all, its reason is added to both."""
        log, events = split_log(self._ask(self._client.get_job_logs), self._tag)
        if self._launch_error is None or any(event["event"] == "failed" for event in events):
            return log, events
        return f"{log}\nerror: {self._launch_error}\n", [*events, {"event": "failed", "error": self._launch_error}]

    def _describe(self, error: Exception) -> str:
        """Return the error's message without the dashboard's password. Ray's messages quote the whole address."""
        return str(error).replace(f"{self._credentials}@", "") if self._credentials else str(error)

    def _ask(self, request: Callable[[str], _Result]) -> _Result:
        """Call the Jobs API about this job, and retry through a short outage, as of a laptop's network."""
        end = time.monotonic() + _OUTAGE_S
        while True:
            try:
                return request(self.name)
            except (OSError, RuntimeError, AuthenticationError) as error:
                if time.monotonic() > end:
                    raise RunError(
                        f"Waited {_OUTAGE_S} s for {self._address} to answer. {self.name} may still be running: "
                        f"{self._describe(error)[:200]}"
                    ) from None
            time.sleep(1)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        """Turn a failure to submit into an `InputError` that says what to do."""
        try:
            yield
        except InputError:
            raise
        except AuthenticationError:
            raise InputError(
                f"cluster: {self._address} did not accept this machine's token, or there is none. Copy the head's "
                "~/.ray/auth_token here, or set RAY_AUTH_TOKEN"
            ) from None
        except (ConnectionError, requests.ConnectionError, requests.Timeout):
            raise InputError(
                f"cluster: no Ray dashboard answers at {self._address}. Check the address, and any tunnel to it"
            ) from None
        except (OSError, RuntimeError, ValueError, KeyError) as error:
            raise InputError(f"cluster: {self._address} did not take the job: {self._describe(error)[:500]}") from None


def without_credentials(address: str) -> str:
    """Remove `user:password@`, which a dashboard behind a proxy may need, from an address that is to be shown."""
    return address.replace(f"{_credentials(address)}@", "", 1)


def _credentials(address: str) -> str:
    return re.sub(r"^\s*\w+://", "", address).rpartition("@")[0]


@contextmanager
def _job_file(job: Any) -> Iterator[Path]:
    """Yield the job's file. A dict or a `JobSpec` is written to a temporary one."""
    if isinstance(job, str | os.PathLike):
        yield Path(job).expanduser().resolve()
        return
    text = _as_yaml(job.to_dict() if isinstance(job, JobSpec) else {} if job is None else job, "the job")
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "raygnn.yaml")).write_text(text, encoding="utf-8")
        yield file


def _as_yaml(value: Any, key: str) -> str:
    """Return the value as JSON, which is also YAML. `key` names it in errors."""

    def plain(given: Any) -> Any:
        if isinstance(given, date):
            return given.isoformat()
        if isinstance(given, np.generic):
            return given.item()
        if not isinstance(given, os.PathLike):
            raise InputError(
                f"{key}: a {type(given).__name__} cannot be sent to a cluster. Put a graph in a bucket with "
                "raygnn.partition, and a model in a file beside the job's"
            )
        return str(os.fspath(given))

    try:
        return json.dumps(value, default=plain, ensure_ascii=False)
    except TypeError as error:
        raise InputError(f"{key} cannot be sent to a cluster: {error}. Name an edge type as a__b__c") from None
