"""The lock on a folder in a bucket: a lease object that its holder keeps rewriting, and that expires if it stops.

Every change is a conditional write, so the server decides between competing processes. A deletion cannot be
conditional, so a released lease is an empty object. To take a lease, a process never compares the clocks of different
machines: it only measures how long it has waited itself.
"""

import errno
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from raygnn.spec.errors import InputError
from raygnn.storage.buckets.errors import Conflict
from raygnn.storage.buckets.objects import Bucket, Version
from raygnn.storage.folders import Folder, lock_lost

RENEW_S, EXPIRY_S = 2.0, 15.0
_FREE = b""
_TRIES = 4
_MOST_SKEW_S = 1800  # Servers refuse the requests of a machine whose clock is 15 minutes off.


class Lease:
    """A lease that a background thread renews until `release`.

    It counts as `lost` only when the server refuses a renewal and shows that the lease is no longer this process's. Any
    other failure is an `OSError`.
    """

    def __init__(self, folder: Folder, bucket: Bucket, key: str) -> None:
        """`key` is that of the lease object in `bucket`. `folder` is only named in messages."""
        self.lost = False
        self._folder, self._bucket, self._key = folder, bucket, key
        self._token, self._renewals = uuid.uuid4().hex.encode(), 0
        self._version: Version | None = None
        self._renewed_at = -float("inf")
        self._renewing, self._released = threading.Lock(), threading.Event()

    @classmethod
    def try_at(cls, folder: Folder, bucket: Bucket, key: str, say: Callable[[str], None]) -> Self | None:
        """Take the lease, or return None if a live process has it. This may wait `EXPIRY_S` to find out."""
        lease = cls(folder, bucket, key)
        if not (lease._wait_until_free(say) and lease._take()):
            return None
        threading.Thread(target=lease._keep_renewing, name="raygnn-lease", daemon=True).start()
        return lease

    def is_held(self) -> bool:
        """Tell whether a live process has the lease. This only reads, and may wait `EXPIRY_S` to find out."""
        found = self._bucket.find(self._key)
        if found is None or time.time() - found.changed_ns / 1e9 > _MOST_SKEW_S:
            return False
        return not self._wait_until_free(lambda _: None)

    def confirm(self) -> None:
        """Renew the lease, and so update `lost`, if half its lifetime has passed since the last renewal."""
        if _now() - self._renewed_at >= EXPIRY_S / 2:
            self._renew(self._bucket)

    def verify(self) -> None:
        """Raise `RunError` if the lease is known to have ended. This does no I/O."""
        if self.lost or self._released.is_set():
            raise lock_lost(self._folder)

    def check(self) -> None:
        """Ask the server whether the lease is still held, however recent its renewal. Raise `RunError` if not."""
        self.verify()
        if not self._read(self._bucket)[0].startswith(self._token):
            self._renew(self._bucket)
        self.verify()

    def release(self) -> None:
        self._released.set()
        with self._renewing, suppress(OSError):  # A lease that cannot be released expires.
            if not self.lost:
                self._write(self._bucket.impatient, _FREE)

    def _wait_until_free(self, say: Callable[[str], None]) -> bool:
        """Wait for the lease to be released or to expire. Return False if its holder is alive."""
        content, self._version = self._read(self._bucket)
        if content == _FREE:
            return True
        say(f"{self._folder} is locked. Waiting up to {EXPIRY_S:g} s to see whether its holder is alive")
        first, deadline = content, _now() + EXPIRY_S
        while True:
            time.sleep(RENEW_S / 4)
            content, self._version = self._read(self._bucket)
            if content != first or _now() >= deadline:
                return content in (first, _FREE)

    def _take(self) -> bool:
        try:
            self._renew(self._bucket)
            if self.lost or self._server_obeys_conditions():
                return not self.lost
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
        with suppress(OSError):
            self._bucket.impatient.delete([self._key])
        raise InputError(
            f"{self._folder} cannot be locked: its server has no conditional writes (If-Match and If-None-Match). "
            "Upgrade the server, or write to another bucket or to a disk"
        )

    def _server_obeys_conditions(self) -> bool:
        """Try two writes that must fail. Some servers ignore the conditions that they do not know."""
        for wrong in (None, Version(f'"{"0" * 32}"', "1")):
            with suppress(Conflict):
                self._bucket.put_if(self._key, self._token, wrong)
                return False
        return True

    def _keep_renewing(self) -> None:
        while not self.lost and not self._released.wait(RENEW_S):
            with suppress(OSError):
                self._renew(self._bucket.impatient)  # One request that hangs must not outlast the lease.

    def _renew(self, bucket: Bucket) -> None:
        with self._renewing:
            if self.lost or self._released.is_set():
                return
            started = _now()
            self._renewals += 1
            if self._write(bucket, b"%s %016d\n" % (self._token, self._renewals)):
                self._renewed_at = started
            else:
                self.lost = True

    def _write(self, bucket: Bucket, content: bytes) -> bool:
        """Replace the version that was last seen. Return False if someone else has replaced or deleted it."""
        for _ in range(_TRIES):
            with suppress(Conflict):
                self._version = bucket.put_if(self._key, content, self._version)
                return True
            found, version = self._read(bucket)
            if version != self._version and not found.startswith(self._token):
                return False
            self._version = version  # An answer was lost, or the server was busy with another's write that failed.
            if found == content:
                return True
        raise OSError(errno.EBUSY, "The server keeps refusing conditional writes", bucket.uri(self._key))

    def _read(self, bucket: Bucket) -> tuple[bytes, Version | None]:
        try:
            return bucket.get(self._key)
        except FileNotFoundError:
            return _FREE, None


def _now() -> float:
    """Return monotonic seconds that, unlike `time.monotonic`, include the time the machine was suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
