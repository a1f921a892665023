"""Simulated processes, and the calls between them. Messages take a random time, and keep their order."""

import math
from collections import deque

from greenlet import getcurrent

from raygnn.control.calls import WorkerLost, reported
from raygnn.spec.errors import Fault
from raygnn.training.waits import CHECK_PERIOD_S
from tests.simulation.loop import Process, Signal

_LATENCIES_S = (0.0002, 0.0002, 0.001, 0.005, 0.03)


class Future(Signal):
    """The result of a simulated call."""

    def __init__(self, loop, worker):
        super().__init__()
        self._loop, self.worker, self.is_done, self._value, self.error = loop, worker, False, None, None

    def settle(self, value=None, error=None):
        if not self.is_done:
            self.is_done, self._value, self.error = True, value, error
            self.notify()

    def result(self, doing, deadline, check=None):
        end = self._loop.now() + deadline.seconds
        while not self.is_done:
            if (left_s := end - self._loop.now()) <= 1e-9:
                raise deadline.passed(f"{self.worker} to {doing}")
            if not self._loop.wait_for(lambda: self.is_done, [self], min(left_s, CHECK_PERIOD_S) if check else left_s):
                check and check()
        if self.error is not None:
            raise self.error
        return self._value

    def as_argument(self):
        return self


class Worker(Process):
    """A simulated worker process on a node, which is also its own `Handle`."""

    def __init__(self, cluster, name, node, construct, *, is_concurrent=False):
        super().__init__(name)
        self.node, self.pid, self.instance, self.reservation = node, next(cluster.pids), None, None
        self._start_error = None
        self.lost = None
        """The error that callers get, once the cluster knows that it is dead."""
        self._cluster, self._loop, self._is_concurrent = cluster, cluster.loop, is_concurrent
        self._inbox, self._has_mail, self._open, self._delivered_at = deque(), Signal(), {}, 0.0
        self.is_alive, self.frozen_since = node.is_alive, node.frozen_since
        self.started = self._send("start", lambda: construct(self), (), self._loop.random.uniform(0.3, 1))
        self._loop.start_task(self, self._serve)

    def call(self, method, /, *args):
        def work(*given):
            if self._start_error is not None:
                raise self._start_error
            return getattr(self.instance, method.__name__)(*given)

        return self._send(method.__name__, work, args)

    def ping(self):
        return self._send("ping", lambda: None, ())

    def declare_dead(self, cause, killed=False):
        self.lost = self.lost or WorkerLost(self.name, cause, killed)
        for future in list(self._open):
            self._reply(future, error=self.lost)

    def _send(self, method, work, args, delay_s=None):
        future, loop = Future(self._loop, self.name), self._loop
        self._open[future] = None
        if self.lost is not None:
            self._reply(future, error=self.lost)
            return future
        if self._is_cut_off():
            return future

        def deliver():
            self._inbox.append((future, method, work, args))
            self._has_mail.notify()

        self._delivered_at = max(self._delivered_at + 1e-6, loop.now() + (delay_s or loop.random.choice(_LATENCIES_S)))
        loop.after(self._delivered_at - loop.now(), deliver)
        return future

    def _is_cut_off(self):
        caller, home = getattr(getcurrent(), "process", None), self._cluster.nodes[0]
        ends = self.node, getattr(caller, "node", home)
        return home not in ends and self._cluster.is_cut(*(node.id for node in ends))

    def _serve(self):
        while self._loop.wait_for(lambda: self._inbox, [self._has_mail], math.inf):
            message = self._inbox.popleft()
            if self._is_concurrent and self.instance is not None:
                self._loop.start_task(self, lambda message=message: self._answer(*message))
            else:
                self._answer(*message)

    def _answer(self, future, method, work, args):
        self._cluster.reach(self, method, "before")
        try:
            value, error = work(*map(self._resolved, args)), None
        except Exception as raised:
            value, error = None, reported(raised, self.name)
        if method == "start":
            self._start_error = error
        self._cluster.reach(self, method, "after")
        self._reply(future, value, error)

    def _resolved(self, argument):
        if not isinstance(argument, Future):
            return argument
        self._loop.wait_for(lambda: argument.is_done, [argument], math.inf)
        if isinstance(argument.error, WorkerLost):
            raise Fault(f"{self.name} did not get what it needed: {argument.error.cause}")
        if argument.error is not None:
            raise argument.error
        return argument._value

    def _reply(self, future, value=None, error=None):
        self._open.pop(future, None)
        self._loop.after(self._loop.random.choice(_LATENCIES_S), lambda: future.settle(value, error))
