"""The quickstart with one trainer, as a whole process, beside an earlier release in the same environment.

Usage: python -m tests.benchmarks.quickstart [ROUNDS [RELEASE]]

In each round, every way runs once with an empty cache, and so builds its store, and once more with that store.
"""

import sys
import tempfile
from statistics import median

import numpy as np

from tests.benchmarks.harness import Goals
from tests.benchmarks.one_host import python
from tests.benchmarks.peers import RELEASE, ROOT, released
from tests.support.clusters import events

GOALS = {"ray": 0.6, "local": 0.4}
CACHES = ("first run", "store reused")


def main(rounds="5", release=RELEASE):
    goals, seconds, losses = Goals(), {}, {}
    ways = {"release": (released(release), []), "ray": (ROOT, []), "local": (ROOT, ["resources.executor=local"])}
    python(ROOT, "-m", "compileall", "-q", "raygnn")
    python(ROOT, "-m", "raygnn", "precompile")
    for _ in range(int(rounds)):
        for way, (source, settings) in ways.items():
            with tempfile.TemporaryDirectory() as folder:
                for cache in CACHES:
                    job = "jobs/quickstart.yaml", "resources.trainers=1", f"output={folder}/{cache}", *settings
                    taken = python(source, "-m", "raygnn", "run", *job, XDG_CACHE_HOME=folder)
                    seconds.setdefault((way, cache), []).append(taken)
                    losses.setdefault(way, set()).add(tuple(e["loss"] for e in events(f"{folder}/{cache}", "step")))
        imports = python(ROOT, "-c", "import os, torch, torch_geometric, numba; os._exit(0)")
        seconds.setdefault("imports", []).append(imports)
    print(f"importing torch, PyG and Numba: {median(seconds['imports']):.1f} s")
    for cache in CACHES:
        print(f"{cache}, release: {median(seconds['release', cache]):.1f} s")
        for way, goal in GOALS.items():
            ratios = [
                ours / theirs for ours, theirs in zip(seconds[way, cache], seconds["release", cache], strict=True)
            ]
            text = f"{median(seconds[way, cache]):.1f} s, {median(ratios):.2f} of the release's"
            goals.check(median(ratios) <= goal, f"{cache}, {way}: {text} ({min(ratios):.2f} to {max(ratios):.2f})")
    for way in GOALS:
        error = np.abs(np.subtract(min(losses[way]), min(losses["release"]))).max()
        goals.check(error <= 1e-4 and len(losses[way]) == 1, f"{way} has the release's losses, within {error:.0e}")
    goals.exit()


if __name__ == "__main__":
    main(*sys.argv[1:])
