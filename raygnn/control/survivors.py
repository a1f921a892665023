"""Find out, after a fault, which workers are alive and which trainers have the newest state."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from raygnn.control.calls import Deadline, Future, WorkerLost
from raygnn.control.executor import POLL_PERIOD_S
from raygnn.control.membership.pool import WorkerPool
from raygnn.control.workers import Sampler, ShardConsumer
from raygnn.planning.elastic.membership import Member
from raygnn.spec.errors import Fault
from raygnn.training.messages import TrainerProgress


class Survivors:
    """The progress of the trainers of the last generation that formed. Any other trainer's state may be stale."""

    def __init__(self, pool: WorkerPool, poll: Callable[[], None]) -> None:
        self._pool, self._poll, self._now = pool, poll, pool.executor.clock.now
        self._progress: dict[Member, TrainerProgress | None] = {}

    def reset(self, trainers: Iterable[Member]) -> None:
        self._progress = dict.fromkeys(trainers)

    def collect_progress(self, members: Iterable[Member], deadline: Deadline) -> None:
        """Have the workers leave their generation, and record each trainer's progress.

        Workers that are dead, or do not answer by the deadline, are replaced.
        """
        pool, end = self._pool, self._now() + deadline.seconds
        everyone = filter(pool.has, dict.fromkeys([*members, *self._progress]))
        calls = {self._ask_to_leave(member): member for member in everyone if not pool.is_idle(member)}
        while calls := {call: member for call, member in calls.items() if pool.has(member)}:
            late = self._now() > end
            for call in pool.executor.wait(calls, POLL_PERIOD_S):
                member = calls.pop(call)
                try:
                    progress = call.result("answer", deadline)
                except Fault as error:
                    pool.lose(member, error)
                else:
                    if member in self._progress and isinstance(progress, TrainerProgress):
                        self._progress[member] = progress
            for member in calls.values() if late else ():
                pool.lose(member, WorkerLost(member.slot, str(deadline.passed("it to answer"))))
            self._poll()

    def wait_for_one(self, steps: int, deadline: Deadline) -> None:
        """Wait for any one trainer that has done `steps`. This is for a run that is ending, so nothing is replaced."""
        pool, end = self._pool, self._now() + deadline.seconds
        calls = {pool.consumer(member).call(ShardConsumer.leave): member for member in filter(pool.has, self._progress)}
        self.reset(self._progress)
        while calls and self.most_advanced(steps) is None and (left_s := end - self._now()) > 0:
            for call in pool.executor.wait(calls, left_s):
                member = calls.pop(call)
                with suppress(Fault):
                    self._progress[member] = call.result("answer", deadline)

    def most_advanced(self, steps: int) -> tuple[list[Member], TrainerProgress] | None:
        """Return the trainers that have come furthest, if that is at least `steps`."""
        known = {member: each for member, each in self._progress.items() if each and self._pool.has(member)}
        best = max(known.values(), key=lambda progress: progress.steps, default=None)
        if best is None or best.steps < steps:
            return None
        return [member for member, progress in known.items() if progress.steps == best.steps], best

    def _ask_to_leave(self, member: Member) -> Future[object]:
        """Ask a worker to leave its generation. Partitions and the store belong to none, and are only pinged."""
        match member.role:
            case "trainer":
                return self._pool.consumer(member).call(ShardConsumer.leave)
            case "sampler":
                return self._pool.sampler(member).call(Sampler.leave)
        return self._pool.worker(member).ping()
