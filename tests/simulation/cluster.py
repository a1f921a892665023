"""Simulated nodes, their resources, and the faults that tests can inject. Delays are about those of Ray."""

import itertools
import math
from dataclasses import dataclass, field

from raygnn.control.executor import NODE_ID, NodeInfo
from raygnn.planning.nodes import Machine, Node
from raygnn.spec.units import GB
from tests.simulation.loop import Loop, Signal

_DEATH_NOTICED_S, _SILENCE_NOTICED_S = 15, 60
_GPU_MEMORY = 40 * GB


@dataclass(eq=False)
class SimulatedNode:
    """A node, with the switches by which tests make it slow, frozen or dead."""

    id: str
    resources: dict
    labels: dict
    slowness: float = 1
    """How many times longer than usual its workers take to start."""
    is_reachable: bool = True
    """Whether other nodes' trainers can join this one's. Unlike a cut link, a network test does not show this."""
    is_near_kill: bool = False
    """Set this to have the node's agent report, once, that Ray is about to kill for memory."""
    is_alive: bool = True
    is_listed: bool = True
    is_draining: bool = False
    frozen_since: float | None = None
    workers: list = field(default_factory=list)
    reservations: list = field(default_factory=list)

    @property
    def info(self):
        return NodeInfo(self.id, self.id, self.resources, self.labels, self.is_draining)

    @property
    def machine(self):
        memory, on_gpu = self.resources["memory"], _GPU_MEMORY if self.resources["GPU"] else None
        cores = max(1, self.resources["CPU"])
        return Machine(memory, memory, cores, self.id, device_memory=on_gpu, device_free=on_gpu)

    @property
    def is_running(self):
        return self.is_alive and self.frozen_since is None

    def matches(self, selector):
        if selector.keys() == {NODE_ID} and selector[NODE_ID].isalnum():
            return selector[NODE_ID] == self.id
        return Node(self.id, self.id, self.machine, 0, 0, 0, 0, labels=self.labels).matches(selector)


class Reservation(Signal):
    """A simulated placement group."""

    def __init__(self, cluster, name, bundles, selector):
        super().__init__()
        self._cluster, self.name, self.bundles, self.selector, self.node = cluster, name, bundles, selector, None

    def amount(self, kind):
        return sum(bundle.get(kind, 0) for bundle in self.bundles)

    def wait(self, timeout_s):
        return self._cluster.loop.wait_for(lambda: self.node is not None, [self], timeout_s)

    def node_ids(self):
        return {self.node.id} if self.node else set()

    def release(self):
        if self in self._cluster.reservations:
            self._cluster.reservations.remove(self)
            if self.node is not None:
                self.node.reservations.remove(self)
                for worker in self.node.workers:
                    if worker.reservation is self and worker.lost is None:
                        self._cluster.stop(worker)
            self._cluster.grant()


class Cluster:
    """A simulated cluster, with an optional autoscaler."""

    def __init__(self, seed=0, cpus=(1, 1, 1), memory=5 * GB, gpus=0):
        """There is a node for each of `cpus`. The first is the driver's. Each has this `memory` and these `gpus`."""
        self.loop, self.nodes, self.reservations, self._memory = Loop(seed), [], [], memory
        self._gpus = gpus
        self.pids, self.collectives = itertools.count(100), {}
        self.has_head, self.queue = True, {}
        self.most_nodes = None
        """The number of nodes up to which an autoscaler grows the cluster, or None without an autoscaler."""
        self.trace = []
        """The time, process id and method of every call that has begun."""
        self._traps, self._launching, self._cuts = [], 0, set()
        for count in cpus:
            self.add_node(count)

    def add_node(self, cpus=1, labels=None, **traits):
        name = f"node{len(self.nodes):02}"
        resources = {"CPU": cpus, "GPU": self._gpus, "memory": self._memory, "object_store_memory": self._memory // 5}
        self.nodes.append(node := SimulatedNode(name, resources, {NODE_ID: name, **(labels or {})}, **traits))
        self.grant()
        return node

    def workers(self, prefix=""):
        """Return the workers that the cluster takes to be alive, whose names start with `prefix`."""
        return [w for node in self.nodes for w in node.workers if w.lost is None and w.name.startswith(prefix)]

    def worker(self, name):
        (found,) = (each for each in self.workers() if each.name.partition(",")[0] == name and each.is_alive)
        return found

    def free(self, node):
        held = node.reservations
        return {kind: total - sum(each.amount(kind) for each in held) for kind, total in node.resources.items()}

    def reserve(self, name, bundles, selector):
        assert all(each.name != name for each in self.reservations), f"{name} is taken"
        self.reservations.append(reservation := Reservation(self, name, bundles, selector))
        self.grant()
        return reservation

    def grant(self):
        pending = 0
        for each in (each for each in self.reservations if each.node is None):
            for node in self.nodes:
                if node.is_running and not node.is_draining and node.matches(each.selector):
                    free = self.free(node)
                    if all(each.amount(kind) <= free.get(kind, 0) + 1e-6 for kind in ("CPU", "GPU", "memory")):
                        each.node = node
                        node.reservations.append(each)
                        each.notify()
                        break
            pending += each.node is None and each.selector[NODE_ID].startswith("!")
        listed = sum(node.is_listed for node in self.nodes)
        for _ in range(min(pending, (self.most_nodes or 0) - listed) - self._launching):
            self._launching += 1
            self.loop.after(self.loop.random.uniform(20, 40), self._launched)

    def _launched(self):
        self._launching -= 1
        self.add_node()

    def at_call(self, matches, action):
        """Once, at the next point for which `matches(worker, method, moment)` holds, run `action(worker)`.

        A `moment` is "before" or "after" the work, or "partly summed": when the worker has an all-reduce's
        sum, and some other rank does not yet.
        """
        self._traps.append((matches, action))

    def clear_traps(self):
        self._traps = []

    def reach(self, worker, method, moment):
        """Record that a worker has reached a point in a call, and run the `at_call` actions that match."""
        if moment == "before":
            self.trace.append((self.loop.now(), worker.pid, method))
        for trap in [trap for trap in self._traps if trap[0](worker, method, moment)]:
            self._traps.remove(trap)
            trap[1](worker)
        if not worker.is_running:
            self.loop.sleep(1e-6)

    def stop(self, worker):
        """Declare a worker dead. On a frozen node, its process lives on for now."""
        worker.declare_dead("The actor was killed by its driver")
        worker.is_alive &= worker.node.frozen_since is not None

    def kill(self, worker):
        worker.is_alive = False
        delay_s = self.loop.random.choice([0.002, 0.05, 0.5])
        self.loop.after(delay_s, lambda: worker.node.is_running and worker.declare_dead("Its process died", True))

    def freeze(self, worker, seconds=math.inf):
        self.loop.freeze(worker)
        if seconds < math.inf:
            self.loop.after(seconds, lambda: worker.node.is_running and self.loop.thaw(worker))

    def drain(self, node):
        node.is_draining = True

    def cut(self, some, others):
        """Drop all that these nodes send to those, and back. Only Ray's calls to and from the driver's node pass."""
        self._cuts |= {frozenset((one.id, other.id)) for one in some for other in others}

    def mend(self):
        self._cuts = set()

    def is_cut(self, *node_ids):
        ids = frozenset(node_ids)
        return ids in self._cuts if len(ids) <= 2 else any(cut <= ids for cut in self._cuts)

    def kill_node(self, node):
        """Kill a node. Its connections close at once, but it stays in the list of nodes for a while."""
        node.is_alive = False
        for worker in node.workers:
            worker.is_alive = False
            self.loop.after(self.loop.random.uniform(0, 2), lambda w=worker: w.declare_dead("It cannot be reached"))
        self.loop.after(_DEATH_NOTICED_S, lambda: self._delist(node))

    def freeze_node(self, node, seconds=math.inf):
        """Freeze a node's processes. No connection closes, as when a node has lost its network."""
        node.frozen_since = since = self.loop.now()
        for worker in node.workers:
            self.loop.freeze(worker)
        self.loop.after(_SILENCE_NOTICED_S, lambda: node.frozen_since == since and self._delist(node))
        if seconds < _SILENCE_NOTICED_S:
            self.loop.after(seconds, lambda: self._thaw_node(node))

    def _thaw_node(self, node):
        node.frozen_since = None
        for worker in node.workers:
            self.loop.thaw(worker)
            if worker.lost is not None or not worker.is_alive:
                self.loop.after(self.loop.random.uniform(0, 1), lambda worker=worker: self.kill(worker))
        self.grant()

    def _delist(self, node):
        node.is_alive = node.is_listed = False
        for worker in node.workers:
            worker.is_alive = False
            worker.declare_dead("Its node has died")
        self.grant()

    def close(self):
        for worker in (worker for node in self.nodes for worker in node.workers):
            worker.is_alive = False
            self.loop.unwind(worker)
