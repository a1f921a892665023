"""What readings of a node's memory mean: when to hold starts back, to have trainers give memory up, and to save."""

import math
from dataclasses import dataclass

from raygnn.spec.units import MB, format_size

SWAPPING_BYTES_PER_S = 4 * MB
MAJOR_FAULTS_PER_S = 2000
BACK_PRESSURE_LEVELS = 2  # the first halves cache and prefetch; the second takes all of both
_BACK_PRESSURE_PAUSE_S = 1.0
_LOW_SHARE = 0.03  # of the machine's memory, left before Ray's monitor kills
_LAST_ALARM_SHARE, _CALM_S = 0.002, 60


@dataclass(frozen=True)
class Reading:
    time_s: float
    memory: int
    available: int
    """Before Ray's monitor kills. Swap is no part of it."""
    swapped_bytes: int
    """In and out, since boot."""
    major_faults: int


def thrashing(earlier: Reading, now: Reading) -> str | None:
    seconds = now.time_s - earlier.time_s
    swapped, faults = now.swapped_bytes - earlier.swapped_bytes, now.major_faults - earlier.major_faults
    if swapped > SWAPPING_BYTES_PER_S * seconds:
        return f"is swapping {format_size(swapped / seconds)} a second"
    if faults > MAJOR_FAULTS_PER_S * seconds:
        return f"has {faults / seconds:,.0f} major page faults a second"
    return None


class BackPressure:
    """Counts the steps of relief taken. It only rises, so it cannot flap."""

    def __init__(self, budget: int) -> None:
        self.level = 0
        self._budget = budget
        self._changed_at_s = float("-inf")

    def update(self, reading: Reading, job_using: int) -> str | None:
        """Take another step if the node needs one, and return why."""
        if self.level == BACK_PRESSURE_LEVELS or reading.time_s - self._changed_at_s < _BACK_PRESSURE_PAUSE_S:
            return None
        if job_using > self._budget:
            cause = f"the job uses {format_size(job_using)} of its {format_size(self._budget)}"
        elif reading.available < _LOW_SHARE * reading.memory:
            cause = f"only {format_size(max(0, reading.available))} is left before Ray starts to kill"
        else:
            return None
        self.level, self._changed_at_s = self.level + 1, reading.time_s
        return cause


class KillAlarm:
    """Tells when to save: as a node comes close to the point at which Ray kills, and whenever the rest has halved.

    It starts over only after a minute without any shortage, so memory that swings with each step does not repeat it.
    """

    def __init__(self) -> None:
        self._share, self._short_at_s = _LOW_SHARE, -math.inf

    def sounds(self, reading: Reading) -> bool:
        left = reading.available / reading.memory
        if left >= _LOW_SHARE:
            if reading.time_s - self._short_at_s > _CALM_S:
                self._share = _LOW_SHARE
            return False
        self._short_at_s = reading.time_s
        if sounds := left < self._share:
            self._share = left / 2 if left > _LAST_ALARM_SHARE else -math.inf
        return sounds


def kept_share(level: int) -> float:
    """Of the cache and the prefetch depth, at a level of relief."""
    return 1 - level / BACK_PRESSURE_LEVELS
