"""What a step costs the driver: bytes as the batch grows, and CPU time as trainers are added.

Usage: python -m tests.benchmarks.controller [traffic] [cpu]

Readings are taken in the driver at `step` events within one epoch. Checkpoints, which do pass through the driver,
go by the clock and not by the step, so they are put off.
"""

import contextlib
import io
import socket
import stat
import struct
import sys
import tempfile
import time
from pathlib import Path
from statistics import linear_regression
from unittest import mock

from ray._private.serialization import SerializationContext

import raygnn
from raygnn.telemetry.events import EventLog
from tests.benchmarks.harness import Goals, connected_cluster

WARM_UP, TRAINERS = 10, (1, 2, 4, 8)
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


def per_step(read, steps, trainers, batch_size):
    """Return how much each of `read`'s counters grows in a step, and the bytes between nodes."""
    readings, emit, last = [], EventLog.emit, WARM_UP + steps

    def emitting(self, event, **fields):
        if event == "step" and fields["step"] in (WARM_UP, last):
            readings.append(read())
        emit(self, event, **fields)

    total = last + WARM_UP  # The driver is still handing out steps at the last reading.
    job = {
        "graph": {"synthetic": {"nodes": 2 * total * batch_size, "degree": 10}, "split": {"train": 0.5}},
        "task": {"predict": []},
        "model": {"hidden": 16},
        "training": {"epochs": 1, "batch_size": batch_size, "num_neighbors": [5, 5]},
        "resources": {"trainers": trainers, "samplers": 1, "feature_cache": 0},
        "checkpoints": {"every_s": 3600},
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(EventLog, "emit", emitting),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        run = raygnn.train(job, overrides={"graph.partitions": 2}, output=Path(folder) / "run")
    before, after = readings
    remote = run.result["epochs"][0]["remote_bytes"] / total
    return {name: (after[name] - before[name]) / steps for name in before} | {"remote": remote}


def traffic(goals):
    found = {}
    for batch_size in (16, 2048):
        with metered() as read:
            each = found[batch_size] = per_step(read, 40, 2, batch_size)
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


def cpu(goals):
    costs = []
    for trainers in TRAINERS:
        each = per_step(lambda: {"cpu": 1000 * time.process_time(), "wall": 1000 * time.monotonic()}, 200, trainers, 32)
        print(f"{trainers} training: {each['cpu']:.2f} ms of the driver's CPU in a step of {each['wall']:.1f} ms")
        costs.append(each["cpu"])
    slope, intercept = linear_regression(TRAINERS, costs)
    print(f"fitted, over all of the driver's threads: {intercept:.2f} ms a step and {slope:.2f} ms for each trainer")


if __name__ == "__main__":
    goals = Goals()
    with connected_cluster(*[[f"--num-cpus={max(TRAINERS) // 2}"]] * 2):
        for case in (traffic, cpu):
            if case.__name__ in sys.argv[1:] or not sys.argv[1:]:
                case(goals)
    goals.exit()
