"""The cluster that raygnn starts for itself, with none of the settings that keep Ray quiet given to it."""

import ipaddress
import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.clusters import events

ROOT = Path(__file__).parents[2]
# Loaded by every Python process of the run. It notes any attempt to reach beyond loopback, and stops it.
WATCH = """
import os, sys

def watch(event, args):
    if event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    if host not in (None, "localhost", "::1", os.uname().nodename) and not str(host).startswith("127."):
        with open(os.environ["WATCH_LOG"], "a") as log:
            print(sys.argv[0], event, host, file=log)
        raise OSError(f"{host} is not loopback")

if __name__ == "sitecustomize":
    sys.addaudithook(watch)
    open(os.environ["WATCH_LOG"] + ".loaded", "a").write(" ".join(sys.orig_argv) + "\\n")
"""
# Runs the job, and looks at the cluster from outside while it trains.
OBSERVE = """
import json, re, subprocess, sys, urllib.error, urllib.request
import psutil

job = subprocess.Popen([sys.executable, "-m", "raygnn", "run", *sys.argv[1:]], stdout=subprocess.PIPE, text=True)
seen = {}
for line in job.stdout:
    print(line, end="", file=sys.stderr)
    if found := re.search("Ray dashboard: (.*)", line):
        try:
            seen["without_token"] = urllib.request.urlopen(found[1] + "/api/jobs/", timeout=120).status
        except urllib.error.HTTPError as error:
            seen["without_token"] = error.code
    seen["trains"] = seen.get("trains") or " val accuracy " in line
    if seen["trains"] and "without_token" in seen and "listening" not in seen:
        family = psutil.Process(job.pid).children(recursive=True)
        pids = {job.pid, *(process.pid for process in family)}
        seen["listening"] = [c.laddr.ip for c in psutil.net_connections() if c.status == "LISTEN" and c.pid in pids]
        job.terminate()
seen["status"] = job.wait()
seen["alive"] = [p.name() for p in psutil.wait_procs(family, 20)[1] if p.status() != "zombie"]
print(json.dumps(seen))
"""
# A closed network whose host has an address besides loopback, which Ray would choose if it were left to.
NETWORK = (
    "ip link set lo up && ip link add near type veth peer name far && ip addr add 10.77.0.1/24 dev near && "
    'ip link set near up && ip route add default dev near && exec "$@"'
)


def test_the_watch_notices_an_outside_address(tmp_path, monkeypatch):
    (tmp_path / "watch.py").write_text(WATCH)
    monkeypatch.setenv("WATCH_LOG", str(tmp_path / "log"))
    watch = runpy.run_path(tmp_path / "watch.py")["watch"]
    watch("socket.connect", (None, ("127.0.0.1", 80)))
    with pytest.raises(OSError, match="not loopback"):
        watch("socket.getaddrinfo", ("example.invalid", 80))
    assert len((tmp_path / "log").read_text().splitlines()) == 1


@pytest.mark.slow
def test_it_keeps_to_itself_and_runs_more_actors_than_cores(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WATCH)
    (tmp_path / "home").mkdir()
    isolated = ["unshare", "--net", "sh", "-c", NETWORK, "sh"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], capture_output=True).returncode:
        isolated = []
    with tempfile.TemporaryDirectory(prefix="ray") as short:
        env = {"PATH": os.environ["PATH"], "HOME": tmp_path / "home", "TMPDIR": short}
        env |= {"PYTHONPATH": tmp_path, "WATCH_LOG": tmp_path / "outside"}
        job = [ROOT / "jobs/quickstart.yaml", "resources.trainers=2", "resources.samplers=2", "training.epochs=9999"]
        done = subprocess.run(
            [*isolated, sys.executable, "-c", OBSERVE, *job], env=env, capture_output=True, text=True, timeout=400
        )
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)

    assert (seen["status"], seen["alive"], seen["without_token"]) == (1, [], 401), done.stderr
    assert len(seen["listening"]) > 10
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in seen["listening"])
    assert "dashboard.py" in (tmp_path / "outside.loaded").read_text()
    assert not (tmp_path / "outside").exists(), (tmp_path / "outside").read_text()
    assert not (tmp_path / "home/ray_bootstrap_config.yaml").exists()

    (run,) = (tmp_path / "home/raygnn_runs").iterdir()
    assert len(events(run, "actor_ready")) == 6
    assert json.loads((run / "result.json").read_text())["status"] == "interrupted"
    assert events(run, "checkpoint")[-1]["step"] == events(run, "step")[-1]["step"]
