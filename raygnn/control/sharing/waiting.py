"""One wait of a job in the queue: what it tells its user and the other jobs, and when it gives up."""

from collections.abc import Sequence

from raygnn.control.calls import Deadlines
from raygnn.control.sharing.queue import JobQueue
from raygnn.spec.errors import GaveUp, listing
from raygnn.spec.job import Resources
from raygnn.telemetry.clock import Clock
from raygnn.telemetry.events import EventLog

PASSED_AFTER_S = 10  # Memory can take this long to show as free after the job that used it has ended.
_MOST_NAMES = 3


class Wait:
    """Keeps a job in the queue. Call one method after each attempt that fails.

    Each returns the error to end the job with if it has waited too long, and otherwise None.

    A `wait_timeout_s` that the user has set limits the whole wait. The default limits only a wait for something that
    the end of other raygnn jobs would not bring.
    """

    def __init__(
        self, queue: JobQueue, resources: Resources, clock: Clock, events: EventLog, *, is_running: bool = False
    ) -> None:
        self._queue, self._now, self._events, self._is_running = queue, clock.now, events, is_running
        self._deadline, self._is_limited = Deadlines.of(resources).waiting, resources.limits_queueing
        self._began = self._progress_at = self._now()
        self._told: object = None

    @property
    def can_be_passed(self) -> bool:
        """Whether the job has waited for something other than jobs for long enough to let later ones go first."""
        return self._now() - self._progress_at >= PASSED_AFTER_S

    def behind(self, ahead: Sequence[str]) -> GaveUp | None:
        """It is not the job's turn."""
        names = listing(ahead, _MOST_NAMES)
        return self._for_jobs(len(ahead), f"its turn: it is number {len(ahead) + 1} in the queue, behind {names}")

    def for_jobs(self, need: str, running: Sequence[str]) -> GaveUp | None:
        """The job would fit if those that are `running` ended."""
        others = f". Running: {listing(running, _MOST_NAMES)}" if running else ""
        return self._for_jobs(0, f"{need}. It is first in the queue{others}")

    def for_cluster(self, need: str) -> GaveUp | None:
        """The job needs more nodes, or what other programs hold."""
        self._queue.wait(is_running=self._is_running, can_be_passed=self.can_be_passed)
        if self._told is None or self.can_be_passed:
            self._tell("cluster", need, is_limited=True)
        return self._timeout(need)

    def _for_jobs(self, ahead: int, need: str) -> GaveUp | None:
        self._progress_at = self._now()
        self._queue.wait(is_running=self._is_running, can_be_passed=False)
        self._tell(ahead, need, self._is_limited)
        return self._timeout(need) if self._is_limited else None

    def _timeout(self, need: str) -> GaveUp | None:
        since = self._began if self._is_limited else self._progress_at
        return GaveUp(str(self._deadline.passed(need))) if self._now() - since >= self._deadline.seconds else None

    def _tell(self, standing: object, need: str, is_limited: bool) -> None:
        if standing != self._told:
            self._told = standing
            if not self._is_running:  # The controller emits a running job's event, with its step.
                self._events.emit("waiting", step=0, reason=need)
            self._events.say(f"Waiting {f'up to {self._deadline.seconds:g} s ' * is_limited}for {need}")
