"""A real `ray start --head` cluster of several nodes on this machine, which talks to nothing but itself."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
TOKEN = secrets.token_hex(32)  # One for all clusters, since a process reads its token only once.
# `ray start --address` refuses to run in the one-machine mode that keeps Ray on loopback. Its children may.
JOIN = "from ray.scripts import scripts; scripts.ray_constants.ENABLE_RAY_CLUSTER = True; scripts.main()"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, what, timeout_s=120):
    end = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < end, f"waited {timeout_s} s for {what}"
        time.sleep(0.1)
    return value


def events(folder, kind=None):
    file = Path(folder) / "events.jsonl"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [event for event in map(json.loads, lines) if kind in (None, event["event"])]


def quiet_ray_settings(home):
    """With these, Ray asks no cloud metadata address and reports no usage."""
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "RAY_AUTH_TOKEN": TOKEN,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


class Cluster:
    def __init__(self, *nodes, dashboard=False):
        """Each node is a list of options for `ray start`. The first is the head."""
        self._home = tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True)  # Short, for sockets.
        self._nodes, self._processes, self._dashboard = nodes, [], dashboard
        self.address, self.dashboard_url = f"127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
        home = Path(self._home.name)
        self.settings = {**quiet_ray_settings(home), "RAY_TMPDIR": str(home), "RAY_ADDRESS": self.address}

    def __enter__(self):
        head = [
            *(BIN / "ray", "start", "--head", f"--port={self.address.rpartition(':')[2]}"),
            f"--include-dashboard={self._dashboard}",
            f"--dashboard-port={self.dashboard_url.rpartition(':')[2]}",
        ]
        try:
            for index, options in enumerate(self._nodes):
                self._start(
                    [sys.executable, "-c", JOIN, "start", f"--address={self.address}"] if index else head, options
                )
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        for process in reversed(self._processes):
            with suppress(psutil.NoSuchProcess):
                for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
            process.wait(30)
        self._home.cleanup()

    def _start(self, command, options):
        log = Path(self._home.name) / f"node-{len(self._processes)}.log"
        env = {**os.environ, **self.settings, "HOME": self._home.name, "PYTHONUNBUFFERED": "1"}
        env["PATH"] = f"{BIN}:{env['PATH']}"
        del env["RAY_ADDRESS"]
        common = [
            "--block",
            "--node-ip-address=127.0.0.1",
            "--object-store-memory=600000000",
            "--min-worker-port=0",
            "--max-worker-port=0",
        ]
        with log.open("w") as output:
            process = subprocess.Popen(
                [*command, *common, f"--dashboard-agent-listen-port={free_port()}", *options],
                env=env,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._processes.append(process)
        wait_for(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None, "a Ray node")
        assert process.poll() is None, log.read_text()
