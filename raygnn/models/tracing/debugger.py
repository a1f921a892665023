"""Keeps a debugger's breakpoints in `forward` useful, though a trimmed model runs its trace in place of that code."""

import bdb
import sys
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

import torch

_Result = TypeVar("_Result")


def is_debugged() -> bool:
    """Tell whether pdb is attached, or pydevd, which is the debugger of VS Code, PyCharm and JupyterLab."""
    editors = getattr(sys.modules.get("pydevd"), "get_global_debugger", lambda: None)()
    return editors is not None or isinstance(getattr(sys.gettrace(), "__self__", None), bdb.Bdb)


def without_breakpoints(function: Callable[[], _Result]) -> _Result:
    """Call `function` where no debugger stops in it. A stop during tracing would show stand-ins and not tensors."""
    if not is_debugged():
        return function()
    outcome, has_gradients = Future[_Result](), torch.is_grad_enabled()

    def run() -> None:
        try:
            with torch.set_grad_enabled(has_gradients):
                outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    thread = Thread(target=run, name="raygnn-tracing", daemon=True)  # pdb follows only the thread that it began on.
    vars(thread)["pydev_do_not_trace"] = True
    thread.start()
    return outcome.result()
