"""One measurement of the driver's CPU time, for `tests.benchmarks.controller`. It also runs on release 42836a8.

Usage: python -m tests.benchmarks.driver_cpu TRAINERS STEPS [STEP_S]

With STEP_S, the trainers stand in for GPUs: after a few real steps, each step sleeps for that long and repeats the last
report. It prints JSON: the milliseconds of CPU, over all of this process's threads, and of wall time in a step.
"""

import contextlib
import io
import json
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from unittest import mock

import raygnn

WARM_UP = 50
_REAL_STEPS = 10


class _Measured(Exception):
    """Ends the job after the last reading."""


def _either(now, in_release):
    """Import a module by the name that this raygnn has for it. An editable install would answer to the other too."""
    is_release = not Path(raygnn.__file__).with_name("control").is_dir()
    return import_module(in_release if is_release else now)


def sleeping_model(in_channels, out_channels, step_s):
    """Return a model, and make the trainer that builds it sleep through its steps."""
    from torch_geometric.nn import GraphSAGE

    trainer = _either("raygnn.training.loop.trainer", "raygnn.training.trainer").Trainer
    learn, reports = trainer.learn, []

    def sleep(self, step):
        if len(reports) < _REAL_STEPS:
            reports.append(learn(self, step))
        else:
            time.sleep(step_s)
        return reports[-1]

    trainer.learn = sleep
    return GraphSAGE(in_channels, 16, 2, out_channels)


def per_step(read, steps, trainers, batch_size, step_s=None, to_the_end=False):
    """Return how much each of `read`'s counters grows in a step, between two `step` events of one epoch.

    With `to_the_end` the job is finished, and `remote` has a step's bytes between nodes.
    """
    log = _either("raygnn.telemetry.events", "raygnn.runs.events").EventLog
    readings, emit, last = [], log.emit, WARM_UP + steps

    def emitting(self, event, **fields):
        if event == "step" and fields["step"] in (WARM_UP, last):
            assert fields["trainers"] == trainers
            readings.append(read())
            if fields["step"] == last and not to_the_end:
                raise _Measured
        emit(self, event, **fields)

    sleeping = {"import": "tests.benchmarks.driver_cpu:sleeping_model", "args": {"step_s": step_s}}
    job = {
        # The epoch goes on, so that the driver is still handing out steps at the last reading.
        "graph": {"synthetic": {"nodes": 4 * last * batch_size, "degree": 10}, "split": {"train": 0.5}},
        "task": {"predict": []},
        "model": sleeping if step_s else {"hidden": 16},
        "training": {"epochs": 1, "batch_size": batch_size, "num_neighbors": [5, 5]},
        "resources": {"trainers": trainers, "samplers": 1, "feature_cache": 0},
        "checkpoints": {"every_s": 3600},
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(log, "emit", emitting),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.suppress(_Measured),
    ):
        run = raygnn.train(job, overrides={"graph.partitions": 2}, output=Path(folder) / "run")
    before, after = readings
    found = {name: (after[name] - before[name]) / steps for name in before}
    return found | {"remote": run.result["epochs"][0]["remote_bytes"] / (2 * last)} if to_the_end else found


def main(trainers, steps, step_s=0):
    from tests.benchmarks.harness import connected_cluster

    def read():
        return {"cpu": 1000 * time.process_time(), "wall": 1000 * time.monotonic()}

    with connected_cluster(*[["--num-cpus=4"]] * 2):
        print(json.dumps(per_step(read, int(steps), int(trainers), 32, float(step_s))))


if __name__ == "__main__":
    main(*sys.argv[1:])
