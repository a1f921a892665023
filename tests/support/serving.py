"""Start `raygnn serve`, and send it a bounded load while one of its replicas is killed."""

import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil
import pytest
import requests

_DEADLINE_S = 180


@dataclass
class Server:
    process: psutil.Popen
    port: int

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def replicas(self):
        found = []
        for child in self.process.children(recursive=True):
            with suppress(psutil.Error):
                found += [child] * " ".join(child.cmdline()).startswith("ray::ServeReplica")
        return found


@contextmanager
def served(run, *options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "raygnn", "serve", str(run), "--port", str(port), *options]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        deadline = threading.Timer(_DEADLINE_S, process.terminate)
        deadline.start()
        try:
            assert any(line.startswith("Serving") for line in process.stdout)
            deadline.cancel()
            threading.Thread(target=process.stdout.read, daemon=True).start()
            yield Server(process, port)
        finally:
            deadline.cancel()
            process.terminate()
            process.wait(_DEADLINE_S)


@dataclass
class Load:
    seconds: list
    wrong: int
    retried: int
    lost: int
    took: float


def send_load(server, cases, count, clients, kill_at=None):
    """Send `count` requests in all. Each case is a body and the rows expected for it. A failure is retried once."""
    own = threading.local()

    def ask(number):
        if number == kill_at:
            server.replicas()[0].kill()
        own.session = getattr(own, "session", None) or requests.Session()
        (body, expected), began = cases[number % len(cases)], time.perf_counter()
        for attempt in range(2):
            with suppress(requests.RequestException):
                if (answer := own.session.post(f"{server.url}/score", json=body, timeout=60)).ok:
                    return time.perf_counter() - began, attempt, not _are_same(answer.json()["predictions"], expected)
        return time.perf_counter() - began, 2, False

    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        seconds, attempts, wrong = zip(*pool.map(ask, range(count)), strict=True)
    return Load(list(seconds), sum(wrong), attempts.count(1), attempts.count(2), time.perf_counter() - began)


def _are_same(rows, expected):
    return len(rows) == len(expected) and all(
        row.keys() == other.keys() and all(row[key] == pytest.approx(other[key], abs=1e-5) for key in row)
        for row, other in zip(rows, expected, strict=True)
    )
