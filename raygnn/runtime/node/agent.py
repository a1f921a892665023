"""The implementation of `control.node_agent.NodeAgent`, which documents its public methods."""

import asyncio
import math
import os
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from raygnn.control.node_agent import (
    HEARTBEAT_S,
    LONGEST_POLL_S,
    AgentReport,
    AgentSettings,
    LostProcess,
    StartDoesNotFit,
)
from raygnn.planning.memory.admission import Admission, StartRequest
from raygnn.planning.memory.pressure import BackPressure, KillAlarm, Reading, thrashing
from raygnn.planning.nodes import UNLIMITED
from raygnn.runtime.node import connections, readings
from raygnn.runtime.node.ledger import Ledger
from raygnn.runtime.node.liveness import ProcessWatch
from raygnn.spec.errors import Fault, listing
from raygnn.spec.units import format_size

_BUSY_PERIOD_S, _IDLE_PERIOD_S = 0.05, 0.25
_RATE_WINDOW_S = 1.0
_WAIT_WHILE_THRASHING_S = 10  # Then one worker is admitted, since another program may thrash for ever.
_REPORT_WAIT_AFTER_S = 2


class Agent:
    """Admits a node's workers as memory allows, and watches their memory and processes.

    Its methods are coroutines, so any number of calls can wait at once.
    """

    def __init__(
        self,
        settings: AgentSettings,
        requests: Sequence[StartRequest],
        read: Callable[[], Reading] = readings.read_memory,
    ) -> None:
        self._settings, self._read, self._worked_at = settings, read, -math.inf
        self._admission = Admission(settings.start_budget)
        self._back_pressure = BackPressure(settings.budget or 0)
        self._ledger = Ledger()
        for request in requests:
            self._admission.expect(request)
        self._pids: dict[str, int] = {}
        self._highest: dict[str, int] = {}
        self._waiting: dict[str, asyncio.Future[None]] = {}
        self._recent = deque([read()])
        self._messages: list[str] = []
        self._changed = asyncio.Event()
        self._watch_task: asyncio.Task[None] | None = None
        self._stalled_since: float | None = None
        self._reported: set[str] = set()
        self._highest_lately = 0
        self._alarm, self._is_near_kill = KillAlarm(), False
        self._thrashing: str | None = None
        self._lost_processes: list[LostProcess] = []
        self._watched: dict[str, ProcessWatch] = {}
        self._ended, self._is_closed = 0, False
        self._server: asyncio.Server | None = None

    def __repr__(self) -> str:
        return f"node agent on {self._settings.node_name}"

    async def expect(self, request: StartRequest, after_kill: bool) -> None:
        highest = self._highest.get(request.name, 0)
        self._drop(request.name)
        if after_kill and request.name in self._admission.named("expected", "waiting", "starting"):
            self._admission.killed(request.name, highest)
        else:
            self._admission.expect(request)

    async def take_over(self, request: StartRequest, pid: int) -> None:
        self._admission.expect(request)
        self._follow(request.name, pid)
        using = readings.process_usage(pid).own
        self._admission.settle(request.name, 0, min(using, request.footprint.settled))

    async def forget(self, name: str) -> None:
        self._drop(name)
        self._admission.remove(name)

    async def enter(self, name: str, pid: int) -> None:
        if name not in self._admission.named("expected"):
            raise Fault(f"{name} is no longer expected")
        self._follow(name, pid)
        self._admission.arrive(name, readings.process_usage(pid).own)
        admitted = self._waiting[name] = asyncio.get_running_loop().create_future()
        self._tick()
        await admitted

    async def settle(self, name: str, pid: int, peak: int, settled: int) -> int:
        if self._pids.get(name) == pid:
            peak = max(peak, self._highest.pop(name, 0))
            self._admission.settle(name, peak, settled)
            self._tick()
        return peak

    async def report(self) -> AgentReport:
        await self._until(lambda: bool(self._messages or self._lost_processes or self._is_near_kill), HEARTBEAT_S)
        paused = {name: seconds for name, watch in self._watched.items() if (seconds := watch.take_paused_s())}
        report = AgentReport(self._messages, self._lost_processes, self._highest_lately, self._is_near_kill, paused)
        self._messages, self._lost_processes, self._highest_lately, self._is_near_kill = [], [], 0, False
        return report

    async def end_generation(self, number: int) -> None:
        self._ended = max(self._ended, number)

    async def last_ended(self) -> int:
        return self._ended

    async def note_work(self) -> int:
        self._worked_at = time.monotonic()
        return self._ended

    async def idle_s(self) -> float:
        return time.monotonic() - self._worked_at

    async def back_pressure(self, known_level: int) -> int:
        await self._until(lambda: self._back_pressure.level > known_level, LONGEST_POLL_S)
        return self._back_pressure.level

    async def listen(self, host: str) -> int:
        try:
            self._server = self._server or await connections.listen(host)
        except OSError as error:
            raise Fault(f"Node {self._settings.node_name} could not listen on {host}: {error}") from None
        return int(self._server.sockets[0].getsockname()[1])

    async def unreachable(self, places: Mapping[str, tuple[str, int]], timeout_s: float) -> list[str]:
        return await connections.unreachable(places, timeout_s)

    async def close(self) -> None:
        """Stop watching, and end every call that waits, for a process that goes on without this agent."""
        self._is_closed = True
        self._changed.set()
        for name in list(self._pids):
            self._drop(name)
        if self._watch_task is not None:
            self._watch_task.cancel()
        if self._server is not None:
            self._server.close()
        with self._ledger.turn():
            self._ledger.promise(0)

    def _follow(self, name: str, pid: int) -> None:
        self._watch_task = self._watch_task or asyncio.create_task(self._watch())
        self._pids[name] = pid
        if self._settings.heartbeat is not None:
            self._watched[name] = ProcessWatch(name, pid, self._settings.heartbeat)

    def _drop(self, name: str) -> None:
        if (watch := self._watched.pop(name, None)) is not None:
            watch.kill_if_stopped()
        if name in self._waiting:
            self._answer([name], Fault(f"{name} is no longer expected"))
        self._pids.pop(name, None)
        self._highest.pop(name, None)

    async def _until(self, condition: Callable[[], bool], timeout_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not (condition() or self._is_closed):
                    self._changed.clear()
                    await self._changed.wait()

    async def _watch(self) -> None:
        while True:
            self._tick()
            await asyncio.sleep(_BUSY_PERIOD_S if self._admission.named("waiting", "starting") else _IDLE_PERIOD_S)

    def _tick(self) -> None:
        """Take new readings, notice lost processes, and admit waiting workers. An error goes to those that wait."""
        try:
            self._observe()
            for watch in self._watched.values():
                if lost := watch.newly_lost():
                    self._lost_processes.append(lost)
                    self._changed.set()
            if self._waiting or self._admission.named("starting") or self._ledger.has_promises:
                self._admit()
        except Exception as error:
            self._answer(list(self._waiting), error)

    def _observe(self) -> None:
        """Read the workers' and the node's memory, and react to thrashing and to memory pressure."""
        usages = {name: readings.process_usage(pid) for name, pid in self._pids.items()}
        self._admission.observe({name: usage.own for name, usage in usages.items()})
        for name in self._admission.named("starting"):
            self._highest[name] = max(self._highest.get(name, 0), usages[name].own)
        everyone = [*usages.values(), readings.process_usage(os.getpid())]
        tables = readings.embedding_bytes(pid for name, pid in self._pids.items() if name.startswith("partition"))
        total = sum(usage.own for usage in everyone) + max(tables, *(usage.shared for usage in everyone))
        self._highest_lately = max(self._highest_lately, total)

        now = self._read()
        if self._alarm.sounds(now):
            self._is_near_kill = True
            self._changed.set()
        self._recent.append(now)
        while now.time_s - self._recent[1].time_s >= _RATE_WINDOW_S:
            self._recent.popleft()
        earlier = self._recent[0]
        self._thrashing = thrashing(earlier, now) if now.time_s - earlier.time_s >= _RATE_WINDOW_S else None
        if self._thrashing and self._waiting:
            self._add_message(f"{self._thrashing}, so further starts are held back", once="held back")
        elif self._thrashing and not self._admission.named("expected", "starting"):
            self._add_message(f"{self._thrashing}, which slows the job", once="slowed")
        at_work = self._settings.budget is not None and not self._admission.named("expected", "waiting", "starting")
        if at_work and (cause := self._back_pressure.update(now, total)):
            self._add_message(f"is short of memory ({cause}), so its trainers give up cache and prefetch")

    def _admit(self) -> None:
        """Admit the waiting workers that fit. Fail them if they can never fit, or have waited too long."""
        admission, thrashing_cause = self._admission, self._thrashing
        stalled_s = 0.0 if self._stalled_since is None else time.monotonic() - self._stalled_since
        with self._ledger.turn() as promised:
            room = self._read().available - promised
            most = UNLIMITED if thrashing_cause is None else int(stalled_s > _WAIT_WHILE_THRASHING_S)
            self._answer(admission.admit(room, most), None)
            self._ledger.promise(admission.unspent)

        if not self._waiting or admission.named("starting", "expected"):
            self._stalled_since = None
        elif shortfall := admission.shortfall():
            self._answer(list(self._waiting), StartDoesNotFit(f"On node {self._settings.node_name}, {shortfall}"))
        else:
            self._stalled_since = self._stalled_since or time.monotonic()
            why = thrashing_cause or f"has {format_size(max(0, room))} to spare"
            wanted = f"memory to start {listing(self._waiting, 3)} on node {self._settings.node_name}, which {why}"
            if stalled_s > self._settings.waiting.seconds:
                self._answer(list(self._waiting), self._settings.waiting.passed(wanted))
            elif stalled_s > _REPORT_WAIT_AFTER_S and thrashing_cause is None:
                self._add_message(f"{why}, so {listing(self._waiting, 3)} must wait for memory", once="waiting")

    def _answer(self, names: Sequence[str], refusal: Exception | None) -> None:
        """Let these workers' `enter` calls return, or raise `refusal`."""
        for name in names:
            admitted = self._waiting.pop(name)
            if refusal is None:
                admitted.set_result(None)
            else:
                admitted.set_exception(refusal)

    def _add_message(self, text: str, once: str | None = None) -> None:
        """Queue a message for the user. Of the messages with the same `once`, only the first is sent."""
        if once not in self._reported:
            self._reported |= {once} if once else set()
            self._messages.append(f"Node {self._settings.node_name} {text}.")
            self._changed.set()
