"""Fencing: a process that has lost its lease cannot overwrite what the lease's next holder has written.

Each small write is conditional on the object's version, as seen before the lease was last confirmed. Whatever the next
holder writes is a later version, so the server refuses the stale write, however long this process was frozen.
Deletions, moves and large uploads cannot be conditional, so the lease is checked just before them.
"""

import errno
from contextlib import suppress
from dataclasses import dataclass, field

from raygnn.spec.units import MB
from raygnn.storage.buckets.errors import Conflict
from raygnn.storage.buckets.lease import Lease
from raygnn.storage.buckets.objects import Bucket, Version

MOST_FENCED_BYTES = 64 * MB
"""The largest conditional write. It has to fit in a single request."""
_TRIES = 4
_PADDABLE = (".json", ".yaml")


@dataclass(frozen=True)
class Fence:
    """Guards the changes that a lease's holder makes in a bucket. Each raises `RunError` once the lease is lost."""

    bucket: Bucket
    lease: Lease
    written: dict[str, Version] = field(default_factory=dict, compare=False)
    """By key, the version that this process last wrote."""

    def write(self, key: str, data: bytes) -> None:
        """Write an object of at most `MOST_FENCED_BYTES`, with a condition."""
        self.lease.verify()
        if (expected := self.written.pop(key, None)) is None:
            data = self._unlike_existing(key, data)
            expected = self._version_while_held(key)
        for _ in range(_TRIES):
            try:
                self.written[key] = self.bucket.put_if(key, data, expected)
                return
            except Conflict:  # With the lease still held, a response was lost, or someone wrote without a lease.
                expected = self._version_while_held(key)
        raise OSError(errno.EBUSY, "Something else keeps changing the file", self.bucket.uri(key))

    def _version_while_held(self, key: str) -> Version | None:
        info = self.bucket.find(key)
        self.lease.check()
        return None if info is None else info.version

    def _unlike_existing(self, key: str, data: bytes) -> bytes:
        """Return `data`, with a newline added if an earlier holder wrote the very same record.

        That happens to `result.json` when a run resumes. S3's ETag is a hash of the content, and if it stayed the same,
        the earlier holder's delayed write would still match it.
        """
        if self.bucket.scheme == "s3" and key.endswith(_PADDABLE):
            with suppress(FileNotFoundError):
                if (existing := self.bucket.get(key)[0]).rstrip(b"\n") == data.rstrip(b"\n"):
                    return existing + b"\n"
        return data

    def before_change(self, keys: list[str]) -> None:
        """Check the lease just before objects are replaced or deleted without a condition."""
        self.lease.check()
        for key in keys:
            self.written.pop(key, None)
