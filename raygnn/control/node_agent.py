"""The agent that a job has on each of its nodes. It admits workers as memory allows, and then watches them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from raygnn.control.calls import Deadline
from raygnn.planning.memory.admission import StartRequest
from raygnn.spec.errors import InputError

HEARTBEAT_S = 1
LONGEST_POLL_S = 10


class StartDoesNotFit(InputError):
    """Measurements during the start have shown that the plan was too small."""


@dataclass(frozen=True)
class AgentSettings:
    node_name: str
    start_budget: int
    """For the workers' own memory while they start."""
    budget: int | None
    """For all that the job holds here at work, but for pages of files. None if it has nothing to give up."""
    waiting: Deadline
    heartbeat: Deadline | None = None
    """For how long a process may be stopped, or the agent be silent. None where no one watches for faults."""


@dataclass(frozen=True)
class LostProcess:
    """A worker whose process has ended, or has been stopped for the whole deadline."""

    name: str
    pid: int
    cause: str
    frozen: bool


@dataclass(frozen=True)
class AgentReport:
    texts: list[str]
    """For the user."""
    lost_processes: list[LostProcess]
    highest_use: int
    """Bytes that the job has held on the node, since the last news."""
    is_near_kill: bool = False
    """Whether the node's memory has come close, or much closer, to the point at which Ray kills processes."""


class NodeAgent(Protocol):
    """Unlike a worker, it answers calls while others wait."""

    def expect(self, request: StartRequest, after_kill: bool) -> None:
        """Make room for a worker. `after_kill` says that the last one of this name was killed while it started."""

    def take_over(self, request: StartRequest, pid: int) -> None:
        """Watch a worker that an earlier agent admitted."""

    def forget(self, name: str) -> None: ...

    def enter(self, name: str, pid: int) -> None:
        """Return when the worker may run its constructor."""

    def settle(self, name: str, pid: int, peak: int, settled: int) -> int:
        """Take note that the constructor has returned. Return its peak, which the agent may have seen higher."""

    def report(self) -> AgentReport:
        """Wait up to `HEARTBEAT_S` for something to tell. The answer is also the node's heartbeat."""

    def end_generation(self, number: int) -> None:
        """Workers that are stuck in a wait cannot take calls. They ask `last_ended` whether to go on waiting."""

    def last_ended(self) -> int: ...

    def note_work(self) -> None:
        """A trainer here has got further in a pass over the whole graph."""

    def idle_s(self) -> float:
        """Return the time since `note_work`."""

    def back_pressure(self, known_level: int) -> int:
        """Wait up to `LONGEST_POLL_S` for the node to need more memory back, and return the level of relief."""

    def listen(self, host: str) -> int:
        """Return a port at the node's address `host`, on which other agents can test their way here."""

    def unreachable(self, places: Mapping[str, tuple[str, int]], timeout_s: float) -> list[str]:
        """Connect to other agents' hosts and ports. Return the keys of those that took no connection in time."""
