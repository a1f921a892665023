"""What the benchmarks share: a cluster to be connected to, alternating runs, and goals that are met or missed."""

import os
import tempfile
import time
from contextlib import contextmanager
from statistics import median
from unittest import mock

from raygnn.spec.units import MB
from tests.support.clusters import Cluster, connected

MOST_PLANNED = 1.25  # times the measured peak


@contextmanager
def connected_cluster(*nodes):
    """Earlier runs' stores and measurements are out of sight, so every estimate is a first one."""
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, {"XDG_CACHE_HOME": cache}),
        Cluster(*nodes, forking=False) as cluster,
        connected(cluster),
    ):
        yield cluster


def epoch_s(*runs):
    """Return the median of the runs' median epochs. The first epoch of each warms up, and is left out.

    A mean would count the one epoch in which a job's own cluster starts its dashboard, which takes seconds of a core.
    """
    return median(median(epoch["train_s"] for epoch in run["epochs"][1:]) for run in runs)


def in_turn(runners, rounds):
    """Call each runner once in each round, with the round's number as the random seed. Return the runs of each."""
    runs = {name: [] for name in runners}
    for seed in range(rounds):
        for name, run in runners.items():
            began = time.monotonic()
            runs[name].append(found := run(seed))
            times = " ".join(f"{epoch['train_s']:.2f}" for epoch in found["epochs"])
            taken = time.monotonic() - began
            print(f"       run {seed + 1} of {name} took {taken:.0f} s, with epochs of {times} s", flush=True)
    return runs


class Goals:
    def __init__(self):
        self.missed = []

    def check(self, met, text):
        print(f"{'met   ' if met else 'MISSED'} {text}", flush=True)
        self.missed += [] if met else [text]

    def check_plans(self, name, runs):
        """Hold the planned peak of every node, in every run, to the measured one. The runs began on an empty cache."""
        peaks = [(node["planned_peak"], node["measured_peak"]) for run in runs for node in run["memory"]]
        ratios = [planned / measured for planned, measured in peaks]
        sizes = ", ".join(f"{planned / MB:.0f}/{measured / MB:.0f}" for planned, measured in peaks)
        self.check(
            min(ratios) >= 1 and max(ratios) <= MOST_PLANNED,
            f"{name}: the planned peak is {min(ratios):.2f} to {max(ratios):.2f} times the measured one, "
            f"goal 1 to {MOST_PLANNED} (MB: {sizes})",
        )

    def exit(self):
        raise SystemExit(f"{len(self.missed)} missed" if self.missed else 0)
