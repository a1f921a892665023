"""Accuracy on Facebook pages with LABOR, -1 as the last fan-out and bf16, against uniform sampling in fp32. No Ray.

Usage: python -m tests.benchmarks.labor_accuracy

The graph is looked for in RAYGNN_TEST_DATA. Its features are sparse, so the last hop is read in full and not from a
stored sum, which gives the same function. `tests.benchmarks.epochs` makes this comparison on the reference graph.
"""

import contextlib
import io
import os
import tempfile
from pathlib import Path
from statistics import mean

import raygnn
from tests.benchmarks.harness import Goals
from tests.benchmarks.peers import ROOT

SEEDS, MOST_BEHIND = 3, 0.5
CASES = {
    "uniform": {"sampling": "uniform"},
    "labor": {"sampling": "labor", "num_neighbors": [15, -1], "precision": "bf16"},
}


def accuracy(case, folder):
    keys = {"training": CASES[case], "task": {"predict": []}, "resources": {"executor": "local", "device": "cpu"}}
    with contextlib.redirect_stdout(io.StringIO()):
        runs = [
            raygnn.train(ROOT / "jobs/facebook.yaml", output=folder / f"{case}-{seed}", seed=seed, **keys)
            for seed in range(SEEDS)
        ]
    scores = [run.metrics["test"]["accuracy"] for run in runs]
    each = ", ".join(f"{score:.2%}" for score in scores)
    print(f"       {case} in {runs[0].result['precision']}: test accuracy {mean(scores):.2%} ({each})", flush=True)
    return mean(scores)


if __name__ == "__main__":
    if not os.environ.get("RAYGNN_TEST_DATA"):
        raise SystemExit("RAYGNN_TEST_DATA is not set. Set it to the folder that holds `facebook`")
    goals = Goals()
    with tempfile.TemporaryDirectory() as scratch:
        pages = Path(os.environ["RAYGNN_TEST_DATA"], "facebook").resolve()
        os.environ.update(FACEBOOK_DIR=str(pages), XDG_CACHE_HOME=scratch)
        uniform, labor = (accuracy(case, Path(scratch)) for case in CASES)
    points = 100 * (labor - uniform)
    text = f"Facebook pages, labor against uniform: test accuracy {points:+.2f} points"
    goals.check(points >= -MOST_BEHIND, f"{text}, goal at most {MOST_BEHIND} behind")
    goals.exit()
