"""Keeps the freed memory that a trainer holds for reuse from growing beyond its plan.

glibc cannot always reuse a freed block, even for one of the same size. A step of thousands of operations, as on a graph
with many relations, can leave a heap that is several times what is in use.
"""

import threading
from collections.abc import Callable

_PERIOD_S = 0.05
_ROOM_ABOVE_NEED = 1.1


class HeapLimit:
    """Returns the heap's free pages to the system whenever the process holds more than `limit` bytes."""

    def __init__(self, read: Callable[[], int], trim: Callable[[], None]) -> None:
        """`read` returns the process's memory, and `trim` frees what is not in use."""
        self.limit: int | None = None
        self._read, self._trim, self._needed = read, trim, 0
        self._stopped = threading.Event()

    def start(self) -> None:
        """Check from now on in a thread, since one step may be enough to pass the limit."""
        threading.Thread(target=self._watch, name="raygnn-heap-limit", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def check(self) -> None:
        """Trim if the process is over its limit. If it really needs more than that, leave it room to work in."""
        if self.limit is not None and self._read() > max(self.limit, _ROOM_ABOVE_NEED * self._needed):
            self._trim()
            self._needed = max(self._needed, self._read())

    def _watch(self) -> None:
        while not self._stopped.wait(_PERIOD_S):
            self.check()
