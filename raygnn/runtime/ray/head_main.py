"""The program that runs the head of raygnn's own cluster, until its standard input gets a byte or is closed.

It writes a line of JSON to `descriptor` when the cluster is up, and another when the dashboard is.
"""

import json
import os
import site
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from raygnn.runtime.ray import internals
from raygnn.storage.cache_folder import USERS_HOME

_WORKERS_AHEAD = 4  # the least that a job needs: a node agent, a trainer, a sampler and the store
_SPARE_CORES, _DASHBOARD_DELAY_S = 2, 10


def main(descriptor: int, memory: int, object_store: int) -> None:
    with tempfile.TemporaryDirectory(prefix="raygnn-ray-home-", ignore_cleanup_errors=True) as home:
        arguments = descriptor, Path(home), memory, object_store
        # Ray's processes end with the thread that started them, so that thread stays.
        threading.Thread(target=_serve, args=arguments, daemon=True).start()
        os.read(sys.stdin.fileno(), 1)
        _kill_descendants()
    os._exit(0)


def _serve(descriptor: int, home: Path, memory: int, object_store: int) -> None:
    with os.fdopen(descriptor, "w", buffering=1) as reply:
        try:
            temporary_token = _move_home(home)
            node = internals.HeadNode(memory, object_store, _WORKERS_AHEAD)
        except Exception as error:
            print(json.dumps({"error": str(error)}), file=reply)
            return
        print(json.dumps({"address": node.address, "token_path": temporary_token}), file=reply)
        _wait_for_spare_cores()
        print(json.dumps({"dashboard": node.start_dashboard()}), file=reply)
    threading.Event().wait()


def _wait_for_spare_cores() -> None:
    """Delay the dashboard while the machine is busy. Its start takes seconds of a core, and the job's comes first."""
    end = time.monotonic() + _DASHBOARD_DELAY_S
    while time.monotonic() < end:
        if sum(1 - busy / 100 for busy in psutil.cpu_percent(0.5, percpu=True)) >= _SPARE_CORES:
            return


def _move_home(home: Path) -> str | None:
    """Give Ray's processes another home. Return the token's path if the user's own home could not take one.

    Even with usage statistics off, a head asks cloud metadata addresses where it is, unless its home folder has a
    `ray_bootstrap_config.yaml`. Actors take the user's home back as they start.
    """
    users_home = Path.home()
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with suppress(OSError, RuntimeError):
        internals.ensure_token()
    os.environ.update({USERS_HOME: str(users_home), "PYTHONUSERBASE": site.getuserbase(), "HOME": str(home)})
    if {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        return None
    if (token := users_home / ".ray" / "auth_token").exists():
        os.environ["RAY_AUTH_TOKEN_PATH"] = str(token)
        return None
    internals.ensure_token()
    return str(token) if (token := home / ".ray" / "auth_token").exists() else None


def _kill_descendants() -> None:
    """Kill all of Ray's processes. They have no state to keep, and a graceful stop takes a second for each.

    All are suspended first, so that none starts another or reports the death of the rest.
    """
    found: dict[psutil.Process, None] = {}
    while new := [each for each in psutil.Process().children(recursive=True) if each not in found]:
        for process in new:
            with suppress(psutil.Error):
                process.suspend()
        found |= dict.fromkeys(new)
    for process in found:
        with suppress(psutil.Error):
            process.kill()
