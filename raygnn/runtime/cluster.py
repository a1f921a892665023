"""Joining the Ray cluster that there is, or starting a private one."""

import logging
import os
import signal
import site
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants, utils
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray.exceptions import AuthenticationError

from raygnn.spec.errors import InputError, RunError
from raygnn.storage.places import USERS_HOME

_PROBE_TIMEOUT_S = 5
# A connection that raygnn made lasts until the last call or actor group that uses it has ended.
_connection, _users, _lock = ExitStack(), 0, threading.RLock()


def existing_cluster() -> str | None:
    """Return the address of the cluster to join: this process's, `RAY_ADDRESS`, or one started on this machine."""
    if ray.is_initialized():
        if ray.util.client.ray.is_connected():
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
    address = utils.read_ray_address() if named in ("", "auto") else named
    if address and _answers(address):
        return str(address)
    if named:
        raise InputError(
            f"RAY_ADDRESS is {named}, but no Ray cluster answers there. Start it, or unset RAY_ADDRESS to have "
            "raygnn start its own"
        )
    return None


@contextmanager
def connected(address: str | None, say: Callable[[str], None], object_store: int | None = None) -> Iterator[None]:
    """Be connected to the cluster at `address`, or to a new one, and afterwards leave all as it was."""
    global _users
    with _lock:
        if not ray.is_initialized():
            _connection.close()
            _connect(address, say, object_store)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                _connection.close()


def _connect(address: str | None, say: Callable[[str], None], object_store: int | None) -> None:
    with ExitStack() as stack:
        if address is None:
            home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="raygnn-ray-home-")))
        stack.callback(ray.shutdown)
        if address is None:
            say("Starting a Ray cluster on this machine")
            dashboard = _start_private_cluster(home, object_store).dashboard_url
        else:
            dashboard = _init(address=address).dashboard_url
        if dashboard:
            say(f"Ray dashboard: http://{dashboard}")
        _connection.enter_context(stack.pop_all())


def _start_private_cluster(home: Path, object_store: int | None) -> Any:
    """Start a cluster that listens on loopback only and sends nothing out.

    Even with usage statistics off, a head asks cloud metadata addresses where it is, unless its home folder
    has a `ray_bootstrap_config.yaml`. So Ray's own processes get a home with one. Actors take the
    user's home back as they start.
    """
    users_home = Path.home()
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with suppress(OSError, RuntimeError):  # In a home that is not writable, the token lasts as long as the cluster.
        ensure_token_if_auth_enabled()
    settings = {
        "HOME": str(home),
        USERS_HOME: str(users_home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off",
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",  # one machine: the node's address is loopback
    }
    token = users_home / ".ray" / "auth_token"
    if token.exists() and not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        settings["RAY_AUTH_TOKEN_PATH"] = str(token)
    # This process read that last setting when it imported Ray.
    with environment(settings), mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
        return _init(address="local", object_store_memory=object_store)


def _init(**options: Any) -> Any:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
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
