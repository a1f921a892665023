"""A background run in a child process, where it neither slows a notebook's kernel nor gets its interrupts."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import IO, Any

import cloudpickle

from raygnn.jobs.background.channel import EventSender, parse_events
from raygnn.jobs.background.driver import train_for_caller
from raygnn.jobs.job import Job, read_job
from raygnn.jobs.saved.run import Run
from raygnn.models.code.importing import isolate, keep_serving
from raygnn.spec.errors import InputError
from raygnn.storage.folders import Location
from raygnn.telemetry.events import Event

COMMAND = "run-for-parent"
_children: list["subprocess.Popen[bytes]"] = []  # If a Popen were collected, its stdin would close and stop the run.


class ChildProcess:
    """The parent's side of the run. The constructor checks the job, pickles it for the child and starts the child."""

    def __init__(self, job: Any, overrides: Mapping[str, Any] | None, overwrite: bool, keys: Mapping[str, Any]) -> None:
        self._job = read_job(job, overrides, keys)
        env = os.environ | {"PYTHONPATH": os.pathsep.join(each for each in sys.path if isinstance(each, str))}
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            from raygnn.runtime.ray.cluster import existing_cluster

            env["RAY_ADDRESS"] = str(existing_cluster())
        model = None if self._job.module is None else self._job.user_model
        known = (self._job.code_fingerprint(), model.code) if model else (None, None)
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._events = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        with tempfile.TemporaryFile() as file:
            try:
                pickle.dump((*known, self._job.script), file)
                cloudpickle.dump((job, overrides, keys, overwrite), file)
            except Exception as error:
                raise InputError(f"The job cannot be handed to another process: {error}. Use raygnn.train") from None
            file.seek(0)
            descriptors = file.fileno(), self._events.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "raygnn", COMMAND, *map(str, descriptors)],  # -P: only the parent's paths
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=descriptors,
                env=env,
                start_new_session=True,
            )
        _children[:] = [*(each for each in _children if each.poll() is None), self._process]
        self.name = f"process {self._process.pid}"

    def log(self) -> str:
        return _text_so_far(self._log)

    def events(self) -> list[Event]:
        return parse_events(_text_so_far(self._events))

    def exit_status(self) -> int | None:
        return self._process.poll()

    def interrupt(self) -> None:
        self._process.terminate()

    def open_run(self, path: Location, has_trained: bool) -> Run:
        return Run(path, self._job.as_caller(has_trained=has_trained))


def run_for_parent(job_descriptor: int, events_descriptor: int) -> None:
    """The child's side: read the pickled job from one open file, run it, and write its events to the other."""
    _stop_when_parent_ends()
    with EventSender(events_descriptor) as sender:
        train_for_caller(*_load_job(job_descriptor), sender)


def _stop_when_parent_ends() -> None:
    """Standard input is a pipe from the parent, which closes when the parent ends, even if that is killed."""
    parent_pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def stop_with_parent() -> None:
        os.read(parent_pipe, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_with_parent, name="raygnn-parent-watch", daemon=True).start()


def _load_job(descriptor: int) -> tuple[Job, bool]:
    """Return the job, and whether it may overwrite its output."""
    with os.fdopen(descriptor, "rb") as file:
        fingerprint, code, script = pickle.load(file)
        if code is not None:  # A model object's files may be edited while this process starts.
            keep_serving(code.plain, first=True)
            for sources in code.isolated:
                isolate(sources)
        job, overrides, keys, overwrite = pickle.load(file)
    job = replace(read_job(job, overrides, keys), known_fingerprint=fingerprint, known_code=code, script=script)
    return job, overwrite


def _text_so_far(file: IO[bytes]) -> str:
    """Read a file that the child is writing, without moving the offset that the two share."""
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="replace")
