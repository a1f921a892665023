"""Error messages, with remedies, for failures of a disk or a bucket."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from raygnn.spec.errors import GaveUp

_REMEDIES = {
    errno.ENOSPC: "Make room there",
    errno.EDQUOT: "Make room there, or raise the quota",
    errno.EACCES: "Check the rights to it",
    errno.EPERM: "Check the rights to it",
    errno.EROFS: "Mount it for writing",
    errno.EMFILE: "Raise ulimit -n",
    errno.ENOMEM: "Free some memory",
}


def explain(error: OSError) -> str:
    """Return the file's name and the cause of an `OSError`, followed by a remedy if one is known."""
    in_bucket = "://" in str(error.filename)
    remedy = "Check the network and the rights to the bucket" if in_bucket else _REMEDIES.get(error.errno or 0)
    cause = ": ".join(str(part).rstrip(".") for part in (error.filename, error.strerror or error) if part)
    return f"{cause}. {remedy}" if remedy else cause


@contextmanager
def giving_up(what_failed: str) -> Iterator[None]:
    """Turn an `OSError` in the block into `GaveUp`, which ends a run so that the same command can resume it."""
    try:
        yield
    except OSError as error:
        raise GaveUp(f"{what_failed}: {explain(error)}") from None
