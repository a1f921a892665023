"""Samples the memory of Ray's worker processes from outside, as the kernel reports it."""

import multiprocessing
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

MB = 2**20


def _sizes(pid):
    rows = (line.split() for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:])
    sizes = {row[0]: 1024 * int(row[1]) for row in rows}
    return sizes["Pss_Anon:"] + sizes["Pss_Shmem:"], sizes["Pss_File:"]


def _sample(root, period_s, connection):
    raylets = []
    for process in psutil.Process(root).children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # An earlier job's actors may just be ending.
            raylets += [process] if process.name() == "raylet" else []
    samples, titles, nodes = [], {}, {}
    connection.send("watching")
    while not connection.poll(period_s):
        sizes = {}
        for raylet in raylets:
            for worker in raylet.children():
                with suppress(psutil.Error, OSError, KeyError, IndexError):
                    title = worker.cmdline()[0].removeprefix("ray::").split(".")[0].strip()
                    if title in ("DashboardAgent", "RuntimeEnvAgent"):
                        continue
                    sizes[worker.pid], nodes[worker.pid] = _sizes(worker.pid), raylet.pid
                    if title[:1].isupper() and title != "IDLE":
                        titles[worker.pid] = title
        samples.append((time.time(), sizes))
    connection.send((samples, titles, nodes))


class Watch:
    """Afterwards it knows every process that became an actor, from its first moment."""

    def __init__(self, period_s=0.1):
        self._period_s = period_s

    def __enter__(self):
        context = multiprocessing.get_context("spawn")  # A fork would break this process's gRPC connections.
        self._connection, other_end = context.Pipe()
        self._process = context.Process(
            target=_sample, args=(psutil.Process().pid, self._period_s, other_end), daemon=True
        )
        self._process.start()
        self._receive()
        return self

    def __exit__(self, *error):
        self._connection.send("stop")
        self._samples, self.titles, self._nodes = self._receive()
        self._process.join(60)

    def series(self, beside=None, files=False):
        """Return (time, bytes) for all actors, or for those on the same node as the process `beside`."""
        pids = [pid for pid in self.titles if beside is None or self._nodes[pid] == self._nodes[beside]]
        return [(at, sum(sum(sizes[pid][: 1 + files]) for pid in pids if pid in sizes)) for at, sizes in self._samples]

    def peak(self, beside=None, files=False):
        return max(size for _, size in self.series(beside, files))

    def growth(self, pid, since):
        """Of one process, beyond its size just before the time `since`."""
        sizes = [(at, sizes[pid][0]) for at, sizes in self._samples if pid in sizes]
        return max(size for at, size in sizes if at > since) - [size for at, size in sizes if at <= since][-1]

    def peaks_by_class(self):
        peaks = defaultdict(int)
        for _, sizes in self._samples:
            for pid in sizes.keys() & self.titles.keys():
                peaks[self.titles[pid]] = max(peaks[self.titles[pid]], sizes[pid][0] // MB)
        return dict(peaks)

    def _receive(self):
        assert self._connection.poll(120), "the memory watcher does not answer"
        return self._connection.recv()
