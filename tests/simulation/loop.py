"""Virtual time. Tasks are greenlets that run one at a time, in an order that follows from the seed alone."""

import heapq
import itertools
import random

from greenlet import GreenletExit, getcurrent, greenlet

from raygnn.telemetry.clock import Clock


class Hang(AssertionError):
    """The simulation ran out of events or of time before a condition became true."""


class Process:
    """A simulated process. Its tasks do not run while it is frozen, and never again once it is dead."""

    def __init__(self, name):
        self.name, self.is_alive, self.frozen_since = name, True, None
        self.tasks, self.parked = [], []

    @property
    def is_running(self):
        return self.is_alive and self.frozen_since is None


class Task(greenlet):
    """A simulated thread."""

    def __init__(self, process, work, parent):
        super().__init__(work, parent)
        self.process, self.turn = process, 0


class Signal:
    """Something that tasks can wait for."""

    def __init__(self):
        self._waiters = []

    def notify(self):
        waiters, self._waiters = self._waiters, []
        for wake in waiters:
            wake()


class Loop(Clock):
    """The event loop, and the virtual clock.

    The test itself runs outside any task, and lets time pass with `run_until`.
    """

    def __init__(self, seed):
        self.random, self._now, self._main = random.Random(seed), 1000.0, getcurrent()
        self._timers, self._order = [], itertools.count()

    def now(self):
        return self._now

    def sleep(self, seconds):
        self.wait_for(lambda: False, [], seconds)

    def sleep_between(self, least_s, most_s):
        self.sleep(self.random.uniform(least_s, most_s))

    def wait(self, event, timeout_s):
        if not event.is_set():
            self.sleep(timeout_s)
        return event.is_set()

    def spawn(self, work, name):
        """Start a simulated thread after a random delay, so that faults can find its work half done."""
        self.start_task(self.process, work, self.random.choice([0, 0.01, 0.5]))

    @property
    def process(self):
        return getcurrent().process

    def after(self, delay_s, action):
        heapq.heappush(self._timers, (self._now + delay_s, next(self._order), action))

    def start_task(self, process, work, delay_s=0):
        task = Task(process, lambda: work(), self._main)
        process.tasks = [*(each for each in process.tasks if not each.dead), task]
        self.after(delay_s, lambda: self._resume(task, 0))
        return task

    def wait_for(self, condition, signals, timeout_s):
        """Block the task until `condition` holds, which is looked at when a signal is notified. Return it."""
        task, end = getcurrent(), self._now + timeout_s
        while not (holds := condition()) and self._now < end:
            if not task.process.is_alive:
                raise GreenletExit
            turn = task.turn

            def wake(turn=turn):
                self.after(0, lambda: self._resume(task, turn))

            for signal in signals:
                signal._waiters.append(wake)
            if end != float("inf"):
                heapq.heappush(self._timers, (end, next(self._order), lambda turn=turn: self._resume(task, turn)))
            self._main.switch()
        return holds

    def interrupt(self, task, error):
        """Raise `error` in a task, where it waits."""
        self.after(0, lambda: self._resume(task, task.turn, error) if task else None)

    def freeze(self, process):
        process.frozen_since = process.frozen_since or self._now

    def thaw(self, process):
        parked, process.parked, process.frozen_since = process.parked, [], None
        for action in parked:
            self.after(0, action)

    def unwind(self, process):
        """Run the `finally` blocks of a dead process, from outside any task."""
        for task in process.tasks:
            if task:
                task.throw()

    def run_until(self, condition, timeout_s, what):
        end = self._now + timeout_s
        while not (holds := condition()):
            if not self._timers or self._timers[0][0] > end:
                raise Hang(f"waited {timeout_s:g} simulated seconds for {what}")
            self._now, _, action = heapq.heappop(self._timers)
            action()
        return holds

    def run_for(self, seconds):
        passed = []
        self.after(seconds, lambda: passed.append(True))
        self.run_until(lambda: passed, seconds + 1, "time to pass")

    def _resume(self, task, turn, error=None):
        if task.dead or task.turn != turn or not task.process.is_alive:
            return
        if task.process.frozen_since is not None:
            task.process.parked.append(lambda: self._resume(task, turn, error))
            return
        task.turn += 1
        task.switch() if error is None else task.throw(error)
