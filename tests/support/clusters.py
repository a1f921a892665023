"""A real `ray start --head` cluster of several nodes on this machine, which talks to nothing but itself."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil
import ray

from tests.support import forks

BIN = Path(sys.executable).parent
TOKEN = secrets.token_hex(32)  # One for all clusters, since a process reads its token only once.
# `ray start --address` refuses to run in the one-machine mode that keeps Ray on loopback. Its children may.
JOIN = "from ray.scripts import scripts; scripts.ray_constants.ENABLE_RAY_CLUSTER = True; scripts.main()"
# No option keeps Ray Client's server from starting.
HEAD = "from ray.scripts import scripts; scripts.get_ray_client_dependency_error = ImportError; scripts.main()"
FORKING = f"from ray._private import ray_constants; ray_constants.SETUP_WORKER_FILENAME = {str(forks.CLIENT)!r}; "

_given_ports = set()


def free_port():
    """Never the same twice, since some are not taken at once."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            if (port := listener.getsockname()[1]) not in _given_ports:
                _given_ports.add(port)
                return port


def wait_for(condition, what, timeout_s=120):
    end = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < end, f"waited {timeout_s} s for {what}"
        time.sleep(0.1)
    return value


def events(folder, kind=None, name="events.jsonl"):
    file = Path(folder) / name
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


def family(pid):
    """Return a process and its descendants, with the forks that any of them stands for."""
    with suppress(psutil.NoSuchProcess):
        own = [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]
        return [each for process in own if (fork := forks.fork_of(process.pid)) for each in family(fork)] + own
    return []


def signal_all(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class Cluster:
    def __init__(self, *nodes, dashboard=False, head_env=None, forking=True):
        """Each node is a list of options for `ray start`. The first is the head.

        With `forking`, workers start with their imports done. Turn it off to measure a start, or to use a GPU.
        """
        self._home = tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True)  # Short, for sockets.
        self._nodes, self._processes, self._dashboard = nodes, [], dashboard
        self.address, self.dashboard_url = f"127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
        home = Path(self._home.name)
        self.settings = {**quiet_ray_settings(home), "RAY_TMPDIR": str(home), "RAY_ADDRESS": self.address}
        self._head_env, self._prelude = head_env or {}, FORKING * forking

    def __enter__(self):
        head = [
            *(sys.executable, "-c", self._prelude + HEAD, "start", "--head"),
            f"--port={self.address.rpartition(':')[2]}",
            f"--include-dashboard={self._dashboard}",
            f"--dashboard-port={self.dashboard_url.rpartition(':')[2]}",
        ]
        if not self._dashboard and not any("autoscaling" in option for option in self._nodes[0]):
            head.append("--no-monitor")
        try:
            with mock.patch.dict(os.environ, self._head_env):
                self._start(head, self._nodes[0])
            for options in self._nodes[1:]:
                self.add_node(options)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        for process in reversed(self._processes):
            self.kill_node(process)
        self._home.cleanup()

    def add_node(self, options):
        """Return the process under which all of the node's run."""
        own_folder = f"--temp-dir={self._home.name}/{len(self._processes)}"  # as in clusters/local.py
        command = [sys.executable, "-c", self._prelude + JOIN, "start", f"--address={self.address}", own_folder]
        return self._start(command, options)

    def node_of(self, pid):
        return next(process for process in self._processes if pid in [each.pid for each in family(process.pid)])

    def kill_node(self, process):
        """All is stopped first, so that no process can say goodbye."""
        if process.poll() is None:
            processes = family(process.pid)
            signal_all(processes, signal.SIGSTOP)
            signal_all(processes, signal.SIGKILL)
        process.wait(30)

    def drain(self, node_id):
        reason = [
            "--reason=DRAIN_NODE_REASON_PREEMPTION",
            "--reason-message=a test",
            "--deadline-remaining-seconds=600",
        ]
        command = [BIN / "ray", "drain-node", f"--address={self.address}", f"--node-id={node_id}", *reason]
        subprocess.run(command, env=os.environ | self.settings, check=True, timeout=60)

    def _start(self, command, options):
        log = Path(self._home.name) / f"node-{len(self._processes)}.log"
        env = {**os.environ, **self.settings, "HOME": self._home.name, "PYTHONUNBUFFERED": "1"}
        env["PATH"] = f"{BIN}:{env['PATH']}"
        env |= forks.worker_settings() if self._prelude else {}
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
        return process


def shared_files():
    """Without the semaphores of `multiprocessing`, which belong to the tests' own pools. joblib renames them."""
    return {file.name for file in Path("/dev/shm").iterdir() if not file.name.startswith(("sem.mp-", "sem.loky-"))}


def leftovers():
    """Of the cluster that this process is connected to."""
    actors = [actor["Name"] for actor in ray._private.state.actors().values() if actor["State"] != "DEAD"]
    groups = [group["name"] for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]
    rays_own = "_ray_internal", "datasets_stats", "AutoscalingCoordinator"
    return [name for name in actors + groups if not name.startswith(rays_own)]


@contextmanager
def connected(cluster):
    with (
        mock.patch.dict(os.environ, cluster.settings),
        mock.patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        ray.init(address=cluster.address, logging_level="ERROR", log_to_driver=False)
        try:
            yield cluster
        finally:
            ray.shutdown()
