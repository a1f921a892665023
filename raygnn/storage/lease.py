"""A lock on a folder in a bucket: an object that its holder keeps changing, and that expires when it stops.

No two machines' clocks are compared. Each side only measures how long it has itself been waiting.
"""

import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress

from raygnn.storage.folders import Folder

LEASE = ".raygnn-lease"
RENEW_S, EXPIRY_S, SETTLE_S = 2.0, 15.0, 1.0


class Lease:
    def __init__(self, folder: Folder) -> None:
        self.lost = False
        self._folder = folder
        self._token, self._renewals = uuid.uuid4().hex.encode(), 0
        self._renewed_at = -float("inf")
        self._renewing, self._released = threading.Lock(), threading.Event()

    @classmethod
    def try_at(cls, folder: Folder, say: Callable[[str], None]) -> "Lease | None":
        lease = cls(folder)
        if (first := lease._read()) is not None:
            say(f"{folder} is locked. Waiting up to {EXPIRY_S:g} s to see whether its holder is alive")
            deadline = _now() + EXPIRY_S
            while first is not None and _now() < deadline:
                time.sleep(RENEW_S / 4)
                if (seen := lease._read()) not in (first, None):
                    return None
                first = seen
        lease._write()
        if lease.lost:
            return None
        threading.Thread(target=lease._keep, name="raygnn-lease", daemon=True).start()
        return lease

    def confirm(self) -> None:
        if not self._is_fresh():
            self._renew()

    def release(self) -> None:
        self._released.set()
        with self._renewing, suppress(OSError):  # One that stays behind expires.
            if not self.lost and self._is_ours():
                self._folder.delete(LEASE)

    def _keep(self) -> None:
        while not self.lost and not self._released.wait(RENEW_S):
            with suppress(OSError):
                self._renew()

    def _renew(self) -> None:
        with self._renewing:
            if self.lost or self._released.is_set():
                return
            asked_at = _now()
            if not self._is_ours():
                self.lost = True
            elif _now() - asked_at > EXPIRY_S / 2:  # The answer may be from before a takeover.
                raise TimeoutError(f"{self._folder} answers too slowly for its lock to be renewed")
            else:
                self._write()

    def _write(self) -> None:
        started = _now()
        self._renewals += 1
        # Of one length always, since a reader asks for the size first.
        self._folder.write(LEASE, b"%s %016d\n" % (self._token, self._renewals))
        if not self._is_fresh():  # Another may have found it free at the same time. The last to write has it.
            time.sleep(SETTLE_S)
            self.lost = not self._is_ours()
        self._renewed_at = started

    def _is_fresh(self) -> bool:
        return _now() - self._renewed_at < EXPIRY_S / 2

    def _is_ours(self) -> bool:
        return (self._read() or b"").startswith(self._token)

    def _read(self) -> bytes | None:
        try:
            return self._folder.read(LEASE)
        except FileNotFoundError:
            return None


def _now() -> float:
    """Unlike `time.monotonic`, this goes on while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
