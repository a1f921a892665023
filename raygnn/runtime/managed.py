"""What the launcher adds to an actor's class: a name for the dashboard, and a report on its constructor."""

import functools
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray

from raygnn.runtime.calls import Failure

USERS_HOME = "RAYGNN_USERS_HOME"  # set where raygnn started Ray under another home folder


@dataclass(frozen=True)
class Ready:
    pid: int
    gpus: list[str]


@functools.cache
def managed(cls: type) -> Any:
    def __init__(self: Any, name: str, *args: Any) -> None:
        self._raygnn_name = name
        if USERS_HOME in os.environ:
            os.environ["HOME"] = os.environ[USERS_HOME]
        try:
            cls.__init__(self, *args)  # type: ignore[misc]
            self._raygnn_outcome = Ready(os.getpid(), list(map(str, ray.get_gpu_ids())))
        except Exception as error:
            self._raygnn_outcome = Failure.of(error)

    methods = {
        "__init__": __init__,
        "__repr__": lambda self: self._raygnn_name,
        "raygnn_ready": lambda self: self._raygnn_outcome,
    }
    return ray.remote(type(cls.__name__, (cls,), methods))


@contextmanager
def quick_imports() -> Iterator[None]:
    """Keep the garbage collector off objects that last anyway. It takes a quarter of torch's import time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
