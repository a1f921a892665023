"""A generation: one group of workers, from when they connect until one is lost or the group changes."""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Concatenate, ParamSpec, TypeVar

from raygnn.control.calls import Deadline, Future
from raygnn.control.executor import gather
from raygnn.control.membership.pool import WorkerPool
from raygnn.control.network import Network
from raygnn.control.node_agent import NodeAgent
from raygnn.control.workers import GraphAccess, NodeArrays, Partition, Peers, Sampler, ShardConsumer, Trainer
from raygnn.graph.format.store_files import in_place
from raygnn.planning.elastic.membership import ActiveGroup, Member
from raygnn.runs.history import SplitProgress
from raygnn.sampling.schedule.steps import Step
from raygnn.spec.errors import Fault
from raygnn.storage.local_copy import LocalArrays
from raygnn.tasks.metrics import merged
from raygnn.telemetry.metering import Usage
from raygnn.training.messages import MOST_STEPS_QUEUED, Rendezvous, StepReport

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
# Enough is queued that trainers never wait for the driver, and no more, since a resize waits for all of it.
_LEAST_STEPS_QUEUED, _QUEUED_S = 2, 0.25
_STALL_STEPS = 4  # The network is tested after a wait of this many usual steps, and at least a heartbeat timeout.


@dataclass(frozen=True)
class StepResult:
    """A step that every trainer has finished, with its metrics and timings."""

    step: Step
    split_progress: SplitProgress
    usages: list[Usage]
    """What each trainer measured during the step, by rank."""
    state: Future[bytes] | None
    """A trainer's state just after this step, if that was asked for."""


class Generation:
    """Connects a group's workers, sends steps to its trainers, and waits for them while it watches for faults."""

    def __init__(self, number: int, group: ActiveGroup, pool: WorkerPool, poll: Callable[[], None]) -> None:
        self.group, self.number, self._pool, self._poll = group, number, pool, poll
        self._agents = {member.node_id: pool.launcher.links[member.node_id].agent for member in group.trainers}
        self._version, self._step_s = pool.version, math.inf
        self.network = Network(pool, group, poll)

    def form(self) -> None:
        """Connect the workers, and have the trainers join a process group.

        The rendezvous timeout starts only now, however long any worker took to load.
        """
        pool, trainers = self._pool, self.group.trainers
        self.connect()
        place = self.ask_first(Trainer.rendezvous_address, len(self._agents) == 1)
        rendezvous = Rendezvous(place, self.number, len(trainers), pool.deadlines.rendezvous.seconds)
        joining = [pool.trainer(each).call(Trainer.join, rendezvous, rank) for rank, each in enumerate(trainers)]
        self.wait(joining, "join the other trainers", pool.deadlines.rendezvous)

    def connect(self) -> None:
        """Tell samplers and trainers how to reach the graph."""
        pool, group, setup = self._pool, self.group, self._pool.factories.setup
        partitions = {at: pool.partition(each) for at, each in enumerate(group.partitions) if not pool.is_idle(each)}
        for index, partition in partitions.items():
            if self._agents.keys() - {node_id := group.partitions[index].node_id}:
                partition.call(Partition.serve, pool.plans[node_id].tuning.features_on_disk)
        store = None if pool.is_idle(group.store) else pool.store(group.store)
        shared, arrays = self._node_arrays(), self._partition_arrays()
        calls: list[Future[None]] = []
        for trainer, members in zip(group.trainers, group.samplers, strict=True):
            node_id, plan = trainer.node_id, pool.plans[trainer.node_id]
            local = {index: arrays[index] for index, each in enumerate(group.partitions) if each.node_id == node_id}
            graph = GraphAccess(
                setup.manifest,
                local,
                shared[node_id],
                partitions,
                plan.tuning.features_on_disk,
                pool.deadlines.stepping,
                self._agents[node_id],
                self.number,
            )
            samplers = [pool.sampler(member) for member in members if not pool.is_idle(member)]
            calls += [sampler.call(Sampler.connect, graph, setup.schedule) for sampler in samplers]
            peers = Peers(graph, samplers, store, plan.tuning, plan.threads)
            calls.append(pool.consumer(trainer).call(ShardConsumer.connect, peers))
        self.wait(calls, "connect")

    def run(
        self,
        steps: Iterator[Step],
        *,
        until: Callable[[], bool],
        state_after: Callable[[Step], bool] = lambda step: False,
        save_scores_of: Collection[str] = (),
    ) -> Iterator[StepResult]:
        """Queue `steps` on the trainers, and yield each when all have finished it.

        Stop queueing once `until()` is true.

        A step for which `state_after` is true comes with rank 0's state. Learned embeddings must be saved as they are
        just after that step, so in a job that has them, no later step is queued until it has been yielded.
        """
        pool, trainers, now = self._pool, self.group.trainers, self._pool.executor.clock.now
        pauses, last_at = any(pool.factories.setup.learned.widths), now()
        queued: deque[tuple[Step, list[Future[StepReport]], Future[bytes] | None]] = deque()
        while True:
            self.check()
            while len(queued) < self._queue_depth() and not (pauses and queued and queued[-1][2] is not None):
                if until() or (step := next(steps, None)) is None:
                    break
                calls = self.call(trainers, Trainer.run, step, step.split in save_scores_of)
                state = pool.trainer(trainers[0]).call(Trainer.state) if state_after(step) else None
                queued.append((step, calls, state))
            if not queued:
                return
            step, calls, state = queued.popleft()
            reports = self.wait(calls, f"finish {self._name(step)}")
            metric_state = merged(
                [each for report in reports[: 1 if step.learns else None] for each in report.metric_states]
            )
            seconds, last_at = (done_at := now()) - last_at, done_at
            self._step_s = max(1e-6, seconds if math.isinf(self._step_s) else 0.8 * self._step_s + 0.2 * seconds)
            usages = [each.usage for each in reports]
            compute_s = fmean(each.counts.get("compute_s", 0) for each in usages)
            split_progress = SplitProgress(metric_state, seconds, sum(each.remote_bytes for each in usages), compute_s)
            yield StepResult(step, split_progress, usages, state)

    def end(self) -> None:
        """Tell the node agents that this generation is over, which unblocks workers that wait for a lost peer."""
        for agent in self._agents.values():
            agent.call(NodeAgent.end_generation, self.number)

    def call(
        self,
        trainers: Iterable[Member],
        method: Callable[Concatenate[Trainer, _Arguments], _Result],
        /,
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> list[Future[_Result]]:
        return [self._pool.trainer(member).call(method, *args, **kwargs) for member in trainers]

    def ask_all(
        self,
        method: Callable[Concatenate[Trainer, _Arguments], _Result],
        /,
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> list[_Result]:
        """Call every trainer, and return their answers by rank."""
        return self.wait(self.call(self.group.trainers, method, *args, **kwargs), f"answer ({method.__name__})")

    def ask_first(
        self,
        method: Callable[Concatenate[Trainer, _Arguments], _Result],
        /,
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> _Result:
        """Call rank 0, and return its answer."""
        calls = self.call(self.group.trainers[:1], method, *args, **kwargs)
        return self.wait(calls, f"answer ({method.__name__})")[0]

    def wait(self, calls: Sequence[Future[_Result]], doing: str, deadline: Deadline | None = None) -> list[_Result]:
        """Return the calls' values, or raise a `Fault` as soon as a member of the group is lost.

        The default deadline is that of a step. A network link can go silent without closing a connection, so a long
        wait tests the network, and again each time the wait has doubled.
        """
        pool, now = self._pool, self._pool.executor.clock.now
        began, usual_s = now(), self._step_s if math.isfinite(self._step_s) else 0
        patience_s = max(pool.deadlines.heartbeat.seconds, _STALL_STEPS * usual_s)

        def check() -> None:
            nonlocal patience_s
            self.check()
            if now() - began > patience_s:
                self.network.check_trainers()
                patience_s = 2 * (now() - began)

        return gather(pool.executor, calls, doing, deadline or pool.deadlines.stepping, check, self._idle_s)

    def check(self) -> None:
        """Poll the workers, and raise a `Fault` if a member of the group or a trainer's node agent is lost."""
        self._poll()
        pool = self._pool
        if pool.version != self._version:
            self._version = pool.version
            for member in self.group.members:
                pool.require(member)
            if any(pool.launcher.links[node_id].agent is not agent for node_id, agent in self._agents.items()):
                raise Fault("Lost a node's agent")

    def _node_arrays(self) -> dict[str, NodeArrays]:
        """Return each node's shared arrays, by node id. Its first sampler has them, or if that is idle, the store."""
        pool, factories, manifest = self._pool, self._pool.factories, self._pool.factories.setup.manifest
        shared, calls = {}, {}
        for node_id, holder in {each[0].node_id: each[0] for each in reversed(self.group.samplers)}.items():
            wanted = factories.neighbours(pool.plans[node_id])
            if pool.is_idle(holder):
                edges = {index: self._in_store(manifest.structure_files(index)) for index in wanted}
                shared[node_id] = NodeArrays(self._in_store(manifest.seed_files()), edges)
            else:
                access = factories.access(node_id, pool.launcher.workers.get(self.group.store.slot))
                calls[node_id] = pool.sampler(holder).call(Sampler.node_arrays, access, wanted)
        held = self.wait(list(calls.values()), "copy the seeds", pool.deadlines.starting)
        return shared | dict(zip(calls, held, strict=True))

    def _partition_arrays(self) -> dict[int, LocalArrays]:
        pool, manifest = self._pool, self._pool.factories.setup.manifest
        arrays, calls = {}, {}
        for index, member in enumerate(self.group.partitions):
            if pool.is_idle(member):
                arrays[index] = self._in_store(manifest.partition_files(index))
            else:
                calls[index] = pool.partition(member).call(Partition.arrays)
        held = self.wait(list(calls.values()), "name its files", pool.deadlines.starting)
        return arrays | dict(zip(calls, held, strict=True))

    def _in_store(self, files: dict[str, int]) -> LocalArrays:
        return in_place(Path(self._pool.factories.store), self._pool.factories.setup.manifest, files)

    def _queue_depth(self) -> int:
        if not self._pool.executor.has_processes:
            return 1
        return min(MOST_STEPS_QUEUED, _LEAST_STEPS_QUEUED + int(_QUEUED_S / self._step_s))

    def _idle_s(self) -> float:
        calls = [agent.call(NodeAgent.idle_s) for agent in self._agents.values()]
        return min(gather(self._pool.executor, calls, "answer", self._pool.deadlines.heartbeat, self.check))

    def _name(self, step: Step) -> str:
        if step.learns:
            return f"step {self._pool.factories.setup.schedule.number(step)}"
        return f"batch {step.index + 1} of the {step.split} split"
