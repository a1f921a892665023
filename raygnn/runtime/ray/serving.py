"""Run replicas of an HTTP endpoint on Ray Serve."""

import asyncio
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from ray import serve

from raygnn.runtime.ray import cluster
from raygnn.spec.errors import InputError, RunError
from raygnn.storage.cache_folder import take_users_home

_BATCH_SIZE, _MOST_QUEUED, _REQUEST_TIMEOUT_S = 64, 1024, 60
_QUIET = {"log_level": "WARNING", "enable_access_log": False}


class Endpoint(Protocol):
    def answer(self, requests: list[Any]) -> list[Any]:
        """Return an answer for each request of a batch."""

    def app(self, ask: Callable[[Any], Awaitable[Any]]) -> Any:
        """Return the ASGI application, whose routes await `ask` with a request."""


class Replica:
    """Requests that arrive while the model is busy make up its next batch, so none waits for a batch to fill."""

    def __init__(self, open_endpoint: Callable[[], Endpoint]) -> None:
        take_users_home()
        self._endpoint = open_endpoint()

    def __serve_build_asgi_app__(self) -> Any:
        return self._endpoint.app(self._batched)

    @serve.batch(max_batch_size=_BATCH_SIZE, batch_wait_timeout_s=0)
    async def _batched(self, requests: list[Any]) -> list[Any]:
        return await asyncio.to_thread(self._endpoint.answer, requests)


def application(open_endpoint: Callable[[], Endpoint], replicas: int, cpus: float) -> serve.Application:
    """Return a Serve application. Each replica reserves `cpus`, and calls `open_endpoint` as it starts."""
    return serve.deployment(
        serve.ingress()(Replica),
        name="Scorer",
        num_replicas=replicas,
        max_ongoing_requests=_BATCH_SIZE,
        max_queued_requests=_MOST_QUEUED,
        health_check_period_s=2,
        ray_actor_options={"num_cpus": cpus},
    ).bind(open_endpoint)


def check_address(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, OverflowError, TypeError) as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port") from None


@contextmanager
def serving(app: serve.Application, host: str, port: int, say: Callable[[str], None]) -> Iterator[int]:
    """Serve during the block, on a cluster of its own. Yield the process id of that cluster's head.

    A cluster has one HTTP address for all its applications, so on another's the host could not be chosen.
    """
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")  # Serve's controller warns of its own code.
    with cluster.connected(None, say) as head_pid:
        assert head_pid is not None
        options = {"host": host, "port": port, "request_timeout_s": _REQUEST_TIMEOUT_S}
        try:
            serve.start("HeadOnly", options, logging_config=_QUIET)
            serve.run(app, name="raygnn", logging_config=_QUIET)
        except RuntimeError as error:
            raise RunError(f"The replicas did not start: {str(error).strip().splitlines()[-1]}") from None
        yield head_pid
