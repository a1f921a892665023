"""Open a path or a bucket URI as a `Folder`."""

from pathlib import Path

from raygnn.storage.folders import Folder, LocalFolder, Location


def open_folder(location: Location) -> "Folder":
    """Return the `Folder` at a path or URI. This does no I/O, and the folder need not exist."""
    if isinstance(location, Path):
        return LocalFolder(location)
    from raygnn.storage.buckets.folder import BucketFolder

    return BucketFolder(location)
