"""Finds the nodes that answer the driver but cannot reach each other, and takes the job off some of them."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import TypeVar

from raygnn.control.calls import Deadline, Future
from raygnn.control.executor import gather
from raygnn.control.membership.pool import WorkerPool
from raygnn.control.node_agent import NodeAgent
from raygnn.planning.elastic.membership import ActiveGroup
from raygnn.planning.elastic.reachability import nodes_to_leave
from raygnn.spec.errors import Fault, listing

_Value = TypeVar("_Value")
Link = tuple[str, str]
"""The ids of a node and of one that it connects to."""


class Network:
    """Tests the network links that one group of workers needs."""

    def __init__(self, pool: WorkerPool, group: ActiveGroup, poll: Callable[[], None]) -> None:
        self._pool, self._group, self._poll = pool, group, poll
        self._trainers = Counter(member.node_id for member in group.trainers)

    def check_trainers(self) -> None:
        """Raise a `Fault` if some trainers' nodes cannot reach each other."""
        if broken := self._broken(self._trainers):
            raise self._fault(broken[0][0], [other for one, other in broken if one == broken[0][0]])

    def cut_off(self) -> dict[str, Fault]:
        """Return the nodes that must go so that the rest can work together, each with the reason.

        Every agent answers the driver, so Ray's calls get through to the driver's node. It counts only if it trains.
        """
        pool, home = self._pool, self._pool.executor.home
        nodes = [*self._trainers, *(member.node_id for member in self._group.partitions if member.node_id != home)]
        proven = {member.node_id for member in pool.last_group.trainers} if pool.last_group else set()
        nodes = sorted(dict.fromkeys(nodes), key=lambda node: (node not in proven, node != home))
        leaving = nodes_to_leave(self._broken(nodes), self._trainers, nodes)
        return {node: self._fault(node, others) for node, others in leaving.items()}

    def leave(self, cut_off: dict[str, Fault]) -> None:
        """Dismiss the workers on the `cut_off` nodes.

        The planner then finds other places for them, if there are any.
        """
        pool = self._pool
        left = sum(member.role == "trainer" and member.node_id not in cut_off for member in pool.members)
        for member in sorted(pool.members, key=lambda member: member.role != "trainer"):
            if member.node_id in cut_off and (member.role == "trainer" or member.node_id != pool.executor.home):
                pool.dismiss(member, cut_off[member.node_id], is_needed=left < pool.min_trainers)

    def _broken(self, nodes: Collection[str]) -> list[Link]:
        """Return the broken links from each trainer's node to the other `nodes`.

        If a worker or an agent is lost during the test, that explains the fault better, and the result is empty.
        """
        pool = self._pool
        if len(nodes) < 2 or not all(node in pool.launcher.links for node in nodes):
            return []
        agents, heartbeat = {node: pool.launcher.links[node].agent for node in nodes}, pool.deadlines.heartbeat
        hosts, failures = {node.id: node.address for node in pool.executor.nodes()}, pool.failures.total

        def check() -> None:
            self._poll()
            if pool.failures.total != failures:
                raise Fault("A loss explains the trouble better")

        def answers(calls: Sequence[Future[_Value]]) -> list[_Value]:
            return gather(pool.executor, calls, "test the network", Deadline(2 * heartbeat.seconds, None), check)

        if not hosts.keys() >= agents.keys():
            return []
        with suppress(Fault):
            ports = answers([agent.call(NodeAgent.listen, hosts[node]) for node, agent in agents.items()])
            places = {node: (hosts[node], port) for node, port in zip(agents, ports, strict=True)}
            calls = [agents[node].call(NodeAgent.unreachable, places, heartbeat.seconds) for node in self._trainers]
            missed = dict(zip(self._trainers, answers(calls), strict=True))
            answers([agent.ping() for agent in agents.values()])  # One that has just died is unreachable too.
            return [(node, other) for node, others in missed.items() for other in others if other != node]
        return []

    def _fault(self, node: str, others: Sequence[str]) -> Fault:
        plans = self._pool.plans
        return Fault(
            f"The network between node {plans[node].node.name} and "
            f"{listing((plans[other].node.name for other in others), 3)} does not work. "
            "Check that the nodes can reach each other on any TCP port"
        )
