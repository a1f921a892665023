"""Interprets readings of a node's memory: when to delay starts, to shrink caches, and to save a checkpoint."""

import math
from dataclasses import dataclass

from raygnn.spec.units import MB, format_size

SWAPPING_BYTES_PER_S = 4 * MB
MAJOR_FAULTS_PER_S = 2000
BACK_PRESSURE_LEVELS = 2  # the first halves cache and prefetch; the second cuts both to the minimum
_BACK_PRESSURE_PAUSE_S = 1.0
_LOW_SHARE = 0.03  # of the machine's memory, left before Ray's monitor kills
_LAST_ALARM_SHARE, _CALM_S = 0.002, 60


@dataclass(frozen=True)
class Reading:
    """One measurement of a node's memory."""

    time_s: float
    memory: int
    available: int
    """The bytes left before Ray's memory monitor starts to kill workers. Swap is not counted."""
    swapped_bytes: int
    """The bytes swapped in and out since boot."""
    major_faults: int


def thrashing(earlier: Reading, now: Reading) -> str | None:
    """Describe how the node was thrashing between two readings, or return None if it was not."""
    seconds = now.time_s - earlier.time_s
    swapped, faults = now.swapped_bytes - earlier.swapped_bytes, now.major_faults - earlier.major_faults
    if swapped > SWAPPING_BYTES_PER_S * seconds:
        return f"is swapping {format_size(swapped / seconds)} a second"
    if faults > MAJOR_FAULTS_PER_S * seconds:
        return f"has {faults / seconds:,.0f} major page faults a second"
    return None


class BackPressure:
    """Tracks how far trainers must shrink their caches and prefetching. `level` only rises, so it cannot oscillate."""

    def __init__(self, budget: int) -> None:
        self.level = 0
        self._budget = budget
        self._changed_at_s = float("-inf")

    def update(self, reading: Reading, job_using: int) -> str | None:
        """Raise `level` by one if the node is short of memory, and return the reason. Otherwise return None."""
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
    """Tells when to save a checkpoint because Ray's memory monitor may soon kill a worker.

    It sounds when available memory gets low, and again whenever that has halved. It resets only after a minute without
    any shortage, so memory that swings with each step does not set it off repeatedly.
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
    """Return the share of its cache and prefetch depth that a trainer keeps at a level of back pressure."""
    return 1 - level / BACK_PRESSURE_LEVELS
