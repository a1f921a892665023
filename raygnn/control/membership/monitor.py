"""Track a live cluster's nodes and their free resources, for the planner."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from raygnn.control.calls import Deadline, Future, WorkerLost
from raygnn.control.executor import Amounts, Executor, NodeInfo
from raygnn.control.sharing.holdings import Holdings
from raygnn.planning.nodes import Machine, Node
from raygnn.spec.errors import GaveUp, RunError

_SURVEY_TIMEOUT_S, _PROBE_TIMEOUT_S, _LAG_S, _READING_LASTS_S = 120, 30, 5, 10


class ClusterMonitor:
    """Lists and probes a cluster's nodes.

    A node counts once it has answered a probe, and only `survey` waits for that.
    """

    def __init__(
        self,
        executor: Executor,
        local_dir: str | None,
        deadline: Deadline,
        say: Callable[[str], None],
        holdings: Holdings | None = None,
    ) -> None:
        """Without `holdings`, all that is reserved counts as other programs'."""
        self._holdings = holdings
        self._executor, self._local_dir, self._deadline, self._say = executor, local_dir, deadline, say
        self._home, self._now = executor.home, executor.clock.now
        self.alive: dict[str, NodeInfo] = {}
        self.draining: list[str] = []
        self.probes: dict[str, Future[Machine]] = {}
        self._machines: dict[str, Machine] = {}
        self._probed: dict[str, tuple[float, float]] = {}  # when, and with how much unreserved memory

    def look(self) -> None:
        """Refresh the list of nodes. The driver's comes first, and never counts as draining."""
        alive = sorted(self._executor.nodes(), key=lambda node: (node.id != self._home, node.address, node.id))
        self.alive = {node.id: node for node in alive}
        self.draining = [node.id for node in alive if node.is_draining and node.id != self._home]
        for node_id in [node_id for node_id in self.probes if node_id not in self.alive or node_id in self.draining]:
            self._executor.cancel(self.probes.pop(node_id))

    def suspect(self, node_id: str) -> None:
        """Leave a node out until it answers again. Ray takes much longer to declare it dead."""
        self._machines.pop(node_id, None)
        self._probed.pop(node_id, None)

    def nodes(self, in_use: Collection[str] = (), *, urgent: bool = False) -> list[Node]:
        """Return the usable nodes that have answered a probe, and send the probes that are due.

        Nodes `in_use` keep their readings from before the job took its share. Others are probed again when their
        reservations change, or now and then if it is `urgent`. More probes would keep an autoscaler from removing idle
        nodes.
        """
        usable = [node_id for node_id in self.alive if node_id not in self.draining]
        unreserved = self._executor.unreserved()
        for node_id in usable:
            memory = unreserved.get(node_id, {}).get("memory", 0)
            at, memory_then = self._probed.get(node_id, (-math.inf, -1))
            stale = self._now() - at > _READING_LASTS_S and (urgent or memory != memory_then)
            if node_id in self.probes:
                self._collect(node_id, keep=node_id not in in_use)
            elif stale and node_id not in in_use:
                self._send_probe(node_id, memory)
        nodes = [self._node(node_id, unreserved.get(node_id, {})) for node_id in usable if node_id in self._machines]
        if self._holdings is None:
            return nodes
        self._holdings.update(unreserved)
        return [self._holdings.added_to(node) for node in nodes]

    def survey(self) -> list[Node]:
        """Read every node afresh, and wait for the answers. One that cannot run raygnn is left out."""
        self._machines, self._probed = {}, {}
        patience_s, setting = min(self._deadline.seconds, _SURVEY_TIMEOUT_S), self._deadline.setting
        end = self._now() + patience_s
        while True:
            self.look()
            nodes = self.nodes(in_use=set(self._machines))
            if (not self.probes and self._home in self._machines) or self._now() > end:
                break
            if self.probes:
                self._executor.wait(list(self.probes.values()), 1)
            else:
                self._executor.clock.sleep(1)
        if self._home not in self._machines:
            raise GaveUp(
                f"Waited {patience_s:g} s for the driver's node to report its memory. Check that Ray can start a task "
                "there: ray status and the node's raylet.out may say why not"
                + (f". If it is only slow, raise {setting}" if patience_s < _SURVEY_TIMEOUT_S and setting else "")
            )
        for node_id in self.probes:
            self._say(f"Leaving out node {self.alive[node_id].name}: it did not report its memory in time")
        return nodes

    @contextmanager
    def freeing(self, memory: int) -> Iterator[None]:
        """After the block, wait a while for the cluster to report `memory` more as free. Its view lags."""

        def free() -> float:
            return sum(amounts.get("memory", 0) for amounts in self._executor.unreserved().values())

        expected = free() + memory
        yield
        end = self._now() + _LAG_S
        while free() < expected and self._now() < end:
            self._executor.clock.sleep(0.05)

    def _send_probe(self, node_id: str, unreserved_memory: float) -> None:
        self.probes[node_id] = self._executor.probe(self.alive[node_id], self._local_dir)
        self._probed[node_id] = self._now(), unreserved_memory

    def _collect(self, node_id: str, keep: bool) -> None:
        """Read a probe's answer, if it has come.

        A killed or frozen probe says nothing of its node, and is sent again.
        """
        asked_at = self._probed.get(node_id, (self._now(), -1))[0]
        if not self._executor.wait([self.probes[node_id]]):
            if self._now() - asked_at > _PROBE_TIMEOUT_S:
                self._executor.cancel(self.probes[node_id])
                self._send_probe(node_id, -1)
            return
        try:
            machine = self.probes.pop(node_id).result("report its memory", self._deadline)
        except RunError as error:
            if isinstance(error, WorkerLost):
                self._probed[node_id] = asked_at, -1
            elif node_id == self._home:
                raise
            if node_id != self._home:
                self._say(f"Leaving out node {self.alive[node_id].name}: {error}")
        else:
            self._machines[node_id] = machine if keep else self._machines.get(node_id, machine)

    def _node(self, node_id: str, free: Amounts) -> Node:
        info = self.alive[node_id]
        total = info.resources
        return Node(
            node_id,
            info.name,
            self._machines[node_id],
            cpus=total.get("CPU", 0),
            free_cpus=free.get("CPU", 0),
            memory=int(total.get("memory", 0)),
            free_memory=int(free.get("memory", 0)),
            gpus=int(total.get("GPU", 0)),
            free_gpus=int(free.get("GPU", 0)),
            object_store=int(total.get("object_store_memory", 0)),
            labels=info.labels,
        )
