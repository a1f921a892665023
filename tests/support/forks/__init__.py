"""Runs Python programs in forks of a process that has already imported Ray and Numba, or torch and PyG too.

Those imports are most of what a small job costs: 7 s for a trainer, and 2 s for any other actor.
"""

import atexit
import functools
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

HERE = Path(__file__).parent
CLIENT = HERE / "client.py"


@functools.cache
def _folder():
    folder = tempfile.TemporaryDirectory(prefix="forks")  # Short, for sockets.
    atexit.register(folder.cleanup)
    return Path(folder.name)


@functools.cache
def _server(kind):
    """Start a server, which ends with this process. Clients may connect at once, and wait for its imports."""
    env = os.environ | {"PYTHONPATH": str(HERE.parents[2]), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    if kind == "torch":  # As a trainer has them before it imports torch.
        from raygnn.runtime.ray.head import trainer_environment

        env |= trainer_environment() | {"TORCH_CPP_LOG_LEVEL": "FATAL"}
    with socket.create_server(str(_folder() / kind), family=socket.AF_UNIX) as listener:
        command = [sys.executable, "-uP", HERE / "server.py", str(listener.fileno()), kind]
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "start_new_session": True}
        return subprocess.Popen(command, env=env, pass_fds=[listener.fileno()], **options)


def python():
    """Return a command that stands for `python`, before a script, `-c` or `-`. It has torch already."""
    _server("torch")
    return [sys.executable, "-S", str(CLIENT), str(_folder() / "torch")]


def worker_settings():
    """Return the variables that a Ray node needs if it starts its workers with `CLIENT`."""
    _server("graph"), _server("torch")
    return {"RAYGNN_TEST_FORKS": str(_folder())}


def own_cluster_settings():
    """Return the variables with which raygnn's own cluster forks its workers. Any may become a trainer."""
    _server("torch")
    path = os.pathsep.join(filter(None, [str(HERE / "site"), os.environ.get("PYTHONPATH")]))
    return {"RAYGNN_TEST_FORKS": str(_folder()), "RAYGNN_TEST_IMPORTS": "torch", "PYTHONPATH": path}


def actor_options(kind):
    """Return the options of an actor that starts with only `ray` imported, or with `torch` too."""
    _server(kind)
    return {"runtime_env": {"env_vars": {"RAYGNN_TEST_IMPORTS": kind}}}


def fork_of(pid):
    """Return the id of the process that runs the program of the client `pid`, or None."""
    with suppress(OSError, ValueError):
        return int((_folder() / str(pid)).read_text())
