"""Users' modules on one trainer, as medians of alternating runs. It needs the git history.

Usage: python -m tests.benchmarks.user_models [imported] [residual] [--nodes N] [--repeats N]

`imported` is PyG's own `GraphSAGE` by `import`, against the built-in one. `residual` is a module with per-node norms
and residuals, against the same module in the last release. All have 3 layers of 128, no dropout, fan-outs of 15, 10
and 5, and 1,024 seeds a step. The release's steps take seconds and are all alike, so its epochs have only a few.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from tests.benchmarks.harness import Goals, epoch_s, in_turn
from tests.benchmarks.one_host import run_job, store_of
from tests.benchmarks.peers import ROOT, reference_arrays, released, with_fewer_seeds

HIDDEN, LAYERS, BATCH_SIZE, EPOCHS, FEW_STEPS, COMPARED_STEPS = 128, 3, 1024, 6, 4, 8
MOST_SLOWER, LEAST_FASTER, FIRST_TOLERANCE, LATER_TOLERANCE = 1.25, 4, 1e-6, 1e-3


def job(store, model):
    return {
        "graph": {"store": store},
        "model": model,
        "training": {"epochs": EPOCHS, "batch_size": BATCH_SIZE, "num_neighbors": [15, 10, 5]},
        "resources": {"trainers": 1, "device": "cpu"},
    }


def check_losses(goals, name, runs, others):
    """The runs of a round have the same random seed, and so the same weights and samples.

    Only the first step must agree to rounding. Adam's first update is the gradient's sign times the learning rate, so
    a gradient near zero that comes out with the other sign moves its weight by a whole step.
    """
    ours, theirs = (
        np.array([[event["loss"] for event in run["events"] if event["event"] == "step"] for run in each])
        for each in (runs, others)
    )
    errors = np.abs(ours / theirs - 1)[:, :COMPARED_STEPS]
    for what, error, goal in (("first", errors[:, 0].max(), FIRST_TOLERANCE), ("later", errors.max(), LATER_TOLERANCE)):
        goals.check(error <= goal, f"{name}: the {what} losses differ by {error:.1e} of their size, goal {goal:.0e}")


def imported(goals, options, folder):
    store = store_of(reference_arrays(options.nodes), folder / "store")
    models = {
        "the built-in GraphSAGE": {"name": "sage", "hidden": HIDDEN, "layers": LAYERS, "dropout": 0},
        "PyG's GraphSAGE": {
            "import": "torch_geometric.nn:GraphSAGE",
            "args": {"hidden_channels": HIDDEN, "num_layers": LAYERS},
        },
    }
    runs = in_turn({name: partial(run_job, job(store, model)) for name, model in models.items()}, options.repeats)
    built_in, by_import = (epoch_s(*each) for each in runs.values())
    text = f"PyG's GraphSAGE by import: {by_import:.2f} s an epoch against the built-in's {built_in:.2f} s"
    goals.check(by_import <= MOST_SLOWER * built_in, f"{text}, {by_import / built_in:.2f} times, goal {MOST_SLOWER}")
    for name, each in runs.items():
        goals.check_plans(name, each)


def residual(goals, options, folder):
    name, arrays = "the residual module", with_fewer_seeds(options.nodes, FEW_STEPS * BATCH_SIZE, folder / "arrays")
    model = {"import": "residual_net:ResidualNet", "args": {"width": HIDDEN, "layers": LAYERS, "dropout": 0}}

    def runner(source, store):
        trained = job(store_of(arrays, folder / store, source), model)
        return partial(run_job, trained, source=source, beside=[Path(__file__).with_name("residual_net.py")])

    runners = {name: runner(ROOT, "store"), f"{name} in the release": runner(released(), "released")}
    ours, theirs = in_turn(runners, options.repeats).values()
    now, before = epoch_s(*ours), epoch_s(*theirs)
    text = f"{name}: {now:.2f} s an epoch against the release's {before:.2f} s"
    goals.check(LEAST_FASTER * now <= before, f"{text}, {before / now:.2f} times faster, goal {LEAST_FASTER}")
    check_losses(goals, f"{name} against the release", ours, theirs)
    goals.check_plans(name, ours)


if __name__ == "__main__":
    goals, cases, parser = Goals(), {"imported": imported, "residual": residual}, argparse.ArgumentParser(__doc__)
    parser.add_argument("cases", nargs="*", default=cases)
    parser.add_argument("--nodes", type=int, default=150_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for case in options.cases:
        with tempfile.TemporaryDirectory() as scratch:
            cases[case](goals, options, Path(scratch))
    goals.exit()
