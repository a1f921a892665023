"""Calls that need the GCS, the process on Ray's head that knows the cluster's nodes, actors and placement groups.

Without a GCS such a call blocks, and after a minute Ray ends the caller's process and every node. Calls between
actors still work until then. So these calls get a deadline that leaves a job the time to save.
"""

import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import ParamSpec, TypeVar

import ray

from raygnn.control.executor import HeadLost
from raygnn.runtime.ray import internals

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_PERIOD_S, _PING_S = 1, 5
# Periods are counted instead of time, so that a driver which was itself stopped for a while does not blame the head.
_PERIODS_IF_CLOSED, _PERIODS_IF_SILENT, _MOST_PERIODS = 3, 15, 1800
_loss: str | None = None  # Like the connection to Ray, it belongs to the whole process.


def ask(call: Callable[_Arguments, _Result], /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
    """Make a Ray call that needs the GCS, or raise `HeadLost`. After that, every later call raises it at once."""
    global _loss
    if _loss is None:
        answer: Future[_Result] = Future()
        work = partial(_call_when_gcs_answers, partial(call, *args, **kwargs), answer)
        threading.Thread(target=work, name="raygnn-gcs", daemon=True).start()
        try:
            if (trouble := _failure_of(answer)) is None:
                return answer.result()
        finally:
            answer.cancel()
        _loss = (
            f"Lost Ray's head: its GCS at {_address()} {trouble}. Ray's gcs_server.out on that node may say why. "
            "If you started the cluster, start it again"
        )
    raise HeadLost(_loss)


def check() -> None:
    """Raise `HeadLost` unless the GCS answers."""
    ask(lambda: None)


def is_lost() -> bool:
    return _loss is not None


def forget_loss() -> None:
    """Forget that a head was lost. Call this for a new connection."""
    global _loss
    _loss = None


def _call_when_gcs_answers(call: Callable[[], _Result], answer: "Future[_Result]") -> None:
    """Make the call once the GCS answers a ping.

    A call that stayed blocked would make Ray end this process, even after it has disconnected.
    """
    while not answer.cancelled() and internals.gcs_is_silent(_PING_S):
        time.sleep(_PERIOD_S / 10)
    if answer.set_running_or_notify_cancel():
        try:
            answer.set_result(call())
        except BaseException as error:
            answer.set_exception(error)


def _failure_of(answer: "Future[_Result]") -> str | None:
    """Wait for a call. Return None when it ends, or what is wrong with the GCS if it does not.

    A call may be slow for reasons of its own, such as large arguments, so it may go on while the GCS answers pings.
    """
    for periods in range(1, _MOST_PERIODS + 1):
        if wait([answer], _PERIOD_S).done:
            return None
        if periods % _PERIODS_IF_CLOSED == 0 and _is_closed(_address()):
            return "has ended"
        if periods % _PERIODS_IF_SILENT == 0 and internals.gcs_is_silent(_PING_S) and not answer.done():
            return f"has not answered for {periods * _PERIOD_S + _PING_S:g} s"
    return f"has not finished a call in {_MOST_PERIODS * _PERIOD_S:g} s"


def _address() -> str:
    return str(ray.get_runtime_context().gcs_address)


def _is_closed(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _PERIOD_S).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False
