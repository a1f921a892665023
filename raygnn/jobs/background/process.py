"""A run in a process of its own, which neither slows a notebook's kernel nor hears of its interrupts."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import cloudpickle

from raygnn.jobs.execution import execute
from raygnn.jobs.job import read_job
from raygnn.jobs.saved.run import Run
from raygnn.models.code.importing import isolate, keep_serving
from raygnn.reporting.progress import Display
from raygnn.spec.errors import InputError
from raygnn.storage.folders import Location
from raygnn.telemetry.events import EventLog

COMMAND = "run-for-parent"
_lifelines: list["subprocess.Popen[bytes]"] = []  # Dropping one would close its pipe, and so stop its run.


class ChildProcess:
    def __init__(self, job: Any, overrides: Mapping[str, Any] | None, overwrite: bool, keys: Mapping[str, Any]) -> None:
        self._job = read_job(job, overrides, keys)
        env = os.environ | {"PYTHONPATH": os.pathsep.join(each for each in sys.path if isinstance(each, str))}
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            from raygnn.runtime.ray.cluster import existing_cluster

            env["RAY_ADDRESS"] = str(existing_cluster())
        model = None if self._job.module is None else self._job.user_model
        known = (self._job.code_fingerprint(), model.code) if model else (None, None)
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        with tempfile.TemporaryFile() as file:
            try:
                pickle.dump((*known, self._job.script), file)
                cloudpickle.dump((job, overrides, keys, overwrite), file)
            except Exception as error:
                raise InputError(f"The job cannot be handed to another process: {error}. Use raygnn.train") from None
            file.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "raygnn", COMMAND, str(file.fileno())],  # -P: import as the parent does
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[file.fileno()],
                env=env,
                start_new_session=True,
            )
        _lifelines[:] = [*(each for each in _lifelines if each.poll() is None), self._process]
        self.name = f"process {self._process.pid}"

    def log(self) -> str:
        return os.pread(self._log.fileno(), os.fstat(self._log.fileno()).st_size, 0).decode(errors="replace")

    def exit_status(self) -> int | None:
        return self._process.poll()

    def interrupt(self) -> None:
        self._process.terminate()

    def open_run(self, path: Location, has_trained: bool) -> Run:
        return Run(path, self._job.as_caller(has_trained=has_trained))


def run_for_parent(descriptor: int) -> None:
    """The child's side. Its input closes when the parent ends, however that does."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def stop_with_parent() -> None:
        os.read(lifeline, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_with_parent, name="raygnn-lifeline", daemon=True).start()
    with os.fdopen(descriptor, "rb") as file:
        fingerprint, code, script = pickle.load(file)
        if code is not None:  # A model object's files may be edited while this process starts.
            keep_serving(code.plain, first=True)
            for sources in code.isolated:
                isolate(sources)
        job, overrides, keys, overwrite = pickle.load(file)
    job = replace(read_job(job, overrides, keys), known_fingerprint=fingerprint, known_code=code, script=script)
    with Display() as display:
        execute(job, overwrite, EventLog(display.show))
