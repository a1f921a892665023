"""The example jobs on links with times, against their strongest baselines. No Ray.

Usage: python -m tests.benchmarks.temporal
"""

import tempfile
import time
from pathlib import Path

from tests.benchmarks.harness import Goals
from tests.support.examples import example_run, use_graphs

MOST_MINUTES = 30
RIVALS = {"movielens-links": ("popularity", None), "college-messages": ("repeating the past", "repeat")}

if __name__ == "__main__":
    goals = Goals()
    with tempfile.TemporaryDirectory() as scratch:
        use_graphs(scratch)
        for job, (title, key) in RIVALS.items():
            began = time.monotonic()
            run = example_run(job, Path(scratch, job))
            minutes, rival = (time.monotonic() - began) / 60, (run.baselines[key] if key else run.baselines)["test"]
            for name in ("mrr", "recall@10"):
                ours = run.metrics["test"][name]
                goals.check(ours > rival[name], f"{job}: test {name} {ours:.4f}, against {rival[name]:.4f} for {title}")
            goals.check(minutes <= MOST_MINUTES, f"{job}: the job took {minutes:.1f} minutes, goal {MOST_MINUTES}")
    goals.exit()
