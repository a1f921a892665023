"""Run a call that cannot be given a deadline on a thread that its caller can leave behind."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_Result = TypeVar("_Result")


def in_background(call: Callable[[], _Result], name: str) -> Future[_Result]:
    """Start `call` on a daemon thread. A `ThreadPoolExecutor` would keep the process from exiting until it returned."""
    outcome = Future[_Result]()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return outcome
