"""The planner's snapshot: of the live cluster, or of this machine before it has one."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import ray
from ray._private import state
from ray._private.accelerators import NvidiaGPUAcceleratorManager

from raygnn.planning.nodes import Node
from raygnn.runtime import readings
from raygnn.runtime.calls import Deadline, answer
from raygnn.spec.errors import RunError

_probe = ray.remote(num_cpus=0, max_retries=0)(readings.probe_machine)
_PROBE_TIMEOUT_S, _LAG_S = 120, 5


def survey_cluster(local_dir: str | None, deadline: Deadline, say: Callable[[str], None]) -> list[Node]:
    """Return the live nodes, the driver's first. One that cannot run raygnn is left out."""
    here = ray.get_runtime_context().get_node_id()
    alive = sorted(
        (node for node in ray.nodes() if node["Alive"]),
        key=lambda node: (node["NodeID"] != here, node["NodeManagerAddress"], node["NodeID"]),
    )
    probes = [
        _probe.options(label_selector={"ray.io/node-id": node["NodeID"]}).remote(local_dir, "GPU" in node["Resources"])
        for node in alive
    ]
    ray.wait(probes, num_returns=len(probes), timeout=min(deadline.seconds, _PROBE_TIMEOUT_S))
    unreserved, nodes = state.available_resources_per_node(), []
    for node, probe in zip(alive, probes, strict=True):
        node_id, total = node["NodeID"], node["Resources"]
        name, free = f"{node['NodeManagerAddress']}/{node_id[:6]}", unreserved.get(node_id, {})
        try:
            if node_id != here and not ray.wait([probe], timeout=0)[0]:
                ray.cancel(probe)
                raise RunError("it did not report its memory in time")
            machine = answer(f"a probe of node {name}", probe, "report its memory", deadline)
        except RunError as error:
            if node_id == here:
                raise
            say(f"Leaving out node {name}: {error}")
            continue
        nodes.append(
            Node(
                node_id,
                name,
                machine,
                cpus=total.get("CPU", 0),
                free_cpus=free.get("CPU", 0),
                memory=int(total.get("memory", 0)),
                free_memory=int(free.get("memory", 0)),
                gpus=int(total.get("GPU", 0)),
                free_gpus=int(free.get("GPU", 0)),
                object_store=int(total.get("object_store_memory", 0)),
                labels=node.get("Labels", {}),
            )
        )
    return nodes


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
