"""The location of raygnn's cache, and of the user's home folder in a process that Ray started."""

import os
from pathlib import Path

USERS_HOME = "RAYGNN_USERS_HOME"  # set where raygnn started Ray under another home folder


def take_users_home() -> None:
    """Restore `HOME` in an actor of raygnn's own cluster, which Ray runs under a temporary home folder."""
    if USERS_HOME in os.environ:
        os.environ["HOME"] = os.environ[USERS_HOME]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "raygnn"
