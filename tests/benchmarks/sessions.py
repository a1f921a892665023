"""The time from a call of `raygnn.train` to its first step, in a new process and then again within its session.

Usage: python -m tests.benchmarks.sessions [ROUNDS]

The first call starts Ray, and finds its store built. The second has another learning rate and a model twice as wide.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

GOAL = 0.1
CASES = {
    "one trainer": {"resources.trainers": 1},
    "two trainers": {"resources.trainers": 2},
    "a module of your own": {"resources.trainers": 1},
}


def first_steps(case, folder):
    """This is the measured process. It writes the seconds that each call took to its first step."""
    import raygnn

    seconds = []
    with raygnn.session():
        for number, (width, lr) in enumerate([(64, 0.01), (128, 0.003)]):
            own = {"import": "torch_geometric.nn:GraphSAGE", "args": {"hidden_channels": width, "num_layers": 2}}
            steps, began = [], time.perf_counter()
            raygnn.train(
                "jobs/quickstart.yaml",
                model=own if "own" in case else {"hidden": width},
                overrides=CASES[case] | {"training.lr": lr},
                callbacks=[lambda event, steps=steps: steps.append(time.perf_counter())],
                output=f"{folder}/{number}",
            )
            seconds.append(steps[0] - began)
    Path(folder, "seconds.json").write_text(json.dumps(seconds))


def measure(case, cache):
    from tests.benchmarks.one_host import python  # Not at the top, since it imports Ray, which a cold start must do.
    from tests.benchmarks.peers import ROOT

    with tempfile.TemporaryDirectory() as folder:
        program = f"from tests.benchmarks.sessions import first_steps; first_steps({case!r}, {folder!r})"
        python(ROOT, "-c", program, XDG_CACHE_HOME=cache)
        return json.loads(Path(folder, "seconds.json").read_text())


def main(rounds="3"):
    from tests.benchmarks.harness import Goals

    goals = Goals()
    with tempfile.TemporaryDirectory() as cache:
        measure("one trainer", cache)
        for case in CASES:
            pairs = [measure(case, cache) for _ in range(int(rounds))]
            (cold, again), shares = map(median, zip(*pairs, strict=True)), [again / cold for cold, again in pairs]
            goals.check(
                median(shares) <= GOAL,
                f"{case}: {cold:.1f} s cold, {again:.2f} s again, a share of {median(shares):.3f} "
                f"({min(shares):.3f} to {max(shares):.3f}), goal {GOAL}",
            )
    goals.exit()


if __name__ == "__main__":
    main(*sys.argv[1:])
