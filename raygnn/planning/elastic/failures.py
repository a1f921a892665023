"""The retry policy: how often an actor may fail, and how long to wait before restarting it."""

from collections import Counter

from raygnn.spec.errors import GaveUp

_SHORT_LIFE_S, _LONGEST_DELAY_S = 30, 60


class FailureCounter:
    """Counts each actor's failures since the job last made progress, that is, got further than ever before."""

    def __init__(self, most: int) -> None:
        self._most, self.total = most, 0
        self._counts = Counter[str]()
        self._first: Exception | None = None
        self._furthest: tuple[int, ...] = ()

    def reached(self, position: tuple[int, ...]) -> None:
        """Record the job's position, and reset the counts if it is the furthest so far."""
        if position > self._furthest:
            self._furthest, self._first = position, None
            self._counts.clear()

    def note(self, error: Exception) -> None:
        """Remember `error` if it is the first, without counting it against any actor."""
        self._first = self._first or error

    def record(self, who: str, error: Exception) -> None:
        """Count a failure of `who`, and raise `GaveUp` if it has failed too often."""
        self.note(error)
        self.total += 1
        self._counts[who] += 1
        if self._counts[who] > self._most:
            times = "once" if self._most == 0 else f"{self._counts[who]} times with no progress in between"
            raise GaveUp(
                f"Gave up, since {who} failed {times} (resources.max_failures). The first cause: {self._first}"
            )


class Backoff:
    """Exponential backoff for restarts, so that a trainer in a crash loop does not keep pausing the others."""

    def __init__(self) -> None:
        self._short_lives = Counter[str]()

    def delay_s(self, slot: str, lived_s: float) -> float:
        self._short_lives[slot] = self._short_lives[slot] + 1 if lived_s < _SHORT_LIFE_S else 0
        return float(min(_LONGEST_DELAY_S, max(0, 2 ** self._short_lives[slot] - 2)))
