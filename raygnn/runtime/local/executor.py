"""The local executor, whose only node is the calling process."""

import math
import os
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

from raygnn.control.calls import Future, Handle, reported
from raygnn.control.executor import Amounts, NodeInfo, Placement, Reservation, StartReport, StartTicket, WorkerFactory
from raygnn.control.node_agent import AgentReport, AgentSettings, NodeAgent
from raygnn.control.registry import PrivateRegistry
from raygnn.control.workers import TrainerFactory
from raygnn.planning.memory.admission import StartRequest
from raygnn.planning.nodes import UNLIMITED, Machine
from raygnn.runtime.local.calls import LocalHandle, Raised, Returned
from raygnn.runtime.local.interrupts import Interrupts
from raygnn.runtime.node import readings
from raygnn.runtime.node.gpus import visible_gpus
from raygnn.runtime.workers.classes import WORKER_CLASSES
from raygnn.runtime.workers.process import Process, Worker
from raygnn.telemetry.clock import Clock

_Value = TypeVar("_Value")
_Worker = TypeVar("_Worker")
_PROCESS = Process("127.0.0.1", is_own=False)


class LocalExecutor:
    """Runs workers as plain objects. Nothing is shared with other jobs, so reservations are granted at once."""

    home, has_processes, kept = "localhost", False, None

    def __init__(self, local_dir: str | None) -> None:
        self.clock, self._interrupts, self._callers_state = Clock(), Interrupts(), ExitStack()
        self.registry = PrivateRegistry()
        node = readings.this_machine(local_dir, len(visible_gpus()[:1]))  # The trainer takes the first GPU.
        self._machine = node.machine
        limit = os.environ.get("OMP_NUM_THREADS", "")  # The trainer's threads follow from the node's CPUs.
        cpus = min(node.cpus, int(limit)) if limit.isdecimal() and int(limit) else node.cpus
        self._resources = {"CPU": cpus, "GPU": node.gpus, "memory": node.memory, "object_store_memory": UNLIMITED}

    def nodes(self) -> list[NodeInfo]:
        return [NodeInfo(self.home, self.home, self._resources)]

    def unreserved(self) -> Mapping[str, Amounts]:
        return {self.home: self._resources}

    def can_grow(self) -> bool:
        return False

    def probe(self, node: NodeInfo, local_dir: str | None) -> Future[Machine]:
        return Returned(self.home, self._machine)

    def cancel(self, probe: Future[Machine]) -> None:
        return

    def reserve(self, name: str, bundles: Sequence[Amounts], selector: Mapping[str, str]) -> Reservation:
        return _Granted(self.home)

    def start_agent(
        self, placement: Placement, settings: AgentSettings, expected: Sequence[StartRequest]
    ) -> Handle[NodeAgent]:
        return LocalHandle(placement.title, _Agent(self._interrupts), self._interrupts)

    def start(
        self, factory: WorkerFactory[_Worker], placement: Placement, ticket: StartTicket
    ) -> tuple[Handle[_Worker], Future[StartReport]]:
        name, pid, started, before = ticket.name, os.getpid(), time.time(), _memory_in_use()
        try:
            if isinstance(factory, TrainerFactory):
                with _PROCESS.importing():
                    from raygnn.runtime.local.callers_state import borrowed
                self._callers_state.enter_context(borrowed(factory.device))
            worker: Any = WORKER_CLASSES[type(factory)](factory, _PROCESS)
        except Exception as error:
            return LocalHandle[Any](name, None, self._interrupts), Raised(name, reported(error, name))
        grown = max(0, _memory_in_use() - before)
        ready = StartReport(pid, [], started, time.time() - started, grown, grown)
        return LocalHandle(name, worker, self._interrupts), Returned(name, ready)

    def stop(self, worker: Handle[object]) -> None:
        assert isinstance(worker, LocalHandle)
        if isinstance(taken := worker.take_worker(), Worker):
            taken.close()

    def wait(
        self, calls: Collection[Future[_Value]], timeout_s: float = 0, *, for_all: bool = False
    ) -> list[Future[_Value]]:
        return list(calls)

    def share(self, value: _Value) -> _Value:
        return value

    def close(self) -> None:
        self._callers_state.close()


@dataclass(frozen=True, eq=False)
class _Granted:
    node_id: str

    def wait(self, timeout_s: float) -> bool:
        return True

    def node_ids(self) -> set[str]:
        return {self.node_id}

    def release(self) -> None:
        return


class _Agent(NodeAgent):
    """A node agent that only measures memory.

    Local workers start one at a time and cannot be lost, so it never waits.
    """

    def __init__(self, interrupts: Interrupts) -> None:
        self._interrupts, self._before = interrupts, _memory_in_use()
        self._ended, self._worked_at = 0, -math.inf

    def expect(self, request: StartRequest, after_kill: bool) -> None:
        return

    def take_over(self, request: StartRequest, pid: int) -> None:
        return

    def forget(self, name: str) -> None:
        return

    def enter(self, name: str, pid: int) -> None:
        return

    def settle(self, name: str, pid: int, peak: int, settled: int) -> int:
        return peak

    def report(self) -> AgentReport:
        return AgentReport([], [], max(0, _memory_in_use() - self._before))

    def end_generation(self, number: int) -> None:
        self._ended = max(self._ended, number)

    def last_ended(self) -> int:
        """Also deliver a deferred Ctrl-C.

        A trainer calls this only where it can abandon its step, as in a long pass.
        """
        self._interrupts.deliver()
        return self._ended

    def note_work(self) -> int:
        self._worked_at = time.monotonic()
        return self._ended

    def idle_s(self) -> float:
        return time.monotonic() - self._worked_at

    def back_pressure(self, known_level: int) -> int:
        return known_level

    def listen(self, host: str) -> int:
        return 0

    def unreachable(self, places: Mapping[str, tuple[str, int]], timeout_s: float) -> list[str]:
        return []


def _memory_in_use() -> int:
    return readings.process_usage(os.getpid()).own
