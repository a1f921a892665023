"""The first-come queue of a cluster's jobs.

Each waiting driver keeps one entry in the `Registry`, and reads the others'. No process is in charge. An entry is a
lease: whoever sees it go without renewal deletes it, so a killed or frozen driver holds nobody up for long. The queue
only orders the jobs. Reservations keep them apart, so a lost entry can cost a job its turn and nothing else.
"""

import json
import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

from raygnn.control.executor import Executor, HeadLost

LEASE_S, _RENEWAL_S = 20, 2


@dataclass(frozen=True)
class Entry:
    """A job in the queue."""

    job: str
    arrived: float
    """Unix seconds, but later than those of every entry that the job found, since nodes' clocks differ."""
    is_running: bool = False
    """Whether the job has started, and has since lost workers that it cannot do without."""
    can_be_passed: bool = False
    """Whether it waits for something that the end of other jobs would not give it."""
    renewals: int = 0

    @property
    def order(self) -> tuple[bool, float, str]:
        return not self.is_running, self.arrived, self.job


class JobQueue:
    """One job's place in the queue."""

    def __init__(self, executor: Executor, job: str) -> None:
        """Take a place. It holds later jobs back for one lease, and is still the job's if it comes to wait later."""
        self._registry, self._clock = executor.registry, executor.clock
        self._seen: dict[str, tuple[str, float]] = {}  # each entry, and since when it has been the same
        self._lock, self._is_listed = threading.Lock(), False
        self._left: threading.Event | None = None  # to end the renewals
        self._own = Entry(job, 0)
        self._own = Entry(job, max([time.time(), *(entry.arrived + 1e-3 for entry in self.others())]))
        self._write()

    def others(self) -> list[Entry]:
        """Return the other jobs' entries, in order."""
        entries, now = self._registry.entries(), self._clock.now()
        entries.pop(self._own.job, None)
        kept = {job: seen for job, seen in self._seen.items() if seen[0] == entries.get(job)}
        self._seen = {job: kept.get(job, (text, now)) for job, text in entries.items()}
        for job in [job for job, (_, since) in self._seen.items() if now - since > LEASE_S]:
            self._registry.delete(job)
            del entries[job]
        return sorted((Entry(**json.loads(text)) for text in entries.values()), key=lambda entry: entry.order)

    def ahead(self) -> list[str]:
        """Return the jobs that must start before this one, in order."""
        return [each.job for each in self.others() if each.order < self._own.order and not each.can_be_passed]

    def wait(self, *, is_running: bool, can_be_passed: bool) -> None:
        """Stay in the queue until `leave`. A thread renews the entry, since planning can take longer than a lease."""
        with self._lock:
            own = replace(self._own, is_running=is_running, can_be_passed=can_be_passed)
            if own != self._own or self._left is None:
                self._own = own
                self._write()
            if self._left is None:
                left = self._left = threading.Event()
                self._clock.spawn(lambda: self._renew(left), "raygnn-queue")

    def leave(self) -> None:
        with self._lock, suppress(HeadLost):
            if self._left is not None:
                self._left.set()
            was_listed, self._is_listed, self._left = self._is_listed, False, None
            if was_listed:
                self._registry.delete(self._own.job)

    def _renew(self, left: threading.Event) -> None:
        with suppress(HeadLost):  # The job's own next call reports it.
            while not self._clock.wait(left, _RENEWAL_S):
                with self._lock:
                    if not left.is_set():
                        self._write()

    def _write(self) -> None:
        self._own, self._is_listed = replace(self._own, renewals=self._own.renewals + 1), True
        self._registry.put(self._own.job, json.dumps(asdict(self._own)))
