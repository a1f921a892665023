"""A connection to a Ray dashboard: its Jobs API and its logs API, with deadlines and errors that say what to do."""

import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests
from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails, JobStatus

from raygnn.runtime.ray import internals
from raygnn.runtime.ray.cluster import environment
from raygnn.spec.errors import InputError, RunError, excerpt
from raygnn.spec.units import MB

_Result = TypeVar("_Result")
_CONNECT_S, _ANSWER_S, _OUTAGE_S = 10, 120, 60


class Dashboard:
    """The dashboard at an address. The constructor checks that it answers, and accepts this machine's token."""

    def __init__(self, address: str) -> None:
        self.address, self._url = without_credentials(address), address
        """The address to show, without a password."""
        if not re.fullmatch(r"https?://\S+", address):
            raise InputError(
                f"cluster: give the address of a Ray dashboard, like http://127.0.0.1:8265, not {self.address}"
            )
        if re.search(r"[/?#\[\]\\]", _credentials(address)):
            raise InputError(f"cluster: percent-encode the user and the password for {self.address}, as in %2F for /")
        # Ray prefers any variable to its argument.
        with self._explaining("is no Ray dashboard"), environment({"RAY_API_SERVER_ADDRESS": address}):
            self.client = internals.jobs_client(address, (_CONNECT_S, _ANSWER_S))
        for logger in ("ray.dashboard.modules.dashboard_sdk", "ray._private.runtime_env.packaging"):
            logging.getLogger(logger).setLevel(logging.ERROR)  # They would advise excluding a large input.

    def submit(self, **request: Any) -> None:
        with self._explaining("did not take the job"):
            self.client.submit_job(**request)

    def log_file(self, node: str, name: str, timeout_s: float) -> Iterator[bytes]:
        """Yield the bytes of a file in a node's log folder. The dashboard ends the stream after `timeout_s`."""
        query = {"node_id": node, "filename": name, "lines": -1, "timeout": int(timeout_s)}
        with internals.get_stream(self.client, "/api/v0/logs/file", query) as response:
            yield from response.iter_content(MB)

    def ask(self, request: Callable[[str], _Result], job: str) -> _Result:
        """Make a request about a job, and retry through a short outage, as of a laptop's network."""
        end = None
        while True:
            try:
                return request(job)
            except (requests.RequestException, AuthenticationError) as error:
                if isinstance(error, requests.HTTPError) and error.response.status_code == 404:
                    raise InputError(
                        f"{self.address} has no job {job}. `ray job list` shows the names. If the cluster was "
                        f"restarted, fetch the run by its path on the head{self._proxy_note()}"
                    ) from None
                end = end or time.monotonic() + _OUTAGE_S
                if time.monotonic() >= end:
                    raise RunError(
                        f"Waited {_OUTAGE_S} s for {self.address} to answer about {job}, which may still be running: "
                        f"{self._describe(error, 200)}{self._proxy_note()}"
                    ) from None
            time.sleep(1)

    def launch_error(self, info: JobDetails) -> str | None:
        """Return why Ray could not run a job's command at all, or None if it could."""
        if info.status != JobStatus.FAILED or info.driver_exit_code not in (None, 127):
            return None
        remedy = "Install raygnn on every node" if info.driver_exit_code else str(info.message).strip()
        return f"{self.address} could not run the job. {remedy}"

    @contextmanager
    def _explaining(self, failure: str) -> Iterator[None]:
        """Turn a failed request into an `InputError` that says what to do."""
        try:
            yield
            return
        except AuthenticationError:
            problem = (
                f"{self.address} did not accept this machine's token, or there is none. Copy the head's "
                "~/.ray/auth_token here, or set RAY_AUTH_TOKEN"
            )
        except (ConnectionError, requests.ConnectionError, requests.Timeout):
            problem = f"no Ray dashboard answers at {self.address}. Check the address, and any tunnel to it"
        except (OSError, RuntimeError, ValueError, KeyError) as error:
            problem = f"{self.address} {failure}: {self._describe(error, 500)}"
        raise InputError(f"cluster: {problem}{self._proxy_note()}")

    def _describe(self, error: Exception, most: int) -> str:
        """Return the error's message on one line, without passwords. Ray's messages quote the whole address."""
        text = str(error)
        for credentials in filter(None, map(_credentials, (self._url, self._proxy() or ""))):
            text = text.replace(f"{credentials}@", "")
        return excerpt(" ".join(text.split()).rstrip("."), most)

    def _proxy(self) -> str | None:
        """Return the proxy that `requests` takes from the environment for this address."""
        try:
            proxy: str | None = requests.utils.select_proxy(self._url, requests.utils.get_environ_proxies(self._url))
        except ValueError:  # The address is malformed, which the request's own error says.
            return None
        return proxy

    def _proxy_note(self) -> str:
        """Return the sentences that end an error's message behind a proxy."""
        if not (proxy := self._proxy()):
            return ""
        address = urlsplit(self._url)
        variables = [each for kind in (address.scheme, "all") for each in (f"{kind}_proxy", f"{kind.upper()}_PROXY")]
        origin = next((each for each in variables if os.environ.get(each) == proxy), "this machine's settings")
        bypass = "no_proxy" if "no_proxy" in os.environ else "NO_PROXY"  # The one in lower case wins.
        return (
            f". The request went through the proxy {without_credentials(proxy)}, from {origin}. To bypass it, add "
            f"{address.hostname} to the environment variable {bypass}"
        )


def without_credentials(address: str) -> str:
    """Remove `user:password@`, which a dashboard or a proxy may need, from an address that is to be shown."""
    return address.replace(f"{_credentials(address)}@", "", 1)


def _credentials(address: str) -> str:
    return re.sub(r"^\s*\w+://", "", address).rpartition("@")[0]
