"""A simulated node agent. It uses the real admission logic, on simulated processes."""

import math

from raygnn.control.node_agent import HEARTBEAT_S, LONGEST_POLL_S, AgentReport, LostProcess, StartDoesNotFit
from raygnn.planning.memory.admission import Admission
from raygnn.spec.errors import Fault
from raygnn.spec.units import MB
from tests.simulation.loop import Signal


class Agent:
    """The `NodeAgent` of a simulated node."""

    def __init__(self, cluster, node, settings, expected):
        self._cluster, self._loop, self._node, self._settings = cluster, cluster.loop, node, settings
        self._admission, self._changed = Admission(settings.start_budget), Signal()
        self._watched, self._ended, self._worked_at = {}, 0, -math.inf
        for request in expected:
            self._admission.expect(request)

    def expect(self, request, after_kill):
        self._watched.pop(request.name, None)
        if after_kill and request.name in self._admission.named("expected", "waiting", "starting"):
            self._admission.killed(request.name, 0)
        else:
            self._admission.expect(request)
        self._admit()

    def take_over(self, request, pid):
        self._admission.expect(request)
        self._admission.settle(request.name, 0, request.footprint.settled)
        self._watch(request.name, pid)

    def forget(self, name):
        self._watched.pop(name, None)
        self._admission.remove(name)
        self._admit()

    def enter(self, name, pid):
        admission = self._admission
        if name not in admission.named("expected"):
            raise Fault(f"{name} is no longer expected")
        worker = self._watch(name, pid)
        admission.arrive(name, 60 * MB)
        self._admit()
        while self._watched.get(name) is worker and name in admission.named("waiting"):
            if not admission.named("expected") and (shortfall := admission.shortfall()):
                raise StartDoesNotFit(f"On node {self._settings.node_name}, {shortfall}")
            self._loop.wait_for(lambda: name not in admission.named("waiting"), [self._changed], 0.25)
        if self._watched.get(name) is not worker:
            raise Fault(f"{name} is no longer expected")

    def settle(self, name, pid, peak, settled):
        if name in self._watched and self._watched[name].pid == pid:
            self._admission.settle(name, peak, settled)
            self._admit()
        return peak

    def report(self):
        self._loop.sleep(HEARTBEAT_S)
        lost_processes, limit = [], self._settings.heartbeat
        for name, worker in self._watched.items():
            if not worker.is_alive:
                lost_processes.append(LostProcess(name, worker.pid, "its process has ended", frozen=False))
            elif limit and worker.frozen_since and self._loop.now() - worker.frozen_since > limit.seconds:
                lost_processes.append(
                    LostProcess(name, worker.pid, f"its process was frozen for {limit.seconds:g} s", frozen=True)
                )
        is_near_kill, self._node.is_near_kill = self._node.is_near_kill, False
        return AgentReport([], lost_processes, self._admission.claimed, is_near_kill)

    def end_generation(self, number):
        self._ended = max(self._ended, number)

    def last_ended(self):
        return self._ended

    def note_work(self):
        self._worked_at = self._loop.now()
        return self._ended

    def idle_s(self):
        return self._loop.now() - self._worked_at

    def back_pressure(self, known_level):
        self._loop.sleep(LONGEST_POLL_S)
        return known_level

    def listen(self, host):
        return 1

    def unreachable(self, places, timeout_s):
        missed = [name for name, (host, _) in places.items() if self._cluster.is_cut(self._node.id, host)]
        self._loop.sleep(timeout_s if missed else 0)
        return missed

    def _watch(self, name, pid):
        (self._watched[name],) = (worker for worker in self._node.workers if worker.pid == pid)
        return self._watched[name]

    def _admit(self):
        self._admission.admit()
        self._changed.notify()
