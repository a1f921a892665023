"""`raygnn.partition` on the same 20,000 triples over 20 relations and over 2,000, for a default `rgcn` job.

Usage: python -m tests.benchmarks.relations [runs=5]
"""

import contextlib
import io
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.csv

import raygnn
from tests.benchmarks.harness import Goals

TRIPLES, NODES, FEW, MANY = 20_000, 5_000, 20, 2_000


def job_for(relations, folder):
    source, target = np.random.default_rng(0).integers(NODES, size=(2, TRIPLES))
    names = [f"relation-{row % relations}" for row in range(TRIPLES)]
    path = folder / f"{relations}.csv"
    pyarrow.csv.write_csv(pa.table({"source": source, "relation": names, "target": target}), path)
    return {
        "graph": {"edges": {"path": path, "relation": "relation", "reverse": True}},
        "task": {"name": "link_prediction", "decoder": "distmult"},
        "model": {"name": "rgcn"},
    }


def build(job, output):
    """Return the seconds on the clock and of the CPU, and the store's bytes and files. Imports are not counted."""
    began = time.perf_counter(), time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        raygnn.partition(job, output=output)
    seconds = time.perf_counter() - began[0], time.process_time() - began[1]
    sizes = [file.stat().st_size for file in output.rglob("*") if file.is_file()]
    return *seconds, sum(sizes), len(sizes)


if __name__ == "__main__":
    runs = int(sys.argv[1].removeprefix("runs=")) if sys.argv[1:] else 5
    with tempfile.TemporaryDirectory() as scratch:
        jobs = {count: job_for(count, Path(scratch)) for count in (FEW, MANY)}
        rounds = [[build(job, Path(scratch, f"{count}-{at}")) for count, job in jobs.items()] for at in range(1 + runs)]
    few, many = ([median(each) for each in zip(*own, strict=True)] for own in zip(*rounds[1:], strict=True))
    goals = Goals()
    for at, name in enumerate(("build time", "CPU time")):
        text = f"{name}: {many[at]:.2f} s for {MANY:,} relations against {few[at]:.2f} s for {FEW}"
        goals.check(many[at] <= 2 * few[at], f"{text}, {many[at] / few[at]:.2f} times, goal 2")
    text = f"size: {many[2]:,.0f} bytes in {many[3]:.0f} files against {few[2]:,.0f} in {few[3]:.0f}"
    goals.check(many[2] <= 3 * few[2], f"{text}, {many[2] / few[2]:.2f} times, goal 3")
    goals.exit()
