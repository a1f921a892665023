"""What the launcher adds to an actor's class: its constructor waits at the gate, and is measured."""

import functools
import gc
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray

from raygnn.runtime.calls import Deadline, Failure, answer
from raygnn.runtime.readings import forget_highest_usage, process_usage
from raygnn.storage.places import take_users_home


@dataclass(frozen=True)
class Ticket:
    name: str
    gate: Any
    expected: ray.ObjectRef
    """The call that tells the gate of this actor."""
    deadline: Deadline


@dataclass(frozen=True)
class Ready:
    pid: int
    gpus: list[str]
    started: float
    """When the constructor began, in Unix seconds."""
    start_s: float
    peak_bytes: int
    settled_bytes: int


@functools.cache
def managed(cls: Any) -> Any:
    """Return a Ray actor class like `cls`, whose first argument is a `Ticket`."""

    def __init__(self: Any, ticket: Ticket, *args: Any, **kwargs: Any) -> None:
        self._raygnn_name = ticket.name
        try:
            self._raygnn_outcome = _start(ticket, lambda: cls.__init__(self, *args, **kwargs))
        except Exception as error:
            self._raygnn_outcome = Failure.of(error, ticket.name)

    methods = {"__init__": __init__, "raygnn_ready": lambda self: self._raygnn_outcome}
    if cls.__repr__ is object.__repr__:
        methods["__repr__"] = lambda self: self._raygnn_name
    return ray.remote(type(cls.__name__, (cls,), methods))


def _start(ticket: Ticket, construct: Callable[[], None]) -> Ready:
    take_users_home()
    pid, name, gate = os.getpid(), ticket.name, ticket.gate
    answer("the node's gate", ticket.expected, "answer", ticket.deadline)
    answer("the node's gate", gate.enter.remote(name, pid), f"let {name} start", ticket.deadline)
    forget_highest_usage()
    started = time.time()
    construct()
    usage = process_usage(pid)
    start_s = time.time() - started
    settling = gate.settle.remote(name, pid, usage.highest, usage.own)
    peak = answer("the node's gate", settling, "answer", ticket.deadline)
    return Ready(pid, list(map(str, ray.get_gpu_ids())), started, start_s, peak, usage.own)


@contextmanager
def quick_imports() -> Iterator[None]:
    """Keep the garbage collector off objects that last anyway. It takes a quarter of torch's import time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
