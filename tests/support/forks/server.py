"""Imports what is slow to import, and then forks for each client, until its standard input is closed."""

import gc
import json
import os
import select
import signal
import socket
import sys
import tempfile
import threading
import types
from contextlib import suppress
from importlib import import_module
from pathlib import Path


def load(kind):
    """Each kind has the imports of the one before: `ray`, `graph`, `torch`."""
    gc.disable()
    import_module("ray._private.workers.default_worker")
    import_module("raygnn.runtime.ray.actors")
    if kind != "ray":
        import_module("raygnn.runtime.ray.executor")
        import_module("raygnn.sampling.kernels").compile_all()
    if kind == "torch":
        import_module("raygnn.training.loop.trainer")
    gc.freeze()
    gc.enable()


def serve(listener):
    """Return a client's connection, in a fork."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection = listener.accept()[0]
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return connection
        connection.close()
    os._exit(0)


def supervise(connection, folder):
    """Return the client's request, in a second fork. This process tells the client that fork's id and exit status."""
    streams, lines = socket.recv_fds(connection, 1, 3)[1], connection.makefile()
    request = json.loads(lines.readline())
    if (pid := os.fork()) == 0:
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        lines.close()
        connection.close()
        return request

    def end_with_the_client():
        with suppress(OSError):
            lines.read()
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)

    threading.Thread(target=end_with_the_client).start()
    record = folder / str(request["client"])
    with suppress(OSError):
        record.write_text(str(pid))
        connection.sendall(b"%d\n" % pid)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with suppress(OSError):
        record.unlink()
        connection.sendall(b"%d\n" % status)
    os._exit(0)


def run(arguments, env, cwd, **_):
    """Do as `python ARGUMENTS` would."""
    os.setsid()  # Ray kills a worker's whole process group.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    if arguments[0] == "-c":
        code, first = arguments.pop(1), ""
    elif arguments[0] == "-":
        code, first = sys.stdin.read(), ""
    else:
        code, first, main.__file__ = Path(arguments[0]).read_text(), str(Path(arguments[0]).parent), arguments[0]
    sys.argv, sys.path[:1] = arguments, [first, *filter(None, env.get("PYTHONPATH", "").split(os.pathsep))]
    exec(compile(code, getattr(main, "__file__", "<string>"), "exec"), vars(main))


if __name__ == "__main__":
    listener = socket.socket(fileno=int(sys.argv[1]))
    folder = Path(listener.getsockname()).parent
    load(sys.argv[2])
    run(**supervise(serve(listener), folder))
