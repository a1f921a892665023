"""S3 and GCS servers on the loopback interface. Each has one empty bucket at `uri`, and `settings` for its clients."""

import socket
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass

from tests.support.clusters import free_port, wait_for
from tests.support.endpoints import s3_settings
from tests.support.fake_bucket import FakeBucket


@dataclass(frozen=True)
class Server:
    uri: str
    settings: dict


@contextmanager
def serving_s3():
    with _listening("moto.server") as port:
        request = urllib.request.Request(f"http://127.0.0.1:{port}/bucket", method="PUT")
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30).close()
        yield Server("s3://bucket", s3_settings(port))


@contextmanager
def serving_gcs():
    with FakeBucket("gs") as server:
        yield Server(server.uri, server.settings)


@contextmanager
def _listening(module):
    def listens():
        assert process.poll() is None, f"{module} has ended. Is it installed? Run make install"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    port = free_port()
    command = [sys.executable, "-m", module, "--host=127.0.0.1", f"--port={port}"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        wait_for(listens, module, 60)
        yield port
    finally:
        process.kill()
        process.wait(30)
