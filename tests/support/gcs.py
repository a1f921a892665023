"""A GCS emulator on the loopback interface."""

import socket
import subprocess
import sys

from tests.support.clusters import free_port, wait_for
from tests.support.endpoints import gs_settings


class GcsServer:
    """It has one empty bucket at `uri`. Clients need `settings` in their environment."""

    uri = "gs://bucket"

    def __enter__(self):
        self._port = free_port()
        self.settings = gs_settings(self._port)
        options = ["--host=127.0.0.1", f"--port={self._port}", "--in-memory", "--quiet", "--default-bucket=bucket"]
        self.process = subprocess.Popen([sys.executable, "-m", "gcp_storage_emulator", "start", *options])
        try:
            wait_for(self._listens, "the GCS emulator", 60)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait(30)

    def _listens(self):
        assert self.process.poll() is None, "The GCS emulator has ended. Is it installed? Run make install"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0
