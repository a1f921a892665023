"""What a step costs the driver: bytes as the batch grows, and CPU time beside an earlier release's.

Usage: python -m tests.benchmarks.controller [traffic] [cpu]

Readings are taken in the driver at `step` events within one epoch. Checkpoints, which do pass through the driver,
go by the clock and not by the step, so they are put off. `cpu` needs the git history.
"""

import contextlib
import json
import os
import socket
import stat
import struct
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

from ray._private.serialization import SerializationContext

from raygnn.control import ranges
from tests.benchmarks.driver_cpu import per_step
from tests.benchmarks.harness import Goals, connected_cluster
from tests.benchmarks.peers import ROOT, released

TRAINERS = 8
# The seconds that a step sleeps, and the steps of the release and of today that take 10 to 30 s
PACES = {"steps that sleep 3 ms": (0.003, (700, 3000)), "real steps": (0, (200, 200))}
TCP_INFO = struct.Struct("120xQQ")  # tcpi_bytes_acked and tcpi_bytes_received


def tcp_bytes():
    """Sent and received, over this process's open connections."""
    totals = {"sent": 0, "received": 0}
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(link.stat().st_mode):
                with socket.fromfd(int(link.name), socket.AF_INET, socket.SOCK_STREAM) as copy:
                    sent, received = TCP_INFO.unpack(copy.getsockopt(socket.SOL_TCP, socket.TCP_INFO, TCP_INFO.size))
                totals = {"sent": totals["sent"] + sent, "received": totals["received"] + received}
    return totals


@contextlib.contextmanager
def metered():
    """Yield a function that reads the driver's bytes. Ray's objects count apart: large ones take shared memory."""
    totals = {"packed": 0, "unpacked": 0}
    pack, unpack = SerializationContext.serialize, SerializationContext.deserialize_objects

    def packing(self, *args, **keys):
        packed = pack(self, *args, **keys)
        totals["packed"] += packed.total_bytes
        return packed

    def unpacking(self, objects, *args, **keys):
        totals["unpacked"] += sum(len(data) for data, *_ in objects if data is not None)
        return unpack(self, objects, *args, **keys)

    with mock.patch.multiple(SerializationContext, serialize=packing, deserialize_objects=unpacking):
        yield lambda: totals | tcp_bytes()


def traffic(goals):
    """Every range has one step here, which is the most traffic that a step can cause."""
    found = {}
    for batch_size in (16, 2048):
        with metered() as read, mock.patch.object(ranges, "MOST_STEPS_IN_RANGE", 1):
            each = found[batch_size] = per_step(read, 40, 2, batch_size, to_the_end=True)
        print(
            f"{batch_size} seeds, bytes a step: the driver sends {each['sent']:,.0f} and receives "
            f"{each['received']:,.0f} over TCP, and packs {each['packed']:,.0f} and unpacks {each['unpacked']:,.0f} "
            f"of Ray objects; the nodes exchange {each['remote']:,.0f}"
        )
    small, large = (each["packed"] + each["unpacked"] for each in found.values())
    goals.check(
        0 < large <= 1.1 * small, f"with 128 times the seeds, the driver's objects are {large / small:.2f} times"
    )
    # Heartbeats go by the clock, so a longer step has more of them.
    wire, remote = found[2048]["sent"] + found[2048]["received"], found[2048]["remote"]
    goals.check(0 < wire < 0.05 * remote, f"the driver's TCP bytes are {wire / remote:.2%} of those between the nodes")


def measured(source, steps, step_s):
    """Each measurement has a driver and a cluster of its own, which import raygnn from `source`."""
    command = [sys.executable, "-m", "tests.benchmarks.driver_cpu", *map(str, (TRAINERS, steps, step_s))]
    env = os.environ | {"PYTHONPATH": f"{source}{os.pathsep}{ROOT}"}
    return json.loads(subprocess.check_output(command, cwd=source, env=env, timeout=1800).splitlines()[-1])


def cpu(goals):
    for pace, (step_s, steps) in PACES.items():
        theirs, ours = map(partial(measured, step_s=step_s), (released(), ROOT), steps)
        for name, each in (("the release", theirs), ("now", ours)):
            print(
                f"{TRAINERS} trainers, {pace}, {name}: {1000 * each['cpu'] / TRAINERS:.0f} us of the driver's CPU "
                f"for each trainer and step, and a step takes {each['wall']:.1f} ms",
                flush=True,
            )
        ratio = ours["cpu"] / theirs["cpu"]
        goals.check(ratio <= 0.1, f"{pace}: {ratio:.3f} of the release's CPU time")


if __name__ == "__main__":
    goals, cases = Goals(), sys.argv[1:] or ["traffic", "cpu"]
    if "traffic" in cases:
        with connected_cluster(*[["--num-cpus=4"]] * 2):
            traffic(goals)
    if "cpu" in cases:
        cpu(goals)
    goals.exit()
