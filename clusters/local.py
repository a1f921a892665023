"""Run a Ray cluster of several nodes on this machine, to rehearse failures on. It listens on loopback only."""

import argparse
import itertools
import os
import queue
import signal
import site
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

from raygnn.spec.units import MB, parse_size
from raygnn.storage.cache_folder import USERS_HOME

HOST = "127.0.0.1"
TIMEOUT_S = 120
OBJECT_STORE_SHARE = 0.3  # as on a node of its own
ONE_MACHINE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # Unless this is 0, Ray swaps 127.0.0.1 for the machine's address.
COMMANDS = "Type `kill N` to kill node N, or `add` for one more. Ctrl-C ends the cluster."

# Ray's command line, with two changes. It joins a head in one-machine mode, which only its own module refuses.
# And it ends its node when its input closes, so that not even a SIGKILL of this script leaves nodes behind.
RAY = """
import os, signal, threading, types
from ray.scripts import scripts
scripts.ray_constants = types.SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
threading.Thread(target=lambda: os.read(0, 1) or os.killpg(0, signal.SIGKILL), daemon=True).start()
scripts.main()
"""


class ClusterError(Exception):
    pass


class LocalCluster:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.address = f"{HOST}:{free_port()}"
        self.nodes: dict[int, subprocess.Popen[bytes]] = {}
        self._options, self._folder, self._environment = options, folder, ray_environment(folder)

    def add(self) -> None:
        """Start a node under the lowest free number, so that a replacement has a port that Prometheus knows."""
        number = next(number for number in itertools.count() if number not in self.nodes)
        metrics_port = free_port(self._options.metrics_port + number, "--metrics-port")
        object_store = int(OBJECT_STORE_SHARE * self._options.memory)
        command = [
            *(sys.executable, "-c", RAY, "start", "--block", *self._role(number)),
            *(f"--node-ip-address={HOST}", f"--node-name=node-{number}", f"--labels=node={number}"),
            *(f"--num-cpus={self._options.cpus}", "--num-gpus=0"),  # Each would claim all of the machine's GPUs.
            *(f"--memory={self._options.memory - object_store}", f"--object-store-memory={object_store}"),
            *("--min-worker-port=0", "--max-worker-port=0", f"--dashboard-agent-listen-port={free_port()}"),
            f"--metrics-export-port={metrics_port}",
        ]
        log = self._folder / f"node-{number}.log"
        with log.open("w") as out:
            process = self.nodes[number] = subprocess.Popen(
                command, env=self._environment, stdin=subprocess.PIPE, stdout=out, stderr=out, start_new_session=True
            )
        deadline = time.monotonic() + TIMEOUT_S
        while b"Ray runtime started" not in log.read_bytes():
            if process.poll() is not None or time.monotonic() > deadline:
                self.kill(number)
                raise ClusterError(f"Node {number} did not start. See {log}")
            time.sleep(0.1)
        say(f"Node {number} is up: pid {process.pid}, metrics on {HOST}:{metrics_port}")

    def kill(self, number: int) -> None:
        """Freeze all of the node's processes before killing any, so that none says goodbye, as in a power cut."""
        node = self.nodes.pop(number)
        if node.poll() is None:
            processes = [psutil.Process(node.pid), *psutil.Process(node.pid).children(recursive=True)]
            for blow, process in itertools.product((signal.SIGSTOP, signal.SIGKILL), processes):
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(blow)
        with suppress(subprocess.TimeoutExpired):
            node.communicate(timeout=TIMEOUT_S)

    def obey(self, line: str) -> None:
        match line.split():
            case ["add"]:
                self.add()
            case ["kill", "0"]:
                say("Node 0 is the head, and the cluster cannot outlive it. Ctrl-C ends both.")
            case ["kill", number] if number in map(str, self.nodes):
                self.kill(int(number))
                say(f"Node {number} is killed")
            case [_, *_]:
                say(f"The nodes are {', '.join(map(str, sorted(self.nodes)))}. {COMMANDS}")

    def _role(self, number: int) -> list[str]:
        if number > 0:
            # A node unpacks a job's files afresh. In a shared folder it would delete those that another is using.
            return [f"--address={self.address}", f"--temp-dir={self._folder / str(number)}"]
        return [
            *("--head", f"--port={self.address.rpartition(':')[2]}", f"--ray-client-server-port={free_port()}"),
            *("--include-dashboard=true", f"--dashboard-host={HOST}"),
            f"--dashboard-port={free_port(self._options.dashboard_port, '--dashboard-port')}",
        ]


def ray_environment(folder: Path) -> dict[str, str]:
    """A head asks cloud metadata addresses where it is, unless its home has a `ray_bootstrap_config.yaml`."""
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"} | {
        "HOME": str(folder),
        USERS_HOME: str(Path.home()),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONUNBUFFERED": "1",
        "RAY_TMPDIR": str(folder),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": users_token(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off",
        ONE_MACHINE: "0",
    }


def users_token() -> str:
    command = [sys.executable, "-m", "ray.scripts.scripts", "get-auth-token", "--generate"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=TIMEOUT_S).stdout
    except subprocess.SubprocessError:
        raise ClusterError("No token could be had. `ray get-auth-token --generate` says why") from None


def free_port(port: int = 0, option: str = "") -> int:
    """Return `port` if nothing listens there, or for 0 any free one."""
    try:
        with socket.create_server((HOST, port)) as listener:
            return int(listener.getsockname()[1])
    except (OSError, OverflowError):
        raise ClusterError(f"Port {port} is not free. Choose another {option}") from None


def say(text: str) -> None:
    with suppress(BrokenPipeError):
        print(text, flush=True)


def serve(cluster: LocalCluster) -> NoReturn:
    lines: queue.Queue[bytes] = queue.Queue()

    def read() -> None:
        with suppress(OSError), open(0, "rb", buffering=0, closefd=False) as typed:  # A buffer would block the exit.
            for line in typed:
                lines.put(line)

    signal.signal(signal.SIGTTIN, signal.SIG_IGN)  # In a shell's background, the read fails and does not stop us.
    if sys.stdin is not None:
        threading.Thread(target=read, daemon=True).start()
    while True:
        for number in [number for number, node in cluster.nodes.items() if node.poll() is not None]:
            if number == 0:
                raise ClusterError("The head has ended")
            cluster.kill(number)
            say(f"Node {number} has ended")
        try:
            cluster.obey(lines.get(timeout=0.5).decode(errors="replace"))
        except queue.Empty:
            pass
        except ClusterError as error:
            say(str(error))


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def parse_options(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--nodes", type=int, default=3, help="with the head, which is node 0")
    parser.add_argument("--cpus", type=int, default=1, help="that each node offers")
    parser.add_argument("--memory", default="4GB", help="that each node offers, with its object store")
    parser.add_argument("--metrics-port", type=int, default=8080, help="node N exports metrics on this port + N")
    parser.add_argument("--dashboard-port", type=int, default=8265, help=f"on {HOST}")
    options = parser.parse_args(arguments)
    try:
        options.memory = parse_size(options.memory)
    except ValueError as error:
        parser.error(f"--memory: {error}")
    if options.memory < 512 * MB:
        parser.error("--memory must be at least 512MB")
    for name, most in {"nodes": 64, "cpus": 1024, "metrics-port": 65536 - 64, "dashboard-port": 65535}.items():
        if not 1 <= getattr(options, name.replace("-", "_")) <= most:
            parser.error(f"--{name} must be from 1 to {most}")
    return options


def main() -> None:
    options, endings = parse_options(sys.argv[1:]), (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    for ending in endings:
        if ending != signal.SIGHUP or signal.getsignal(ending) != signal.SIG_IGN:  # nohup is respected
            signal.signal(ending, lambda *_: sys.exit(0))
    folder = Path(tempfile.mkdtemp(prefix="raygnn-"))  # Short, since it holds sockets.
    cluster = LocalCluster(options, folder)
    try:
        for _ in range(options.nodes):
            cluster.add()
        say(f"\n  export RAY_ADDRESS={cluster.address} {ONE_MACHINE}=0\n")
        say(f"Dashboard: http://{HOST}:{options.dashboard_port}")
        say("`ray get-auth-token` prints the token that the dashboard and the metrics ask for.")
        say(f"Logs: {folder}\n{COMMANDS}")
        serve(cluster)
    finally:
        for ending in endings:
            signal.signal(ending, signal.SIG_IGN)
        for number in sorted(cluster.nodes, reverse=True):
            cluster.kill(number)


if __name__ == "__main__":
    try:
        main()
    except ClusterError as error:
        sys.exit(str(error))
