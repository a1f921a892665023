"""What the stronger baselines add to the time of the example jobs. No Ray.

Usage: python -m tests.benchmarks.baselines

Each job is a process of its own, on the local executor, which is the quickest way to run it. The baselines' time is
that of computing them all, less that of the trivial one alone.
"""

import contextlib
import io
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from tests.benchmarks.harness import Goals
from tests.support.examples import example_run, use_graphs

JOBS = ("quickstart", "cora-text", "facebook", "imdb", "chameleon", "movielens-ratings", "college-messages")
MOST_ADDED = 0.1


def run_one(job, output):
    from raygnn.jobs.checks.baselines import Baselines

    compute, seconds = Baselines.of, []

    def timed(*args, stronger):
        for each in (False, stronger):
            began = time.monotonic()
            found = compute(*args, stronger=each)
            seconds.append(time.monotonic() - began)
        return found

    with mock.patch.object(Baselines, "of", timed), contextlib.redirect_stdout(io.StringIO()):
        run = example_run(job, output)
    name = next(name for name in run.metrics["test"] if name in run.baselines["test"])
    scores = [f"{key} {run.baselines[key]['test'][name]:.3f}" for key in ("features", "repeat") if key in run.baselines]
    print(*seconds, f"{name} {run.metrics['test'][name]:.3f}, {', '.join(scores)}")


def main():
    goals = Goals()
    with tempfile.TemporaryDirectory() as scratch:
        use_graphs(scratch)
        for job in JOBS:
            began, command = time.monotonic(), [sys.executable, "-m", __spec__.name, job, Path(scratch, job)]
            trivial, every, scores = subprocess.check_output(command, text=True, timeout=1800).strip().split(" ", 2)
            added, rest = float(every) - float(trivial), time.monotonic() - began - float(every)
            goals.check(
                added <= MOST_ADDED * rest,
                f"{job}: {added:.2f} s added to {rest:.1f} s, or {added / rest:.1%}, goal {MOST_ADDED:.0%} ({scores})",
            )
    goals.exit()


if __name__ == "__main__":
    run_one(*sys.argv[1:]) if sys.argv[1:] else main()
