"""Commands on two hosts of one core each, such as a run of the reference job by DistDGL or by raygnn.

`RAYGNN_TEST_HOSTS` names the folder of the scripts that make the hosts. A run gives `epochs` and `metrics` as in
`result.json`, raygnn's the rest of that too, and `link_bytes`: all that crossed the link in either direction, from
start to end.
"""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml

from raygnn.runtime.node.readings import process_usage
from tests.benchmarks.peers import FOLDER, ROOT, dgl_python, reference_arrays
from tests.support.clusters import BIN, family, quiet_ray_settings

ADDRESSES = ("10.77.0.1", "10.77.0.2")
TIMEOUT_S = 1200
# A process inherits its parent's peak, so a small one stands between.
METER = (
    "import resource, subprocess, sys, time; began = time.monotonic(); subprocess.run(sys.argv[1:], check=True);"
    "print('metered:', time.monotonic() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)
DISTDGL = ["-I", str(Path(__file__).with_name("peer_distdgl.py"))]


def scripts():
    if not os.environ.get("RAYGNN_TEST_HOSTS"):
        raise SystemExit("RAYGNN_TEST_HOSTS is not set. Set it to the folder that holds `two-hosts` and `ray-join`")
    return Path(os.environ["RAYGNN_TEST_HOSTS"]).resolve()


def distdgl_partitions(nodes):
    """Return the partitions' JSON file. They are made once."""
    parts = FOLDER / f"distdgl-{nodes}"
    if not (parts / "finished").exists():
        command = [dgl_python(), *DISTDGL, "partition", reference_arrays(nodes), parts]
        subprocess.run(command, env=os.environ | {"DGLBACKEND": "pytorch"}, check=True, timeout=TIMEOUT_S)
        (parts / "finished").touch()
    return parts / "reference.json"


def run_distdgl(nodes, epochs, seed, settings):
    """Each host reads its partition from its own disk, so none of that counts as traffic. `epochs` may be `brief`."""
    with tempfile.TemporaryDirectory() as home:
        addresses, result = Path(home) / "ip_config.txt", Path(home) / "result.json"
        addresses.write_text("".join(f"{address} 30050\n" for address in ADDRESSES))
        env = {
            "DGLBACKEND": "pytorch",
            "DGL_DIST_MODE": "distributed",
            "DGL_CONF_PATH": str(distdgl_partitions(nodes)),
            "DGL_IP_CONFIG": str(addresses),
            "DGL_GRAPH_FORMAT": "csc",
            "DGL_NUM_SERVER": "1",
            "DGL_NUM_CLIENT": "2",
            "DGL_NUM_SAMPLER": "0",  # There is no core for a sampler process.
            "OMP_NUM_THREADS": "1",
            "MASTER_ADDR": ADDRESSES[0],
            "MASTER_PORT": "29500",
            "WORLD_SIZE": "2",
        }
        train = shlex.join([str(dgl_python()), *DISTDGL, "train", str(epochs), str(seed), str(result)])
        commands = [
            f"DGL_ROLE=server DGL_SERVER_ID={host} {train} & DGL_ROLE=client RANK={host} {train} && wait"
            for host in range(2)
        ]
        log, _ = _run(commands, env | settings, Path(home))
        return json.loads(result.read_text()) | {"link_bytes": _link_bytes(log)}


def reference_job(store, epochs, seed, output):
    return {
        "seed": seed,
        "graph": {"store": str(store)},
        "task": {"predict": []},  # DistDGL writes no predictions either.
        "model": {"name": "sage", "hidden": 256, "layers": 3, "dropout": 0},
        "training": {"epochs": epochs, "batch_size": 2048, "num_neighbors": [15, 10, 5], "lr": 0.003},
        "resources": {"trainers": 2, "device": "cpu"},
        "output": str(output),
    }


def run_raygnn(store, epochs, seed, overrides, mbit=None, output=None):
    """Host 1 cannot see the store, so its partition crosses the link."""
    with tempfile.TemporaryDirectory() as folder:
        output = output or Path(folder) / "run"
        ran = on_ray("run", reference_job(store, epochs, seed, output), overrides, hidden=store, mbit=mbit)
        return json.loads((output / "result.json").read_text()) | {"link_bytes": ran.link_bytes}


@dataclass
class Ran:
    """One command of raygnn's. The cluster was up before it began."""

    log: str
    link_bytes: int
    seconds: float
    driver_bytes: int
    host_bytes: list[int]
    """The peak of each host's anonymous and shared memory, with Ray's own processes, if it was watched."""


def on_ray(
    command, job, arguments, *, hosts=2, hidden=None, mbit=None, kill_after_s=None, watched=False, timeout_s=TIMEOUT_S
):
    """Run a command on host 0. Host 1 does not see the folder `hidden`, and may be killed so long after it began."""
    with tempfile.TemporaryDirectory(prefix="ray") as folder:
        home = Path(folder)
        (home / "job.yaml").write_text(yaml.safe_dump(job))
        options = "--num-cpus 1 --object-store-memory 500000000"
        wait = f"import ray, time; ray.init()\nwhile len(ray.nodes()) < {hosts}: time.sleep(0.2)"
        run = shlex.join(
            [sys.executable, "-c", METER, sys.executable, "-m", "raygnn", command, "job.yaml", *map(str, arguments)]
        )
        second = f"{shlex.join([sys.executable, str(scripts() / 'ray-join')])} {options}" if hosts > 1 else "true"
        second = f"mount -t tmpfs tmpfs {shlex.quote(str(hidden))} && " * bool(hidden) + second
        if kill_after_s:  # All of a host's processes are killed when its command ends.
            second += f" & until [ -e began ]; do sleep 0.2; done; sleep {kill_after_s}"
        first = (
            f"ray start --head --node-ip-address {ADDRESSES[0]} --include-dashboard false {options} && "
            f"timeout 120 python -c {shlex.quote(wait)} && touch began && {run}"
        )
        env = quiet_ray_settings(home) | {"RAY_TMPDIR": folder, "RAY_ADDRESS": "", "XDG_CACHE_HOME": folder}
        env |= {"PATH": f"{BIN}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
        throttle = f"tc qdisc add dev wire root tbf rate {mbit}mbit burst 32kb latency 400ms && " * bool(mbit)
        log, host_bytes = _run([throttle + first, throttle + second], env, home, watched, timeout_s)
    return Ran(log, _link_bytes(log), *metered(log), host_bytes)


def metered(log):
    """Return the seconds and the peak resident bytes that `METER` printed."""
    seconds, kilobytes = log.rpartition("metered:")[2].split()[:2]
    return float(seconds), 1024 * int(kilobytes)


def _link_bytes(log):
    return int(log.split("bytes on the link:")[1].split()[0])


def _run(commands, env, home, watched=False, timeout_s=TIMEOUT_S):
    log, peaks, end = home / "hosts.log", [0, 0], time.monotonic() + timeout_s
    with log.open("w") as output:
        hosts = subprocess.Popen(
            [scripts() / "two-hosts", *commands],
            env=os.environ | env | {"HOME": str(home)},
            cwd=home,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        while watched and hosts.poll() is None and time.monotonic() < end:
            peaks = list(map(max, peaks, _host_bytes(hosts.pid)))
            time.sleep(0.5)
        hosts.wait(max(1, end - time.monotonic()))
    finally:
        with suppress(ProcessLookupError):
            os.killpg(hosts.pid, signal.SIGKILL)
        if hosts.wait(30):
            print(log.read_text()[-8000:], file=sys.stderr)
    if hosts.returncode:
        raise SystemExit(f"The run on two hosts ended with status {hosts.returncode}")
    return log.read_text(), peaks


def _host_bytes(pid):
    """A host's processes are those on its core."""
    sizes = [0, 0]
    for process in family(pid):
        with suppress(psutil.Error):
            if len(cores := process.cpu_affinity()) == 1:
                sizes[cores[0]] += (usage := process_usage(process.pid)).own + usage.shared
    return sizes
