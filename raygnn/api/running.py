"""`raygnn.start`: train in the background, in a child process or as a Ray job."""

import time
from collections.abc import Mapping
from typing import Any, Protocol

from raygnn.jobs.background.channel import latest
from raygnn.jobs.datasets import refuse_datasets
from raygnn.jobs.interrupts import brief_interrupts
from raygnn.jobs.saved.run import Run
from raygnn.spec.errors import RESUMABLE, InputError, RunError
from raygnn.spec.fields import given_location
from raygnn.storage.folders import Location
from raygnn.telemetry.events import Event

_PERIOD_S, _STOP_PATIENCE_S = 0.5, 180
_LINES_SHOWN = 12


class BackgroundJob(Protocol):
    """What `Running` needs of a child process or a Ray job."""

    name: str

    def log(self) -> str:
        """Return all that the run has printed so far."""

    def events(self) -> list[Event]:
        """Return the events that the run has sent so far. `raygnn.jobs.background.channel` lists them."""

    def exit_status(self) -> int | None:
        """Return the exit status of `raygnn run`, or None while it runs."""

    def interrupt(self) -> None: ...

    def open_run(self, path: Location, has_trained: bool) -> Run: ...


class Running:
    """A handle on a background run, which `raygnn.start` returns. Use it to watch the run, wait for it or stop it."""

    def __init__(self, job: BackgroundJob) -> None:
        self._job, self._printed, self._was_stopped = job, 0, False
        self.name = job.name
        """The Ray job's submission id, as `ray job logs` takes it, or `process PID`."""

    @property
    def status(self) -> str:
        """`running`, `succeeded`, `stopped` or `failed`."""
        status = self._job.exit_status()
        return {None: "running", 0: "succeeded"}.get(status) or ("stopped" if self._was_stopped else "failed")

    @property
    def log(self) -> str:
        """All that the run has printed so far."""
        return self._job.log()

    @property
    def path(self) -> Location | None:
        """The run folder, or None until the run has made it. For a Ray job, it is a URI or a path on the head."""
        events = self._events()
        event = events.get("finished") or events.get("run_folder")
        return given_location(event["path"]) if event else None

    def watch(self, timeout_s: float | None = None) -> None:
        """Print the log as it grows, until the run ends or `timeout_s` has passed. The next call goes on from there.

        If the run has failed, raise its error. Interrupting this call leaves the run going.
        """
        with brief_interrupts(self._goes_on):
            if self._follow(timeout_s, printing=True) and not self._was_stopped:
                self._raise_failure()

    def wait(self, timeout_s: float | None = None) -> Run:
        """Wait for the run to end, and return it. After `stop`, it has its best model so far, but no final scores.

        A Ray job's run that this machine cannot read is first copied to `~/raygnn_runs/NAME`, as by `raygnn.fetch`.

        Raises:
            InputError, RunError: As `raygnn.train` does. Also if the run was stopped before it had a folder.
            TimeoutError: `timeout_s` has passed, and the run goes on. Without it this call still cannot hang on a
                lost worker, since the run's own waits all have deadlines.
        """
        with brief_interrupts(self._goes_on):
            has_ended = self._follow(timeout_s)
        if not has_ended:
            raise TimeoutError(f"Waited {timeout_s:g} s for {self.name}, which goes on")
        if not self._was_stopped or self.path is None or "failed" in self._events():
            self._raise_failure()
        if (path := self.path) is None:
            raise RunError(
                f"{self.name} has succeeded, but did not send its run folder. Find that at the end of its log, and "
                "check that the same release of raygnn runs there as here"
            )
        with brief_interrupts():
            return self._job.open_run(path, has_trained="run_folder" in self._events())

    def stop(self) -> None:
        """Make the run save a checkpoint and end, and wait for that. To resume, run the job with `output=path`."""
        if self._job.exit_status() is None:
            self._was_stopped = True
            self._job.interrupt()
            if not self._follow(_STOP_PATIENCE_S):
                raise RunError(f"Waited {_STOP_PATIENCE_S} s for {self.name} to stop. Call stop again")

    def __repr__(self) -> str:
        return "\n".join([f"Running({self.name}: {self.status})", *self.log.splitlines()[-_LINES_SHOWN:]])

    @property
    def _goes_on(self) -> str:
        return f"Interrupted. The run in the background ({self.name}) was not stopped: its stop() does that."

    def _events(self) -> dict[str, Event]:
        return latest(self._job.events())

    def _follow(self, timeout_s: float | None, *, printing: bool = False) -> bool:
        """Poll until the run ends or `timeout_s` has passed, and return whether it has ended."""
        began = time.monotonic()
        while True:
            has_ended = self._job.exit_status() is not None
            if printing:
                log = self.log
                print(log[self._printed :], end="", flush=True)
                self._printed = max(self._printed, len(log))
            if has_ended or (timeout_s is not None and time.monotonic() - began >= timeout_s):
                return has_ended
            time.sleep(_PERIOD_S)

    def _raise_failure(self) -> None:
        if not (status := self._job.exit_status()):
            return
        if failure := self._events().get("failed"):
            cause = failure["error"]
        else:  # It was stopped or killed, so the last line of its log is the only hint.
            last = "".join(self.log.strip().splitlines()[-1:])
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
    """Start training in the background, and return a handle at once.

    ```python
    running = raygnn.start("job.yaml", training={"epochs": 100})
    running.watch(timeout_s=30)
    run = running.wait()
    ```

    Without `cluster`, the run is a child process, which saves a checkpoint and stops when this process ends. With
    `cluster`, it is a Ray job, which outlives this process.

    Args:
        job: As for `train`, as are `overrides`, `overwrite` and `keys`.
        cluster: The address of a Ray dashboard, like `http://127.0.0.1:8265`, to send the job to. It goes with
            the inputs and the code that it names by relative paths, and with its objects: a `Data`, DataFrames, the
            model and callbacks. All that may take 99MB.
    """
    for given in (job, overrides, keys):
        refuse_datasets(given)
    if cluster is None:
        from raygnn.jobs.background.process import ChildProcess

        return Running(ChildProcess(job, overrides, overwrite, keys))
    from raygnn.jobs.background.submitted import SubmittedJob

    return Running(SubmittedJob(cluster, job, overrides, overwrite, keys))
