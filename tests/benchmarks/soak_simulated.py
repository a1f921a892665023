"""Simulated faults, a dozen to a job. Every step must be committed once, and no job may hang or change its result.

Usage: python -m tests.benchmarks.soak_simulated [FAULTS [FIRST_SEED]]
"""

import contextlib
import functools
import io
import multiprocessing
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.benchmarks.harness import Goals
from tests.simulation.chaos import run_seed
from tests.simulation.jobs import make_stores


def attempt(stores, seed):
    """Return the faults that were struck, and what went wrong."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            return run_seed(seed, stores).struck, None
    except Exception as error:
        return Counter(), f"{error!r}. To replay it: python -m tests.simulation.chaos {seed}"


def main(faults=10_000, first_seed=0):
    struck, failed, goals = Counter(), 0, Goals()
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool() as pool:
        work = functools.partial(attempt, make_stores(Path(folder)))
        for jobs, (more, problem) in enumerate(pool.imap(work, range(first_seed, first_seed + faults)), 1):
            struck, failed = struck + more, failed + (problem is not None)
            if problem or jobs % 100 == 0:
                print(problem or f"{jobs} jobs, {struck.total()} faults", flush=True)
            if struck.total() >= faults:
                break
    print(dict(struck))
    goals.check(not failed, f"after {struck.total():,} faults in {jobs:,} jobs, {failed} jobs hung or differed")
    goals.exit()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
