"""Where raygnn keeps what it can make again."""

import os
from pathlib import Path

USERS_HOME = "RAYGNN_USERS_HOME"  # set where raygnn started Ray under another home folder


def take_users_home() -> None:
    if USERS_HOME in os.environ:
        os.environ["HOME"] = os.environ[USERS_HOME]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "raygnn"
