"""Has a server fork for a program, and stands for that fork: it passes signals on, and ends as the fork does.

The arguments are a server's socket and Python's own arguments, or else those that Ray gives to its `setup_worker.py`.
"""

import json
import os
import signal
import socket
import sys


def main(server, arguments):
    passed_on = signal.SIGINT, signal.SIGTERM
    signal.pthread_sigmask(signal.SIG_BLOCK, passed_on)  # The fork may be at work before its id has come.
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(server)
    socket.send_fds(connection, [b"\n"], [0, 1, 2])
    request = {"client": os.getpid(), "arguments": arguments, "env": dict(os.environ), "cwd": os.getcwd()}  # noqa: PTH109
    connection.sendall(json.dumps(request).encode() + b"\n")
    replies = connection.makefile()
    pid = int(replies.readline())
    for number in passed_on:
        signal.signal(number, lambda number, _: os.kill(pid, number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, passed_on)
    status = int(replies.readline())
    os._exit(status if status >= 0 else 128 - status)


def as_rays_worker(arguments):
    """Enter the worker's runtime environment. Only trainers have `GLIBC_TUNABLES` in theirs, and they get torch."""
    options = dict(each.split("=", 1) for each in arguments if each.startswith("--") and "=" in each)
    context = json.loads(options.get("--serialized-runtime-env-context", "{}"))
    variables, prefix = context.get("env_vars", {}), context.get("command_prefix", [])
    if prefix:
        cd, folder, _ = prefix
        assert cd == "cd", f"a fork cannot follow {prefix}"
        os.chdir(folder)
    os.environ.update({name: os.path.expandvars(value) for name, value in variables.items()})
    kind = os.environ.get("RAYGNN_TEST_IMPORTS", "torch" if "GLIBC_TUNABLES" in variables else "graph")
    server = f"{os.environ['RAYGNN_TEST_FORKS']}/{kind}"
    main(server, [each for each in arguments if not each.startswith(("--serialized-runtime-env-", "--language="))])


if sys.argv[1].endswith("default_worker.py"):
    as_rays_worker(sys.argv[1:])
else:
    main(sys.argv[1], sys.argv[2:])
