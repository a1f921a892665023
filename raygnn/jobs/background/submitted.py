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

from raygnn.jobs.background.upload import Upload
from raygnn.jobs.job import as_overrides
from raygnn.jobs.saved.run import Run
from raygnn.jobs.saved.trust import Caller
from raygnn.runs.folder.run_folder import new_run_path
from raygnn.runtime.ray.cluster import environment
from raygnn.spec.errors import InputError, RunError
from raygnn.spec.job import JobSpec
from raygnn.storage.folders import Location

_Result = TypeVar("_Result")
_CONNECT_S, _ANSWER_S, _OUTAGE_S = 10, 120, 60
_STOP_WAIT_S = 120  # Ray would kill a job 3 s after asking it to stop, before it has saved.


class _Client(JobSubmissionClient):
    def _do_request(self, *args: Any, **kwargs: Any) -> Any:
        """Ray's own requests have no deadline."""
        return super()._do_request(*args, **{"timeout": (_CONNECT_S, _ANSWER_S), **kwargs})


class SubmittedJob:
    def __init__(
        self, address: str, job: Any, overrides: Mapping[str, Any] | None, overwrite: bool, keys: Mapping[str, Any]
    ) -> None:
        """The job is checked where it runs, since its files and variables are that machine's."""
        self._address, self._credentials = without_credentials(address), _credentials(address)
        if not re.fullmatch(r"https?://\S+", address):
            raise InputError(
                f"cluster: give the address of a Ray dashboard, like http://127.0.0.1:8265, not {self._address}"
            )
        if re.search(r"[/?#\[\]\\]", self._credentials):
            raise InputError(f"cluster: percent-encode the user and the password for {self._address}, as in %2F for /")
        changes = as_overrides(keys) | dict(overrides or {})
        texts = {key: _as_yaml(value, key) for key, value in changes.items()}
        arguments = [f"{key}={text}" for key, text in texts.items()] + ["--overwrite"] * overwrite
        with _job_file(job) as file, tempfile.TemporaryDirectory() as folder, self._blaming():
            self._folders = (file.parent,) if isinstance(job, str | os.PathLike) else ()
            upload = Upload.of(file, {key: json.loads(text) for key, text in texts.items()}, alone=not self._folders)
            self.name = new_run_path(re.sub(r"[^A-Za-z0-9_-]+", "-", upload.job_name)).name
            with environment({"RAY_API_SERVER_ADDRESS": address}):  # Ray prefers any variable to its argument.
                self._client = _Client(address)
            for talkative in ("ray.dashboard.modules.dashboard_sdk", "ray._private.runtime_env.packaging"):
                logging.getLogger(talkative).setLevel(logging.WARNING)
            upload.copy_to(Path(folder))
            print(f"Sending to {self._address}: {upload}", flush=True)
            self._client.submit_job(
                entrypoint=shlex.join(["raygnn", "run", f"./{file.name}", *arguments]),
                submission_id=self.name,
                runtime_env={"working_dir": folder, "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_WAIT_S)}},
            )
        self._failure = ""

    def log(self) -> str:
        log = self._ask(self._client.get_job_logs)
        return log if "\nerror: " in log else log + self._failure

    def exit_status(self) -> int | None:
        info = self._ask(self._client.get_job_info)
        if not info.status.is_terminal():
            return None
        if info.status == JobStatus.FAILED and info.driver_exit_code in (None, 127):
            remedy = "Install raygnn on every node" if info.driver_exit_code else str(info.message).strip()
            self._failure = f"\nerror: {self._address} could not run the job. {remedy}\n"
        return 0 if info.status == JobStatus.SUCCEEDED else info.driver_exit_code or 1

    def interrupt(self) -> None:
        self._ask(self._client.stop_job)

    def open_run(self, path: Location, has_trained: bool) -> Run:
        if isinstance(path, Path) and not path.exists():
            raise InputError(
                f"{self.name} has succeeded, and its results are in {path} on the cluster's head. Copy that folder "
                "here for raygnn.load_run, or give the job a bucket as its output"
            )
        return Run(path, Caller(folders=self._folders, trusts_code=has_trained))

    def _describe(self, error: Exception) -> str:
        """Ray's messages quote the address."""
        return str(error).replace(f"{self._credentials}@", "") if self._credentials else str(error)

    def _ask(self, question: Callable[[str], _Result]) -> _Result:
        """A laptop's network comes and goes."""
        end = time.monotonic() + _OUTAGE_S
        while True:
            try:
                return question(self.name)
            except (OSError, RuntimeError, AuthenticationError) as error:
                if time.monotonic() > end:
                    raise RunError(
                        f"Waited {_OUTAGE_S} s for {self._address} to tell of {self.name}, which may still be running: "
                        f"{self._describe(error)[:200]}"
                    ) from None
            time.sleep(1)

    @contextmanager
    def _blaming(self) -> Iterator[None]:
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
    """A dashboard behind a proxy may need `http://user:password@host`."""
    return address.replace(f"{_credentials(address)}@", "", 1)


def _credentials(address: str) -> str:
    return re.sub(r"^\s*\w+://", "", address).rpartition("@")[0]


@contextmanager
def _job_file(job: Any) -> Iterator[Path]:
    if isinstance(job, str | os.PathLike):
        yield Path(job).expanduser().resolve()
        return
    text = _as_yaml(job.to_dict() if isinstance(job, JobSpec) else {} if job is None else job, "the job")
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "raygnn.yaml")).write_text(text, encoding="utf-8")
        yield file


def _as_yaml(value: Any, key: str) -> str:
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
