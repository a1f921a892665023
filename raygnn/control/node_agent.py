"""The interface of the node agent, which a job runs on each of its nodes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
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
    """A node agent's memory budgets and timeouts."""

    node_name: str
    start_budget: int
    """The bytes that the workers' own memory may take while they start."""
    budget: int | None
    """The bytes that the running job may use here, not counting mapped files. None turns back pressure off."""
    waiting: Deadline
    heartbeat: Deadline | None = None
    """How long a process may be frozen, or the agent silent. None turns fault detection off."""


@dataclass(frozen=True)
class LostProcess:
    """A worker whose process has ended, or has been stopped for the whole deadline."""

    name: str
    pid: int
    cause: str
    frozen: bool


@dataclass(frozen=True)
class AgentReport:
    """What an agent has seen since its last report."""

    texts: list[str]
    """Messages for the user."""
    lost_processes: list[LostProcess]
    highest_use: int
    """The most bytes that the job has used on the node."""
    is_near_kill: bool = False
    """Whether the node's memory has come close, or much closer, to the point at which Ray kills processes."""
    paused_s: Mapping[str, float] = field(default_factory=dict)
    """By name, the seconds for which workers' processes were stopped, as by SIGSTOP or a debugger."""


class NodeAgent(Protocol):
    """Admits a node's workers as memory allows, and then watches their memory and processes.

    Unlike a worker, it answers calls while others wait.
    """

    def expect(self, request: StartRequest, after_kill: bool) -> None:
        """Make room for a worker. `after_kill` says that the last one of this name was killed while it started."""

    def take_over(self, request: StartRequest, pid: int) -> None:
        """Watch a worker that an earlier agent admitted."""

    def forget(self, name: str) -> None:
        """Stop expecting or watching a worker, and free the memory that was set aside for it."""

    def enter(self, name: str, pid: int) -> None:
        """Block until the worker may run its constructor."""

    def settle(self, name: str, pid: int, peak: int, settled: int) -> int:
        """Record that the constructor has returned. Return its peak memory, which the agent may have seen higher."""

    def report(self) -> AgentReport:
        """Return a report as soon as there is something in it, or after `HEARTBEAT_S`.

        It is also the node's heartbeat.
        """

    def end_generation(self, number: int) -> None:
        """Record that a generation is over. Blocked workers cannot take calls, so they poll `last_ended` instead."""

    def last_ended(self) -> int:
        """Return the number of the latest generation that is over."""

    def note_work(self) -> int:
        """Record that a trainer here has made progress in a range of steps or in a long pass. Return `last_ended`."""

    def idle_s(self) -> float:
        """Return the time since `note_work`."""

    def back_pressure(self, known_level: int) -> int:
        """Return the level of back pressure, once it is above `known_level` or after `LONGEST_POLL_S`.

        The higher the level, the more cache and prefetch the node's trainers give up.
        """

    def listen(self, host: str) -> int:
        """Listen at the node's address `host`, and return the port, for other agents' network tests."""

    def unreachable(self, places: Mapping[str, tuple[str, int]], timeout_s: float) -> list[str]:
        """Connect to other agents' hosts and ports. Return the keys of those that took no connection in time."""
