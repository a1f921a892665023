"""`raygnn.start`: a run that goes on beside the caller, in a process of its own or as a Ray job."""

import re
import time
from collections.abc import Mapping
from typing import Any, Protocol

from raygnn.jobs.execution import RUN_FOLDER_IS
from raygnn.jobs.saved.run import Run
from raygnn.spec.errors import RESUMABLE, InputError, RunError
from raygnn.spec.fields import given_location
from raygnn.storage.folders import Location

_PERIOD_S, _STOP_PATIENCE_S = 0.5, 180
_LINES_SHOWN = 12


class Command(Protocol):
    """`raygnn run`, somewhere."""

    name: str

    def log(self) -> str: ...

    def exit_status(self) -> int | None:
        """None while it runs."""

    def interrupt(self) -> None: ...

    def open_run(self, path: Location, has_trained: bool) -> Run: ...


class Running:
    """A run that `raygnn.start` has set off."""

    def __init__(self, command: Command) -> None:
        self._command, self._printed, self._was_stopped = command, 0, False
        self.name = command.name
        """What `ray job` calls it, or its process."""

    @property
    def status(self) -> str:
        """`running`, `succeeded`, `stopped` or `failed`."""
        status = self._command.exit_status()
        return {None: "running", 0: "succeeded"}.get(status) or ("stopped" if self._was_stopped else "failed")

    @property
    def log(self) -> str:
        return self._command.log()

    @property
    def path(self) -> Location | None:
        """The run folder, once there is one."""
        found = re.search(rf"^(?:{RUN_FOLDER_IS}|Results are in )(.+)\n", self.log, re.MULTILINE)
        return given_location(found[1]) if found else None

    def watch(self, timeout_s: float | None = None) -> None:
        """Print what is new in the log, until the run ends or for `timeout_s`. An interrupt leaves the run going."""
        if self._follow(timeout_s, printing=True) and not self._was_stopped:
            self._raise_failure()

    def wait(self, timeout_s: float | None = None) -> Run:
        """Return the finished run, or raise as `raygnn.train` does. The run's own waits all have deadlines."""
        if not self._follow(timeout_s):
            raise TimeoutError(f"Waited {timeout_s:g} s for {self.name}, which goes on")
        self._raise_failure()
        path = self.path
        assert path is not None
        return self._command.open_run(path, has_trained=f"\n{RUN_FOLDER_IS}" in f"\n{self.log}")

    def stop(self) -> None:
        """Have it save a checkpoint and end, and wait for that. The same job with `path` as its `output` resumes."""
        if self._command.exit_status() is None:
            self._was_stopped = True
            self._command.interrupt()
            if not self._follow(_STOP_PATIENCE_S):
                raise RunError(f"Waited {_STOP_PATIENCE_S} s for {self.name} to stop. Call stop again")

    def __repr__(self) -> str:
        return "\n".join([f"Running({self.name}: {self.status})", *self.log.splitlines()[-_LINES_SHOWN:]])

    def _follow(self, timeout_s: float | None, *, printing: bool = False) -> bool:
        """Tell whether it has ended."""
        began = time.monotonic()
        while True:
            has_ended = self._command.exit_status() is not None
            if printing:
                log = self.log
                print(log[self._printed :], end="", flush=True)
                self._printed = max(self._printed, len(log))
            if has_ended or (timeout_s is not None and time.monotonic() - began >= timeout_s):
                return has_ended
            time.sleep(_PERIOD_S)

    def _raise_failure(self) -> None:
        if not (status := self._command.exit_status()):
            return
        _, found, cause = f"\n{self.log}".rpartition("\nerror: ")
        if not found:
            last = "".join(cause.strip().splitlines()[-1:])
            cause = f"{self.name} {'was stopped' if self._was_stopped else f'ended with status {status}'}: {last}"
        if status == 2:
            raise InputError(cause.strip())
        error = RunError(cause.strip())
        error.resumable = status == RESUMABLE
        raise error


def start(
    job: Any = None,
    /,
    *,
    cluster: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    **keys: Any,
) -> Running:
    """As `train`, but return at once. Without a `cluster`, the run stops when this process ends.

    Args:
        job: As for `train`, as are `overrides`, `overwrite` and `keys`.
        cluster: The address of a Ray dashboard, like `http://127.0.0.1:8265`, to send the job to. It is then a
            dict, or a file, which is sent with the inputs and the code that it names in its folder.
    """
    if cluster is None:
        from raygnn.jobs.background.process import ChildProcess

        return Running(ChildProcess(job, overrides, overwrite, keys))
    from raygnn.jobs.background.submitted import SubmittedJob

    return Running(SubmittedJob(cluster, job, overrides, overwrite, keys))
