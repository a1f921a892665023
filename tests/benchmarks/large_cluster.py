"""The real controller and planner, on 64 simulated nodes of 4 GPUs, with a fault every simulated minute.

Usage: python -m tests.benchmarks.large_cluster [SEED]

`resources` and `checkpoints` have their defaults. A step takes 4 simulated seconds, since shorter ones would cost the
simulator too much. So each step is a range of its own, which is the most that a step can cost the driver.
"""

import contextlib
import gc
import io
import random
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np

from raygnn.control.training import TrainingController
from raygnn.spec.units import GB
from tests.benchmarks.harness import Goals
from tests.simulation.cluster import Cluster
from tests.simulation.jobs import SimulatedJob
from tests.simulation.meter import DriverMeter
from tests.support.graphs import make_store

NODES, GPUS, CPUS, MEMORY = 64, 4, 32, 256 * GB
TRAINERS = NODES * GPUS
EPOCHS, STEPS_IN_EPOCH, STEP_S = 4, 80, 4
FAULT_PERIOD_S, LEAST_FAULTS, RACK = 60, 30, 8
AWAY_S = 40  # until a silent node answers again, or a new one takes a lost one's place


def make_graph(folder):
    """Return a store with a partition for each node and a seed for each shard. One edge in ten may be cut."""
    choose, seeds = np.random.default_rng(0), STEPS_IN_EPOCH * TRAINERS
    nodes = seeds + 2 * TRAINERS
    size, targets = nodes // NODES, np.repeat(np.arange(nodes), 3)
    near = targets // size * size + choose.integers(size, size=len(targets))
    sources = np.where(choose.random(len(targets)) < 0.1, choose.integers(nodes, size=len(targets)), near)
    train, val, test = np.split(choose.permutation(nodes), [seeds, seeds + TRAINERS])
    arrays = {
        "edge_index": np.stack([sources, targets]),
        "x": choose.standard_normal((nodes, 4), np.float32),
        "y": choose.integers(3, size=nodes),
    }
    return make_store(folder, arrays | {"train_idx": train, "val_idx": val, "test_idx": test}, NODES).path


def job_on(cluster, store, folder):
    job = SimulatedJob(cluster, store, folder, EPOCHS)
    training = {"epochs": EPOCHS, "batch_size": TRAINERS, "num_neighbors": [3]}
    job.spec = {"graph": {"store": str(store)}, "task": {"predict": ["test"]}, "training": training}
    job.behaviour.shard_s, job.behaviour.jitter = STEP_S, 0.02
    return job


class Faults:
    """The kinds of fault. Each method strikes, and returns a test of whether the job's events show that it did."""

    def __init__(self, job, seed):
        self._job, self._cluster, self._random = job, job.cluster, random.Random(seed)
        self.kinds = {
            "a trainer is killed": lambda: self._kill("trainer"),
            "a node dies": lambda: self._kill_nodes(1),
            "a sampler is killed": lambda: self._kill("sampler"),
            "a trainer freezes": lambda: self._freeze("trainer"),
            "a node is silent, and comes back": lambda: self._silence_nodes(1),
            "a partition is killed": lambda: self._kill("partition"),
            "a node is drained": self._drain,
            "a sampler freezes": lambda: self._freeze("sampler"),
            f"{RACK} nodes die": lambda: self._kill_nodes(RACK),
            "a node's agent is killed": self._kill_agent,
            "a partition freezes": lambda: self._freeze("partition"),
            f"{RACK} nodes are silent, and come back": lambda: self._silence_nodes(RACK),
            "a node is cut off from the others": self._cut_off,
        }

    def _kill(self, role):
        self._cluster.kill(worker := self._worker(role))
        return self._loss_of([worker])

    def _freeze(self, role):
        self._cluster.freeze(worker := self._worker(role))
        return self._loss_of([worker])

    def _kill_agent(self):
        self._cluster.kill(agent := self._worker("agent"))
        return self._note(f"Replacing the agent on node {agent.node.id}")

    def _kill_nodes(self, count):
        nodes = self._nodes(count)
        for node in nodes:
            self._replace(node, 0)
        return self._loss_of(self._trainers_on(nodes))

    def _silence_nodes(self, count):
        nodes = self._nodes(count)
        for node in nodes:
            self._cluster.freeze_node(node, AWAY_S)
        return self._loss_of(self._trainers_on(nodes))

    def _drain(self):
        (node,) = self._nodes(1)
        self._cluster.drain(node)
        self._replace(node, 30)
        return self._note(f"Node {node.id} is being drained")

    def _cut_off(self):
        (node,) = self._nodes(1)
        self._cluster.cut([node], [other for other in self._cluster.nodes if other is not node])
        self._replace(node, FAULT_PERIOD_S)
        return self._note(f"The network between node {node.id} and")

    def _replace(self, node, after_s):
        self._job.loop.after(after_s, lambda: self._cluster.kill_node(node))
        self._job.loop.after(AWAY_S, lambda: self._cluster.add_node(CPUS))

    def _worker(self, role):
        workers = self._cluster.workers(role)
        return self._random.choice([each for each in workers if each.is_running and each.instance])

    def _nodes(self, count):
        """Choose among the nodes whose trainers all work, other than the driver's."""
        nodes = [node for node in self._cluster.nodes[1:] if len(self._trainers_on([node])) == GPUS]
        return self._random.sample([node for node in nodes if node.is_running], count)

    def _trainers_on(self, nodes):
        return [each for each in self._cluster.workers("trainer") if each.node in nodes and each.instance]

    def _loss_of(self, workers):
        return lambda: {each.pid for each in workers} <= {event["pid"] for event in self._job.events("actor_lost")}

    def _note(self, text):
        before = self._job.notes.count(text)
        return lambda: self._job.notes.count(text) > before


@dataclass(frozen=True)
class Reading:
    """The simulated time, with the driver's CPU time and its calls so far."""

    at: float
    cpu_s: float
    calls: int

    def __sub__(self, other):
        return Reading(self.at - other.at, self.cpu_s - other.cpu_s, self.calls - other.calls)


class FaultyRun:
    """Runs the job under faults, and takes readings at each fault, each step, and the start of each generation."""

    def __init__(self, job, seed):
        self.job, self.faults, self.steps, self.starts = job, [], [], []
        self._kinds = list(Faults(job, seed).kinds.items())
        with (
            DriverMeter(job) as self._meter,
            self._reading_after("_start_work", self.starts),
            self._reading_after("_commit", self.steps),
        ):
            job.start().expect("step")
            job.loop.after(FAULT_PERIOD_S, self._strike)
            self.result = job.finish()

    def recoveries(self):
        """Return, for each fault, its kind and the cost until the next generation began to work."""
        return [
            (kind, next(start for start in self.starts if start.at > struck.at) - struck)
            for kind, struck, _ in self.faults
        ]

    def _read(self):
        return Reading(self.job.loop.now(), self._meter.cpu_s, self._meter.calls.total())

    def _reading_after(self, name, readings):
        def read(*args, method=getattr(TrainingController, name)):  # noqa: B008
            value = method(*args)
            readings.append(self._read())
            return value

        return mock.patch.object(TrainingController, name, read)

    def _strike(self):
        if self.job.is_running and not self.job.events("trained"):
            kind, strike = self._kinds[len(self.faults) % len(self._kinds)]
            self.faults.append((kind, self._read(), strike()))
            self.job.loop.after(FAULT_PERIOD_S, self._strike)


def report(run, expected, goals):
    job, recoveries = run.job, run.recoveries()
    trainers = [event["trainers"] for event in job.events("step")]
    nodes = len(job.events("planned")[0]["nodes"])
    total = run.steps[-1] - run.starts[0]
    goals.check(
        trainers[0] == TRAINERS and nodes == NODES and total.at >= LEAST_FAULTS * FAULT_PERIOD_S,
        f"{trainers[0]} trainers on {nodes} nodes ran {len(trainers)} steps in {total.at / 60:.1f} simulated minutes",
    )
    struck = sum(has_struck() for _, _, has_struck in run.faults)
    goals.check(
        struck == len(run.faults) >= LEAST_FAULTS, f"of {len(run.faults)} faults, one a minute, {struck} struck"
    )
    goals.check(run.result == expected, "every loss, the state and the predictions are those of an undisturbed run")
    goals.check(not job.redone(), f"{job.redone()} committed steps were repeated")
    times = [cost.at for _, cost in recoveries]
    goals.check(
        max(times) < FAULT_PERIOD_S,
        f"training went on {median(times):.1f} s after a fault at the median, and {max(times):.1f} s at worst",
    )
    for kind in dict(recoveries):
        print(f"         {kind}: {', '.join(f'{cost.at:.1f}' for each, cost in recoveries if each == kind)} s")
    training_s = sum(event["wall_s"] for event in job.events("timing"))
    print(
        f"       {training_s / total.at:.0%} of the time went into steps that were committed. "
        f"{sum(count < TRAINERS for count in trainers)} steps lacked trainers, so that some took two shards. "
        f"The job had {len(run.steps) * STEP_S / total.at:.0%} of an undisturbed one's speed"
    )
    lost = sum(event["role"] == "partition" for event in job.events("actor_lost"))
    started = sum(event["role"] == "partition" for event in job.events("actor_ready")) - NODES
    print(f"       {lost} partitions were lost, and {started} were started again or moved")
    steps = [after - before for before, after in zip(run.steps, run.steps[1:], strict=False)]
    for name, costs in (("step", steps), ("recovery", [cost for _, cost in recoveries])):
        cpu_ms, calls = [1000 * each.cpu_s for each in costs], [each.calls for each in costs]
        worst = f", and at worst {max(cpu_ms):.0f} ms and {max(calls):,}" * (name == "recovery")
        print(f"       the median {name} took the driver {median(cpu_ms):.0f} ms and {median(calls):,.0f} calls{worst}")
    print(f"       in all, it used {total.cpu_s / total.at:.1%} of a core. Ray's own cost is in none of these")


def main(seed=0):
    goals, began = Goals(), time.process_time()
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(io.StringIO()):
        gc.set_threshold(100_000)  # The heap is that of 600 processes, and the driver would be charged for scanning it.
        store = make_graph(folder := Path(name))
        with job_on(Cluster(seed, [CPUS], MEMORY, 1), store, folder / "undisturbed") as job:
            job.behaviour.shard_s = STEP_S / TRAINERS
            expected = job.start({"training.shards": TRAINERS}).finish()
        with job_on(Cluster(seed, [CPUS] * NODES, MEMORY, GPUS), store, folder / "faulty") as job:
            run = FaultyRun(job, seed)
    report(run, expected, goals)
    print(f"       the simulation took {time.process_time() - began:.0f} s of CPU")
    goals.exit()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
