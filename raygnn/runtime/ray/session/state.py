"""This process's open session, if it has one. Nothing here imports Ray before a run needs it."""

import atexit
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from raygnn.runtime.ray.executor import RayExecutor
    from raygnn.runtime.ray.session.idle import IdleActors

_open: "RaySession | None" = None


class RaySession:
    """Keeps the connection to Ray, and the last run's actors, from one run to the next."""

    def __init__(self) -> None:
        self._name = f"session-{uuid.uuid4().hex[:6]}"
        self._connection, self._stack, self._in_use = ExitStack(), ExitStack(), threading.Lock()
        self._idle: IdleActors | None = None

    @contextmanager
    def executor(self, head_pid: int | None, say: Callable[[str], None]) -> "Iterator[RayExecutor]":
        """Yield the executor of one run, in a process that is connected. One that overlaps it gets plain actors."""
        from raygnn.runtime.ray import cluster, gcs
        from raygnn.runtime.ray.executor import RayExecutor
        from raygnn.runtime.ray.session.executor import SessionExecutor
        from raygnn.runtime.ray.session.idle import IdleActors

        if not self._in_use.acquire(blocking=False):
            yield RayExecutor(head_pid)
            return
        try:
            if self._idle is None or not self._idle.is_connected():
                self._disconnect()
                self._stack.push(self._connection)
                self._connection.enter_context(cluster.connected(cluster.existing_cluster(), say))
                atexit.register(self._connection.close)  # The actors end with the process.
                self._stack.callback(atexit.unregister, self._connection.close)
                self._idle = self._stack.enter_context(IdleActors(self._name, RayExecutor(head_pid)))
            with SessionExecutor(head_pid, self._idle, say) as executor:
                yield executor
        finally:
            self._in_use.release()
            if _open is not self or gcs.is_lost():
                self._end_unless_in_use()

    def close(self) -> None:
        """End the idle actors, and a cluster that the session started. A run that is going on does that as it ends."""
        global _open
        if _open is self:
            _open = None
            self._end_unless_in_use()

    def _end_unless_in_use(self) -> None:
        if self._in_use.acquire(blocking=False):
            try:
                self._disconnect()
            finally:
                self._in_use.release()

    def _disconnect(self) -> None:
        self._idle = None
        self._stack.close()


def current() -> RaySession | None:
    return _open


def begin() -> RaySession:
    """Return the open session, or else open one."""
    global _open
    _open = _open or RaySession()
    return _open
