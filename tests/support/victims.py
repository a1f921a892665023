"""A job that runs as a user would run it, while a test does it harm."""

import json
import os
import re
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import safetensors.numpy
import yaml

import raygnn
from tests.support.clusters import BIN, events, wait_for
from tests.support.graphs import save_arrays, untidy_graph

NODE = ["--num-cpus=1", f"--memory={5 * 2**30}"]
LOCALLY = {"resources.executor": "local"}


@dataclass
class Result:
    losses: dict
    """By step. One that was done twice must have had the same loss."""
    last_weights: dict
    best_weights: dict
    epochs: list
    metrics: dict
    predictions: list
    embeddings: list

    @classmethod
    def of(cls, folder):
        losses, run = {}, raygnn.load_run(folder)
        for step in events(folder, "step"):
            assert losses.setdefault(step["step"], step["loss"]) == step["loss"]
        files = max((folder / "checkpoints").glob("*/trainer.safetensors")), folder / "model/model.safetensors"
        last, best = ({name: value.tolist() for name, value in safetensors.numpy.load_file(f).items()} for f in files)
        epochs = [(epoch["loss"], epoch["val"]) for epoch in run.result["epochs"]]
        learned = [pq.read_table(file).to_pylist() for file in sorted(folder.glob("model/embeddings/*/*.parquet"))]
        return cls(losses, last, best, epochs, run.metrics, run.predictions.to_arrow().to_pylist(), learned)


class Victim:
    """It trains slowly, and until `finish`, however long the harm takes."""

    def __init__(self, folder, python=()):
        """`python` is the command that runs the script `raygnn`, if that is not to run itself."""
        self._python = python
        self.output, self._orders, self._folder, self.process = folder / "run", folder / "orders", folder, None
        self._orders.mkdir()
        self.order("slowly")
        job = {
            "graph": {"arrays": str(save_arrays(folder / "input", untidy_graph())), "partitions": 3},
            "model": {"import": "tests.support.models:Steered", "args": {"orders": str(self._orders)}},
            "training": {"epochs": 10**5, "batch_size": 13, "num_neighbors": [3, 2], "lr": 0.01, "shards": 3},
            "resources": {"trainers": {"min": 1, "max": 3}, "device": "cpu", "feature_cache": 0},
            "checkpoints": {"every_steps": 10},
            "output": str(self.output),
        }
        self.job = folder / "job.yaml"
        self.job.write_text(yaml.safe_dump(job))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self.process is not None:
            self.process.kill()
            self.process.wait(30)
            print(self.log)

    def start(self, *overrides):
        def as_in_a_terminal():
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell's background jobs ignore it.

        with (self._folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [*self._python, BIN / "raygnn", "run", self.job, *overrides],
                stdout=log,
                stderr=log,
                preexec_fn=as_in_a_terminal,
                env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
            )
        self.mark()
        return self

    @property
    def log(self):
        return (self._folder / "log").read_text()

    def events(self, kind=None):
        return events(self.output, kind)

    def mark(self):
        """From now on, `expect` looks at later events only."""
        self._seen = len(self.events())

    def expect(self, kind, timeout_s=120, **fields):
        """Wait for the next such event."""

        def find():
            ended = self.process.poll() is not None
            for index, event in list(enumerate(self.events()))[self._seen :]:
                if event["event"] == kind and fields.items() <= event.items():
                    self._seen = index + 1
                    return event
            assert not ended, f"the run ended before {kind} {fields}"

        return wait_for(find, f"{kind} {fields}", timeout_s)

    def actors(self, role=None):
        """Those that are alive, by name."""
        alive = (event for event in self.events("actor_ready") if is_alive(event["pid"]))
        return {event["name"]: event for event in alive if role in (None, event["role"])}

    def strike(self, *names, number=signal.SIGKILL):
        """Return their process ids."""
        pids = [self.actors()[name]["pid"] for name in names]
        self.mark()
        for pid in pids:
            os.kill(pid, number)
        return pids

    def was_lost(self, *pids):
        def lost():
            return set(pids) <= {event["pid"] for event in self.events("actor_lost")}

        return wait_for(lambda: lost() and not any(map(is_alive, pids)), f"the loss of {pids}")

    def order(self, text):
        (self._orders / text).touch()

    def cancel(self, text):
        (self._orders / text).unlink()

    def held(self, place, count=1):
        def pids():
            found = [int(file.name.split()[-1]) for file in self._orders.glob(f"held {place} *")]
            return found if len(found) >= count else None

        return wait_for(pids, f"{count} trainers to be held at {place}")

    def wait(self, status):
        assert self.process.wait(300) == status
        # Python prints one for an actor that Ray ends while it happens to be in a destructor of Ray's.
        assert "Traceback" not in re.sub(r"Exception ignored in: <function \w+\.__del__ .*\n.*Traceback", "", self.log)

    def finish(self):
        """Stop it, and have the local executor finish its epoch and do another. Return that, and a calm run."""
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGTERM)
            self.wait(75)
        self.cancel("slowly")
        keys = LOCALLY | {"training.epochs": max(step["epoch"] for step in self.events("step")) + 1}
        calm = raygnn.train(self.job, overrides=keys | {"checkpoints.every_steps": None}, output=self._folder / "calm")
        return Result.of(raygnn.train(self.job, overrides=keys).path), Result.of(calm.path)

    def redone(self):
        steps = [event["step"] for event in self.events("step")]
        return len(steps) - len(set(steps))

    def status(self):
        return json.loads((self.output / "result.json").read_text())["status"]


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
