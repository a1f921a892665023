"""The driver's side of a node agent: starting it, and listening for its heartbeat."""

from collections.abc import Sequence

from raygnn.control.calls import Deadline
from raygnn.control.executor import Executor, Placement, Reservation
from raygnn.control.membership.reservations import numbered
from raygnn.control.node_agent import AgentReport, AgentSettings, NodeAgent
from raygnn.planning.memory.admission import StartRequest
from raygnn.planning.memory.footprint import NODE_AGENT
from raygnn.spec.errors import Fault

AGENT_RESOURCES = {"memory": NODE_AGENT}


class AgentLink:
    """Starts one node's agent, and keeps a request for its next report open."""

    def __init__(
        self,
        executor: Executor,
        title: str,
        reservation: Reservation,
        settings: AgentSettings,
        expected: Sequence[StartRequest],
        starting: Deadline,
        life: int = 1,
    ) -> None:
        self._executor, self._title, self._reservation = executor, title, reservation
        self.settings, self._starting, self._life = settings, starting, life
        placement = Placement(numbered(title, life), reservation, 0, AGENT_RESOURCES)
        self.agent = executor.start_agent(placement, settings, expected)
        self.pending_report = self.agent.call(NodeAgent.report)
        """The call for the agent's next report. There is always one under way."""
        self._asked_at = executor.clock.now()
        self._deadline: Deadline | None = starting

    def replaced(self) -> "AgentLink":
        """End the agent, and start another in its place."""
        self._executor.stop(self.agent)
        return AgentLink(
            self._executor, self._title, self._reservation, self.settings, [], self._starting, self._life + 1
        )

    def read_report(self) -> AgentReport:
        """Return the finished `pending_report`, and ask for the next. Raise a `Fault` if the agent is lost."""
        report = self.pending_report.result("answer", self._starting)
        self.pending_report = self.agent.call(NodeAgent.report)
        self._asked_at, self._deadline = self._executor.clock.now(), self.settings.heartbeat
        return report

    def silence(self) -> Fault | None:
        """Return a timeout error if the agent's report is overdue, and otherwise None."""
        if self._deadline is None or self._executor.clock.now() - self._asked_at < self._deadline.seconds:
            return None
        return self._deadline.passed(f"a sign of life from node {self.settings.node_name}")

    def close(self) -> None:
        """End the agent, by releasing its reservation."""
        self._reservation.release()
