"""The driver's side of raygnn's own cluster, whose head starts in another process while the driver reads the graph.

That cluster listens on loopback only, and sends nothing out. Nothing here imports Ray.
"""

import json
import os
import queue
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import raygnn
from raygnn.runtime.node import readings
from raygnn.spec.errors import RunError
from raygnn.spec.units import GB, MB

_START_TIMEOUT_S, _STOP_TIMEOUT_S = 120, 10
# Up to the last size, Ray moves an object store that /dev/shm cannot hold to disk. Above it, Ray refuses to start.
_LEAST_OBJECT_STORE, _USUAL_OBJECT_STORE, _MOST_OBJECT_STORE = 256 * MB, GB, 9000 * MB
# raygnn may be on this process's path alone. Its folder comes last, so that it hides nothing.
_PROGRAM = """import sys; sys.path.append(sys.argv[1])
from raygnn.runtime.ray.head_main import main; main(*map(int, sys.argv[2:]))"""
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # one machine: the node's address is loopback
}


class Head:
    """The subprocess that runs the head of raygnn's own Ray cluster."""

    def __init__(self, object_store: int = 0) -> None:
        """Start the process, without waiting for it.

        The object store takes memory only as it is written, so its default size is generous.
        """
        memory = max(0, readings.read_memory().available)
        usual = min(_USUAL_OBJECT_STORE, room_for_object_store())
        self._most_object_store = max(_LEAST_OBJECT_STORE, min(memory // 3, _MOST_OBJECT_STORE))
        self._object_store = min(max(_LEAST_OBJECT_STORE, usual, object_store), self._most_object_store)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._replies: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._is_closed = False
        reading, writing = os.pipe()
        try:
            arguments = map(str, (Path(raygnn.__file__).parents[1], writing, memory, self._object_store))
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, *arguments],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[writing],
                env=os.environ | _QUIET | trainer_environment(),
                start_new_session=True,  # Ctrl-C is for the driver, which needs the actors to save.
            )
        finally:
            os.close(writing)
        threading.Thread(target=self._listen, args=(os.fdopen(reading),), name="raygnn-head", daemon=True).start()

    @property
    def pid(self) -> int:
        return self._process.pid

    def has_room_for(self, object_store: int) -> bool:
        """Tell whether this head's object store has that many bytes, or as many as a new head could get."""
        return self._object_store >= min(object_store, self._most_object_store)

    def wait_until_up(self) -> tuple[str, str | None]:
        """Return the cluster's address, and the path of its token if that is not the user's."""
        try:
            reply = self._replies.get(timeout=_START_TIMEOUT_S)
        except queue.Empty:
            reply = {"error": f"it was not up after {_START_TIMEOUT_S} s"}
        if "address" not in reply:
            self._log.seek(0)
            last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise RunError(f"Could not start Ray on this machine: {reply.get('error') or last_line}")
        return reply["address"], reply["token_path"]

    def on_dashboard(self, callback: Callable[[str], None]) -> None:
        """After `wait_until_up`, have a thread pass the dashboard's host and port to `callback` once it is up."""

        def wait() -> None:
            if (address := self._replies.get().get("dashboard")) and not self._is_closed:
                callback(address)

        threading.Thread(target=wait, name="raygnn-dashboard", daemon=True).start()

    def close(self) -> None:
        """Stop the cluster. A byte is sent as the signal, since a forked child may keep the pipe from closing."""
        self._is_closed = True
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(b"\n", _STOP_TIMEOUT_S)
        self._process.kill()
        self._log.close()

    def _listen(self, lines: IO[str]) -> None:
        with lines:
            for line in lines:
                self._replies.put(json.loads(line))
        self._replies.put({})


def room_for_object_store() -> int:
    """Return the size up to which an object store stays in shared memory, and leaves half of that to others."""
    return shutil.disk_usage("/dev/shm").free // 2 if sys.platform == "linux" else GB


def address_file() -> Path:
    """Return the file in which `ray start` leaves its cluster's address."""
    return Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), "ray", "ray_current_cluster")


def trainer_environment() -> dict[str, str]:
    """Return the variables that turn off glibc's caches of small blocks. They must be set before a process starts.

    The cached blocks lie between a trainer's large blocks and keep those from merging. With the caches on, the heap
    grows for dozens of steps, to twice what is in use.
    """
    tunables = ["glibc.malloc.tcache_count=0", "glibc.malloc.mxfast=0", os.environ.get("GLIBC_TUNABLES")]
    return {"GLIBC_TUNABLES": ":".join(filter(None, tunables))}
