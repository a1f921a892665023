"""Measures a simulated driver: its calls to workers, and its real CPU time without the simulator's."""

import time
from collections import Counter
from contextlib import ExitStack
from unittest import mock

from greenlet import getcurrent

from tests.simulation.calls import Worker
from tests.simulation.cluster import Reservation
from tests.simulation.executor import Registry, SimulatedExecutor
from tests.simulation.loop import Loop


class DriverMeter(ExitStack):
    """Counts from when it is made until it is closed.

    The clock runs while a thread of the driver does, but not inside the classes that stand in for Ray.
    """

    def __init__(self, job):
        super().__init__()
        self.calls = Counter()
        """By method, the calls that the driver has sent."""
        self._job, self._total_s, self._since, self._inside = job, 0.0, None, set()
        stand_ins = {
            SimulatedExecutor: [name for name in vars(SimulatedExecutor) if not name.startswith("_")],
            Registry: ["reserved"],
            Reservation: ["wait", "release"],
            Worker: ["_send"],
            Loop: ["wait_for"],
        }
        for owner, names in stand_ins.items():
            for name in (name for name in names if callable(getattr(owner, name))):
                self.enter_context(mock.patch.object(owner, name, self._unmetered(getattr(owner, name))))
        self.enter_context(mock.patch.object(Loop, "start_task", self._metered(Loop.start_task)))

    @property
    def cpu_s(self):
        return self._total_s + (0 if self._since is None else time.thread_time() - self._since)

    def _metered(self, start_task):
        def start(loop, process, work, delay_s=0):
            def metered():
                self._since = time.thread_time()
                try:
                    work()
                finally:
                    self._stop()

            return start_task(loop, process, metered if process is self._job.driver else work, delay_s)

        return start

    def _unmetered(self, method):
        def unmetered(instance, *args, **keys):
            task = getcurrent()
            if getattr(task, "process", None) is not self._job.driver:
                return method(instance, *args, **keys)
            if isinstance(instance, Worker):
                self.calls[args[0]] += 1
            if task in self._inside:
                return method(instance, *args, **keys)
            self._inside.add(task)
            self._stop()
            try:
                return method(instance, *args, **keys)
            finally:
                self._inside.remove(task)
                self._since = time.thread_time()

        return unmetered

    def _stop(self):
        self._total_s, self._since = self.cpu_s, None
