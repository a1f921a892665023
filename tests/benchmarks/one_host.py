"""One run of a job on this machine, as a whole process that starts its own Ray, by this checkout or by a release."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks.peers import ROOT
from tests.support.clusters import events


def python(source, *arguments, **env):
    """Run Python with the raygnn in the folder `source`, and return the seconds that it took."""
    env = os.environ | {"PYTHONPATH": str(source), "RAY_ADDRESS": "local"} | env
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=source, env=env, capture_output=True, timeout=900)
    if done.returncode:
        raise SystemExit(f"{(done.stdout + done.stderr).decode()[-8000:]}\nThat ended with status {done.returncode}")
    return time.perf_counter() - began


def store_of(arrays, store, source=ROOT):
    """Build a store of one partition, in the format of the raygnn in `source`."""
    job = store.with_suffix(".yaml")
    job.write_text(json.dumps({"graph": {"arrays": str(arrays), "partitions": 1}}))
    python(source, "-m", "raygnn", "partition", job, "--output", store)
    return store


def run_job(job, seed, source=ROOT, beside=()):
    """Train on an empty cache, with the files `beside` the job's. Return `result.json`, and the `events`.

    It evaluates by sampling and writes no predictions, since only training is timed.
    """
    with tempfile.TemporaryDirectory() as folder:
        for file in beside:
            shutil.copy(file, folder)
        output, file = Path(folder, "run"), Path(folder, "job.yaml")
        keys = {"seed": seed, "task": {"predict": [], "inference": "sampled"}, "output": str(output)}
        file.write_text(json.dumps(job | keys, default=str))
        python(source, "-m", "raygnn", "run", file, XDG_CACHE_HOME=folder)
        return json.loads((output / "result.json").read_text()) | {"events": events(output)}
