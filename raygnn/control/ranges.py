"""The driver's side of a range of steps: how long it should be, and what the trainers' reports add up to."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import fmean

from raygnn.runs.checkpoints.states import SavedState
from raygnn.runs.history import SplitProgress
from raygnn.sampling.schedule.steps import Step
from raygnn.tasks.metrics import merged
from raygnn.telemetry.step_timings import WARM_UP_STEPS
from raygnn.training.messages import MOST_STEPS_IN_RANGE, RangeReport

RANGE_S = 2.0
"""How long a range should take. A longer one costs the driver less, but a resize or a checkpoint waits for it."""
_GROWTH = 4  # A range has at most this many times the steps that were measured. The first ones find batches prefetched.


class RangeSizer:
    """Chooses the lengths of one split's ranges, from the time that its steps have taken."""

    def __init__(self) -> None:
        self.step_s = 0.0
        """The usual time of a step, or 0 before one has finished."""
        self._measured = self._handed_out = 0

    @property
    def size(self) -> int:
        """The number of steps for the next range. Warm-up steps go alone, since they are timed separately."""
        if self._handed_out < WARM_UP_STEPS or not self._measured:
            return 1
        return max(1, min(int(RANGE_S / self.step_s), _GROWTH * self._measured, MOST_STEPS_IN_RANGE))

    def hand_out(self, count: int) -> None:
        self._handed_out += count

    def measure(self, count: int, seconds: float) -> None:
        """Record a finished range. A slower pace counts at once, and a faster one by half."""
        step_s = max(1e-6, seconds / count)
        self.step_s = step_s if self._measured < WARM_UP_STEPS else max(step_s, (self.step_s + step_s) / 2)
        self._measured += count


class StepQueue:
    """The steps that have not been handed out yet."""

    def __init__(self, steps: Iterable[Step]) -> None:
        self._steps = iter(steps)
        self.next = next(self._steps, None)

    def take(self, most: int, ends_range: Callable[[Step], bool]) -> tuple[list[Step], bool]:
        """Remove and return up to `most` steps of one split, and whether `ends_range` was true of the last."""
        taken: list[Step] = []
        while (step := self.next) is not None and len(taken) < most and (not taken or step.split == taken[0].split):
            taken.append(step)
            self.next = next(self._steps, None)
            if ends_range(step):
                return taken, True
        return taken, False


@dataclass(frozen=True)
class StateRequests:
    """When and how to get rank 0's state between two ranges."""

    is_due: Callable[[Step], bool]
    ask: Callable[[], Callable[[], SavedState]]
    """Queues the call, and returns the function that waits for its answer."""
    pauses: bool
    """Whether no later step may be queued until the range that has the state has been handed to the caller."""


@dataclass(frozen=True)
class RangeResult:
    """Consecutive steps that the trainers have finished."""

    steps: list[Step]
    reports: Sequence[RangeReport]
    """The trainers' reports, by rank. If a trainer's error ends the run, there is only that trainer's."""
    seconds: float
    """The time since the range before it, by the driver's clock."""
    state: Callable[[], SavedState] | None = None
    """Waits for a trainer's state just after the last step, if that was asked for."""

    def by_step(self) -> list[tuple[Step, SplitProgress, float]]:
        """Return each step with its progress, and the seconds by which it ended before the range did.

        What was measured for the range as a whole counts with its last step.
        """
        reports, usages = self.reports, [report.usage for report in self.reports]
        by_rank = [report.metric_states for report in reports[: 1 if self.steps[0].learns else None]]
        *states, last = (merged([each for shards in ranks for each in shards]) for ranks in zip(*by_rank, strict=True))
        totals = SplitProgress(
            replace(last, kept=tuple(each for report in reports for each in report.kept)),
            self.seconds,
            sum(usage.remote_bytes for usage in usages),
            fmean(usage.counts.get("compute_s", 0) for usage in usages),
        )
        ends = list(accumulate(reports[0].seconds))
        progress = [*map(SplitProgress, states), totals]
        return list(zip(self.steps, progress, (ends[-1] - end for end in ends), strict=False))
