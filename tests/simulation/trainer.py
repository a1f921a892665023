"""A simulated trainer without torch. Its weights are a hash chain of its steps and all their inputs.

So a step that is skipped, repeated or made from another state, sample or embedding changes every later loss.
"""

import hashlib
import itertools
import json
import math
from collections import defaultdict, deque
from dataclasses import dataclass

import numpy as np
import safetensors.numpy

from raygnn.control.node_agent import NodeAgent
from raygnn.control.workers import Sampler, Store
from raygnn.embeddings.settings import BEST
from raygnn.runtime.workers.ranges import RangeRunner
from raygnn.spec.errors import CollectiveError, Fault, TimedOut
from raygnn.spec.units import MB
from raygnn.tasks.metrics import MetricState
from raygnn.training.messages import MOST_STEPS_QUEUED, KernelReport, StepReport, TrainerFacts, TrainerProgress
from raygnn.training.waits import CHECK_PERIOD_S
from tests.simulation.loop import Signal


@dataclass
class Behaviour:
    """The time and memory that simulated trainers take, and what goes wrong in them."""

    shard_s: float = 0.3
    jitter: float = 0.5
    """The share by which a shard may take more or less than `shard_s`."""
    peak_bytes: int = 300 * MB
    settled_bytes: int = 300 * MB
    diverges_at: int | None = None
    """The one step whose loss is NaN."""


def digest(*parts):
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


def fraction(text):
    return int(text[:6], 16) / 2**24


def total_of(parts):
    """Return what stands for the sum of the ranks' gradients, each of which has them by shard."""
    return digest(sorted(item for part in parts for item in part.items()))


class Collective:
    """One all-reduce. The ranks get its sum one after another, so a rank that dies can leave others without it."""

    def __init__(self):
        self.parts, self.workers, self.delivered = {}, {}, set()
        self.arrivals, self.total = defaultdict(Signal), None

    def deliver(self, loop):
        self.total = total_of(self.parts.values())

        def to(rank):
            if all(worker.is_running for worker in self.workers.values()):
                self.delivered.add(rank)
                self.arrivals[rank].notify()
            elif all(worker.is_alive for worker in self.workers.values()):
                loop.after(0.5, lambda: to(rank))

        for rank in self.parts:
            loop.after(loop.random.uniform(0, 0.01), lambda rank=rank: to(rank))


class Trainer:
    """A simulated `control.workers.Trainer`."""

    def __init__(self, cluster, process, setup, behaviour):
        self._cluster, self._loop, self._process, self._behaviour = cluster, cluster.loop, process, behaviour
        self._setup, self._schedule = setup, setup.schedule
        self._chain, self._steps, self._recent = "new", 0, deque(maxlen=MOST_STEPS_QUEUED)
        self._best, self._best_epoch, self._is_at_best = None, 0, False
        self._graph = self._peers = self._group = self._step_range = self._ranges = None
        self.is_hung = False
        self.running = None
        """The latest step that it began, that step's place in its range, and the range's length."""

    def facts(self):
        device = "cuda" if self._process.node.resources["GPU"] else "cpu"
        return TrainerFacts(device, self._setup.precision, 1, 1000, 8, 4000)

    def kernels(self):
        return KernelReport("host", [], None)

    def growth(self):
        return None

    def connect(self, graph, peers):
        self._graph, self._peers, self._samplers = graph, peers, itertools.cycle(peers.samplers)
        self._ranges = RangeRunner(graph, self._loop.now)

    def make_room(self, tuning):
        pass

    def rendezvous_address(self, one_node):
        return str(self._process.pid)

    def join(self, rendezvous, rank):
        self._group, self._rank, self._sums = rendezvous, rank, itertools.count()
        if not self._process.node.is_reachable and rendezvous.trainers > 1:
            raise CollectiveError("A trainer could not join the others")
        self._sum({}, rendezvous.timeout_s, "join")

    def leave(self):
        if (failure := self._ranges and self._ranges.failure) and not isinstance(failure, Fault):
            raise failure
        self._graph = self._peers = self._group = self._step_range = None
        return TrainerProgress(self._steps, list(self._recent))

    def obstacle_to_layers(self):
        return None

    def begin(self, step_range):
        self._step_range = step_range.steps(self._schedule)

    def usage(self):
        return {}

    def run(self, first, count, save_scores):
        def run_step(step):
            assert step == next(self._step_range), "steps must follow the range given to begin"
            self.running = step, step.index - first.index, count
            self._cluster.reach(self._process, "step", "before")
            return self._learn(step) if step.learns else self._evaluate(step, save_scores)

        return self._ranges.run(first, count, run_step)

    def state(self, file):
        recent = [(metric_state.seeds, metric_state.loss) for metric_state in self._recent]
        return json.dumps([self._chain, self._steps, recent, self._best, self._best_epoch]).encode()

    def adopt(self, state):
        self._chain, self._steps, recent, self._best, self._best_epoch = json.loads(state)
        self._recent, self._is_at_best = deque((MetricState(*each) for each in recent), MOST_STEPS_QUEUED), False

    def keep_as_best(self, epoch):
        if epoch != self._best_epoch:
            self._best, self._best_epoch = self._chain, epoch

    def start_from(self, weights):
        self._chain = safetensors.numpy.load(weights)["chain"].tobytes().decode()

    def take_as_best(self, weights):
        self._best = safetensors.numpy.load(weights)["chain"].tobytes().decode()

    def return_to_best(self):
        self._chain, self._is_at_best = self._best, True

    def best_weights(self, file):
        return safetensors.numpy.save({"chain": np.frombuffer(self._best.encode(), np.uint8)})

    def _learn(self, step):
        number, graph, gradients, pushes = self._schedule.number(step), self._graph, {}, []
        assert number == self._steps + 1, "a step was skipped or repeated"
        for shard in self._shards(step):
            gradients[shard], _, pulled = self._forward(step, shard)
            for owner, rows in pulled.items():
                change = {0: (rows[0], np.full_like(rows[1], fraction(gradients[shard]) - 0.5))}
                pushes.append(graph.push(owner, number, shard, change))
        total = self._sum(gradients, self._setup.wait_s, "all-reduce")
        if any(self._setup.learned.widths):
            for wait in pushes:
                wait()
            self._sum({}, self._setup.wait_s, "all-reduce")
        self._chain, self._steps = digest(self._chain, total), number
        loss = math.nan if number == self._behaviour.diverges_at else fraction(self._chain)
        self._recent.append(MetricState(self._schedule.size(step), loss))
        return StepReport([self._recent[-1]])

    def _evaluate(self, step, save_scores):
        metric_states, classes = [], len(self._setup.manifest.targets.classes)
        for shard in self._shards(step):
            output, rows, _ = self._forward(step, shard)
            scores = np.random.default_rng(int(output, 16)).dirichlet(np.ones(classes), len(rows)).astype(np.float32)
            kept = {"rows": rows, "y": rows % classes, "predicted": scores.argmax(axis=1)}
            metric_states += [MetricState(len(rows), fraction(output), (kept,))] * (step.split in ("val", "test"))
            if save_scores:
                self._graph.waiter(self._peers.store.call(Store.add_scores, step.split, rows, scores), "save")()
        return StepReport(metric_states)

    def _shards(self, step):
        return self._schedule.shards_of(step, self._rank, self._group.trainers)

    def _forward(self, step, shard):
        """Return a hash of the weights and the inputs, the seeds' rows, and by partition what was pulled."""
        graph, schedule = self._graph, self._schedule
        if self._setup.is_full_graph:
            rows = step.index * schedule.batch_size + np.arange(schedule.size(step))[schedule.slice_of(step, shard)]
            nodes = np.empty(0, np.int64)
        else:
            sample = graph.waiter(next(self._samplers).call(Sampler.sample, step, shard), f"sample shard {shard}")()
            rows, nodes = sample.seeds.rows, np.unique(sample.subgraph.nodes[0].n_id)
        pulled, version = {}, BEST if self._is_at_best else self._steps
        if any(self._setup.learned.widths):
            owners = np.searchsorted(graph.manifest.node_types[0].offsets, nodes, "right") - 1
            for owner in np.unique(owners).tolist():
                pulled[owner] = nodes[owners == owner], graph.pull(owner, version, {0: nodes[owners == owner]})()[0]
        self._compute()
        return digest(self._chain, nodes.tobytes(), [values.tobytes() for _, values in pulled.values()]), rows, pulled

    def _compute(self):
        jitter = self._behaviour.jitter
        end = self._loop.now() + self._behaviour.shard_s * self._loop.random.uniform(1 - jitter, 1 + jitter)
        while self._setup.is_full_graph and end - self._loop.now() > 1:
            self._loop.sleep(1)
            self._graph.agent.call(NodeAgent.note_work)
            self._graph.check()
        self._loop.sleep(math.inf if self.is_hung else end - self._loop.now())

    def _sum(self, parts, timeout_s, name):
        group, loop = self._group, self._loop
        if group.trainers == 1:
            return total_of([parts])
        key = group.place, group.generation, next(self._sums)
        collective, end = self._cluster.collectives.setdefault(key, Collective()), loop.now() + timeout_s
        collective.parts[self._rank], collective.workers[self._rank] = parts, self._process
        if len(collective.parts) == group.trainers:
            del self._cluster.collectives[key]
            if not self._cluster.is_cut(*(worker.node.id for worker in collective.workers.values())):
                collective.deliver(loop)
        arrival = collective.arrivals[self._rank]
        while not loop.wait_for(lambda: self._rank in collective.delivered, [arrival], CHECK_PERIOD_S):
            if any(not peer.is_alive and peer.node.is_running for peer in collective.workers.values()):
                raise CollectiveError("An all-reduce between the trainers failed: a connection was closed")
            self._graph.check()
            if loop.now() > end:
                raise TimedOut(f"Waited {timeout_s:g} s for the other trainers")
        if len(collective.delivered) < group.trainers:
            self._cluster.reach(self._process, name, "partly summed")
        return collective.total
