"""A process that hosts one worker after another. Its imports and its copies of a store are all that they share."""

import os
from dataclasses import dataclass, replace
from typing import Any

from raygnn.control.executor import WorkerFactory
from raygnn.runtime.node.readings import process_usage
from raygnn.runtime.workers.classes import WORKER_CLASSES
from raygnn.runtime.workers.process import Process, Worker
from raygnn.spec.errors import Fault
from raygnn.storage.local_copy import KeptCopies


class NotReusable(Fault):
    """A run has left something in its worker's process that could change the next run."""


@dataclass(frozen=True)
class IdleUse:
    """The bytes that a process holds between runs."""

    memory: int
    disk: int = 0
    """Its copies of the store."""


class WorkerHost:
    """Builds a worker in this process, and later removes it so that another can be built."""

    def __init__(self, process: Process) -> None:
        self._copies = KeptCopies()
        self._process = replace(process, copies=self._copies)
        self._worker: Worker | None = None

    @property
    def worker(self) -> Any:
        if self._worker is None:
            raise Fault("The run of this worker has ended")
        return self._worker

    def build(self, factory: WorkerFactory[object]) -> None:
        self._worker = WORKER_CLASSES[type(factory)](factory, self._process)
        self._copies.drop_unused()

    def retire(self) -> IdleUse:
        """Remove the worker, and return what the process still holds. Raise `NotReusable` if it cannot be cleaned."""
        self._copies.mark_unused()
        worker, self._worker = self.worker, None
        if (obstacle := worker.retire()) is not None:
            raise NotReusable(obstacle)
        return IdleUse(process_usage(os.getpid()).own, self._copies.size)
