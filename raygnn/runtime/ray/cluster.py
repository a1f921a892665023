"""Connect to an existing Ray cluster, or start one on this machine."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
from ray.exceptions import AuthenticationError

from raygnn.runtime.ray import gcs, internals
from raygnn.runtime.ray.head import Head
from raygnn.spec.errors import InputError, RunError

_PROBE_TIMEOUT_S = 5
# A connection that raygnn made lasts until the last call or actor group that uses it has ended.
_connection, _users, _lock = ExitStack(), 0, threading.RLock()
_head_pid: int | None = None


def existing_cluster() -> str | None:
    """Return the address of the cluster to join: this process's, `RAY_ADDRESS`, or one started on this machine."""
    if ray.is_initialized():
        if internals.is_client():
            raise InputError("raygnn cannot run over Ray Client (ray://). Use ray job submit")
        return str(ray.get_runtime_context().gcs_address)
    named = os.environ.get("RAY_ADDRESS", "")
    if named == "local":
        return None
    if "://" in named:
        raise InputError(
            f"RAY_ADDRESS is {named}, and raygnn must run on one of the cluster's nodes. Send it there with "
            "ray job submit, or set RAY_ADDRESS to the head's HOST:PORT"
        )
    address = internals.address_from_ray_start() if named in ("", "auto") else named
    if address and _answers(address):
        return str(address)
    if named:
        raise InputError(
            f"RAY_ADDRESS is {named}, but no Ray cluster answers there. Start it, or unset RAY_ADDRESS to have "
            "raygnn start its own"
        )
    return None


@contextmanager
def connected(
    address: str | None, say: Callable[[str], None], new_head: Callable[[], Head] = Head
) -> Iterator[int | None]:
    """Connect for the block to the cluster at `address`, or with None to a new one.

    Yield the head's process id if the cluster is raygnn's own. A connection that the user made is left open.
    """
    global _users
    with _lock:
        if not ray.is_initialized():
            _connection.close()
            with ExitStack() as stack:
                if address is None:
                    _join_own(new_head(), say, stack)
                else:
                    _join(address, say, stack)
                _connection.enter_context(stack.pop_all())
        if _users == 0:
            gcs.forget_loss()
        _users += 1
    try:
        yield _head_pid
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                _connection.close()


def _join(address: str, say: Callable[[str], None], stack: ExitStack) -> None:
    stack.callback(ray.shutdown)
    if dashboard := _init(address=address).dashboard_url:
        say(f"Ray dashboard: http://{dashboard}")


def _join_own(head: Head, say: Callable[[str], None], stack: ExitStack) -> None:
    stack.callback(head.close)
    stack.callback(ray.shutdown)
    say("Starting a Ray cluster on this machine")
    address, token_path = head.wait_until_up()
    if token_path is not None:  # In a home that is not writable, the token lasts as long as the cluster.
        internals.forget_token()
        stack.enter_context(environment({"RAY_AUTH_TOKEN_PATH": token_path}))
    with internals.on_loopback():
        _init(address=address)
    _set_head_pid(head.pid)
    stack.callback(_set_head_pid, None)
    head.on_dashboard(lambda dashboard: say(f"Ray dashboard: http://{dashboard}"))


def _set_head_pid(pid: int | None) -> None:
    global _head_pid
    _head_pid = pid


def _init(**options: Any) -> Any:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        # Ray puts a hook of its own there for good, which would take the user's debugger from later local runs.
        with environment({"PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT", "")}):
            return ray.init(logging_level=logging.ERROR, **options)
    except AuthenticationError:
        raise InputError(
            f"The Ray cluster at {options['address']} did not accept this machine's token, or there is none. "
            "Copy the head's ~/.ray/auth_token here, or set RAY_AUTH_TOKEN"
        ) from None
    except (OSError, RuntimeError, ValueError) as error:
        raise RunError(f"Could not start or join Ray ({options['address']}): {error}") from None
    finally:
        if threading.current_thread() is threading.main_thread() and on_sigterm is not None:
            signal.signal(signal.SIGTERM, on_sigterm)


@contextmanager
def environment(settings: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the block."""
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _PROBE_TIMEOUT_S).close()
    except (OSError, ValueError, OverflowError):
        return False
    return True
