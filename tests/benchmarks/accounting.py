"""Whether a step's phases add up to its time, what measuring them costs, and how soon `raygnn --help` answers.

Usage: python -m tests.benchmarks.accounting

The cost is far below the noise between two runs, so it is taken directly: more calls of the meters than a step makes
are timed on their own, with all that the driver does with the result.
"""

import pickle
import subprocess
import tempfile
import timeit
from functools import partial
from pathlib import Path
from statistics import median

import yaml

import raygnn
from raygnn.reporting.record import Record
from raygnn.reporting.step_profile import StepProfile
from raygnn.telemetry import metering
from raygnn.telemetry.clock import Clock
from raygnn.telemetry.events import EventLog, Pace
from raygnn.telemetry.step_timings import StepTimings
from tests.benchmarks.harness import Goals, connected_cluster
from tests.benchmarks.peers import ROOT
from tests.support.clusters import BIN

NODE = ["--num-cpus=1", f"--memory={8 * 2**30}"]
LARGE = {
    "graph": {"synthetic": {"nodes": 100_000}, "split": {"train": 0.2, "val": 0.01}},
    "model": {"hidden": 256, "layers": 3},
}
JOBS = {
    "the reference model": LARGE | {"training": {"epochs": 3, "batch_size": 2048}},
    "the same on the whole graph": LARGE | {"training": {"epochs": 12, "mode": "full_graph"}},
    "the quickstart": yaml.safe_load((ROOT / "jobs/quickstart.yaml").read_text()) | {"output": None},
}


def cost_s(account):
    """For one step of one trainer with one shard, with more phases and calls than such a step has."""
    phases, calls = 16, 4 + int(account.sent("calls"))
    sheet = StepTimings({"trainer 0": "a"}, ["a", "b"], "cpu", EventLog(lambda event: None), Pace(Clock()))

    def measured(phases, helper=None, spans=()):
        with metering.Meter("other") as meter:
            for name in phases:
                with metering.Phase(name):
                    metering.count(edges=1)
            if helper is not None:
                metering.blame(spans, 0)
                metering.count_helper(helper)
            for _ in range(calls):
                with metering.Phase("fetch"):
                    metering.count_call("features", 1, 1)
        return meter.take(), meter.spans

    def step():
        sampler = pickle.loads(pickle.dumps(measured([])[0]))
        usage, _ = measured([*metering.COMPUTING, *["waiting"] * phases], *measured(["gather"], sampler))
        (timings := metering.RangeUsage()).add(usage)
        sheet.add(1, 1, 1, [pickle.loads(pickle.dumps(timings))])

    return timeit.timeit(step, number=5000) / 5000


if __name__ == "__main__":
    goals = Goals()
    with connected_cluster(NODE, NODE), tempfile.TemporaryDirectory() as folder:
        keys = {"task": {"predict": []}, "resources": {"trainers": 2}}
        runs = {name: raygnn.train(job, output=Path(folder, name), **keys) for name, job in JOBS.items()}
        accounts = {name: StepProfile.of(Record.read(run.path)) for name, run in runs.items()}
    for name, account in accounts.items():
        everything, cost = sum(account.phases.values()) / account.wall_s, cost_s(account)
        text = f"{name}: of {1000 * account.wall_s:.1f} ms, {account.accounted:.1%} named and {everything:.1%} in all"
        goals.check(abs(account.accounted - 1) <= 0.05, text)
        goals.check(
            cost < 0.02 * account.wall_s, f"{name}: measuring takes {1e6 * cost:.0f} us, {cost / account.wall_s:.2%}"
        )
    ask = partial(subprocess.run, [BIN / "raygnn", "--help"], check=True, capture_output=True, timeout=60)
    seconds = median(timeit.repeat(ask, number=1, repeat=9))
    goals.check(seconds < 0.5, f"raygnn --help: {seconds:.2f} s")
    goals.exit()
