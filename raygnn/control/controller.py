"""The driver's loop, as a state machine. It hands out ranges of steps, and never touches graph data.

This module has what training, prediction and loading share: forming generations, and recovering from a fault.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import Enum

from raygnn.control.calls import Deadline
from raygnn.control.executor import POLL_PERIOD_S
from raygnn.control.generation import Generation
from raygnn.control.membership.pool import WorkerPool
from raygnn.control.survivors import Survivors
from raygnn.planning.elastic.membership import ActiveGroup, Member, should_regroup
from raygnn.spec.errors import Fault, GaveUp, TimedOut
from raygnn.telemetry.events import EventLog

PollCluster = Callable[[], str | GaveUp | None]
"""Is called often, to follow the cluster.

Returns why the job cannot get its minimum of workers, or None. Once it has waited too long, it returns the error.
"""


class State(Enum):
    """The controller's states. Each value describes its state, continuing the name."""

    WAITING = "for enough workers to be ready"
    FORMING = "a generation, whose trainers all get the same state"
    TRAINING = "one epoch, or what is left of it"
    CONCLUDING = "the last checkpoint and the model"
    PREDICTING = "and the final evaluation"
    SERVING = "batches to the user's own training loop"
    DISBANDING = "a generation, after a fault or for a better one"
    FINISHED = "with everything written"


class Controller(ABC):
    """Waits for workers, forms a generation, and forms a new one after a fault or when the group should change.

    Subclasses add the states that do the work.
    """

    def __init__(self, pool: WorkerPool, poll_cluster: PollCluster, events: EventLog) -> None:
        self.state = State.WAITING
        self._pool, self._poll_cluster, self._events = pool, poll_cluster, events
        self._schedule, self._now = pool.factories.setup.schedule, pool.executor.clock.now
        self._transitions = {State.WAITING: self._wait, State.FORMING: self._form, State.DISBANDING: self._disband}
        self._survivors = Survivors(pool, self._poll)
        self._generation: Generation | None = None
        self._generations = 0
        self._fault: Fault | None = None
        self._obstacle: str | GaveUp | None = None
        self._polled_at, self._failures_before = 0.0, 0
        self._best_group: tuple[int, ActiveGroup | str] = -1, ""
        self._better_since: float | None = None

    def run(self) -> None:
        while self.state is not State.FINISHED:
            self.advance()

    def advance(self) -> None:
        """Make one transition."""
        try:
            self.state = self._transitions[self.state]()
        except Fault as fault:
            self._fault, self.state = fault, State.DISBANDING

    @property
    def generation(self) -> Generation:
        assert self._generation is not None
        return self._generation

    @abstractmethod
    def _prepare_generation(self, generation: Generation) -> None:
        """Give every trainer the same state, and form the generation."""

    @abstractmethod
    def _start_work(self) -> State:
        """Return the state in which a generation that has formed goes to work."""

    @property
    def _committed_steps(self) -> int:
        return 0

    def _before_waiting(self) -> None:
        """Called before the job waits for workers, or drops some. A subclass may save a checkpoint here."""
        return

    def _on_change(self) -> None:
        """Called between ranges of steps when the members have changed."""
        return

    def _wait(self) -> State:
        """Wait until the ready workers can form a group.

        A deadline runs only while the cluster has no room for the minimum. Starting workers have their own deadline.
        """
        pool, told = self._pool, False
        if isinstance(pool.best_group(), str):
            self._before_waiting()
            pool.retire(keep=[member for member in pool.members if member.leaving == "moved"])
        while isinstance(pool.best_group(), str):
            pool.poll(POLL_PERIOD_S)
            self._poll()
            if isinstance(self._obstacle, GaveUp):
                raise self._obstacle
            if self._obstacle is not None and not told:
                self._events.emit("waiting", step=self._committed_steps, reason=self._obstacle)
                told = True
        return State.FORMING

    def _form(self) -> State:
        pool, group = self._pool, self._pool.best_group()
        if isinstance(group, str):
            return State.WAITING
        self._generations, self._failures_before = self._generations + 1, pool.failures.total
        generation = self._generation = Generation(self._generations, group, pool, self._poll)
        self._prepare_generation(generation)
        pool.last_group, self._better_since = group, None
        pool.retire(keep=group.members)
        return self._start_work()

    def _disband(self) -> State:
        """End the generation, and find out which workers are alive and how far the trainers have come.

        If a step has timed out, workers that are still silent get only one more heartbeat timeout to answer.
        """
        pool, fault, self._fault = self._pool, self._fault, None
        self.generation.end()
        deadline = pool.deadlines.stepping
        if isinstance(fault, TimedOut):
            deadline = Deadline(pool.deadlines.heartbeat.seconds, deadline.setting)
            pool.failures.note(fault)
            self._events.say(str(fault))
        self._survivors.collect_progress(self.generation.group.members, deadline)
        if fault is not None and pool.failures.total == self._failures_before:
            self._recover_without_a_loss(fault)
        return State.WAITING

    def _recover_without_a_loss(self, fault: Fault) -> None:
        """Handle a fault after which every worker still answers. The network between them is the first suspect."""
        pool, network = self._pool, self.generation.network
        if cut_off := network.cut_off():
            pool.failures.record("a step", next(iter(cut_off.values())))
            self._before_waiting()  # The trainers that leave may be the only ones with the newest state.
            network.leave(cut_off)
        elif pool.failures.total == self._failures_before:
            self._events.say(f"Trying again, though no actor was lost: {fault}")
            pool.failures.record("a step", fault)
            for member in self._expendable_newcomers():
                pool.dismiss(member, fault)

    def _expendable_newcomers(self) -> list[Member]:
        """Return the trainers on new nodes, which can be dropped if enough remain. Their network may be at fault."""
        last, trainers = self._pool.last_group, self.generation.group.trainers
        proven = {member.node_id for member in last.trainers} if last else set()
        newcomers = [member for member in trainers if member.node_id not in proven]
        return newcomers if len(trainers) - len(newcomers) >= self._pool.min_trainers else []

    def _poll(self) -> None:
        """Poll the workers and the cluster, at most ten times a second. Every wait calls this."""
        if self._now() - self._polled_at >= POLL_PERIOD_S:
            self._poll_now()
            self._polled_at = self._now()

    def _poll_now(self) -> None:
        self._pool.poll()
        self._obstacle = self._poll_cluster()

    def _wants_to_regroup(self) -> bool:
        """Tell whether to end this generation, because the members can now form a better group."""
        pool, group, now = self._pool, self.generation.group, self._now()
        if self._best_group[0] != pool.version:
            self._best_group = pool.version, pool.best_group()
            self._on_change()
        if self._best_group[1] == group:
            self._better_since = None
            return False
        self._better_since = self._better_since or now
        return should_regroup(group, self._best_group[1], pool.members, now - self._better_since)
