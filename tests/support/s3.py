"""An S3 server on the loopback interface."""

import subprocess
import sys
import time
import urllib.request

from tests.support.clusters import free_port
from tests.support.endpoints import s3_settings


class S3Server:
    """moto, with one empty bucket at `uri`. Clients need `settings` in their environment."""

    uri = "s3://bucket"

    def __enter__(self):
        port = free_port()
        self.settings = s3_settings(port)
        command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            self._create_bucket(port)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait(30)

    def _create_bucket(self, port):
        request = urllib.request.Request(f"http://127.0.0.1:{port}/bucket", method="PUT")
        deadline = time.monotonic() + 60
        while True:
            try:
                return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30).close()
            except OSError as error:
                assert self.process.poll() is None, "moto has ended. Is it installed? Run make install"
                assert time.monotonic() < deadline, f"moto did not answer: {error}"
                time.sleep(0.1)
