"""Detect that a process on this machine has died or is frozen. This needs no Ray."""

import time
from contextlib import suppress

import psutil

from raygnn.control.calls import Deadline
from raygnn.control.node_agent import LostProcess

_STOPPED = psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP


class ProcessWatch:
    """Watches one worker's process."""

    def __init__(self, name: str, pid: int, deadline: Deadline) -> None:
        self._name, self._pid, self._deadline = name, pid, deadline
        self._ran_at, self._lost = time.monotonic(), False
        self._checked_at, self._paused_s = self._ran_at, 0.0
        self._last_work: object = None
        self._process: psutil.Process | None = None
        with suppress(psutil.Error):
            self._process = psutil.Process(pid)

    def newly_lost(self) -> LostProcess | None:
        """Report, once, when the process has ended or has been stopped for the whole deadline."""
        if self._lost:
            return None
        status, now = self._status(), time.monotonic()
        self._paused_s += (now - self._checked_at) * (status in _STOPPED)
        self._checked_at = now
        if status == psutil.STATUS_ZOMBIE:
            self._lost = True
            return LostProcess(self._name, self._pid, "its process has ended", frozen=False)
        work = self._work() if status in _STOPPED else None
        if work is None or work != self._last_work:  # A throttled process may be stopped at every check.
            self._ran_at, self._last_work = now, work
        elif now - self._ran_at > self._deadline.seconds:
            self._lost = True
            cause = f"its process was frozen for {self._deadline.seconds:g} s ({self._deadline.setting})"
            return LostProcess(self._name, self._pid, cause, frozen=True)
        return None

    def take_paused_s(self) -> float:
        """Return for how long the process has been stopped since the last call, as sampled by `newly_lost`."""
        paused_s, self._paused_s = self._paused_s, 0.0
        return paused_s

    def kill_if_stopped(self) -> None:
        """Kill the process if it is suspended. Ray only asks a worker to exit, which a suspended one cannot do."""
        if self._process is not None and self._status() in _STOPPED:
            with suppress(psutil.Error):
                self._process.kill()

    def _work(self) -> object:
        """Return a value that changes if the process runs at all."""
        with suppress(psutil.Error):
            if self._process is not None:
                return self._process.cpu_times(), self._process.num_ctx_switches()
        return None

    def _status(self) -> str:
        with suppress(psutil.Error):
            if self._process is not None:
                return self._process.status()
        return psutil.STATUS_ZOMBIE
