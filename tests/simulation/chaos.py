"""One job under seeded faults, each at a call of the seed's choosing and often during another's recovery.

To replay a seed with the job's log: python -m tests.simulation.chaos SEED
"""

import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

from raygnn.spec.errors import RunError
from tests.simulation.cluster import Cluster
from tests.simulation.jobs import Result, SimulatedJob, make_stores, undisturbed

EPOCHS, FAULTS_PER_JOB = 6, 12
ODDS = {
    "kill": 10,
    "freeze": 3,
    "stall": 2,
    "hang": 1,
    "kill all trainers": 1,
    "partial all-reduce": 4,
    "drain": 3,
    "lose node": 2,
    "silence node": 2,
    "late node": 2,
    "lose driver": 1,
    "interrupt driver": 1,
}
# Most calls are steps and heartbeats, so the rare ones are waited for by name.
CALLS = (
    *(
        "construct",
        "enter",
        "settle",
        "read",
        "facts",
        "node_arrays",
        "arrays",
        "connect",
        "rendezvous_address",
        "join",
    ),
    *("state", "adopt", "begin", "run", "step", "sample", "leave", "ping", "keep_as_best", "end_generation", "query"),
    *("best_weights", "open_predictions", "return_to_best", "add_scores", "finish_predictions", "usage"),
)
CALLS_WITH_EMBEDDINGS = ("pull", "push", "align", "reset", "write", "take_snapshot", "read_snapshot", "read_best")
_CALL_TIMEOUT_S = 12


class Chaos:
    """One simulated job, and the random faults that a seed injects into it."""

    def __init__(self, seed, stores, folder):
        self._random = choose = random.Random(seed)
        self._store = stores[kind := choose.choice(sorted(stores))]
        self._calls = CALLS + CALLS_WITH_EMBEDDINGS * (kind == "learned")
        self.cluster = Cluster(seed, [choose.choice([0, 1, 2]), *[1] * choose.randint(0, 3)])
        self.cluster.most_nodes = 0  # A driver that starts while there is no node for a trainer then waits for one.
        self.cluster.loop.after(choose.uniform(8, 20), self.cluster.add_node)
        self.job = SimulatedJob(self.cluster, self._store, folder, EPOCHS)
        if seed % 6 == 5:  # Many short steps, so that faults strike inside long ranges.
            self.job.spec["training"] |= {"epochs": 2, "batch_size": 1}
            self.job.spec["checkpoints"]["every_steps"], self.job.behaviour.shard_s = 17, 0.1
        self._settings = {
            "resources.trainers.min": choose.choice([1, 1, 2]),
            "resources.max_failures": 2 * FAULTS_PER_JOB,
            "resources.step_timeout_s": 30,
            "task.inference": choose.choice(["sampled", "layerwise"]),
        }
        self.struck, self._restarted_at = Counter(), 0

    def run(self):
        """Raise `AssertionError` unless the job ends with an undisturbed one's result."""
        training = self.job.spec["training"]
        expected = undisturbed(self._store, training["epochs"], "sampled", training["batch_size"])
        with self.job as job:
            job.start(self._settings)
            while self.struck.total() < FAULTS_PER_JOB and self._is_unfinished():
                self._strike_at_a_call(*self._random.choices(list(ODDS), list(ODDS.values())))
            while self._is_unfinished():
                job.wait()
            found = job.finish()
        differing = [name for name in Result.__annotations__ if getattr(found, name) != getattr(expected, name)]
        assert not differing, f"{differing} differ from an undisturbed run's"
        return self

    def _is_unfinished(self):
        """Tell whether the job still runs, and restart an interrupted driver.

        The only other accepted end is a resumable fault before the driver's first generation has formed.
        """
        job = self.job
        if not job.is_running and isinstance(job.outcome, BaseException):
            is_expected = isinstance(job.outcome, KeyboardInterrupt) or (
                isinstance(job.outcome, RunError) and job.outcome.resumable and not self._has_formed()
            )
            assert is_expected, f"the run failed: {job.outcome!r}"
            self._restart()
        return job.is_running

    def _has_formed(self):
        return any(event["event"] == "training_started" for event in self.job.log[self._restarted_at :])

    def _restart(self):
        self._restarted_at = len(self.job.log)
        self.job.start(self._settings)

    def _strike_at_a_call(self, fault):
        loop, choose, hit = self.cluster.loop, self._random, []
        method, moment = choose.choice(self._calls), choose.choice(["before", "after"])
        if fault == "partial all-reduce":
            method, moment = choose.choice(["all-reduce"] * 4 + ["join"]), "partly summed"
        end = loop.now() + choose.choice([1, 4, _CALL_TIMEOUT_S])

        def matches(worker, called, at):
            return (called, at) == (method, moment) or (loop.now() > end and fault != "partial all-reduce")

        def strike(worker):
            hit.append(self._strike(fault, worker))

        self.cluster.at_call(matches, strike)
        loop.run_until(lambda: hit or not self.job.is_running or loop.now() > end + 5, 3600, "a call")
        self.cluster.clear_traps()
        if hit and hit[0]:
            self.struck[fault] += 1
            print(f"{loop.now():.3f} {fault}: {hit[0]}, waiting for {moment} {method}")
            if fault == "lose driver":
                self.job.kill_driver()
                self._restart()

    def _strike(self, fault, called):
        """Inject a fault. Return the name of what was hit, if there was anything to hit."""
        cluster, choose = self.cluster, self._random
        others = [worker for worker in cluster.workers() if worker.is_running and worker.reservation]
        worker = called if choose.random() < 0.6 or not others else choose.choice(others)
        trainers = [each for each in others if each.name.startswith("trainer") and each.instance]
        if "node" in fault or fault == "drain":
            return self._strike_node(fault, worker.node)
        if "driver" in fault:
            if fault == "interrupt driver":
                self.job.interrupt()
            return self.job.is_running and "the driver"
        if fault == "partial all-reduce":
            worker = choose.choice(trainers or [called])
        if fault == "hang" and trainers:
            (worker := choose.choice(trainers)).instance.is_hung = True
        elif fault in ("freeze", "stall"):
            cluster.freeze(worker, choose.uniform(0.5, 15) if fault == "stall" else float("inf"))
        elif fault in ("hang", "kill all trainers"):
            for each in trainers:
                cluster.kill(each)
            return ", ".join(each.name for each in trainers)
        else:
            cluster.kill(worker)
        return worker.name

    def _strike_node(self, fault, node):
        """Inject a node's fault. A node that goes is replaced some time later, so that the job can end."""
        cluster, choose = self.cluster, self._random
        if fault == "late node":
            return cluster.add_node(slowness=choose.choice([1, 5, 20])).id
        if node is cluster.nodes[0] or not node.is_running or node.is_draining:
            return None
        if fault == "drain":
            cluster.drain(node)
            cluster.loop.after(choose.choice([3, 30, 120]), lambda: cluster.kill_node(node))
        elif fault == "lose node":
            cluster.kill_node(node)
        else:
            cluster.freeze_node(node, choose.choice([5, 14, 40, float("inf")]))
        cluster.loop.after(choose.uniform(0, 60), cluster.add_node)
        return node.id


def run_seed(seed, stores):
    with tempfile.TemporaryDirectory() as name:
        return Chaos(seed, stores, Path(name)).run()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(dict(run_seed(int(sys.argv[1]), make_stores(Path(folder))).struck))
