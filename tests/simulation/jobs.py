"""Run a job on a simulated cluster, through raygnn's public functions, while a test injects faults."""

import functools
import json
import os
import shutil
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pyarrow.parquet as pq

import raygnn
from tests.simulation.cluster import Cluster
from tests.simulation.executor import SimulatedBackend, SimulatedExecutor
from tests.simulation.loop import Process
from tests.simulation.trainer import Behaviour
from tests.support.clusters import events
from tests.support.graphs import make_store, untidy_graph

_TIMEOUT_S = 3600


def make_stores(folder):
    """Return the paths of two stores. The `learned` one has no features, so its partitions have embeddings."""
    plain = untidy_graph()
    graphs = {"plain": plain, "learned": {name: values for name, values in plain.items() if name != "x"}}
    return {name: make_store(folder, graph, partitions=3).path for name, graph in graphs.items()}


@dataclass
class Result:
    """Everything in a run's folder that faults must not change."""

    losses: dict
    """The loss of each step, by its number."""
    last_state: bytes
    best_weights: bytes
    embeddings: list
    epochs: list
    metrics: dict
    predictions: list

    @classmethod
    def of(cls, folder):
        result = json.loads((folder / "result.json").read_text())
        return cls(
            committed_losses(events(folder)),
            max((folder / "checkpoints").glob("*/trainer.safetensors")).read_bytes(),
            (folder / "model/model.safetensors").read_bytes(),
            [pq.read_table(file).to_pylist() for file in folder.glob("model/embeddings/*/*.parquet")],
            [(epoch["loss"], epoch["val"]) for epoch in result["epochs"]],
            result["metrics"],
            pq.read_table(folder / "predictions").to_pylist(),
        )


def committed_losses(log):
    """Check that each step was committed exactly once, unless the run said that it went back before it."""
    losses, last = {}, 0
    for event in log:
        if event["event"] in ("run_started", "resumed", "rolled_back"):
            last = event.get("step", 0)
        elif event["event"] == "step":
            assert event["step"] == last + 1, f"step {event['step']} was committed after step {last}"
            assert losses.setdefault(last := event["step"], event["loss"]) == event["loss"], f"step {last} differs"
    return losses


class SimulatedJob:
    """A job that a test starts, interrupts and restarts, and whose events it waits for."""

    def __init__(self, cluster, store, folder, epochs):
        self.cluster, self.loop, self.output, self.behaviour = cluster, cluster.loop, folder / "run", Behaviour()
        self.spec = {
            "graph": {"store": str(store)},
            "model": {"hidden": 8, "embeddings": 2},
            "training": {"epochs": epochs, "batch_size": 13, "num_neighbors": [3, 2], "shards": 3},
            "resources": {"trainers": {"min": 1, "max": 3}, "device": "cpu", "feature_cache": 0},
            "checkpoints": {"every_steps": 5},
        }
        self.log, self._seen, self._folder = [], 0, folder
        """Every event of every driver."""
        self.driver = self.executor = self._task = self.outcome = None
        self._stack = ExitStack()

    def __enter__(self):
        def backend_for(resources):
            job = self.loop.process.job  # The cluster may have other jobs, which have patched this too.
            return SimulatedBackend(job.executor, job._record)

        for module in ("jobs.execution", "api.predicting", "api.loading", "api.planning"):
            self._stack.enter_context(mock.patch(f"raygnn.{module}.backend_for", backend_for))
        self._stack.enter_context(mock.patch.dict(os.environ, {"XDG_CACHE_HOME": str(self._folder / "cache")}))
        self._stack.callback(self.cluster.close)
        return self

    def __exit__(self, *error):
        with self._stack:
            if self.is_running:
                self.kill_driver()

    def start(self, overrides=None, **keys):
        return self.drive(lambda: raygnn.train(self.spec, overrides=overrides, output=self.output, **keys))

    def drive(self, program):
        """Start a driver that runs `program`."""

        def main():
            try:
                outcome = program()
            except (Exception, KeyboardInterrupt) as error:
                outcome = error
            if driver.is_alive:
                self.outcome, driver.is_alive = outcome, False

        assert not self.is_running
        if self.executor is not None:
            self.executor.disconnect()
        driver = self.driver = Process("driver")
        driver.job = self
        self.executor, self.outcome = SimulatedExecutor(self.cluster, self.behaviour), None
        self._task = self.loop.start_task(driver, main)
        return self.mark()

    @property
    def is_running(self):
        return self.driver is not None and self.driver.is_alive

    def interrupt(self):
        """Interrupt the driver, as Ctrl-C or SIGTERM does."""
        self.loop.interrupt(self._task, KeyboardInterrupt())

    def kill_driver(self):
        """Kill the driver. Its locks and threads end, but whatever it writes on its way out is discarded."""
        self.driver.is_alive, kept = False, self._folder / "as it was"
        if self.output.exists():
            shutil.copytree(self.output, kept)
        self.loop.unwind(self.driver)
        shutil.rmtree(self.output, ignore_errors=True)
        if kept.exists():
            kept.rename(self.output)
        self.executor.disconnect()

    def events(self, kind):
        return [event for event in self.log if event["event"] == kind]

    @property
    def notes(self):
        return "\n".join(event["text"] for event in self.events("note"))

    def mark(self):
        """From now on, `expect` looks at later events only."""
        self._seen = len(self.log)
        return self

    def expect(self, kind, **fields):
        """Let time pass until the next such event."""

        def find():
            while self._seen < len(self.log):
                self._seen += 1
                if (event := self.log[self._seen - 1])["event"] == kind and fields.items() <= event.items():
                    return event
            assert self.is_running, f"the run ended before {kind} {fields}, with {self.outcome!r}"

        return self.loop.run_until(find, _TIMEOUT_S, f"{kind} {fields}")

    def wait(self):
        """Return what the driver's program returned or raised."""
        self.loop.run_until(lambda: not self.is_running, _TIMEOUT_S, "the end of the run")
        return self.outcome

    def finish(self):
        if isinstance(outcome := self.wait(), BaseException):
            raise AssertionError(f"the run failed: {outcome!r}") from outcome
        assert not self.executor.leftovers(), f"left behind: {self.executor.leftovers()}"
        return Result.of(self.output)

    def ends_as_if_undisturbed(self):
        training = self.spec["training"]
        expected = Path(self.spec["graph"]["store"]), training["epochs"], training.get("mode", "sampled")
        return self.finish() == undisturbed(*expected, training["batch_size"])

    def nodes_of(self, role):
        """Return the node of each worker of a role that is alive."""
        return [worker.node.id for worker in self.cluster.workers(role) if worker.is_alive]

    def redone(self):
        """Return how many times a step was run again after a rollback or a resume."""
        steps = [event["step"] for event in self.events("step")]
        return len(steps) - len(set(steps))

    def _record(self, event):
        if self.is_running:
            self.log.append(event)


@functools.cache
def undisturbed(store, epochs, mode="sampled", batch_size=13):
    """Return the result of one trainer on one node."""
    with tempfile.TemporaryDirectory() as name, SimulatedJob(Cluster(cpus=[1]), store, Path(name), epochs) as job:
        return job.start({"resources.trainers": 1, "training.mode": mode, "training.batch_size": batch_size}).finish()
