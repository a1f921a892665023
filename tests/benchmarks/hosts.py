"""One run of the reference job on two hosts of one core each, by DistDGL or by raygnn.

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
from contextlib import suppress
from pathlib import Path

import yaml

from tests.benchmarks.peers import FOLDER, ROOT, dgl_python, reference_arrays
from tests.support.clusters import BIN, quiet_ray_settings

ADDRESSES = ("10.77.0.1", "10.77.0.2")
TIMEOUT_S = 1200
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
        return _run(commands, env | settings, Path(home), result)


def run_raygnn(store, epochs, seed, overrides, mbit=None, output=None):
    """Host 1 cannot see the store, so its partition crosses the link."""
    with tempfile.TemporaryDirectory(prefix="ray") as folder:
        home = Path(folder)
        output = output or home / "run"
        job = {
            "seed": seed,
            "graph": {"store": str(store)},
            "task": {"predict": []},  # DistDGL writes no predictions either.
            "model": {"name": "sage", "hidden": 256, "layers": 3, "dropout": 0},
            "training": {"epochs": epochs, "batch_size": 2048, "num_neighbors": [15, 10, 5], "lr": 0.003},
            "resources": {"trainers": 2, "device": "cpu"},
            "output": str(output),
        }
        (home / "job.yaml").write_text(yaml.safe_dump(job))
        options = "--num-cpus 1 --object-store-memory 500000000"
        wait = "import ray, time; ray.init()\nwhile len(ray.nodes()) < 2: time.sleep(0.2)"
        train = shlex.join([sys.executable, "-m", "raygnn", "run", str(home / "job.yaml"), *overrides])
        join = shlex.join([sys.executable, str(scripts() / "ray-join")])
        commands = [
            f"ray start --head --node-ip-address {ADDRESSES[0]} --include-dashboard false {options} && "
            f"timeout 120 python -c {shlex.quote(wait)} && {train}",
            f"mount -t tmpfs tmpfs {shlex.quote(str(store))} && {join} {options}",
        ]
        env = quiet_ray_settings(home) | {"RAY_TMPDIR": folder, "RAY_ADDRESS": "", "XDG_CACHE_HOME": folder}
        env |= {"PATH": f"{BIN}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
        throttle = f"tc qdisc add dev wire root tbf rate {mbit}mbit burst 32kb latency 400ms && " * bool(mbit)
        return _run([throttle + command for command in commands], env, home, output / "result.json")


def _run(commands, env, home, result):
    log = home / "hosts.log"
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
        hosts.wait(TIMEOUT_S)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(hosts.pid, signal.SIGKILL)
        if hosts.wait(30):
            print(log.read_text()[-8000:], file=sys.stderr)
    if hosts.returncode:
        raise SystemExit(f"The run on two hosts ended with status {hosts.returncode}")
    found, link_bytes = json.loads(result.read_text()), log.read_text().split("bytes on the link:")[1].split()[0]
    return found | {"link_bytes": int(link_bytes)}
