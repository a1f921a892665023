"""A generation: one group of workers, from when they connect until one is lost or the group changes."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from raygnn.control.calls import Deadline, Future
from raygnn.control.executor import gather
from raygnn.control.membership.pool import WorkerPool
from raygnn.control.network import Network
from raygnn.control.node_agent import NodeAgent
from raygnn.control.ranges import RANGE_S, RangeResult, RangeSizer, StateRequests, StepQueue
from raygnn.control.workers import GraphAccess, NodeArrays, Partition, Peers, Sampler, ShardConsumer, Trainer
from raygnn.graph.format.store_files import in_place
from raygnn.planning.elastic.membership import ActiveGroup, Member
from raygnn.runs.checkpoints.states import SavedState
from raygnn.sampling.schedule.steps import Step
from raygnn.spec.errors import Fault
from raygnn.storage.local_copy import LocalArrays
from raygnn.training.messages import MOST_RANGES_QUEUED, RangeFailed, RangeReport, Rendezvous
from raygnn.training.waits import CHECK_PERIOD_S, Check

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_STALL_STEPS = 4  # The network is tested after a wait of this many usual steps, and at least a heartbeat timeout.
_OVERDUE_S = 2 * RANGE_S
_LEAD_S = 0.5  # A range is queued this long before the one ahead of it should end, since a resize waits for both.


@dataclass(frozen=True)
class _QueuedRange:
    """A range of steps that has been sent to the trainers."""

    steps: list[Step]
    calls: list[Future[RangeReport]]
    state: Callable[[], SavedState] | None
    expected_s: float


class _Overdue(Exception):
    """A range is taking far longer than planned, and a change of the group is waiting for it."""


class Generation:
    """Connects a group's workers, sends ranges of steps to its trainers, and waits while it watches for faults."""

    def __init__(self, number: int, group: ActiveGroup, pool: WorkerPool, poll: Callable[[], None]) -> None:
        self.group, self.number, self._pool, self._poll = group, number, pool, poll
        self._agents = {member.node_id: pool.launcher.links[member.node_id].agent for member in group.trainers}
        self._version, self._step_s = pool.version, 0.0
        self._sizers = defaultdict[str, RangeSizer](RangeSizer)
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
        """Tell samplers and trainers how to reach the graph.

        That names every partition, so it is serialised once for each node, and not for each worker.
        """
        pool, group, setup = self._pool, self.group, self._pool.factories.setup
        partitions = {at: pool.partition(each) for at, each in enumerate(group.partitions) if not pool.is_idle(each)}
        for index, partition in partitions.items():
            node_id = group.partitions[index].node_id
            if any(other != node_id for other in self._agents):
                partition.call(Partition.serve, pool.plans[node_id].tuning.features_on_disk)
        store = None if pool.is_idle(group.store) else pool.store(group.store)
        shared, arrays = self._node_arrays(), self._partition_arrays()
        local = defaultdict[str, dict[int, LocalArrays]](dict)
        for index, member in enumerate(group.partitions):
            local[member.node_id][index] = arrays[index]
        graphs: dict[str, GraphAccess] = {}
        for node_id, agent in self._agents.items():
            graph = GraphAccess(
                setup.manifest,
                local[node_id],
                shared[node_id],
                partitions,
                pool.plans[node_id].tuning.features_on_disk,
                pool.deadlines.stepping,
                agent,
                self.number,
                setup.schedule.stored_sum is not None,
            )
            graphs[node_id] = pool.executor.share(graph)
        calls: list[Future[None]] = []
        for trainer, members in zip(group.trainers, group.samplers, strict=True):
            graph, plan = graphs[trainer.node_id], pool.plans[trainer.node_id]
            samplers = [pool.sampler(member) for member in members if not pool.is_idle(member)]
            calls += [sampler.call(Sampler.connect, graph, setup.schedule) for sampler in samplers]
            peers = Peers(samplers, store, plan.tuning, plan.threads, plan.trainer_memory)
            calls.append(pool.consumer(trainer).call(ShardConsumer.connect, graph, peers))
        self.wait(calls, "connect")

    def run(
        self,
        steps: Iterator[Step],
        *,
        until: Callable[[], bool],
        states: StateRequests | None = None,
        save_scores_of: Collection[str] = (),
    ) -> Iterator[RangeResult]:
        """Queue `steps` on the trainers in ranges, and yield each range when all have finished it.

        Once `until()` is true, stop after the queued ranges. If their steps have become far slower than those that
        sized them, return without them: ending the generation then stops the trainers, as it does after a fault.

        A step after which one of `states` is due ends its range, which comes with rank 0's state.
        """
        now, pauses = self._pool.executor.clock.now, states is not None and states.pauses
        left, queued, last_at = StepQueue(steps), deque[_QueuedRange](), now()

        def has_room() -> bool:
            if not queued:
                return True
            if not self._queues_ahead or len(queued) == MOST_RANGES_QUEUED or (pauses and queued[-1].state):
                return False
            return last_at + sum(each.expected_s for each in queued) - now() <= _LEAD_S

        def refill() -> None:
            while has_room() and not until() and left.next is not None:
                queued.append(self._queue(left, states, save_scores_of))

        def meanwhile() -> None:
            if len(queued[0].steps) > 1 and now() - last_at > _OVERDUE_S and until():
                raise _Overdue
            refill()

        while True:
            self.check()
            refill()
            if not queued:
                return
            oldest = queued[0]
            try:
                reports = self.wait(oldest.calls, f"finish {self._name(oldest.steps)}", meanwhile=meanwhile)
            except _Overdue:
                return
            except RangeFailed as failed:
                yield RangeResult(oldest.steps[: len(failed.report.seconds)], [failed.report], now() - last_at)
                raise failed.error from None
            queued.popleft()
            seconds, last_at = (done_at := now()) - last_at, done_at
            sizer, done = self._sizers[oldest.steps[0].split], oldest.steps[: len(reports[0].seconds)]
            sizer.measure(len(done), max(sum(report.seconds) for report in reports))
            self._step_s = sizer.step_s
            yield RangeResult(done, reports, seconds, oldest.state)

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

    def wait(
        self,
        calls: Sequence[Future[_Result]],
        doing: str,
        deadline: Deadline | None = None,
        meanwhile: Check = lambda: None,
    ) -> list[_Result]:
        """Return the calls' values, calling `meanwhile` now and then. Raise a `Fault` if a member is lost.

        The default deadline is that of a step. A network link can go silent without closing a connection, so a long
        wait tests the network, and again each time the wait has doubled.
        """
        pool, now = self._pool, self._pool.executor.clock.now
        began, patience_s = now(), max(pool.deadlines.heartbeat.seconds, _STALL_STEPS * self._step_s)

        def check() -> None:
            nonlocal patience_s
            self.check()
            meanwhile()
            if now() - began > patience_s:
                self.network.check_trainers()
                patience_s = 2 * (now() - began)

        deadline = deadline or pool.deadlines.stepping
        return gather(pool.executor, calls, doing, deadline, check, self._idle_s, CHECK_PERIOD_S)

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
        shared |= dict(zip(calls, held, strict=True))
        if (home := factories.home) in shared and pool.plans[home].tuning.whole_store:
            others = {at: self._in_store(manifest.partition_files(at)) for at in factories.neighbours(pool.plans[home])}
            shared[home] = NodeArrays(shared[home].targets, others)
        return shared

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

    @property
    def _queues_ahead(self) -> bool:
        """Whether calls run in the background. A local one is cheap, but holds back signals, so it gets one step."""
        return self._pool.executor.has_processes

    def _queue(self, left: StepQueue, states: StateRequests | None, save_scores_of: Collection[str]) -> _QueuedRange:
        """Send the next range to every trainer."""
        assert left.next is not None
        first, sizer, trainers = left.next, self._sizers[left.next.split], self.group.trainers
        most = sizer.size if self._queues_ahead else 1
        steps, wants_state = left.take(most, states.is_due if states else lambda step: False)
        sizer.hand_out(len(steps))
        calls = self.call(trainers, Trainer.run, first, len(steps), first.split in save_scores_of)
        state = states.ask() if states and wants_state else None
        return _QueuedRange(steps, calls, state, len(steps) * sizer.step_s)

    def _idle_s(self) -> float:
        """Return the least time for which no trainer has made progress. Trainers note it only once in a period."""
        calls = [agent.call(NodeAgent.idle_s) for agent in self._agents.values()]
        idle_s = min(gather(self._pool.executor, calls, "answer", self._pool.deadlines.heartbeat, self.check))
        return idle_s - CHECK_PERIOD_S

    def _name(self, steps: Sequence[Step]) -> str:
        first = steps[0]
        number = self._pool.factories.setup.schedule.number(first) if first.learns else first.index + 1
        one, many = ("step", "steps") if first.learns else ("batch", "batches")
        name = f"{one} {number}" if len(steps) == 1 else f"one of {many} {number} to {number + len(steps) - 1}"
        return name if first.learns else f"{name} of the {first.split} split"
