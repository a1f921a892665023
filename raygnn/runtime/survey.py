"""The planner's snapshot: of the live cluster, or of this machine before it has one."""

import math
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray._private import state
from ray._private.accelerators import NvidiaGPUAcceleratorManager

from raygnn.planning.nodes import Machine, Node
from raygnn.runtime import readings
from raygnn.runtime.calls import Deadline, answer, finished
from raygnn.spec.errors import RunError

_probe = ray.remote(num_cpus=0, max_retries=0)(readings.probe_machine)
_PROBE_TIMEOUT_S, _LAG_S, _READING_LASTS_S = 120, 5, 10


class Scout:
    """Follows a cluster's nodes, and never waits for one. A node counts once it has answered a probe."""

    def __init__(self, local_dir: str | None, deadline: Deadline, say: Callable[[str], None]) -> None:
        self._local_dir, self._deadline, self._say = local_dir, deadline, say
        self.here = ray.get_runtime_context().get_node_id()
        self.alive: dict[str, dict[str, Any]] = {}
        self.draining: set[str] = set()
        self.probes: dict[str, ray.ObjectRef] = {}
        self._machines: dict[str, Machine] = {}
        self._probed: dict[str, tuple[float, float]] = {}  # when, and with how much unreserved memory

    def look(self) -> None:
        """Ask Ray which nodes there are. The driver's comes first, and never counts as draining."""
        alive = sorted(
            (node for node in ray.nodes() if node["Alive"]),
            key=lambda node: (node["NodeID"] != self.here, node["NodeManagerAddress"], node["NodeID"]),
        )
        self.alive = {node["NodeID"]: node for node in alive}
        self.draining = set(state.state.get_draining_nodes()) - {self.here}
        for node_id in [node_id for node_id in self.probes if node_id not in self.alive or node_id in self.draining]:
            ray.cancel(self.probes.pop(node_id))

    def doubt(self, node_id: str) -> None:
        """Leave a node out until it answers again. Ray takes much longer to declare it dead."""
        self._machines.pop(node_id, None)
        self._probed.pop(node_id, None)

    def nodes(self, in_use: Collection[str] = (), *, urgent: bool = False) -> list[Node]:
        """The readings of nodes `in_use` stay those from before the job took its share.

        Others are read again when their reservations change, or now and then if it is `urgent`. More probes would
        keep an autoscaler from removing idle nodes.
        """
        usable = [node_id for node_id in self.alive if node_id not in self.draining]
        unreserved = state.available_resources_per_node()
        for node_id in usable:
            memory = unreserved.get(node_id, {}).get("memory", 0)
            at, memory_then = self._probed.get(node_id, (-math.inf, -1))
            stale = time.monotonic() - at > _READING_LASTS_S and (urgent or memory != memory_then)
            if node_id in self.probes:
                self._collect(node_id, keep=node_id not in in_use)
            elif stale and node_id not in in_use:
                probe = _probe.options(label_selector={"ray.io/node-id": node_id})
                self.probes[node_id] = probe.remote(self._local_dir, "GPU" in self.alive[node_id]["Resources"])
                self._probed[node_id] = time.monotonic(), memory
        return [self._node(node_id, unreserved.get(node_id, {})) for node_id in usable if node_id in self._machines]

    def survey(self) -> list[Node]:
        """Read every node afresh, and wait for the answers. One that cannot run raygnn is left out."""
        self._machines, self._probed = {}, {}
        end = time.monotonic() + min(self._deadline.seconds, _PROBE_TIMEOUT_S)
        while True:
            self.look()
            nodes = self.nodes(in_use=set(self._machines))
            if not self.probes or time.monotonic() > end:
                break
            ray.wait(list(self.probes.values()), num_returns=len(self.probes), timeout=1)
        if self.here in self.probes:
            raise self._deadline.passed(f"node {self.name(self.here)} to report its memory")
        for node_id in self.probes:
            self._say(f"Leaving out node {self.name(node_id)}: it did not report its memory in time")
        return nodes

    def name(self, node_id: str) -> str:
        return f"{self.alive[node_id]['NodeManagerAddress']}/{node_id[:6]}"

    def _collect(self, node_id: str, keep: bool) -> None:
        if not finished([self.probes[node_id]]):
            return
        name = self.name(node_id)
        try:
            machine = answer(f"a probe of node {name}", self.probes.pop(node_id), "report its memory", self._deadline)
        except RunError as error:
            if node_id == self.here:
                raise
            self._say(f"Leaving out node {name}: {error}")
        else:
            self._machines[node_id] = machine if keep else self._machines.get(node_id, machine)

    def _node(self, node_id: str, free: dict[str, float]) -> Node:
        total = self.alive[node_id]["Resources"]
        return Node(
            node_id,
            self.name(node_id),
            self._machines[node_id],
            cpus=total.get("CPU", 0),
            free_cpus=free.get("CPU", 0),
            memory=int(total.get("memory", 0)),
            free_memory=int(free.get("memory", 0)),
            gpus=int(total.get("GPU", 0)),
            free_gpus=int(free.get("GPU", 0)),
            object_store=int(total.get("object_store_memory", 0)),
            labels=self.alive[node_id].get("Labels", {}),
        )


def survey_cluster(local_dir: str | None, deadline: Deadline, say: Callable[[str], None]) -> list[Node]:
    return Scout(local_dir, deadline, say).survey()


@contextmanager
def freeing(memory: int) -> Iterator[None]:
    """After the block, wait a while for Ray to report `memory` more as free. Its view lags."""
    expected = ray.available_resources().get("memory", 0) + memory
    yield
    end = time.monotonic() + _LAG_S
    while ray.available_resources().get("memory", 0) < expected and time.monotonic() < end:
        time.sleep(0.05)


def survey_this_machine(local_dir: str | None) -> list[Node]:
    """Return the node that a private cluster would have."""
    gpus = NvidiaGPUAcceleratorManager.get_current_node_num_accelerators()
    if (visible := NvidiaGPUAcceleratorManager.get_current_process_visible_accelerator_ids()) is not None:
        gpus = min(gpus, len(visible))
    machine = readings.probe_machine(local_dir, gpus > 0)
    cpus, memory = machine.cores, max(0, machine.available)
    return [Node("local", "localhost", machine, cpus, cpus, memory, memory, gpus, gpus)]
